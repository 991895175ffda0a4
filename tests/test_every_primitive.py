"""Every operator in the library has a record, and every record passes `check_op`."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECORDS = [
    record
    for path in sorted(ROOT.glob("tests/primitives/**/records*.py"))
    for record in importlib.import_module(
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
    ).RECORDS
]


@pytest.mark.filterwarnings("error:check_op")
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_operator_survives_every_check(record):
    record.check()
