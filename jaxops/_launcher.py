"""The entry point of ``jaxops-dp``, which is installed even where its extra is not."""

import signal
import sys
from collections.abc import Sequence

_EXTRA_MODULES = {
    *("optax", "h5py", "yaml", "ase", "tqdm", "matplotlib", "platformdirs"),
    *("pydantic", "filelock", "dpdata", "tensorboard"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run ``jaxops-dp`` and return its exit status."""
    try:
        from jaxops.deepmd._cli import run
        from jaxops.deepmd._runtime.settings import keep_freed_memory

        if arguments is None:  # The process is the command's own.
            keep_freed_memory()
        return run(arguments)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_MODULES:
            raise
        print(
            f"jaxops-dp: error: the module {package!r} is missing. Install the DeePMD extra with "
            '`pip install ".[deepmd]"` in a checkout of jaxops.',
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("jaxops-dp: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
