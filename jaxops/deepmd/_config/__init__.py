"""The sections of a training input beside ``model``. `document` reads them from a file."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PlainValidator

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._models import schema
from jaxops.deepmd._models.model import Architecture, BatchCount
from jaxops.deepmd._models.schema import REQUIRED, Count, NotNegative, Positive, Section, Text, key

MAX_MIXED_FRAMES = 10_000
KEYED_LABELS = ["energy", "force", "virial", "stress", "atom_energy", "atom_pref"]
KEYED_LABELS += ["fparam", "aparam"]
_STEPS = "stop_batch", "num_steps", "num_step", "numb_step"

_Fraction = Annotated[float, schema.number("a number from 0 to 1", ge=0, le=1)]
_Factor = Annotated[float, schema.number("above 0 and at most 1", gt=0, le=1)]
_BelowOne = Annotated[float, schema.number("a number from 0 to below 1", ge=0, lt=1)]


class Term(NamedTuple):
    """A term of the loss."""

    suffix: str  # Of its keys in an input, and of its columns in a learning curve.
    labels: tuple[str, ...]  # The fields of `Frames` that it reads. The first is predicted.


TERMS = {
    "energy": Term("e", ("energy",)),
    "force": Term("f", ("force",)),
    "virial": Term("v", ("virial",)),
    "atom_energy": Term("ae", ("atom_energy",)),
    "weighted_force": Term("pf", ("force", "atom_pref")),
}


class LearningRateInput(Section):
    path = "learning_rate"
    names = ("exp",)
    without_effect = ("scale_by_worker",)  # More devices share the same batch.

    start_lr: Positive = key(1e-3, "The first rate", shown="required")
    stop_lr: NotNegative = key(5e-8, "The rate at the last step", shown="5e-8")
    stop_lr_ratio: _Fraction | None = key(None, "The same as a fraction of `start_lr`")
    decay_steps: Count = key(5000, "Steps between decays")
    decay_rate: _Factor | None = key(None, "The factor of each. `stop_lr` is then only a floor")
    smooth: bool = key(False, "Decay at every step")
    warmup_steps: schema.Index = key(0, "A linear rise before the decay")
    warmup_ratio: _BelowOne | None = key(None, "The same as a fraction of all steps")
    warmup_start_factor: _Fraction = key(0.0, "Where it starts, as a fraction of `start_lr`")
    decay_rate_sets_stop_lr: bool = False  # As it does in an input with ``training.systems``.

    def faults(self, given: set[str]) -> Iterator[str]:
        if "start_lr" not in given:
            yield "start_lr is missing, but it is required"
        for name, ratio in (("stop_lr", "stop_lr_ratio"), ("warmup_steps", "warmup_ratio")):
            if {name, ratio} <= given and getattr(self, name):
                yield f"{name} and {ratio} are both given; keep one"

    def finished(self) -> Self:
        if self.stop_lr_ratio is None:
            return self
        return replace(self, stop_lr=self.start_lr * self.stop_lr_ratio, stop_lr_ratio=None)


class LossInput(Section):
    path = "loss"
    names = ("ener",)
    without_effect = ("huber_delta",)
    unsupported = {f"{end}_pref_{term}": 0 for term in ("gf", "h") for end in ("start", "limit")}
    unsupported |= dict.fromkeys(("enable_atom_ener_coeff", "use_huber", "f_use_norm"), False)
    unsupported |= {"intensive_ener_virial": False, "numb_generalized_coord": 0, "loss_func": "mse"}

    start_pref_e: NotNegative = key(0.02, "The energy's weight at `start_lr`, and at rate 0")
    limit_pref_e: NotNegative = key(1.0, "")
    start_pref_f: NotNegative = key(1000.0, "Forces")
    limit_pref_f: NotNegative = key(1.0, "")
    start_pref_v: NotNegative = key(0.0, "Virial")
    limit_pref_v: NotNegative = key(0.0, "")
    start_pref_ae: NotNegative = key(0.0, "Atomic energies")
    limit_pref_ae: NotNegative = key(0.0, "")
    start_pref_pf: NotNegative = key(0.0, "Forces, with each atom weighted by its `atom_pref`")
    limit_pref_pf: NotNegative = key(0.0, "")
    relative_f: Positive | None = key(None, "Divide a force's error by its size plus this")
    use_default_pf: bool = key(False, "Weigh every atom 1 where `atom_pref` is missing")

    def faults(self, given: set[str]) -> Iterator[str]:
        if not self.terms:
            yield "start_pref_e and all other prefactors are 0, so there is nothing to train on"

    def prefactors(self, term: str) -> tuple[float, float]:
        """The weight of one of `TERMS` at the start and in the limit."""
        suffix = TERMS[term].suffix
        return getattr(self, f"start_pref_{suffix}"), getattr(self, f"limit_pref_{suffix}")

    def needs(self, term: str) -> frozenset[str]:
        """The labels without which a term weighs nothing."""
        return frozenset(TERMS[term].labels) - ({"atom_pref"} if self.use_default_pf else set())

    @property
    def terms(self) -> tuple[str, ...]:
        """Those of `TERMS` that are switched on."""
        return tuple(term for term in TERMS if any(self.prefactors(term)))

    @property
    def labels(self) -> frozenset[str]:
        """The fields of `Frames` that those terms read."""
        return frozenset(label for term in self.terms for label in TERMS[term].labels)


class OptimizerInput(Section):
    path = "optimizer"
    names = ("Adam",)
    unsupported = {"weight_decay": 0}

    adam_beta1: _BelowOne = key(0.9, "The decay of its moments")
    adam_beta2: _BelowOne = key(0.999, "")
    gradient_max_norm: float | None = None  # From ``training``.


@dataclass(frozen=True)
class BatchRule:
    """A batch size such as "auto:32", which is ``BatchRule("auto", 32)``."""

    kind: str = "auto"  # Or "max", "filter" or "mixed".
    size: int = 32  # In atoms, but for "mixed" in frames, each of which is drawn by itself.


@dataclass(frozen=True)
class ProbabilityBlock:
    """The systems ``start <= index < stop``, which share ``weight`` in proportion to size."""

    start: int
    stop: int
    weight: float


# For some quantities, the keys to look under in files that ASE reads. The first present is taken.
LabelKeys = tuple[tuple[str, tuple[str, ...]], ...]


def _batch_rule(value: Any) -> BatchRule:
    match = re.fullmatch(r"auto|(auto|max|filter|mixed):0*([1-9]\d{0,8})", schema.squeezed(value))
    if not match or (match[1] == "mixed" and int(match[2]) > MAX_MIXED_FRAMES):
        raise ValueError
    return BatchRule(match[1], int(match[2])) if match[1] else BatchRule()


_Counts = Annotated[tuple[Count, ...], Field(min_length=1)]
_Rule = Annotated[BatchRule, PlainValidator(_batch_rule)]
_SIZES = 'a whole number, a list of them, "auto", "auto:n", "max:n" or "filter:n" with n above 0, '
_SIZES += f'or "mixed:n" with n at most {MAX_MIXED_FRAMES}; nothing else is supported'


def _auto_prob(value: Any) -> str | tuple[ProbabilityBlock, ...]:
    """The name of a rule for system probabilities, or the blocks of "prob_sys_size;a:b:w;..."."""
    style, *parts = schema.squeezed(value).rstrip(";").split(";")
    if not parts and style in ("prob_sys_size", "prob_uniform"):
        return style
    matches = [re.fullmatch(r"(\d{1,9}):(\d{1,9}):(.+)", part) for part in parts]
    blocks = [ProbabilityBlock(int(m[1]), int(m[2]), schema.as_number(m[3])) for m in matches if m]
    blocks.sort(key=lambda block: block.start)
    stops = [0, *(block.stop for block in blocks)]
    are_apart = all(stop <= b.start < b.stop for stop, b in zip(stops, blocks, strict=False))
    are_weights = all(0 <= b.weight < math.inf for b in blocks) and any(b.weight for b in blocks)
    if not (style == "prob_sys_size" and len(blocks) == len(parts) and are_apart and are_weights):
        raise ValueError(
            '"prob_sys_size", "prob_uniform", or "prob_sys_size;start:stop:weight;..." with ranges '
            "that neither overlap nor are empty, no negative weight and at least one above 0"
        )
    return tuple(blocks)


def read_label_keys(value: Any) -> LabelKeys:
    """For some quantities, a key or a list of keys. A `ValueError` says what it must be.

    >>> read_label_keys({"forces": "dft_forces", "energy": ["REF_energy", "energy"]})
    (('energy', ('REF_energy', 'energy')), ('force', ('dft_forces',)))
    """
    wanted = f"a section that gives a key or a list of keys for any of {', '.join(KEYED_LABELS)}"
    if not isinstance(value, dict):
        raise ValueError(wanted)
    found: dict[str, tuple[str, ...]] = {}
    for name, keys in ((x, schema.listed(keys)) for x, keys in value.items() if str(x)[:1] != "_"):
        name = schema.squeezed(name)
        name = {"forces": "force", "atom_ener": "atom_energy"}.get(name, name)
        if name not in KEYED_LABELS or not (keys and all(map(schema.squeezed, keys))):
            raise ValueError(wanted)
        found[name] = (*found.get(name, ()), *keys)
    return tuple(sorted(found.items()))


_Paths = Annotated[tuple[Text, ...], Field(min_length=1), schema.must_be("paths", schema.listed)]
_LabelKeys = Annotated[LabelKeys, PlainValidator(read_label_keys)]
_BatchSize = Annotated[Count | _Counts | _Rule, schema.must_be(_SIZES)]
_AutoProb = Annotated[str | tuple[ProbabilityBlock, ...], PlainValidator(_auto_prob)]
_Shares = Annotated[tuple[schema.Real, ...], Field(min_length=1)]


class DataInput(Section):
    path = "training.training_data"
    unsupported = {"rglob_patterns": None, "min_pair_dist": 0}

    systems: _Paths = key(REQUIRED, "A path or a list of paths")
    label_keys: _LabelKeys = key((), "Where files that ASE reads keep their labels", shown="ASE's")
    set_prefix: Text = key("set", "Sets are the folders `set.*`")
    batch_size: _BatchSize = key(BatchRule(), "Frames, over all devices together", shown='"auto"')
    auto_prob: _AutoProb = key("prob_sys_size", "How often each system is drawn", "auto_prob_style")
    sys_probs: _Shares | None = key(None, "Instead. Negative ones share the rest", "sys_weights")


class ValidationInput(DataInput):
    path = "training.validation_data"

    numb_btch: BatchCount = key(1, "Only for validation: its batches", "numb_batch")


class RunInput(Section):
    path = "training"
    without_effect = (
        *("profiling", "profiling_file", "enable_profiler", "load_ckpt", "numb_test"),
        *("tensorboard", "tensorboard_log_dir", "tensorboard_freq"),
        *("ema_decay", "ema_ckpt_keep", "zero_stage", "neighbor_graph_method", "enable_compile"),
    )
    unsupported = dict.fromkeys(("mixed_precision", "save_dir", "ckpt_keep_ratio"))
    unsupported |= {"data_dict": None, "model_prob": None, "weight_decay": 0, "acc_freq": 1}
    unsupported |= {"enable_ema": False, "enable_tf32": False}
    unsupported |= {"change_bias_after_training": False, "disp_avg": False}

    training_data: DataInput = key(REQUIRED, "See below")
    validation_data: ValidationInput | None = key(None, "")
    numb_steps: schema.Index = key(0, "The length", *_STEPS, shown="required")
    numb_epoch: Positive | None = key(None, "Instead", "numb_epochs", "num_epoch", "num_epochs")
    seed: schema.Seed | None = key(None, "For the order of batches")
    gradient_max_norm: NotNegative | None = key(None, "Scale a longer gradient down to this norm")
    stat_file: Text | None = key(None, "Keeps a new model's statistics for later runs")
    stat_file_mode: Annotated[str, schema.choice("update", "read")] = key("update", "Or `read`")
    disp_file: Text = key("lcurve.out", "The learning curve, and the steps between rows")
    disp_freq: Count = key(1000, "")
    disp_training: bool = key(True, "Write it, and report the time")
    time_training: bool = key(True, "")
    save_ckpt: Text = key("model.ckpt", "Checkpoints, the steps between, and how many stay")
    save_freq: Count = key(1000, "")
    max_ckpt_keep: Count = key(5, "")

    def faults(self, given: set[str]) -> Iterator[str]:
        if {"numb_steps", "numb_epoch"} <= given:
            yield "numb_steps and training.numb_epoch are both given; keep one"
        if not {"numb_steps", "numb_epoch"} & given:
            yield "numb_steps is missing, but it or training.numb_epoch is required"
        if self.stat_file_mode == "read" and self.stat_file is None:
            yield 'stat_file_mode is "read", but there is no training.stat_file'


class TrainingInput(Section):
    """A whole input file.

    In version 1, ``validation_data`` names the training systems again, with ``numb_test`` as its
    batch size, and the last set of each system is held out for it.
    """

    without_effect = ("with_distrib", "$schema")
    unsupported = {"nvnmd": None, "loss_dict": None, "validating": {}}

    model: Architecture = key(REQUIRED, "")
    learning_rate: LearningRateInput = key(REQUIRED, "")
    loss: LossInput = key(LossInput(), "")
    optimizer: OptimizerInput = key(OptimizerInput(), "")
    training: RunInput = key(REQUIRED, "")
    version: int = 2

    @property
    def training_data(self) -> DataInput:
        return self.training.training_data

    @property
    def validation_data(self) -> ValidationInput | None:
        return self.training.validation_data

    def with_steps(self, steps: int) -> "TrainingInput":
        """The input for a run of this length, with its warm-up counted in steps too."""
        rate = self.learning_rate
        if rate.warmup_ratio is not None:
            rate = replace(rate, warmup_steps=int(rate.warmup_ratio * steps), warmup_ratio=None)
        if rate.warmup_steps and rate.warmup_steps >= steps:
            length = "the steps of training.numb_epoch" if self.training.numb_epoch else None
            rule = f"it must be below {length or 'training.numb_steps'}, here {steps}"
            raise InputError(f"learning_rate.warmup_steps is {rate.warmup_steps}, but {rule}")
        run = replace(self.training, numb_steps=steps, numb_epoch=None)
        return replace(self, learning_rate=rate, training=run)
