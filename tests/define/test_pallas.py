"""Elementwise operators inside Pallas kernels."""

import importlib
import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxops
from benchmarks.catalog import CASES
from tests.compiling import quick_jit

ELEMENTWISE = [case for case in CASES if case.kind == "elementwise"]
H100 = ("NVIDIA H100 80GB HBM3", None, "gpu")


def as_kernel(function):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return kernel


def interpreted(function):
    return lambda *xs: pl.pallas_call(
        as_kernel(function), jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype), interpret=True
    )(*xs)


def slope(function):
    return lambda x, *rest: jax.jvp(lambda x: function(x, *rest), (x,), (jnp.ones_like(x),))[1]


def test_kernels_compute_what_calls_outside_them_do():
    """The calls outside are held to mpmath and NumPy by each operator's own tests."""

    def results(wrap):
        return {
            case.name: [
                wrap(case.derivative(case.ours, order))(*case.operands(128)) for order in (0, 2)
            ]
            for case in ELEMENTWISE
        }

    inside, outside = quick_jit(lambda: (results(interpreted), results(lambda f: f)))()
    for name in outside:
        np.testing.assert_allclose(inside[name], outside[name], rtol=2e-5, atol=1e-6, err_msg=name)


def test_tails_and_the_grad_mode_hold_in_a_kernel():
    x = np.full(8, 10, np.float32)
    jaxops.tanh(x)  # A compiled call of the same shape must not stand in for the formula.
    assert "custom_jvp_call" in str(jax.make_jaxpr(interpreted(jaxops.tanh))(x))
    np.testing.assert_allclose(interpreted(slope(jaxops.tanh))(x), np.cosh(10) ** -2, rtol=1e-6)
    assert not interpreted(slope(jaxops.no_grad()(jaxops.tanh)))(x).any()
    assert "custom_jvp_call" not in str(jax.make_jaxpr(jaxops.tanh)(x))


@pytest.mark.skipif(not importlib.util.find_spec("jax.pallas"), reason="this JAX lacks the name")
def test_a_kernel_is_recognised_when_only_jax_pallas_was_imported():
    program = """
import sys, jax, jax.pallas, jaxops
def kernel(x, y):
    y[...] = jaxops.tanh(x[...])
x = jax.ShapeDtypeStruct((8, 128), "float32")
assert "custom_jvp_call" in str(jax.make_jaxpr(jax.pallas.pallas_call(kernel, x))(x))
assert "jax.experimental.pallas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def gpu_kernel(compiler, kernel, result):
    module = importlib.import_module(f"jax.experimental.pallas.{compiler}")
    if compiler == "triton":
        return pl.pallas_call(kernel, result, compiler_params=module.CompilerParams())
    return module.kernel(kernel, out_type=result)


@pytest.mark.parametrize("compiler", ["tpu", "triton", "mosaic_gpu"])
def test_values_and_derivatives_lower_for_each_kernel_compiler(compiler):
    if compiler != "tpu":
        pytest.importorskip("jax_cuda13_plugin", reason="`make test-h100` has the CUDA plug-in")
    device = AbstractDevice(*(("TPU v5 lite", 1, "tpu") if compiler == "tpu" else H100))
    block = jax.ShapeDtypeStruct((128,) if compiler == "mosaic_gpu" else (8, 128), np.float32)
    for case in ELEMENTWISE:
        if compiler == "mosaic_gpu" and case.name in ("mod", "elementwise_mod", "floor_divide"):
            continue  # It has no remainder of floats, for jax.numpy either.

        def both(*xs, f=case.ours):
            return f(*xs) + slope(f)(*xs)

        with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
            if compiler == "tpu":
                call, platform = pl.pallas_call(as_kernel(both), block), "tpu"
            else:
                call, platform = gpu_kernel(compiler, as_kernel(both), block), "cuda"
            traced = jax.jit(call).trace(*[block] * len(case.operands(1)))
            assert "custom_call" in traced.lower(lowering_platforms=(platform,)).as_text()
