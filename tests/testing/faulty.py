"""Raw primitives, right in every rule but those that a test replaces."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def product(*, platform=None, wrapper=None, **faults):
    """x·y. A replaced rule gets the primitive first; ``None`` leaves it unregistered."""
    primitive = Primitive("product")
    rules = {
        "formula": lambda p, x, y: x * y,
        "impl": lambda p, x, y: jnp.multiply(x, y),
        "abstract_eval": _abstract_eval,
        "jvp": jvp_with(lambda p, dx, x, y: p.bind(dx, y)),
        "transpose": _transpose,
        "batch": _batch,
        "jet": lambda p, primals, series: jet.jet(jnp.multiply, primals, series, False),
        **faults,
    }
    rules = {name: functools.partial(rule, primitive) for name, rule in rules.items() if rule}
    primitive.def_impl(rules["impl"])
    primitive.def_abstract_eval(rules["abstract_eval"])
    lowering = mlir.lower_fun(rules["formula"], multiple_results=False)
    mlir.register_lowering(primitive, lowering, platform=platform)
    tables = {
        "jvp": ad.primitive_jvps,
        "transpose": ad.primitive_transposes,
        "batch": batching.fancy_primitive_batchers,
        "jet": jet.jet_rules,
    }
    for name in rules.keys() & tables.keys():
        tables[name][primitive] = rules[name]

    def product(x, y):
        return (wrapper or aligned)(primitive, x, y)

    return product


def aligned(primitive, x, y):
    """Arithmetic brings the operands to one dtype, shape, sharding and set of varying axes."""
    zero = lax.stop_gradient(jnp.add(x, y)) * 0
    return primitive.bind(x + zero, y + zero)


def jvp_with(first_term):
    def rule(primitive, primals, tangents):
        (x, y), (dx, dy) = primals, tangents
        terms = [] if type(dx) is ad.Zero else [first_term(primitive, dx, x, y)]
        terms += [] if type(dy) is ad.Zero else [primitive.bind(x, dy)]
        return primitive.bind(x, y), functools.reduce(jnp.add, terms)

    return rule


def _abstract_eval(primitive, x, y):
    like = y if x.sharding.mesh.empty else x
    return like.update(weak_type=x.weak_type and y.weak_type)


def _transpose(primitive, cotangent, x, y):
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(x):
        return primitive.bind(cotangent, y), None
    return None, primitive.bind(x, cotangent)


def _batch(primitive, axis, operands, dims):
    if all(dim is None for dim in dims):
        return primitive.bind(*operands), None
    moved = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return primitive.bind(*moved), 0


def uniform(key, shape, mean, dtype=jnp.float32):
    """A right sampler, for faulty ones to wrap."""
    return jax.random.uniform(key, shape, dtype) + jnp.asarray(mean).astype(dtype)
