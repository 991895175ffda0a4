"""Both libraries behind jaxops's names, so that one expression can run on either."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.testing._probe import quick_jit

HIGHEST_ORDER = 4

_SAMPLERS = {
    "gaussian_random",
    "truncated_gaussian_random",
    "uniform_random",
    "bernoulli",
    "dropout",
}


def _weights(x):
    return np.linspace(0.5, 1.5, np.prod(x.shape, dtype=int)).reshape(x.shape)


class Jaxops:
    errors = (TypeError, ValueError)
    exp = staticmethod(jnp.exp)

    def __getattr__(self, name):
        function = getattr(jaxops, name)
        return functools.partial(function, jax.random.key(0)) if name in _SAMPLERS else function

    def tensor(self, values, dtype=None):
        return jnp.asarray(values, dtype)

    def with_lod(self, x, lod):
        return jaxops.LoDTensor(x, lod)

    def data(self, x):
        return x.data if isinstance(x, jaxops.LoDTensor) else x

    def lod(self, x):
        return [level.tolist() for level in x.lod] if isinstance(x, jaxops.LoDTensor) else []

    def numpy(self, x):
        return np.asarray(self.data(x))

    def vjp(self, f, operands, cotangent):
        return jax.vjp(f, *operands)[1](cotangent)

    def gradients(self, f, operands, orders):
        """For each order, the gradient of a weighted sum of the order before it."""

        def next_order(f):
            def total(*xs):
                return sum((y * _weights(y)).sum() for y in f(*xs))

            return jax.grad(total, tuple(range(len(operands))))

        def every_order(*xs):
            functions = [lambda *xs: [f(*xs)]]
            for _ in range(orders):
                functions.append(next_order(functions[-1]))
            return [function(*xs) for function in functions]

        return jax.device_get(quick_jit(every_order)(*operands))

    def D(self, f, order=1):
        """The derivative of an elementwise function, by plain nesting."""
        for _ in range(order):
            f = functools.partial(lambda g, x: self.vjp(g, [x], jnp.ones_like(x))[0], f)
        return quick_jit(f)


class Paddle:
    """Operators that have lost their Python API are called through the C++ bindings."""

    errors = Exception  # Some of its C++ errors have no narrower class that can be named.

    def __init__(self, paddle):
        self._paddle, self._legacy = paddle, paddle._legacy_C_ops
        self.norm = paddle.norm  # In paddle.nn.functional, that name is a module's.

    def __getattr__(self, name):
        functional = self._paddle.nn.functional
        return getattr(functional if hasattr(functional, name) else self._paddle, name)

    def tensor(self, values, dtype=None):
        x = self._paddle.to_tensor(np.asarray(values, dtype))
        x.stop_gradient = not (x.is_floating_point() or x.is_complex())
        return x

    def with_lod(self, x, lod):
        x.value().get_tensor().set_lod(lod)
        return x

    def data(self, x):
        return x

    def lod(self, x):
        return x.value().get_tensor().lod()

    def numpy(self, x):
        if not isinstance(x, self._paddle.Tensor):
            return np.asarray(x)
        return (x.astype("float32") if x.dtype == self._paddle.bfloat16 else x).numpy()

    def vjp(self, f, operands, cotangent):
        return self._paddle.grad(f(*operands), list(operands), cotangent)

    def gradients(self, f, operands, orders):
        """As `Jaxops.gradients`, but ending at the last order that Paddle gives."""
        found = []
        for order in range(orders + 1):
            xs = [self.tensor(x) for x in operands]
            results = [f(*xs)]
            try:
                for step in range(1, order + 1):
                    total = sum((y * self._paddle.to_tensor(_weights(y))).sum() for y in results)
                    results = self._paddle.grad(total, xs, create_graph=step < order)
            except self.errors:
                break
            found.append([y.numpy() for y in results])
        return found

    def D(self, f, order=1):
        def derivative(x):
            y = f(x)
            for step in range(1, order + 1):
                (y,) = self._paddle.grad(y, x, create_graph=step < order)
            return y

        return derivative

    def tanh_grad(self, out, grad_out):
        return self._paddle._C_ops.tanh_grad(out, grad_out)

    def tanh_double_grad(self, out, grad_out, grad_x_grad):
        """This kernel and the next run only as the backward pass of the one before."""
        grad_x = self.tanh_grad(out, grad_out)
        return self._paddle.grad(grad_x, [out, grad_out], grad_x_grad, create_graph=True)

    def tanh_triple_grad(self, out, grad_out, grad_x_grad, *cotangents):
        results = self.tanh_double_grad(out, grad_out, grad_x_grad)
        given = [pair for pair in zip(results, cotangents, strict=True) if pair[1] is not None]
        outputs, seeds = map(list, zip(*given, strict=True))
        found = self._paddle.grad(outputs, [out, grad_out, grad_x_grad], seeds, allow_unused=True)
        return [self._paddle.zeros_like(out) if x is None else x for x in found]

    def elementwise_mod(self, x, y, axis=-1):
        return self._legacy.elementwise_mod(x, y, "axis", axis)

    def is_initialized(self, x):
        return x._is_initialized()

    def gaussian_random(self, shape, mean=0.0, std=1.0, dtype="float32"):
        return self._paddle.tensor.random.gaussian(shape, mean, std, dtype=dtype)

    def truncated_gaussian_random(self, shape, mean=0.0, std=1.0, a=-2.0, b=2.0, dtype="float32"):
        return self._paddle._C_ops.truncated_gaussian_random(
            shape, mean, std, 0, a, b, getattr(self._paddle, dtype), self._paddle.CPUPlace()
        )

    def uniform_random(self, shape, min=0.0, max=1.0, dtype="float32"):
        return self._paddle.uniform(shape, dtype, min, max)

    def sequence_pool(self, x, pool_type, pad_value=0.0):
        return self._paddle._C_ops.sequence_pool(x, False, pool_type.upper(), pad_value)

    def sequence_softmax(self, x):
        return self._legacy.sequence_softmax(x)

    def sequence_expand(self, x, y, ref_level=-1):
        return self._legacy.sequence_expand(x, y, "ref_level", ref_level)

    def lod_reset(self, x, y=None, target_lod=()):
        """This one runs only in a program of the old static mode."""
        paddle = self._paddle
        tensors = {name: t for name, t in (("X", x), ("Y", y)) if t is not None}
        feed = {name: t.value().get_tensor() for name, t in tensors.items()}
        dtypes = {name: t.numpy().dtype for name, t in tensors.items()}
        with paddle.pir_utils.OldIrGuard():
            program = paddle.static.Program()
            block = program.global_block()
            inputs = {
                name: block.create_var(
                    name=name, shape=t.shape(), dtype=dtypes[name], lod_level=len(t.lod())
                )
                for name, t in feed.items()
            }
            out = block.create_var(name="Out", dtype=dtypes["X"])
            attributes = {"target_lod": list(target_lod), "append": False}
            block.append_op(type="lod_reset", inputs=inputs, outputs={"Out": out}, attrs=attributes)
            executor = paddle.static.Executor(paddle.CPUPlace())
            (result,) = executor.run(program, feed, [out], return_numpy=False)
        return self.with_lod(self.tensor(np.array(result)), result.lod())
