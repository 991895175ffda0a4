"""``jaxops-dp freeze``: turn a checkpoint into a model."""

from argparse import Namespace

from jaxops.deepmd._backups import Backup
from jaxops.deepmd._commands.messages import log
from jaxops.deepmd._model_files.containers import check_model_path, write_model
from jaxops.deepmd._outputs import check_distinct
from jaxops.deepmd._training.checkpoint import checkpoint_file, read_checkpoint


def run(options: Namespace) -> int:
    check_distinct(
        {"--checkpoint": checkpoint_file(options.checkpoint), "--output": options.output}
    )
    checkpoint = read_checkpoint(options.checkpoint)
    check_model_path(options.output)
    Backup().keep(options.output)
    write_model(checkpoint.model, options.output)
    log.info("wrote %s from step %d", options.output, checkpoint.step)
    return 0
