"""A model by hand as the application holds it, for the tests of its inner parts."""

import tempfile
from pathlib import Path

from jaxops.deepmd._files.containers import read_model
from tests.deepmd.model_by_hand import write_model


def opened(model):
    with tempfile.TemporaryDirectory() as folder:
        write_model(model, path := Path(folder, "model.dp"))
        return read_model(path)
