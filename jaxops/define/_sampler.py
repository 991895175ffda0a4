"""Random operators: an elementwise function of random bits and of the distribution's parameters."""

import functools
import inspect
import math
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops._dtypes import check_dtypes, checked_float_dtype, working_dtype
from jaxops._operands import as_float, check_numbers
from jaxops._static import static_shape
from jaxops._sums import broadcast_like
from jaxops.define._align import broadcasts_to, vary_together, with_mesh
from jaxops.define._operator import Operator
from jaxops.define._platforms import GPUS, ByPlatform, Formulas, by_platform
from jaxops.define._preamble import with_one_preamble
from jaxops.define._primitive import Function, Rules, as_tuple, register
from jaxops.define._threefry import MOST_ELEMENTS, random_words


def sampler(
    name: str,
    formula: Formulas,
    *,
    jvp: Function | Rules | None,
    outputs: int = 1,
    allow_complex: bool = False,
) -> Operator:
    """Declare a random operator, called as ``op(key, shape, *operands, dtype=None, **params)``.

    The key may be typed or legacy. The operands are the distribution's real parameters, and must
    broadcast to ``shape``; without a ``dtype``, they decide it. The keyword ``out_sharding`` places
    the draws on an explicit mesh. One key gives the same bits eagerly, jitted, mapped and sharded.

    Args:
        name: The primitive's name, also used in error messages.
        formula: ``formula(bits, *operands, dtype, **params)``, with ``dtype`` and the parameters
            keyword-only. ``bits()`` returns two uint32 arrays of the result's shape, and
            ``bits(1)`` to ``bits(255)`` independent further pairs. Operands arrive in float32 or
            float64 with the result's rank, not yet broadcast. The draw is cast to ``dtype``.
            Multiply by an operand's reciprocal, as XLA rounds a division by it in varying ways.
            It may be given per platform, as for `elementwise`.
        jvp: Per operand, the pathwise derivative ``rule(tangent, result, *operands, **params)``,
            or ``None``.
        outputs: With more than one, the formula returns the draw followed by arrays that the rules
            need, in the operands' dtype. Rules then get and return tuples. Callers see the draw.
        allow_complex: Whether ``dtype`` may be complex.

    >>> def formula(bits, rate, *, dtype):
    ...     uniform = ((bits()[0] >> 9) + 0.5) * 2.0**-23
    ...     return -jnp.log(uniform) * (1 / rate)
    >>> exponential = sampler(
    ...     "exponential", formula, jvp=lambda d_rate, draw, rate: -d_rate * (draw / rate)
    ... )
    >>> round(float(exponential(jax.random.key(0), (100_000,), 4.0).mean()), 2)
    0.25
    """
    formulas = by_platform(name, "formula", formula)
    # GPUs get a lowering of their own even if they have no formula of their own.
    formulas = dict.fromkeys(["default", "gpu"], formulas["default"]) | formulas
    return _Sampler(name, formulas, jvp, outputs, allow_complex)


class _Sampler(Operator):
    kind = "random"

    def __init__(
        self,
        name: str,
        formulas: ByPlatform,
        jvp: Function | Rules | None,
        outputs: int,
        allow_complex: bool,
    ) -> None:
        super().__init__(name, formulas)
        signature, parameters = self._signature, self.__signature__.parameters
        if "dtype" not in signature.params or {"key", "shape", "out_sharding"} & {*parameters}:
            raise TypeError(
                f"{name}: formula must take (bits, *operands, dtype, **params), with no key, shape "
                f"or out_sharding, got the signature {self.__signature__}"
            )
        # The formula's bits and dtype are supplied here, and are not for rules.
        signature.operands = signature.operands[1:]
        del signature.params["dtype"]
        self.__signature__ = _call_signature(self.__signature__)
        self._outputs, self._allow_complex = outputs, allow_complex
        rules = self._signature.rules("jvp", jvp, ["tangent", "draw"])
        self._signature.params.update(shape=(), dtype=None, out_sharding=None)
        self.primitive = register(
            name,
            ("key", *self._signature.operands),
            outputs=outputs,
            abstract_eval=self._abstract_eval,
            lowerings={
                platform: functools.partial(
                    self._draw_on_gpu if platform in GPUS else self._draw, formula
                )
                for platform, formula in self._formulas.items()
            },
            batch=_batch,
            jvp=[None, *(rule and _ignoring_key(rule) for rule in rules)],
            transpose=[None] * (1 + len(rules)),
        )

    def __call__(
        self,
        key: Any = None,
        shape: Any = None,
        *arguments: Any,
        dtype: Any = None,
        **keywords: Any,
    ) -> Any:
        operands, params = self._signature.split(arguments, keywords, ["shape"])
        if not isinstance(key, jax.Array | np.ndarray):
            raise self._bad_key(reprlib.repr(key))
        operands = [
            as_float(self.name, argument, x) if type(x) is int else x
            for argument, x in zip(self._signature.operands, operands, strict=True)
        ]
        operands = check_numbers(self.name, self._signature.operands, operands)
        params.update(shape=self._checked_shape(shape), dtype=self._checked_dtype(dtype))
        mesh = getattr(params.get("out_sharding"), "mesh", None)
        if isinstance(mesh, Mesh) and jax.sharding.get_abstract_mesh().empty:
            # Outside set_mesh, only an operand can tell the compiled call which devices to use.
            key = jax.device_put(key, NamedSharding(mesh, PartitionSpec()))
        return self._run((key, *operands), params)

    def _checked_shape(self, shape: Any) -> tuple[int, ...]:
        sizes = static_shape(self.name, shape)
        if math.prod(n for n in sizes if type(n) is int and n) > MOST_ELEMENTS:
            raise ValueError(f"{self.name}: shape must have at most 2**56 elements, got {sizes}")
        return sizes

    def _checked_dtype(self, dtype: Any) -> np.dtype | None:
        if dtype is None:
            return None
        checked_float_dtype(self.name, dtype, self._allow_complex)
        available = jax.dtypes.canonicalize_dtype(dtype)
        # Python's types ask for no width. NumPy's dtypes compare equal to them, hence `is`.
        if dtype is not float and dtype is not complex and available != np.dtype(dtype):
            message = (
                f"{self.name}: dtype {np.dtype(dtype)} needs jax_enable_x64; using {available}"
            )
            warnings.warn(message, stacklevel=4)
        return available

    def _bad_key(self, got: str) -> TypeError:
        return TypeError(
            f"{self.name}: key must be one key from jax.random.key or jax.random.PRNGKey "
            f"(use jax.vmap for several), got {got}"
        )

    def _typed_key(self, key: Any) -> jax.Array:
        described = f"an array of shape {key.shape} and dtype {key.dtype}"
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            try:
                key = jax.random.wrap_key_data(key)
            except (TypeError, AssertionError):
                raise self._bad_key(described) from None
        if key.ndim:
            raise self._bad_key(described)
        return key

    def _bind(self, *arguments: Any, **params: Any) -> Any:
        key, *operands = arguments
        check_dtypes(self.name, self._signature.operands, operands, "float")
        if params["dtype"] is None:
            with jax.numpy_dtype_promotion("standard"):
                params["dtype"] = jnp.result_type(float, *operands)
        if isinstance(spec := params["out_sharding"], PartitionSpec | NamedSharding):
            params["out_sharding"] = self._on_abstract_mesh(spec)
            if len(params["out_sharding"].spec) > len(params["shape"]):
                raise ValueError(
                    f"{self.name}: out_sharding has more axes than shape {params['shape']}, "
                    f"got {params['out_sharding'].spec}"
                )
        elif spec is not None:
            raise TypeError(f"{self.name}: out_sharding must be a PartitionSpec, got {spec!r}")
        shape, working = params["shape"], _real_working_dtype(params["dtype"])
        expanded = []
        for argument, operand in zip(self._signature.operands, operands, strict=True):
            x = jnp.asarray(operand).astype(working)
            if not broadcasts_to(x.shape, shape):
                raise ValueError(
                    f"{self.name}: {argument} must broadcast to shape {shape}, got shape {x.shape}"
                )
            x = lax.expand_dims(x, range(len(shape) - x.ndim))
            expanded.append(x if spec is None else _placed(x, params["out_sharding"]))
        results = self.primitive.bind(*vary_together([self._typed_key(key), *expanded]), **params)
        return as_tuple(results)[0]

    def _on_abstract_mesh(self, sharding: PartitionSpec | NamedSharding) -> NamedSharding:
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
        elif not jax.sharding.get_abstract_mesh().empty:
            sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
            raise ValueError(
                f"{self.name}: out_sharding needs a mesh with explicit axes, got {sharding}"
            )
        return sharding

    def _abstract_eval(
        self, key: Any, *operands: Any, shape: Any, dtype: Any, out_sharding: Any, **params: Any
    ) -> list[Any]:
        # Leading axes come from vmap. An argument that it does not map has size 1 there.
        leading = lax.broadcast_shapes(key.shape, *(x.shape[: key.ndim] for x in operands))
        specs = [x.sharding.spec.partitions for x in (key, *operands)]
        sharding = with_mesh((key, *operands)).sharding
        if out_sharding is not None:
            sharding = out_sharding
            specs.append((None,) * key.ndim + out_sharding.spec.partitions)
        spec = [
            next((s[axis] for s in specs if axis < len(s) and s[axis] is not None), None)
            for axis in range(key.ndim + len(shape))
        ]
        draw = key.update(
            shape=(*leading, *shape),
            dtype=dtype,
            sharding=sharding.update(spec=PartitionSpec(*spec)),
        )
        return [draw] + [draw.update(dtype=_real_working_dtype(dtype))] * (self._outputs - 1)

    def _draw_on_gpu(self, formula: Function, /, *operands: jax.Array, **params: Any) -> Any:
        return with_one_preamble(functools.partial(self._draw, formula, **params), *operands)

    def _draw(
        self, formula: Function, key: jax.Array, /, *operands: jax.Array, **params: Any
    ) -> list[jax.Array]:
        expected = self._abstract_eval(*map(jax.typeof, (key, *operands)), **params)
        shape, sharding = params.pop("shape"), expected[0].sharding
        del params["out_sharding"]
        trailing = PartitionSpec(*[None] * key.ndim, *sharding.spec.partitions[key.ndim :])
        on_mesh = not sharding.mesh.empty

        def full(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(
                x, expected[0].shape, out_sharding=sharding if on_mesh else None
            )

        def bits(stream: int = 0) -> tuple[jax.Array, jax.Array]:
            if type(stream) is not int or not 0 <= stream <= 255:
                raise ValueError(f"{self.name}: bits takes a stream from 0 to 255, got {stream!r}")
            placed = sharding.update(spec=trailing) if on_mesh else None
            high, low = random_words(key, shape, placed, stream)
            return full(high), full(low)

        # XLA rewrites arithmetic on constants, which would make draws under jit differ from eager.
        results = as_tuple(formula(bits, *map(lax.optimization_barrier, operands), **params))
        if len(results) == len(expected):
            results = tuple(x.astype(y.dtype) for x, y in zip(results, expected, strict=True))
        self._check_results(results, expected, "as its bits are shaped")
        return list(results)


def _call_signature(formula: inspect.Signature) -> inspect.Signature:
    """What ``help`` shows: the formula's, with a key and a shape in the place of the bits."""
    bits, *rest = formula.parameters.values()
    first = [inspect.Parameter(name, bits.kind) for name in ("key", "shape")]
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in ("dtype", "out_sharding")
    ]
    parameters = [*first, *(p for p in rest if p.name != "dtype"), *options]
    return inspect.Signature(sorted(parameters, key=lambda p: p.kind))


def _placed(operand: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Shard an operand as the draws are, except along the axes over which it is broadcast."""
    axes = zip(sharding.spec.partitions, operand.shape, strict=False)
    spec = PartitionSpec(*(None if size == 1 else name for name, size in axes))
    return jax.reshard(operand, sharding.update(spec=spec))


def _real_working_dtype(dtype: Any) -> np.dtype:
    return working_dtype(jnp.finfo(dtype).dtype)


def _batch(to_front: Function, operands: Sequence[Any], dims: Any, /, **params: Any) -> Any:
    return [
        lax.expand_dims(x, [0]) if dim is None else to_front(x, dim)
        for x, dim in zip(operands, dims, strict=True)
    ], params


def _ignoring_key(rule: Function) -> Function:
    def without_key(tangent: Any, result: Any, key: Any, /, *operands: Any, **params: Any) -> Any:
        own = {k: v for k, v in params.items() if k not in ("shape", "dtype", "out_sharding")}
        tangent, *whole = (broadcast_like(x, as_tuple(result)[0]) for x in (tangent, *operands))
        return rule(tangent, result, *whole, **own)

    return without_key
