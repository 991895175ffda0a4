"""The Gaussian samplers as initialisers of a network's weights."""

import abc
import dataclasses
import reprlib
import sys
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxops._operands import ArrayOperand
from jaxops.primitives.samplers.gaussian import gaussian_random
from jaxops.primitives.samplers.truncated_gaussian import truncated_gaussian_random


class _Initializer(abc.ABC):
    def __call__(
        self, key: Any, shape: Any, dtype: DTypeLike | None = None, out_sharding: Any = None
    ) -> jax.Array:
        if isinstance(key, list | tuple):  # Haiku passes (shape, dtype), and keeps the keys itself.
            if "haiku" not in sys.modules:
                raise TypeError(
                    f"{type(self).__name__}: key must be from jax.random.key, got "
                    f"{reprlib.repr(key)}; only Haiku may leave it out"
                )
            key, shape, dtype = sys.modules["haiku"].next_rng_key(), key, shape
        if dtype is None:
            dtype = jax.dtypes.canonicalize_dtype(float)
        return self._draw(key, shape, dtype=dtype, out_sharding=out_sharding)

    @abc.abstractmethod
    def _draw(self, key: Any, shape: Any, **options: Any) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class GaussianInitializer(_Initializer):
    """Weights from `gaussian_random`, as Paddle's ``nn.initializer.Normal``.

    Call it as ``init(key, shape, dtype=None, out_sharding=None)``, as Flax does and like those of
    ``jax.nn.initializers``. Haiku's call, ``init(shape, dtype)``, takes Haiku's next key. The
    default dtype is JAX's default float. The sampler checks the parameters, at each call.

    >>> GaussianInitializer(std=0.02)(jax.random.key(0), (3, 4), jnp.bfloat16).dtype
    dtype(bfloat16)
    """

    mean: ArrayOperand = 0.0
    std: ArrayOperand = 1.0

    def _draw(self, key: Any, shape: Any, **options: Any) -> jax.Array:
        return gaussian_random(key, shape, self.mean, self.std, **options)


@dataclasses.dataclass(frozen=True)
class TruncatedGaussianInitializer(_Initializer):
    """Weights from `truncated_gaussian_random`, as Paddle's ``nn.initializer.TruncatedNormal``.

    It is called like `GaussianInitializer`. As in Paddle, ``a`` and ``b`` bound the weights
    themselves, while JAX and Haiku count their bounds in standard deviations. So ``std=0.02`` alone
    cuts nothing, and a cut at two standard deviations needs ``a=-0.04, b=0.04``. ``std`` is that of
    the distribution before the cut.

    >>> init = TruncatedGaussianInitializer(std=0.02, a=-0.04, b=0.04)
    >>> round(float(abs(init(jax.random.key(0), (100, 100))).max()), 3)
    0.04
    """

    mean: ArrayOperand = 0.0
    std: ArrayOperand = 1.0
    a: ArrayOperand = -2.0
    b: ArrayOperand = 2.0

    def _draw(self, key: Any, shape: Any, **options: Any) -> jax.Array:
        return truncated_gaussian_random(key, shape, self.mean, self.std, self.a, self.b, **options)
