"""``jaxops-dp compress``: copy a model, for scripts that expect deepmd-kit's step of this name."""

from argparse import Namespace
from pathlib import Path

from jaxops.deepmd._cli.backend_names import frozen_name, model_suffixes
from jaxops.deepmd._cli.messages import log
from jaxops.deepmd._files.containers import check_model_path, read_model, write_model
from jaxops.deepmd._runtime.outputs import Backup, check_distinct


def paths(options: Namespace) -> tuple[Path, Path]:
    frozen = frozen_name(options)
    return options.model or frozen, options.output or frozen.with_stem(f"{frozen.stem}_compressed")


def run(options: Namespace) -> int:
    source, output = paths(options)
    check_distinct({"--input": source, "--output": output})
    model = read_model(source)
    check_model_path(output, model_suffixes(options))
    Backup().keep(output)
    write_model(model, output, model_suffixes(options))
    log.info("copied %s to %s: jaxops tabulates every model as it loads it", source, output)
    return 0
