"""Names, parameters and errors of the activations."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.calculus import nested_grad
from tests.primitives.activations.cases import ACTIVATIONS, SMOOTH_DEFAULTS

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_is_one_primitive_of_its_own_name_that_keeps_a_lod(name):
    tensor = LoDTensor(np.ones((3, 1), np.float32), [[0, 1, 3]])
    jaxpr, result = jax.make_jaxpr(getattr(jaxops, name), return_shape=True)(tensor)
    assert [equation.primitive.name for equation in jaxpr.eqns] == [name]
    assert jax.tree.structure(result) == jax.tree.structure(tensor)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_complex_input_is_refused(name):
    with pytest.raises(TypeError, match=f"{name}: x must be real, got dtype complex64"):
        getattr(jaxops, name)(1j)


@pytest.mark.parametrize(
    ("name", "params", "error", "message"),
    [
        ("celu", {"alpha": 0}, ValueError, "alpha must not be zero, got 0.0"),
        ("selu", {"scale": 1}, ValueError, "scale must be greater than 1, got 1.0"),
        ("selu", {"alpha": -0.5}, ValueError, "alpha must not be negative, got -0.5"),
        ("softshrink", {"threshold": -1}, ValueError, "threshold must not be negative, got -1.0"),
        ("softplus", {"beta": 0}, ValueError, "beta must not be zero, got 0.0"),
        ("softplus", {"threshold": math.nan}, ValueError, "threshold must not be NaN, got nan"),
        ("hardtanh", {"min": 2}, ValueError, "min must not exceed max, got min=2.0 and max=1.0"),
        ("elu", {"alpha": math.inf}, ValueError, "alpha must be finite, got inf"),
        ("elu", {"alpha": "1"}, TypeError, "alpha must be a real number, got '1'"),
        ("stanh", {"scale_a": 1j}, TypeError, "scale_a must be a real number, got 1j"),
        ("hardsigmoid", {"slope": np.ones(2)}, TypeError, "slope must be a real number, got array"),
        ("leaky_relu", {"negative_slope": True}, TypeError, "negative_slope must be a real number"),
        ("gelu", {"approximate": "erf"}, ValueError, "approximate must be a static True, False"),
        ("gelu", {"approximate": None}, TypeError, "approximate must be a static True, False"),
    ],
)
def test_bad_parameters_are_named(name, params, error, message):
    with pytest.raises(error, match=re.escape(f"{name}: {message}")):
        getattr(jaxops, name)(1.0, **params)


def test_a_traced_parameter_gets_advice():
    with pytest.raises(TypeError, match=r"elu: alpha must be a concrete number.*static argument"):
        jax.jit(jaxops.elu)(1.0, 0.5)


def test_any_concrete_scalar_is_a_parameter_and_leaves_the_dtype_alone():
    for slope in (2, np.float64(2), np.array(2), jnp.bfloat16(2)):
        result = jaxops.leaky_relu(np.float16(-3), slope)
        assert (result, result.dtype) == (-6, np.float16)


def test_gelu_takes_its_form_by_name():
    for word, flag in [("none", False), ("tanh", True)]:
        assert jaxops.gelu(-3.0, word) == jaxops.gelu(-3.0, flag)
    assert jaxops.gelu(-3.0) == jaxops.gelu(-3.0, False) != jaxops.gelu(-3.0, True)


@pytest.mark.parametrize(("name", "params"), SMOOTH_DEFAULTS)
def test_the_value_and_the_curvature_each_compile_to_one_loop(name, params):
    for order in (0, 2):
        function = jax.vmap(nested_grad(lambda x: getattr(jaxops, name)(x, **params), order))
        compiled = jax.jit(function).lower(jax.ShapeDtypeStruct((4096,), np.float32)).compile()
        entry = compiled.as_text().partition("ENTRY")[2]
        assert len(re.findall(r"= \w+\[4096\]\S* (?!parameter)", entry)) == 1
