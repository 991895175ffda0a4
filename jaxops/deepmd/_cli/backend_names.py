"""``jaxops-dp --jax``: jaxops's files under the names that deepmd-kit's JAX back end gives its own.

DP-GEN passes this flag, and then fetches files by those names without opening them.
"""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from jaxops.deepmd._cli.arguments import DEFAULT_MODEL
from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._files.checkpoint import checkpoint_file
from jaxops.deepmd._files.containers import BORROWED_SUFFIX, MODEL_SUFFIXES
from jaxops.deepmd._runtime.outputs import write_text

_CHECKPOINT_SUFFIX = ".jax"
POINTER = Path("checkpoint")  # It holds the name of the newest checkpoint.


def frozen_name(options: Namespace) -> Path:
    return Path(f"frozen_model{BORROWED_SUFFIX}") if options.jax else DEFAULT_MODEL


def model_suffixes(options: Namespace) -> tuple[str, ...]:
    return (*MODEL_SUFFIXES, BORROWED_SUFFIX) if options.jax else MODEL_SUFFIXES


def found_checkpoint(options: Namespace, given: Path) -> Path:
    """With the flag, ``model.ckpt`` stands for ``model.ckpt.jax`` if there is one."""
    if not options.jax:
        return given
    suffixed = Path(f"{checkpoint_file(given)}{_CHECKPOINT_SUFFIX}")
    return suffixed if suffixed.is_file() else given


def with_checkpoint_name(options: Namespace, config: TrainingInput) -> TrainingInput:
    name = config.training.save_ckpt
    if options.jax and not name.endswith(_CHECKPOINT_SUFFIX):
        name += _CHECKPOINT_SUFFIX
    return replace(config, training=replace(config.training, save_ckpt=name))


def write_pointer(config: TrainingInput) -> None:
    write_text(POINTER, f"{config.training.save_ckpt}\n", append=False)
