"""prod_force_se_a and prod_virial_se_a on a bad neighbour list or mismatched shapes."""

import numpy as np
import pytest

from jaxops import prod_force_se_a, prod_virial_se_a
from tests.compiling import quick_jit

GOOD = {
    "net_deriv": np.ones((2, 3, 5, 4)),
    "in_deriv": np.ones((2, 3, 5, 4, 3)),
    "rij": np.ones((2, 3, 5, 3)),
    "nlist": np.arange(30).reshape(2, 3, 5) % 4 - 1,
}


def force(net_deriv, in_deriv, rij, nlist):
    return (prod_force_se_a(net_deriv, in_deriv, nlist),)


both = pytest.mark.parametrize("op", [force, prod_virial_se_a])


@both
@pytest.mark.parametrize("atom", [3, -2, 2**32])
def test_an_atom_out_of_range(op, atom, x64):
    nlist = GOOD["nlist"].copy()
    nlist[1, 2, 4] = atom
    with pytest.raises(ValueError, match=rf"from -1 to 2, but nlist\[1, 2, 4\] is {atom}"):
        op(**GOOD | {"nlist": nlist})
    for result in map(np.asarray, quick_jit(op)(**GOOD | {"nlist": nlist})):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


@both
@pytest.mark.parametrize("name", ["net_deriv", "in_deriv", "nlist"])
def test_deepmd_kits_flat_shapes_are_refused(op, name):
    with pytest.raises(ValueError, match=rf"^prod_\w+_se_a: {name} must have shape \(F, N, K"):
        op(**GOOD | {name: GOOD[name].reshape(2, -1)})


def test_rij_with_other_slots_is_refused():
    with pytest.raises(ValueError, match=r"rij .* F=2, N=3, K=5, got \(2, 3, 1, 3\)"):
        prod_virial_se_a(**GOOD | {"rij": GOOD["rij"][:, :, :1]})
