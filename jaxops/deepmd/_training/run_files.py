"""The files that a training writes: checked, and claimed for it alone, before any work."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxops.deepmd._config import TrainingInput
from jaxops.deepmd._data.folders import split_location
from jaxops.deepmd._files.containers import check_model_path
from jaxops.deepmd._runtime.outputs import check_distinct, check_writable
from jaxops.deepmd._training.locks import exclusive


def _output_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """The files that a job writes, by the option or key that names each."""
    paths = {"--output": output, "training.save_ckpt": Path(config.training.save_ckpt)}
    if config.training.disp_training:
        paths["training.disp_file"] = Path(config.training.disp_file)
    return paths


def named_paths(config: TrainingInput, output: Path) -> dict[str, Path]:
    """Those, and the ``stat_file``, which may be a folder and may be shared among runs."""
    stat_file = config.training.stat_file
    shared = {"training.stat_file": Path(stat_file)} if stat_file else {}
    return _output_paths(config, output) | shared


def _prepare_outputs(config: TrainingInput, output: Path) -> None:
    check_model_path(output)
    outputs, named = _output_paths(config, output), named_paths(config, output)
    check_distinct(named)
    for section in filter(None, (config.training_data, config.validation_data)):
        for location in section.systems:
            if (file := split_location(location)[0]).is_file():
                check_distinct({"the data": file, **named})
    outputs["training.save_ckpt"].parent.mkdir(parents=True, exist_ok=True)
    for path in outputs.values():
        check_writable(path)


@contextlib.contextmanager
def claimed_outputs(config: TrainingInput, output: Path) -> Iterator[None]:
    """Keep any other training from the files that this one writes."""
    _prepare_outputs(config, output)
    with contextlib.ExitStack() as locks:
        for role, path in _output_paths(config, output).items():
            if path.exists() and not path.is_file():  # Many runs may write to /dev/null.
                continue
            # A checkpoint replaces a link, whereas the other files are written through one.
            target = path if role == "training.save_ckpt" else path.resolve()
            refusal = (
                f"another training is running and writes {path} ({role}); stop it, or train in "
                "another folder"
            )
            locks.enter_context(exclusive(target, refusal))
        yield
