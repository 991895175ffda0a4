"""The checks of `check_op` that one device can run, for `make test-device`.

`make test` runs all of them on the CPU, and so leaves this file out.
"""

import pytest

from tests.primitives.test_every_primitive import RECORDS

CHECKS = ["values", "vmap", "grad"]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_jit_vmap_and_two_derivatives(record):
    record.check(only=CHECKS, order=2)
