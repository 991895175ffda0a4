"""The porting guide's first example, and its table of namesakes that differ silently."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.checkout import ROOT

GUIDE = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
X = np.random.default_rng(0).normal(size=(1, 1, 6, 6)).astype("f")


def test_the_ported_network_takes_paddles_step(paddle, tmp_path):
    paddle.seed(0)
    nn = paddle.nn
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    paddle.save(net.state_dict(), str(tmp_path / "net.pdparams"))
    ported = {}
    with contextlib.chdir(tmp_path):
        exec(re.search(r"```python\n(.*?)```", GUIDE, re.S)[1], ported)

    z = paddle.to_tensor(np.asarray(ported["points"]), stop_gradient=False)
    u = net(z)
    slope = paddle.autograd.jacobian(u, z, batch_axis=0)[:, 0]
    curvature = paddle.autograd.hessian(u, z, batch_axis=0)[:, 1, 1]
    loss = ((slope[:, 0] + u[:, 0] * slope[:, 1] - 0.01 * curvature) ** 2).mean()
    loss.backward()
    paddle.optimizer.Adam(1e-3, parameters=net.parameters()).step()
    np.testing.assert_allclose(ported["value"], float(loss), rtol=1e-5)
    for name, weight in net.state_dict().items():
        np.testing.assert_allclose(ported["weights"][name], weight.numpy(), atol=1e-6)


def shrunk(paddle, mode):
    return paddle.nn.functional.interpolate(paddle.to_tensor(X), (4, 4), mode=mode)


def running_mean(paddle):
    layer = paddle.nn.BatchNorm1D(6)
    layer(paddle.to_tensor(X[0, 0]))
    return layer._mean


def flax_layer(name, *arguments, **options):
    layer = getattr(pytest.importorskip("flax.linen", exc_type=ImportError), name)
    return layer(*arguments, **options)


def flax_running_mean(**options):
    layer = flax_layer("BatchNorm", False, **options)
    start = layer.init(jax.random.key(0), X[0, 0])
    return layer.apply(start, X[0, 0], mutable=True)[1]["batch_stats"]["mean"]


def flax_norm(**options):
    return flax_layer("LayerNorm", **options).init_with_output(jax.random.key(0), X / 1000)[0]


def spread(weights):
    return [np.std(np.asarray(weights)), np.abs(np.asarray(weights)).max()]


def flax_spread(**options):
    layer = flax_layer("Dense", 800, **options)
    return spread(layer.init(jax.random.key(0), np.ones(200))["params"]["kernel"])


# Paddle's result, its namesake's for some options, and the options that the guide gives.
NAMESAKES = {
    "split": (
        lambda paddle: [len(x) for x in paddle.split(paddle.arange(6), [1, 5])],
        lambda positions=(1, 5): [len(x) for x in jnp.split(jnp.arange(6), positions)],
        "positions=np.cumsum(sizes)[:-1]",
    ),
    "meshgrid": (
        lambda paddle: paddle.meshgrid(paddle.arange(3), paddle.arange(3))[0],
        lambda **options: jnp.meshgrid(jnp.arange(3), jnp.arange(3), **options)[0],
        'indexing="ij"',
    ),
    "var": (lambda paddle: paddle.var(paddle.to_tensor(X)), lambda **x: jnp.var(X, **x), "ddof=1"),
    "bilinear": (
        lambda paddle: shrunk(paddle, "bilinear"),
        lambda **options: jax.image.resize(X, (1, 1, 4, 4), "bilinear", **options),
        "antialias=False",
    ),
    "nearest": (
        lambda paddle: shrunk(paddle, "nearest"),
        lambda rows=None: (
            jax.image.resize(X, (1, 1, 4, 4), "nearest")
            if rows is None
            else X[..., rows[:, None], rows]
        ),
        "rows=np.arange(new) * old // new",
    ),
    "Linear": (
        lambda paddle: spread(paddle.nn.Linear(200, 800).weight),
        flax_spread,
        "kernel_init=jax.nn.initializers.glorot_uniform()",
    ),
    "LayerNorm": (
        lambda paddle: paddle.nn.LayerNorm(6)(paddle.to_tensor(X / 1000)),
        flax_norm,
        "epsilon=1e-5",
    ),
    "BatchNorm": (running_mean, flax_running_mean, "momentum=0.9"),
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_a_namesake_differs_until_it_is_called_as_the_guide_says(paddle, name):
    theirs, namesake, remedy = NAMESAKES[name]
    paddle.seed(0)
    expected = np.asarray(theirs(paddle))
    options = eval(f"dict({remedy})", {"np": np, "jax": jax, "sizes": [1, 5], "old": 6, "new": 4})
    tolerance = 0.01 if name == "Linear" else 1e-5  # The weights are a sample.
    np.testing.assert_allclose(namesake(**options), expected, tolerance, atol=1e-6)
    plain = np.asarray(namesake())
    assert plain.shape != expected.shape or not np.allclose(plain, expected, 0.02, atol=0)
    (row,) = re.findall(rf"^\| `[^|]*{name}.*", GUIDE.split("## Calls")[0], re.M)
    assert remedy.removeprefix("positions=").removeprefix("rows=") in row
