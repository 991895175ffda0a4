# jaxops sha256 0cbd1a46be4276b5d7a7c9acf58d8711ab8a10de98d19b211522f91cdcb25084 (delete this line if you edit the file)
backend: jaxops
jaxops_format: 2
jaxops_min_nbor_dist: 0.6070121796137813
model:
  '@class': Model
  '@variables':
    out_bias:
      '@class': np.ndarray
      '@is_variable': true
      '@version': 1
      dtype: float64
      value:
      - - - 0.0
        - - 0.0
    out_std:
      '@class': np.ndarray
      '@is_variable': true
      '@version': 1
      dtype: float64
      value:
      - - - 1.0
        - - 1.0
  '@version': 2
  atom_exclude_types: []
  descriptor:
    '@class': Descriptor
    '@variables':
      davg:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
          - - 0.05622817023461879
            - 0.0
            - 0.0
            - 0.0
        - - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
          - - 0.035959029580383155
            - 0.0
            - 0.0
            - 0.0
      dstd:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
          - - 0.1855799851085701
            - 0.1119400241618195
            - 0.1119400241618195
            - 0.1119400241618195
        - - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
          - - 0.1497870803385255
            - 0.08892853296039721
            - 0.08892853296039721
            - 0.08892853296039721
    '@version': 2
    activation_function: tanh
    axis_neuron: 2
    embeddings:
      '@class': NetworkCollection
      '@version': 1
      ndim: 1
      network_type: embedding_network
      networks:
      - '@class': EmbeddingNetwork
        '@version': 2
        activation_function: tanh
        bias: true
        in_dim: 1
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.4425638890154912
              - 0.1928901597355846
              - 0.047126300870631174
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -0.5929374158747419
                - -0.7000917994554956
                - -0.2498109881881072
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        neuron:
        - 3
        precision: float64
        resnet_dt: false
      - '@class': EmbeddingNetwork
        '@version': 2
        activation_function: tanh
        bias: true
        in_dim: 1
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.18422704557536274
              - -0.3501059568129797
              - 1.5298669795139812
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.3728292345387978
                - 0.1512202923634194
                - 0.006005521479164551
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        neuron:
        - 3
        precision: float64
        resnet_dt: false
      ntypes: 2
    env_mat:
      protection: 0.0
      rcut: 3.0
      rcut_smth: 0.5
      use_exp_switch: false
    env_protection: 0.0
    exclude_types: []
    neuron:
    - 3
    precision: float64
    rcut: 3.0
    rcut_smth: 0.5
    resnet_dt: false
    sel:
    - 8
    - 8
    set_davg_zero: false
    spin: null
    trainable: true
    type: se_e2_a
    type_map:
    - O
    - H
    type_one_side: true
  fitting:
    '@class': Fitting
    '@variables':
      aparam_avg: null
      aparam_inv_std: null
      bias_atom_e:
        '@class': np.ndarray
        '@is_variable': true
        '@version': 1
        dtype: float64
        value:
        - - -76.94381756982122
        - - -115.41572635473182
      case_embd: null
      fparam_avg: null
      fparam_inv_std: null
    '@version': 4
    activation_function: tanh
    atom_ener: []
    default_fparam: null
    dim_case_embd: 0
    dim_descrpt: 6
    dim_out: 1
    exclude_types: []
    layer_name: null
    mixed_types: false
    nets:
      '@class': NetworkCollection
      '@version': 1
      ndim: 1
      network_type: fitting_network
      networks:
      - '@class': FittingNetwork
        '@version': 1
        activation_function: tanh
        bias_out: true
        in_dim: 6
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -1.7390697058623603
              - 0.3213060436746521
              - 0.04691288396831378
              - 0.6098287317706974
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.2577692099371851
                - 0.005568068881423196
                - -0.556750576867925
                - 0.12491362485586885
              - - 0.33710857045225856
                - 0.34118121575491095
                - -0.17969721795348584
                - -0.14164610482980214
              - - 0.47032585844604363
                - -0.27756010459795666
                - 0.4594828833898245
                - -0.48595350740097926
              - - 0.1447966286005637
                - -0.04200821456885125
                - 0.23313890996519437
                - -0.3169781958152038
              - - 0.20889548703101501
                - -0.39591876278486116
                - 0.19874802314248322
                - 0.0496470145065483
              - - -0.02942481010566841
                - 0.33279927693335687
                - -0.27480732651529366
                - -0.4024946664268698
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -0.15047869529070404
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - -1.2773569102317985
              - - -0.43994280149436155
              - - 0.4546377827231336
              - - 0.4522585417766103
          '@version': 2
          activation_function: none
          bias: true
          precision: float64
          resnet: false
          trainable: true
          use_timestep: false
        neuron:
        - 4
        out_dim: 1
        precision: float64
        resnet_dt: false
      - '@class': FittingNetwork
        '@version': 1
        activation_function: tanh
        bias_out: true
        in_dim: 6
        layers:
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - -2.2332429420187654
              - 0.28887820966441763
              - 0.6809056006180452
              - -1.669218654417832
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.04691084573547512
                - 0.1423062778015202
                - 0.41140414565015604
                - 0.174207796613055
              - - -0.41491825264427973
                - -0.016998635983389528
                - -0.9042551168456534
                - 0.005085394583485604
              - - 0.15302858420592508
                - 0.061565544899224264
                - -0.04346774606358066
                - -0.39068681980586534
              - - 0.21688041858362134
                - -0.13766317683804757
                - 0.7421976964068044
                - -0.8715042223410784
              - - 0.4667525881992027
                - 0.0897762455894457
                - -0.0019341022310430888
                - -0.7294228844647338
              - - 0.24121002822947768
                - 0.3936244773797418
                - 0.014268943660134016
                - -0.4035160650695316
          '@version': 2
          activation_function: tanh
          bias: true
          precision: float64
          resnet: true
          trainable: true
          use_timestep: false
        - '@class': Layer
          '@variables':
            b:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - 0.22255338960737753
            idt: null
            w:
              '@class': np.ndarray
              '@is_variable': true
              '@version': 1
              dtype: float64
              value:
              - - 0.556441950158925
              - - 0.32702014349810665
              - - 0.3151544394078748
              - - -1.0768406476309242
          '@version': 2
          activation_function: none
          bias: true
          precision: float64
          resnet: false
          trainable: true
          use_timestep: false
        neuron:
        - 4
        out_dim: 1
        precision: float64
        resnet_dt: false
      ntypes: 2
    neuron:
    - 4
    ntypes: 2
    numb_aparam: 0
    numb_fparam: 0
    precision: float64
    rcond: null
    resnet_dt: false
    spin: null
    tot_ener_zero: false
    trainable:
    - true
    - true
    type: ener
    type_map:
    - O
    - H
    use_aparam_as_mask: false
    var_name: energy
  pair_exclude_types: []
  preset_out_bias: null
  rcond: null
  type: standard
  type_map:
  - O
  - H
model_def_script:
  data_stat_nbatch: 10
  data_stat_protect: 0.01
  descriptor:
    activation_function: tanh
    axis_neuron: 2
    env_protection: 0.0
    exclude_types: []
    neuron:
    - 3
    precision: float64
    rcut: 3.0
    rcut_smth: 0.5
    resnet_dt: false
    seed: null
    sel:
    - 8
    - 8
    set_davg_zero: false
    trainable: true
    type: se_e2_a
    type_one_side: true
  fitting_net:
    activation_function: tanh
    atom_ener: []
    neuron:
    - 4
    numb_aparam: 0
    numb_fparam: 0
    precision: float64
    rcond: null
    resnet_dt: false
    seed: null
    trainable:
    - true
    - true
    type: ener
  type: standard
  type_map:
  - O
  - H
software: jaxops
time: '2026-12-29 01:31:23.831498+00:00'
