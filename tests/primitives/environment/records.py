"""The environment operators' entries in the generic tests."""

from functools import partial

from jaxops import prod_env_mat_a, prod_force_se_a, prod_virial_se_a
from tests.primitives.environment import plain
from tests.primitives.record import Record

coord, atype, box, davg, dstd = plain.environment_operands()
net_deriv, in_deriv, rij, nlist = plain.product_operands()

# Higher orders are in test_derivatives.py, and float64 is in test_references.py.
DTYPES = ["float32", "float16"]

RECORDS = [
    Record(
        "prod_env_mat_a",
        partial(prod_env_mat_a, **plain.SETTINGS),
        plain.environment_near(coord, atype, box),
        coord,
        atype,
        box,
        davg,
        dstd,
        kind="structured",
        dtypes=DTYPES,
        order=2,
    ),
    Record(
        "prod_force_se_a",
        prod_force_se_a,
        plain.force,
        net_deriv,
        in_deriv,
        nlist,
        kind="structured",
        linear=[0, 1],
        dtypes=DTYPES,
        order=2,
    ),
    Record(
        "prod_virial_se_a",
        prod_virial_se_a,
        plain.virial,
        net_deriv,
        in_deriv,
        rij,
        nlist,
        kind="structured",
        linear=[0, 1, 2],
        dtypes=DTYPES,
        order=2,
    ),
]
