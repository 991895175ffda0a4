"""Long sums, in values and in derivatives, are as accurate as pairwise summation.

Equal terms are the hard case: added one after another, their rounding errors all lean one way.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops import LoDTensor
from jaxops.primitives.kernels import summation
from tests.compiling import quick_jit

N = 10**6
TENTH = np.float32(0.1)
MIXES = {
    "one sequence": [N],
    "among empty ones": [0] * N + [N],
    "among short ones": [1] * 99_999 + [N - 100_002, 3],
}


def seq(x, lengths):
    return LoDTensor.from_lengths(x, [np.asarray(lengths)])


def assert_sums(got, counts, term=TENTH, rtol=1e-6):
    expected = np.broadcast_to(np.multiply(counts, float(term)), got.shape)
    np.testing.assert_allclose(np.asarray(got, np.float64), expected, rtol=rtol)


@pytest.mark.parametrize("lengths", MIXES.values(), ids=MIXES)
def test_pooling_and_expanding(lengths):
    x, counts = seq(np.full((N, 1), TENTH), lengths), np.array(lengths)[:, None]

    @jax.jit
    def sums(x):
        gradient = jax.grad(lambda rows: (0.1 * jaxops.sequence_expand(rows, x)).sum())
        pooled = [jaxops.sequence_pool(x, kind) for kind in ("sum", "average", "sqrt")]
        return *pooled, gradient(jnp.ones(counts.shape))

    for got, power in zip(sums(x), (1, 0, 0.5, 1), strict=True):
        assert_sums(got, np.where(counts > 0, counts**power, 0))


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("complex64", 1e-6), ("f8", 2e-15)])
def test_other_dtypes(dtype, rtol, x64):
    x = np.full(N, 0.1, dtype)
    assert_sums(jaxops.sequence_pool(seq(x, [N]), "average").real, 1, x[0].real, rtol)


def test_a_size_unknown_while_compiling():
    (rows,) = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows,), np.float32), jax.ShapeDtypeStruct((2,), np.int32)
    pool = jax.jit(lambda x, offsets: jaxops.sequence_pool(LoDTensor(x, [offsets]), "sum"))
    exported = jax.export.export(pool)(*types)
    assert_sums(exported.call(np.full(N, TENTH), np.int32([0, N])), N)


@pytest.mark.parametrize(("lengths", "copies"), [([1], [N]), ([2, 5, 0, 3], [7, 0, 4, N // 4])])
def test_the_gradient_of_expanded_sequences(lengths, copies):
    x, y = seq(np.ones((sum(lengths), 1)), lengths), seq(np.zeros(sum(copies)), copies)
    gradient = jax.grad(
        lambda rows: (0.1 * jaxops.sequence_expand(x.with_data(rows), y).data).sum()
    )
    assert_sums(jax.jit(gradient)(x.data), np.repeat(copies, lengths)[:, None])


def test_softmax_and_two_derivatives():
    scores = np.resize(np.float32([0.0, 0.3, 1.1]), N)
    v = np.resize(np.float32([1.0, 4.0, -2.0]), N)

    @jax.jit
    def derivatives(x, v):
        def softmax(rows):
            return jaxops.sequence_softmax(x.with_data(rows)).data

        gradient = jax.grad(lambda rows: (softmax(rows) * v).sum())
        return softmax(x.data), *jax.jvp(gradient, (x.data,), (v,))

    got = derivatives(seq(scores, [N]), v)
    y = np.exp(scores.astype(np.float64))
    y /= y.sum()
    centred = v - y @ v
    assert abs(np.asarray(got[0], np.float64).sum() - 1) < 1e-6
    for have, want in zip(got, (y, y * centred, y * (centred**2 - y @ centred**2)), strict=True):
        np.testing.assert_allclose(have, want, rtol=2e-6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_gradient_of_a_pad_value(dtype):
    x, term = seq(np.ones((1, 1), dtype), [1] + [0] * N), dtype(0.1)

    def total(pad, x):
        filled = jaxops.sequence_pool(x, "sum", pad) + jaxops.sequence_pad(x, pad, 1)[0][:, 0]
        return (filled * term).sum()

    assert_sums(jax.jit(jax.grad(total))(np.float32(1), x), 2 * N, term)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_the_gradient_of_an_operand_that_was_broadcast(shape):
    def total(y, x, weights):
        return (jaxops.mod(x, y) * weights).sum()

    arrays = np.ones(shape, np.float32), np.full((N, 1), np.float32(1.5)), np.full((N, 1), TENTH)
    assert_sums(jax.jit(jax.grad(total))(*arrays), -N)


def test_an_atom_that_is_everyones_neighbour():
    atoms, slots = 2000, 50
    in_deriv = np.zeros((1, atoms, slots, 4, 3), np.float32)
    in_deriv[:, 1:, :, 0] = TENTH
    net_deriv, rij = (np.ones((1, atoms, slots, n), np.float32) for n in (4, 3))
    nlist, pairs = np.zeros((1, atoms, slots), np.int32), (atoms - 1) * slots
    assert_sums(jaxops.prod_force_se_a(net_deriv, in_deriv, nlist)[0, 0], pairs)
    virial, atom_virial = jaxops.prod_virial_se_a(net_deriv, in_deriv, rij, nlist)
    assert_sums(jnp.stack([virial[0], atom_virial[0, 0]]), pairs)


def test_the_gradients_of_the_environment_matrix():
    """Every atom is the same, and has only its own images along x as neighbours."""
    atoms = 2048
    coord = np.zeros((1, atoms, 3), np.float32)
    coord[0, :, 1:] = 2 * np.stack(np.divmod(np.arange(atoms), 128), axis=1)
    box, ones = np.diag(np.float32([1, 32, 256]))[None], np.ones((1, 2, 4), np.float32)

    def total(box, davg, dstd, coord, weights):
        atype = np.zeros((1, atoms), np.int32)
        settings = {"rcut": 1.5, "rcut_smth": 1.25, "sel": [2]}
        return (jaxops.prod_env_mat_a(coord, atype, box, davg, dstd, **settings)[0] * weights).sum()

    weights = np.tile(np.float32([TENTH, 0, 0, 0]), (1, atoms, 2, 1))
    by_box, by_davg, by_dstd = jax.jit(jax.grad(total, (0, 1, 2)))(
        box, 0 * ones, ones, coord, weights
    )
    assert_sums(by_box[0, 0, 0], -2 * atoms)  # The first column is 1 / r, and r is box[0, 0].
    assert_sums(jnp.stack([by_davg[..., 0], by_dstd[..., 0]]), -atoms)


def test_the_formula_for_devices_without_float64():
    index = np.random.default_rng(0).integers(0, 3, N // 4, np.int32)
    got = jax.jit(summation.add_unsorted)(jnp.zeros(3), index, np.full(index.size, TENTH))
    assert_sums(got, np.bincount(index))


_add_sorted = quick_jit(summation.add_sorted)


@pytest.mark.parametrize("rows", [8, 9, 300])
@given(cuts=st.lists(st.floats(0, 1), max_size=6), poisoned=st.floats(0, 1, exclude_max=True))
def test_each_term_reaches_its_own_total_alone(rows, cuts, poisoned):
    index = np.searchsorted(np.sort(cuts) * rows, np.arange(rows)).astype(np.int32) - 1
    terms = np.random.default_rng(rows).integers(-999, 999, (rows, 2)).astype(np.float32)
    terms[int(poisoned * rows), 0] = np.nan
    expected = [1 + terms[index == i].sum(0) for i in range(4)]
    np.testing.assert_array_equal(_add_sorted(jnp.ones((4, 2)), index, terms), expected)
