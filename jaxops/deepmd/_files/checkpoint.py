"""Checkpoints: everything that a run needs in order to go on exactly as it would have."""

import functools
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from jaxops.deepmd._errors import InputError
from jaxops.deepmd._files import migrations
from jaxops.deepmd._files.containers import check_format, check_trailer, with_trailer
from jaxops.deepmd._models.model import Architecture, Model
from jaxops.deepmd._models.network import Params
from jaxops.deepmd._runtime.outputs import write_atomically

FORMAT_KEY = "jaxops_checkpoint"
FORMAT_VERSION = 4
_MOMENTS = "first_moment", "second_moment"
_dataset_name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run before its step number `step`. The batches and the rates follow from that number."""

    step: int
    model: Model
    first_moment: Params
    second_moment: Params
    edges: np.ndarray | None  # Of the embedding table; None for the direct embedding.
    settings: dict[str, Any]  # Those that decide the weights, to tell a restart what changed.
    kept_steps: tuple[int, ...] = ()  # The numbered checkpoints that this run may delete.


def save_checkpoint(checkpoint: Checkpoint, path: Path, keep: int) -> tuple[int, ...]:
    """Write `path` and a copy named by the step. Return the steps of the copies that stay."""
    steps = tuple(sorted({*checkpoint.kept_steps, checkpoint.step} - {0}))
    kept = steps[-keep:]
    content = _as_hdf5(replace(checkpoint, kept_steps=kept))
    for file in [_numbered(path, checkpoint.step), path] if checkpoint.step else [path]:
        # A link leads to the checkpoint that the run began from, which may be another run's.
        write_atomically(file, content, through_link=False)
    for step in set(steps) - set(kept):
        _numbered(path, step).unlink(missing_ok=True)
    return kept


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write the one file, outside a run."""
    write_atomically(path, _as_hdf5(checkpoint), through_link=False)


def numbered_checkpoints(path: Path) -> dict[Path, int]:
    """The copies of the checkpoint `path` on disk, with the steps that name them, in order."""
    named = ((other, *other.name.rpartition("-")[::2]) for other in path.parent.iterdir())
    found = [(int(n), x) for x, name, n in named if name == path.name and n.isdecimal()]
    return {other: step for step, other in sorted(found) if other.is_file()}


def checkpoint_file(path: Path) -> Path:
    """A folder stands for the ``model.ckpt`` in it."""
    return path / "model.ckpt" if path.is_dir() else path


def is_checkpoint(path: Path) -> bool:
    try:
        check_trailer(content := path.read_bytes())
        with h5py.File(io.BytesIO(content)) as file:
            return FORMAT_KEY in file.attrs
    except (OSError, KeyError, RuntimeError, ValueError):
        return False


def read_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint in a file, or in the ``model.ckpt`` of a folder."""
    path = checkpoint_file(path)
    if not path.exists() or (path.suffix == ".pt" and not is_checkpoint(path)):
        remedy = "For deepmd-kit's, use `convert` or `train --init-model`"
        raise InputError(f"there is no checkpoint {path} of jaxops-dp. {remedy}")
    content = path.read_bytes()
    try:
        has_checksum = check_trailer(content)
        with h5py.File(io.BytesIO(content)) as file:
            if (version := file.attrs.get(FORMAT_KEY)) is None:
                raise InputError(f"{path} is not a checkpoint. For a model, use --init-model")
            check_format(path, version, FORMAT_VERSION)
            if version > 1 and not has_checksum:
                raise ValueError("its checksum is missing")
            return _from_hdf5(file, version)
    except InputError:
        raise
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, cut short or not a checkpoint of jaxops-dp: {error}. "
            "Earlier checkpoints have their step at the end of their name"
        ) from error


def _numbered(path: Path, step: int) -> Path:
    return path.with_name(f"{path.name}-{step}")


def _as_hdf5(checkpoint: Checkpoint) -> bytes:
    model = checkpoint.model
    description = {name: getattr(checkpoint, name) for name in ("step", "settings", "kept_steps")}
    description["model"] = model.architecture.as_json(stored=True)
    description["min_nbor_dist"] = model.min_nbor_dist
    arrays = {name: getattr(checkpoint, name) for name in (*_MOMENTS, "edges")}
    arrays |= {"params": model.params, "statistics": model.statistics}
    arrays["json"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        file.attrs[FORMAT_KEY] = FORMAT_VERSION
        for path, array in jax.tree.leaves_with_path(arrays):
            file.create_dataset(_dataset_name(path), data=array)
    return with_trailer(buffer.getvalue())


def _from_hdf5(file: h5py.File, version: int) -> Checkpoint:
    description = migrations.description(json.loads(file["json"][()].tobytes()), version)
    architecture = Architecture.read(description["model"], stored=True)
    flags = architecture.trainable()

    def like_params(group: str) -> Params:
        return jax.tree.map_with_path(lambda path, _: file[group][_dataset_name(path)][()], flags)

    statistics = {name: array[()] for name, array in file["statistics"].items()}
    script, distance = architecture.as_json(), description["min_nbor_dist"]
    model = Model(architecture, like_params("params"), statistics, script, distance)
    step, settings, kept = (description[name] for name in ("step", "settings", "kept_steps"))
    first, second = map(like_params, _MOMENTS)
    edges = file["edges"][()] if "edges" in file else None
    model = migrations.model(model, version)
    return Checkpoint(step, model, first, second, edges, settings, tuple(kept))
