"""Layers and initial weights."""

import jax
import numpy as np
from scipy import stats

from jaxops.deepmd._models.model import Architecture, new_params
from jaxops.deepmd._models.network import ACTIVATIONS, apply_net
from tests.deepmd.model_by_hand import FORMULAS, net_by_hand, random_model
from tests.deepmd.training_runs import flat


def architecture(neuron=(2, 4), **fitting):
    """By default that of `random_model`."""
    descriptor = {"sel": [10, 11, 12], "neuron": neuron, "axis_neuron": 2, "resnet_dt": True}
    fitting = {"neuron": fitting.pop("hidden", (6, 6)), **fitting}
    return Architecture.read({"descriptor": descriptor, "fitting_net": fitting})


def test_every_activation_has_the_right_value_and_slope(x64):
    x = np.array([-25, -6.5, -1.2, -0.1, 0.3, 2.0, 5.9, 6.1, 21, 25])
    results = jax.jit(lambda x: {k: jax.jvp(f, (x,), (x**0,)) for k, f in ACTIVATIONS.items()})(x)
    assert results.keys() == FORMULAS.keys() - {"gelu_tf", "linear"}
    for name, (value, slope) in results.items():
        expected = FORMULAS[name](x + 1e-30j)
        np.testing.assert_allclose(value, expected.real, 1e-13, 1e-14, err_msg=name)
        np.testing.assert_allclose(slope, expected.imag / 1e-30, 1e-13, 1e-14, err_msg=name)


def test_only_equal_and_doubled_widths_have_a_shortcut_and_a_time_step():
    layers = architecture((2, 2, 3, 6, 5)).descriptor.layers
    assert [layer.shortcut for layer in layers] == [True, True, False, True, False]
    assert [layer.timestep for layer in layers] == [True, True, False, True, False]
    *hidden, output = architecture(hidden=(4, 4, 1), resnet_dt=False).fitting.layers
    assert [layer.shortcut for layer in hidden] == [False, True, False]
    assert not any(layer.timestep for layer in hidden)
    assert (output.shortcut, output.activation) == (False, "none")


def test_a_net_with_every_kind_of_layer(x64):
    rng = np.random.default_rng(0)
    layers = architecture((1, 2, 2, 3, 6)).descriptor.layers
    weights = [{k: rng.normal(size=s) for k, s in layer.shapes.items()} for layer in layers]
    x = rng.normal(size=(5, 1))
    result = jax.jit(apply_net, static_argnums=0)(layers, weights, x)
    np.testing.assert_allclose(result, net_by_hand(layers, weights, x), rtol=0, atol=1e-14)


def test_initial_weights_have_the_specified_distributions():
    params = new_params(architecture((50, 100), hidden=(300, 300)), 0, 0)
    embedding, fitting = params["embedding"][1], params["fitting"][2][1]
    for values, mean, std in [
        (embedding["w"], 0, 150**-0.5),
        (embedding["b"], 0, 1),
        (embedding["idt"], 1, 0.001),
        (fitting["w"], 0, 600**-0.5),
        (fitting["b"], 0, 1),
        (fitting["idt"], 0.1, 0.001),
    ]:
        assert stats.kstest(values.ravel(), stats.norm(mean, std).cdf).pvalue > 1e-3
    # No stretch of the random stream is used twice, within a net or between nets.
    matrices = [net[1]["w"].ravel() for net in params["fitting"]]
    assert np.unique(matrices).size > 0.95 * np.size(matrices)


def test_initial_weights_depend_on_the_seed_alone_and_never_change():
    def weights(seed, dtype="float64"):
        return flat(new_params(architecture().with_dtype(dtype), seed, seed))

    with jax.enable_x64(True):
        first = weights(2**40)
    np.testing.assert_array_equal(weights(2**40), first)
    np.testing.assert_array_equal(weights(2**40, "float32"), first.astype(np.float32))
    np.testing.assert_allclose(first, flat(random_model(seed=2**40).params), atol=1e-5)
    assert (weights(0) != first).all()


def test_the_trainable_mask_matches_the_weights():
    a, params = architecture(trainable=[False, True, False]), random_model().params
    mask, stacked = a.trainable(), a.trainable(stacked=True)
    assert jax.tree.structure(mask) == jax.tree.structure(params)
    assert [layer["w"] for layer in mask["fitting"][1]] == [False, True, False]
    assert jax.tree.structure(stacked) == jax.tree.structure(a.fitting.stacked(params, np))
    assert [layer["w"] for layer in stacked["stacked_fitting"]] == [False, True, False]
