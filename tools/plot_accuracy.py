"""Draw the README's plot of errors in float32: python -m tools.plot_accuracy docs/accuracy.png"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxops
from benchmarks import derivatives, references

x = np.linspace(0.05, 30, 240, dtype=np.float32)
figure, panels = plt.subplots(1, 3, figsize=(9, 2.6), sharey=True, layout="constrained")
for axes, (name, order) in zip(panels, [("tanh", 1), ("sigmoid", 2), ("mish", 4)], strict=True):
    exact = np.array([references.exact(name, order, point)[0] for point in x], float)
    for label, library in (("stock JAX", jax.nn), ("jaxops", jaxops)):
        got = np.asarray(derivatives.in_jax(getattr(library, name), order)(x), float)
        axes.semilogy(x, np.clip(np.abs(got / exact - 1), 1e-9, 1), ".", markersize=3, label=label)
    axes.set(title=f"{name}, derivative {order}", xlabel="x")
panels[0].set_ylabel("relative error, capped at 1")
panels[0].legend(markerscale=3, loc="center right")
figure.savefig(sys.argv[1], dpi=100)
