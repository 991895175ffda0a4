"""The sections of a training input, checked, with aliases resolved and defaults filled in."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxops.deepmd._config.model_section import ModelInput
from jaxops.deepmd._errors import InputError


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


@dataclass(frozen=True)
class LearningRateInput:
    """``learning_rate``. A ``stop_lr_ratio`` is already turned into ``stop_lr``."""

    start_lr: float = 1e-3
    stop_lr: float = 5e-8
    decay_steps: int = 5000
    decay_rate: float | None = None
    smooth: bool = False
    warmup_steps: int = 0
    warmup_start_factor: float = 0.0
    warmup_ratio: float | None = None  # Becomes `warmup_steps` once the steps are known.
    decay_rate_sets_stop_lr: bool = False  # As it does in an input with ``training.systems``.


@dataclass(frozen=True)
class LossInput:
    """``loss``."""

    start_pref_e: float = 0.02
    limit_pref_e: float = 1.0
    start_pref_f: float = 1000.0
    limit_pref_f: float = 1.0
    start_pref_v: float = 0.0
    limit_pref_v: float = 0.0
    start_pref_ae: float = 0.0
    limit_pref_ae: float = 0.0
    start_pref_pf: float = 0.0
    limit_pref_pf: float = 0.0
    relative_f: float | None = None
    use_default_pf: bool = False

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


@dataclass(frozen=True)
class OptimizerInput:
    """``optimizer``."""

    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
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


@dataclass(frozen=True)
class DataInput:
    """``training.training_data`` or ``training.validation_data``."""

    systems: tuple[str, ...]
    batch_size: int | tuple[int, ...] | BatchRule = field(default_factory=BatchRule)
    auto_prob: str | tuple[ProbabilityBlock, ...] = "prob_sys_size"  # Or "prob_uniform".
    sys_probs: tuple[float, ...] | None = None
    numb_btch: int = 1
    set_prefix: str = "set"
    label_keys: LabelKeys = ()


@dataclass(frozen=True)
class RunInput:
    """``training``, without its data sections."""

    numb_steps: int = 0
    numb_epoch: float | None = None  # Becomes `numb_steps` once the data is known.
    seed: int | None = None
    disp_file: str = "lcurve.out"
    disp_freq: int = 1000
    save_freq: int = 1000
    save_ckpt: str = "model.ckpt"
    max_ckpt_keep: int = 5
    disp_training: bool = True
    time_training: bool = True
    stat_file: str | None = None
    stat_file_mode: str = "update"  # Or "read".


@dataclass(frozen=True)
class TrainingInput:
    """A whole input file.

    In version 1, ``validation_data`` names the training systems again, with ``numb_test`` as its
    batch size, and the last set of each system is held out for it.
    """

    version: int
    model: ModelInput
    learning_rate: LearningRateInput
    loss: LossInput
    optimizer: OptimizerInput
    training: RunInput
    training_data: DataInput
    validation_data: DataInput | None

    def with_steps(self, steps: int) -> "TrainingInput":
        """The input for a run of this length, with its warm-up counted in steps too."""
        rate = self.learning_rate
        if rate.warmup_ratio is not None:
            rate = replace(rate, warmup_steps=int(rate.warmup_ratio * steps), warmup_ratio=None)
        if rate.warmup_steps and rate.warmup_steps >= steps:
            length = "training.numb_steps, which is"
            if self.training.numb_epoch:
                length = "the steps of training.numb_epoch, which are"
            raise InputError(
                f"learning_rate.warmup_steps is {rate.warmup_steps}, "
                f"but it must be below {length} {steps}"
            )
        run = replace(self.training, numb_steps=steps, numb_epoch=None)
        return replace(self, learning_rate=rate, training=run)
