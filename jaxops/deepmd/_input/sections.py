"""The sections of a training input, checked, with aliases resolved and defaults filled in."""

from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from jaxops._neighbors.slots import MAX_SLOTS
from jaxops.deepmd._errors import InputError

MAX_WEIGHTS = 10**9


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
class DescriptorInput:
    """``model.descriptor``."""

    sel: tuple[int, ...] | None = None  # None stands for "auto"; see `auto_sel`.
    sel_ratio: float = 1.1
    rcut: float = 6.0
    rcut_smth: float = 0.5
    neuron: tuple[int, ...] = (10, 20, 40)
    axis_neuron: int = 4
    activation_function: str = "tanh"
    resnet_dt: bool = False
    type_one_side: bool = False
    precision: str = "float64"  # Or "float32".
    trainable: bool = True
    seed: int | None = None
    exclude_types: tuple[tuple[int, int], ...] = ()
    set_davg_zero: bool = False

    def auto_sel(self, max_neighbors: tuple[int, ...]) -> tuple[int, ...]:
        """The ``sel`` that "auto" gives for these largest neighbour counts.

        >>> DescriptorInput().auto_sel((38, 72, 0))
        (44, 80, 4)
        """
        # A type that is nobody's neighbour keeps one block, so that the model can still see it.
        return tuple(max(4, -(-int(count * self.sel_ratio) // 4) * 4) for count in max_neighbors)


@dataclass(frozen=True)
class FittingInput:
    """``model.fitting_net``."""

    neuron: tuple[int, ...] = (120, 120, 120)
    activation_function: str = "tanh"
    resnet_dt: bool = True
    precision: str = "float64"
    trainable: bool | tuple[bool, ...] = True  # A tuple includes the output layer.
    rcond: float | None = None
    seed: int | None = None
    atom_ener: tuple[float | None, ...] = ()  # May be shorter than the type map.


@dataclass(frozen=True)
class ModelInput:
    """``model``. The data supplies a missing ``type_map`` and an automatic ``sel``."""

    type_map: tuple[str, ...] | None = None
    descriptor: DescriptorInput = field(default_factory=DescriptorInput)
    fitting: FittingInput = field(default_factory=FittingInput)
    data_stat_nbatch: int = 10
    data_stat_protect: float = 0.01

    def __post_init__(self) -> None:
        sel = self.descriptor.sel
        if sel is not None and not 0 < sum(sel) <= MAX_SLOTS:
            raise InputError(
                f"model.descriptor.sel is {list(sel)}; its sum must be from 1 to {MAX_SLOTS}"
            )
        ntypes = self.ntypes
        if ntypes is None:
            return
        if sel is not None and len(sel) != ntypes:
            raise InputError(
                f"model.descriptor.sel is {list(sel)}, but it needs one entry for each of the "
                f"{ntypes} types {list(self.type_map or ())}"
            )
        for pair in self.descriptor.exclude_types:
            if max(pair) >= ntypes:
                raise InputError(
                    f"model.descriptor.exclude_types holds {list(pair)}, "
                    f"but the types are numbered from 0 to {ntypes - 1}"
                )
        if len(self.fitting.atom_ener) > ntypes:
            raise InputError(
                f"model.fitting_net.atom_ener has {len(self.fitting.atom_ener)} entries, "
                f"but there are {ntypes} types"
            )
        if (weights := self.count_weights(ntypes)) > MAX_WEIGHTS:
            raise InputError(
                f"the neuron lists in model give {weights:,} weights for {ntypes} types, "
                f"but the limit is {MAX_WEIGHTS:,}"
            )

    def count_weights(self, ntypes: int) -> int:
        descriptor = self.descriptor
        embedding = (1, *descriptor.neuron)
        fitting = (descriptor.neuron[-1] * descriptor.axis_neuron, *self.fitting.neuron, 1)
        nets = [(embedding, ntypes if descriptor.type_one_side else ntypes**2), (fitting, ntypes)]
        return sum(count * m * n for widths, count in nets for m, n in pairwise(widths))

    @property
    def ntypes(self) -> int | None:
        """The number of types, or None if only the data can tell."""
        per_type = self.type_map or self.descriptor.sel
        return None if per_type is None else len(per_type)

    def completed(self, type_map: tuple[str, ...], max_neighbors: tuple[int, ...]) -> "ModelInput":
        """This section with the type map and the largest neighbour counts of the data applied."""
        sel = self.descriptor.sel or self.descriptor.auto_sel(max_neighbors)
        return replace(self, type_map=type_map, descriptor=replace(self.descriptor, sel=sel))

    def as_json(self) -> dict[str, Any]:
        """The section as deepmd-kit reads it, for a model file's ``model_def_script``."""
        descriptor = asdict(self.descriptor)
        ratio = descriptor.pop("sel_ratio")
        descriptor["sel"] = descriptor["sel"] or f"auto:{ratio}"
        section = {
            "type": "standard",
            "descriptor": {"type": "se_e2_a", **descriptor, "env_protection": 0.0},
            "fitting_net": {"type": "ener", **asdict(self.fitting)},
            "data_stat_nbatch": self.data_stat_nbatch,
            "data_stat_protect": self.data_stat_protect,
        }
        return _with_lists({"type_map": self.type_map, **section} if self.type_map else section)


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
    """A batch size given in atoms: "auto:32" is ``BatchRule("auto", 32)``."""

    kind: str = "auto"  # Or "max" or "filter".
    atoms: int = 32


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


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(entry) for key, entry in value.items()}
    return [_with_lists(entry) for entry in value] if isinstance(value, tuple) else value
