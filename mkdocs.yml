site_name: jaxops
theme: readthedocs
strict: true
nav:
  - index.md
  - differential-operators.md
  - operators.md
  - porting.md
  - writing-an-operator.md
  - deepmd.md
  - deepmd-models.md
  - deepmd-input.md
  - deepmd-data.md
  - deepmd-commands.md
  - deepmd-inference.md
  - lammps.md
  - active-learning.md
  - file-formats.md
  - benchmarks.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/fence_doctests.py]
            show_root_heading: true
            show_source: false
            separate_signature: true
