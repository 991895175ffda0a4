"""Every key of deepmd-kit's inputs, and what becomes of it here.

The keys of a descriptor or a fitting are in its own folder.
"""

from typing import Any

from jaxops.deepmd._config import data_values
from jaxops.deepmd._config.sections import TERMS
from jaxops.deepmd._descriptors import DESCRIPTORS
from jaxops.deepmd._fittings import FITTINGS
from jaxops.deepmd._models.net_keys import type_pairs
from jaxops.deepmd._parsing import values
from jaxops.deepmd._parsing.checking import Keys
from jaxops.deepmd._parsing.values import (
    boolean,
    choice,
    integer,
    list_of,
    not_negative,
    nullable,
    one_or_list,
    positive,
    text,
)

MAX_TYPES = 256
MAX_SAMPLE_BATCHES = 100_000


def _section(value: Any) -> Any:
    return value


TOP = Keys(
    "",
    dict.fromkeys(("model", "learning_rate", "loss", "optimizer", "training"), _section),
    without_effect=("with_distrib", "$schema"),
    unsupported={"nvnmd": None, "loss_dict": None, "validating": {}},
)

MODEL = Keys(
    "model",
    {
        "type": choice("standard"),
        "type_map": nullable(list_of(lambda name: text(name).strip(), 1, MAX_TYPES)),
        "data_stat_nbatch": integer(1, MAX_SAMPLE_BATCHES),
        "data_stat_protect": not_negative,
        "use_srtab": nullable(text),
        **dict.fromkeys(("sw_rmin", "sw_rmax"), nullable(not_negative)),
        "smin_alpha": nullable(positive),
        "srtab_add_bias": boolean,
        "pair_exclude_types": nullable(type_pairs),
        "atom_exclude_types": nullable(list_of(integer(0))),
        "descriptor": _section,
        "fitting_net": _section,
    },
    # Each of these only tunes a feature that is refused, or describes the model.
    without_effect=(
        *("data_bias_nsample", "bridging_r_inner", "bridging_r_outer"),
        *("model_branch_alias", "info"),
    ),
    unsupported={
        **dict.fromkeys(("preset_out_bias", "type_embedding", "modifier", "spin")),
        **dict.fromkeys(("compress", "finetune_head", "model_dict", "shared_dict")),
        "bridging_method": "none",
    },
)

LEARNING_RATE = Keys(
    "learning_rate",
    {
        "type": choice("exp"),
        "start_lr": positive,
        "stop_lr": nullable(not_negative),
        "stop_lr_ratio": nullable(values.fraction),
        "decay_steps": integer(1),
        "decay_rate": nullable(values.number("above 0 and at most 1", lambda x: 0 < x <= 1)),
        "smooth": boolean,
        "warmup_steps": integer(0),
        "warmup_ratio": nullable(values.proper_fraction),
        "warmup_start_factor": values.fraction,
    },
    # The batch size is that of all devices together, so there is nothing to scale by.
    without_effect=("scale_by_worker",),
)

_ENDS = ("start", "limit")

LOSS = Keys(
    "loss",
    {
        "type": choice("ener"),
        **{f"{end}_pref_{t.suffix}": not_negative for t in TERMS.values() for end in _ENDS},
        "relative_f": nullable(positive),
        "use_default_pf": boolean,
    },
    without_effect=("huber_delta",),
    unsupported={
        **{f"{end}_pref_{term}": 0 for term in ("gf", "h") for end in _ENDS},
        **dict.fromkeys(("enable_atom_ener_coeff", "use_huber", "f_use_norm"), False),
        "intensive_ener_virial": False,
        "numb_generalized_coord": 0,
        "loss_func": "mse",
    },
)

OPTIMIZER = Keys(
    "optimizer",
    {
        "type": choice("Adam"),
        "adam_beta1": values.proper_fraction,
        "adam_beta2": values.proper_fraction,
    },
    unsupported={"weight_decay": 0},
)

TRAINING_DATA = Keys(
    "training.training_data",
    {
        "systems": lambda value: list_of(text, 1)(value if isinstance(value, list) else [value]),
        "set_prefix": text,
        "label_keys": data_values.label_keys,
        "batch_size": data_values.batch_size,
        "auto_prob": data_values.auto_prob,
        "sys_probs": nullable(list_of(values.real, 1)),
    },
    aliases={"auto_prob_style": "auto_prob", "sys_weights": "sys_probs"},
    unsupported={"rglob_patterns": None, "min_pair_dist": 0},
)

VALIDATION_DATA = Keys(
    "training.validation_data",
    {**TRAINING_DATA.supported, "numb_btch": integer(1, MAX_SAMPLE_BATCHES)},
    aliases={**TRAINING_DATA.aliases, "numb_batch": "numb_btch"},
    unsupported=TRAINING_DATA.unsupported,
)

# Before deepmd-kit 3.2, these were keys of ``training``. It still reads them there.
WARMUP_KEYS = ("warmup_steps", "warmup_ratio", "warmup_start_factor")
ADAM_KEYS = ("adam_beta1", "adam_beta2")

_RUN = {
    "numb_steps": nullable(integer(0)),
    "numb_epoch": nullable(positive),
    "seed": nullable(values.seed),
    "disp_file": text,
    "disp_freq": integer(1),
    "save_freq": integer(1),
    "save_ckpt": text,
    "max_ckpt_keep": integer(1),
    "disp_training": boolean,
    "time_training": boolean,
    "stat_file": nullable(text),
    "stat_file_mode": choice("update", "read"),
    "gradient_max_norm": nullable(not_negative),
    "opt_type": OPTIMIZER.supported["type"],
    **{key: OPTIMIZER.supported[key] for key in ADAM_KEYS},
    **{key: LEARNING_RATE.supported[key] for key in WARMUP_KEYS},
}

TRAINING = Keys(
    "training",
    {**_RUN, "training_data": _section, "validation_data": _section},
    aliases={
        **dict.fromkeys(("stop_batch", "num_steps", "num_step", "numb_step"), "numb_steps"),
        **dict.fromkeys(("numb_epochs", "num_epoch", "num_epochs"), "numb_epoch"),
    },
    without_effect=(
        *("profiling", "profiling_file", "enable_profiler", "load_ckpt", "numb_test"),
        *("tensorboard", "tensorboard_log_dir", "tensorboard_freq"),
        *("ema_decay", "ema_ckpt_keep", "zero_stage", "neighbor_graph_method", "enable_compile"),
    ),
    unsupported={
        **dict.fromkeys(("mixed_precision", "save_dir", "ckpt_keep_ratio")),
        **dict.fromkeys(("data_dict", "model_prob")),
        **dict.fromkeys(("enable_ema", "change_bias_after_training", "disp_avg"), False),
        "enable_tf32": False,
        **OPTIMIZER.unsupported,
        "acc_freq": 1,
    },
)

TRAINING_V1 = Keys(
    "training",
    {
        **_RUN,
        **TRAINING_DATA.supported,
        "numb_test": one_or_list(integer(1)),
        "validation_data": _section,
    },
    aliases={**TRAINING.aliases, **TRAINING_DATA.aliases},
    without_effect=tuple(key for key in TRAINING.without_effect if key != "numb_test"),
    unsupported=TRAINING.unsupported,
)

SECTIONS = (
    *(TOP, MODEL, *(kind.keys for kind in (*DESCRIPTORS, *FITTINGS))),
    *(LEARNING_RATE, LOSS, OPTIMIZER),
    *(TRAINING, TRAINING_DATA, VALIDATION_DATA),
)
