"""``jaxops-dp freeze``: turn a checkpoint into a model."""

from argparse import Namespace
from pathlib import Path

from jaxops.deepmd._cli.arguments import DEFAULT_MODEL
from jaxops.deepmd._cli.backend_names import found_checkpoint, frozen_name, model_suffixes
from jaxops.deepmd._cli.messages import log
from jaxops.deepmd._files.checkpoint import checkpoint_file, read_checkpoint
from jaxops.deepmd._files.containers import check_model_path, write_model
from jaxops.deepmd._runtime.outputs import Backup, check_distinct


def paths(options: Namespace) -> tuple[Path, Path]:
    source = checkpoint_file(found_checkpoint(options, options.checkpoint))
    return source, frozen_name(options) if options.output is DEFAULT_MODEL else options.output


def run(options: Namespace) -> int:
    source, output = paths(options)
    check_distinct({"--checkpoint": source, "--output": output})
    checkpoint = read_checkpoint(source)
    check_model_path(output, model_suffixes(options))
    Backup().keep(output)
    write_model(checkpoint.model, output, model_suffixes(options))
    log.info("wrote %s from step %d", output, checkpoint.step)
    return 0
