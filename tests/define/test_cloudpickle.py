"""Operators declared in a notebook travel to workers, which cannot import the notebook."""

import math
import subprocess
import sys

import pytest

pytest.importorskip("cloudpickle")

NOTEBOOK = """
import pickle, sys, cloudpickle, jax, jax.numpy as jnp
from jaxops import define

hypot = define.elementwise(
    "hypot",
    lambda x, y: jnp.sqrt(x * x + y * y),
    jvp=(lambda dx, x, y: dx * x / hypot(x, y), lambda dy, x, y: dy * y / hypot(x, y)),
)
flip = define.structured(
    "flip", lambda x: x[::-1], infer=lambda x: x, jvp="linear", transpose=lambda ct, x: flip(ct)
)
shift = define.sampler("shift", lambda bits, x, *, dtype: x + 0 * bits()[0], jvp=lambda d, y, x: d)

def local():
    return define.smooth(
        "growth",
        lambda x, *, rate=2.0: jnp.exp(rate * x),
        derivative=lambda x, *, order, rate=2.0: rate**order * jnp.exp(rate * x),
    )

@define.composite
def model(x, growth=local()):
    return growth(flip(shift(jax.random.key(0), (2,), hypot(x, 4.0)))[0] - 4)

assert pickle.loads(pickle.dumps(hypot)) is cloudpickle.loads(cloudpickle.dumps(hypot)) is hypot
sys.stdout.buffer.write(cloudpickle.dumps((hypot, model)))
"""
WORKER = """
import pickle, sys, cloudpickle, jax
data = sys.stdin.buffer.read()
hypot, model = pickle.loads(data)
assert pickle.loads(data)[0] is hypot
print(jax.grad(jax.grad(model))(3.0), file=sys.stderr)
sys.stdout.buffer.write(cloudpickle.dumps((hypot, model)))
"""


@pytest.mark.slow
def test_every_kind_of_operator_reaches_a_worker_and_goes_on_from_there():
    def run(code, data=None):
        done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done

    last = run(WORKER, run(WORKER, run(NOTEBOOK).stdout).stdout)
    # exp(2·(r - 4)), where r = 5, r′ = 3/5 and r″ = 16/125.
    expected = math.exp(2) * (4 * 9 / 25 + 2 * 16 / 125)
    assert float(last.stderr.split()[-1]) == pytest.approx(expected, rel=1e-5)
