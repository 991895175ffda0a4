"""Every operator beside what a JAX user would write instead, with operands of any size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from jaxops import LoDTensor

# jax.nn's function where there is one.
STOCK_ACTIVATIONS = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "softplus": jax.nn.softplus,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu, approximate": jax.nn.gelu,
    "mish": jax.nn.mish,
    "elu": jax.nn.elu,
    "celu": jax.nn.celu,
    "selu": jax.nn.selu,
    "softsign": jax.nn.soft_sign,
    "tanhshrink": lambda x: x - jnp.tanh(x),
    "stanh": lambda x: 1.7159 * jnp.tanh(0.67 * x),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "hardswish": jax.nn.hard_swish,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardtanh": jax.nn.hard_tanh,
    "softshrink": lambda x: x - jnp.clip(x, -0.5, 0.5),
    "hardshrink": lambda x: jnp.where(jnp.abs(x) >= 0.5, x, 0),
    "thresholded_relu": lambda x: jnp.where(x > 1, x, 0),
}
MEAN_LENGTH, LONGEST, SLOTS = 16, 24, 32
CLASSES = 128


class Case(NamedTuple):
    """`ours` and `stock` take `operands(size)`, and are differentiated in the first."""

    name: str
    kind: str
    ours: Callable
    stock: Callable | None
    operands: Callable
    orders: tuple[int, ...] = (0, 1, 2)

    def derivative(self, function, order):
        """That of every element, or for a structured operator that of its sum of squares."""

        def total(function, squared):
            def summed(*operands):
                y = function(*operands)
                return (y * y if squared else y).sum()

            return summed

        for _ in range(order):
            function = jax.grad(total(function, self.kind == "structured"))
        return function


def _normal(*shape):
    return np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)


def _one(size):
    return (_normal(size),)


def _two(size):
    return np.abs(_normal(size)) + 1, 1000 * _normal(size)[::-1]


def _activation(row, stock):
    ours = getattr(jaxops, row.partition(",")[0])
    ours = functools.partial(ours, approximate=True) if "approximate" in row else ours
    return Case(row, "elementwise", ours, stock, _one)


def _division(name, stock):
    ours = getattr(jaxops, name)
    return Case(name, "elementwise", lambda y, x: ours(x, y), lambda y, x: stock(x, y), _two)


_ELEMENTWISE = [
    *map(_activation, STOCK_ACTIVATIONS, STOCK_ACTIVATIONS.values()),
    _activation("swish", jax.nn.swish),
    _division("mod", jnp.mod),
    _division("elementwise_mod", jnp.mod),
    _division("floor_divide", jnp.floor_divide),
    Case("tanh_grad", "elementwise", jaxops.tanh_grad, lambda y, g: g * (1 - y * y), _two),
    Case(
        "tanh_double_grad",
        "elementwise",
        lambda y, g: sum(jaxops.tanh_double_grad(y, g, g)),
        lambda y, g: -2 * y * g * g + (1 - y * y) * g,
        _two,
    ),
    Case(
        "tanh_triple_grad",
        "elementwise",
        lambda y, g: sum(jaxops.tanh_triple_grad(y, g, g, g, g)),
        lambda y, g: -2 * g * g * (g + 3 * y) + (1 - y * y) * g,
        _two,
    ),
]


def _sampler(name, ours, stock, orders=(0, 1, 2)):
    def operands(size):
        return np.linspace(0.1, 0.9, size, dtype=np.float32), jax.random.key(0)

    return Case(name, "sampler", ours, stock, operands, orders)


def _truncated(label, a, b):
    return _sampler(
        f"truncated_gaussian_random, {label}",
        lambda x, key: jaxops.truncated_gaussian_random(key, x.shape, a=a, b=b),
        lambda x, key: jax.random.truncated_normal(key, a, b, x.shape),
        orders=(0,),
    )


_SAMPLERS = [
    _sampler(
        "gaussian_random",
        lambda x, key: jaxops.gaussian_random(key, x.shape, std=x),
        lambda x, key: x * jax.random.normal(key, x.shape),
    ),
    _truncated("±2", -2.0, 2.0),
    _truncated("5 to 6", 5.0, 6.0),
    _sampler(
        "truncated_gaussian_random, a bound each",
        lambda x, key: jaxops.truncated_gaussian_random(key, x.shape, a=x),
        lambda x, key: jax.random.truncated_normal(key, x, 2.0, x.shape),
    ),
    _sampler(
        "uniform_random",
        lambda x, key: jaxops.uniform_random(key, x.shape, max=x),
        lambda x, key: jax.random.uniform(key, x.shape, maxval=x),
    ),
    _sampler(
        "bernoulli",
        lambda x, key: jaxops.bernoulli(key, x),
        lambda x, key: jax.random.bernoulli(key, x).astype(x.dtype),
    ),
    _sampler(
        "dropout",
        lambda x, key: jaxops.dropout(key, x),
        lambda x, key: jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x / 0.5, 0),
    ),
]


def _sequences(size):
    """Rows of one column, in sequences that are in turn short and long."""
    lengths = np.resize([2 * MEAN_LENGTH - LONGEST, LONGEST], size // MEAN_LENGTH)
    return _normal(size, 1), np.cumulative_sum(lengths, include_initial=True).astype(np.int32)


def _padded(size):
    offsets = _sequences(size)[1]
    return _normal(len(offsets) - 1, LONGEST, 1), offsets


def _row_each(size):
    offsets = _sequences(size)[1]
    return _normal(len(offsets) - 1, 1), offsets


def _rows(offsets):
    return MEAN_LENGTH * (len(offsets) - 1)


def _ids(offsets):
    sequences = jnp.arange(len(offsets) - 1)
    return jnp.repeat(sequences, jnp.diff(offsets), total_repeat_length=_rows(offsets))


def _segments(reduce, x, offsets):
    return reduce(x, _ids(offsets), len(offsets) - 1, indices_are_sorted=True)


def _stock_softmax(x, offsets):
    ids = _ids(offsets)
    weights = jnp.exp(x - _segments(jax.ops.segment_max, lax.stop_gradient(x), offsets)[ids])
    return weights / _segments(jax.ops.segment_sum, weights, offsets)[ids]


def _stock_reverse(x, offsets):
    return x[(offsets[:-1] + offsets[1:] - 1)[_ids(offsets)] - jnp.arange(len(x))]


def _stock_pad(x, offsets):
    rows = offsets[:-1, None] + jnp.arange(LONGEST)
    return jnp.where((rows < offsets[1:, None])[..., None], x[rows], 0)


def _stock_unpad(x, offsets):
    ids = _ids(offsets)
    return x[ids, jnp.arange(len(ids)) - offsets[ids]]


def _stock_conv(x, offsets):
    ids = jnp.pad(_ids(offsets), 1, constant_values=-1)[:, None]
    rows, size = jnp.pad(x, [(1, 1), (0, 0)]), len(x)
    return sum(
        jnp.where(ids[j : j + size] == ids[1:-1], rows[j : j + size], 0) * tap
        for j, tap in enumerate(_normal(3, 4))
    )


def _on_sequences(name, ours, stock):
    return Case(name, "structured", lambda x, lod: ours(LoDTensor(x, [lod])), stock, _sequences)


def _expand(x, offsets):
    return jaxops.sequence_expand(x, LoDTensor(jnp.zeros(_rows(offsets)), [offsets]))


_SEQUENCES = [
    *(
        _on_sequences(
            f"sequence_pool, {name}",
            functools.partial(jaxops.sequence_pool, pool_type=name),
            functools.partial(_segments, getattr(jax.ops, f"segment_{name}")),
        )
        for name in ("sum", "max")
    ),
    _on_sequences("sequence_softmax", lambda x: jaxops.sequence_softmax(x).data, _stock_softmax),
    _on_sequences("sequence_reverse", lambda x: jaxops.sequence_reverse(x).data, _stock_reverse),
    _on_sequences(
        "sequence_conv", lambda x: jaxops.sequence_conv(x, _normal(3, 4)).data, _stock_conv
    ),
    _on_sequences("sequence_pad", lambda x: jaxops.sequence_pad(x, 0, LONGEST)[0], _stock_pad),
    Case(
        "sequence_unpad",
        "structured",
        lambda x, lod: jaxops.sequence_unpad(x, jnp.diff(lod), rows=_rows(lod)).data,
        _stock_unpad,
        _padded,
    ),
    Case("sequence_expand", "structured", _expand, lambda x, lod: x[_ids(lod)], _row_each),
    Case(
        "sequence_mask",
        "structured",
        lambda x, lod: jaxops.sequence_mask(jnp.diff(lod), LONGEST, np.float32),
        lambda x, lod: (jnp.arange(LONGEST) < jnp.diff(lod)[:, None]).astype(np.float32),
        _sequences,
        orders=(0,),
    ),
    Case(
        "lod_reset",
        "structured",
        lambda x, lod: jaxops.lod_reset(x, lod).data,
        lambda x, lod: x,
        _sequences,
    ),
    Case("has_data", "structured", jaxops.has_data, lambda x: jnp.array([x.size > 0]), _one, (0,)),
    Case("is_empty", "structured", jaxops.is_empty, lambda x: jnp.array(x.size == 0), _one, (0,)),
]


def _atoms(size):
    """Frames of a rattled cubic lattice, which has 18 neighbours within the cutoff."""
    frames = max(1, size // (64 * SLOTS * 4))
    coord = 2 * np.array(list(np.ndindex(4, 4, 4)), np.float32) + _normal(frames, 64, 3) / 50
    return (
        coord,
        np.zeros((frames, 64), np.int32),
        np.tile(8 * np.eye(3, dtype="f"), (frames, 1, 1)),
    )


def _environment(coord, atype, box):
    davg, dstd = jnp.zeros((1, SLOTS, 4)), jnp.ones((1, SLOTS, 4))
    settings = {"rcut": 3.1, "rcut_smth": 1.0, "sel": (SLOTS,)}
    return jaxops.prod_env_mat_a(coord, atype, box, davg, dstd, **settings)[0]


def _slots(size):
    shape = 1, max(2, size // (SLOTS * 4)), SLOTS
    nlist = np.random.default_rng(0).integers(shape[1], size=shape, dtype=np.int32)
    return _normal(*shape, 4), _normal(*shape, 4, 3), _normal(*shape, 3), nlist


def _onto_neighbors(pairs, nlist):
    return jnp.zeros_like(pairs[0, :, 0]).at[nlist[0]].add(pairs[0])[None]


def _stock_force(net_deriv, in_deriv, rij, nlist):
    pairs = (net_deriv[..., None] * in_deriv).sum(-2)
    return _onto_neighbors(pairs, nlist) - pairs.sum(2)


def _stock_virial(net_deriv, in_deriv, rij, nlist):
    pairs = (net_deriv[..., None] * in_deriv).sum(-2)
    return _onto_neighbors(pairs[..., None] * rij[..., None, :], nlist)


_ENVIRONMENT = [
    Case("prod_env_mat_a", "structured", _environment, None, _atoms),
    Case(
        "prod_force_se_a",
        "structured",
        lambda net, deriv, rij, nlist: jaxops.prod_force_se_a(net, deriv, nlist),
        _stock_force,
        _slots,
    ),
    Case(
        "prod_virial_se_a",
        "structured",
        lambda *operands: jaxops.prod_virial_se_a(*operands)[1],
        _stock_virial,
        _slots,
    ),
]


def _with_chances(size):
    return _normal(size), np.linspace(0, 1, size, dtype=np.float32)


def _normalisations(length, suffix=""):
    def matrix(size):
        return (_normal(max(1, size // length), length),)

    def labelled(size):
        (x,) = matrix(size)
        return x, np.arange(len(x), dtype=np.int32) % length

    def with_chances(size):
        (x,) = matrix(size)
        return x, np.full_like(x, 1 / length)

    def along_rows(name, stock, **keywords):
        ours = functools.partial(getattr(jaxops, name), **keywords)
        return Case(name + suffix, "structured", ours, functools.partial(stock, axis=-1), matrix)

    return [
        along_rows("softmax", jax.nn.softmax),
        along_rows("log_softmax", jax.nn.log_softmax),
        along_rows("logsumexp", jax.nn.logsumexp, axis=-1),
        along_rows("layer_norm", jax.nn.standardize, normalized_shape=length),
        along_rows("norm", jnp.linalg.norm, axis=-1),
        Case(
            f"cross_entropy{suffix}",
            "structured",
            jaxops.cross_entropy,
            lambda x, label: -jnp.take_along_axis(jax.nn.log_softmax(x), label[:, None], 1).mean(),
            labelled,
        ),
        Case(
            f"cross_entropy, soft{suffix}",
            "structured",
            functools.partial(jaxops.cross_entropy, soft_label=True),
            lambda x, label: -(label * jax.nn.log_softmax(x)).sum(1).mean(),
            with_chances,
        ),
    ]


# Short rows have rules of their own.
NORMALISATIONS = [*_normalisations(CLASSES), *_normalisations(10, ", rows of 10")]
_LOSSES = [
    Case("logaddexp", "elementwise", jaxops.logaddexp, jnp.logaddexp, _with_chances),
    Case(
        "binary_cross_entropy_with_logits",
        "elementwise",
        functools.partial(jaxops.binary_cross_entropy_with_logits, reduction="none"),
        lambda x, t: -t * jax.nn.log_sigmoid(x) - (1 - t) * jax.nn.log_sigmoid(-x),
        _with_chances,
    ),
]

CASES = [*_ELEMENTWISE, *NORMALISATIONS, *_LOSSES, *_SAMPLERS, *_SEQUENCES, *_ENVIRONMENT]
