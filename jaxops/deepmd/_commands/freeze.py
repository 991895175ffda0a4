"""``jaxops-dp freeze``: turn a checkpoint into a model."""

from argparse import Namespace

from jaxops.deepmd._commands.messages import log
from jaxops.deepmd._model_file import write_model
from jaxops.deepmd._training.checkpoint import read_checkpoint
from jaxops.deepmd._training.outputs import check_distinct


def run(options: Namespace) -> int:
    check_distinct({"--checkpoint": options.checkpoint, "--output": options.output})
    checkpoint = read_checkpoint(options.checkpoint)
    write_model(checkpoint.model, options.output)
    log.info("wrote %s from step %d", options.output, checkpoint.step)
    return 0
