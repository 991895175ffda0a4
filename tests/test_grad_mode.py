import asyncio
import functools
import math
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import enable_grad, is_grad_enabled, no_grad, set_grad_enabled, tanh
from tests.compiling import compilations

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _mode_is_restored():
    yield
    assert is_grad_enabled()


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def mixed(w):
    return w * tanh(w) + jnp.sin(w)


MIXED = 0.5 * math.tanh(0.5) + math.sin(0.5)
MIXED_SLOPE = math.tanh(0.5) + 0.5 * math.cosh(0.5) ** -2 + math.cos(0.5)


def with_custom_jvp(f):
    g = jax.custom_jvp(lambda w: f(w))
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


def with_custom_vjp(f):
    g = jax.custom_vjp(lambda w: f(w))
    g.defvjp(lambda w: (f(w), w), lambda w, cotangent: (cotangent * jax.grad(f)(w),))
    return g


def sharded(f):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    return lambda w: mapped(jnp.stack([w, w])).mean()


def in_kernel(f):
    def kernel(w, result):
        result[...] = f(w[...])

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), "float32"), interpret=True)
    return lambda w: call(w[None])[0]


def through_a_mutable_array(f):
    def function(w):
        ref = jax.new_ref(0.0)
        ref[...] = f(w)
        return ref[...]

    return function


# Each computes f, inside one of JAX's constructs.
TRANSPARENT = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda w: jax.vmap(f)(jnp.stack([w, w])).mean(),
    "scan": lambda f: lambda w: lax.scan(lambda c, _: (f(w), None), 0.0, length=2)[0],
    "cond": lambda f: lambda w: lax.cond(w > 0, f, jnp.cos, w),
    "shard_map": sharded,
}
WRAPPERS = TRANSPARENT | {
    "while_loop": lambda f: lambda w: lax.while_loop(lambda c: c < 0, lambda c: f(w), -1.0),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "Pallas": in_kernel,
    "mutable array": through_a_mutable_array,
    "callback": lambda f: lambda w: jax.pure_callback(np.float32, jnp.float32(0), f(w)),
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (w,))[0],
}


def slope_of_product(factor, transform=lambda f: f):
    """That of w·y at 0.5, for a y that a block computes from w. It is y if y is a constant."""

    def loss(w):
        with no_grad():
            y = factor(w)
        return w * y

    return jax.grad(transform(loss))(jnp.float32(0.5))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_what_a_block_computes_is_a_constant_outside(wrap):
    for transform in (lambda f: f, jax.jit):
        assert slope_of_product(wrap(mixed), transform) == pytest.approx(MIXED)


@pytest.mark.parametrize("name", ["jit", "custom_jvp", "custom_vjp", "shard_map"])
def test_so_is_what_a_construct_only_passes_on(name):
    def loss(w):
        with no_grad():
            y = wrap(lambda w: w)(w)
        return jnp.sum(w * y)

    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    wrap = WRAPPERS[name]
    if name == "shard_map":
        wrap = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert jax.grad(loss)(jnp.full(2, 0.5)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", [*TRANSPARENT, "custom_jvp", "custom_vjp"])
def test_a_derivative_inside_a_block_is_true_and_a_constant_outside(name):
    inner = jax.grad(WRAPPERS[name](mixed))
    with no_grad():
        assert inner(0.5) == pytest.approx(MIXED_SLOPE)
    assert slope_of_product(inner, jax.jit) == pytest.approx(MIXED_SLOPE)


def partly_frozen(w):
    with no_grad():
        frozen = mixed(w)
        with enable_grad():
            live = tanh(w)
    return frozen * live


@pytest.mark.parametrize("wrap", TRANSPARENT.values(), ids=TRANSPARENT)
def test_a_block_inside_a_construct(wrap):
    expected = pytest.approx(MIXED * math.cosh(0.5) ** -2)
    assert jax.grad(wrap(partly_frozen))(0.5) == expected
    with no_grad():
        assert jax.jit(jax.grad(wrap(partly_frozen)))(0.5) == expected


@pytest.mark.parametrize("name", ["plain", "jit", "checkpoint", "scan", "cond", "shard_map"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_enable_grad_reaches_out_of_a_construct_in_a_block(name, transform):
    def body(w):
        frozen = mixed(w)
        with enable_grad():
            return frozen * tanh(w)

    def loss(w):
        if name == "shard_map":
            mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
            construct = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P())
        else:
            construct = TRANSPARENT[name](body)
        with no_grad():
            return transform(construct)(w)

    assert jax.grad(loss)(0.5) == pytest.approx(MIXED * math.cosh(0.5) ** -2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_backward_pass_has_the_mode_in_which_it_runs(transform):
    def outer(function):
        def loss(w):
            with no_grad():
                return transform(function)(w)

        return jax.grad(loss)(0.5)

    assert outer(jax.grad(enable_grad()(jnp.sin))) == 0
    assert outer(jax.grad(jax.jit(enable_grad()(jnp.sin)))) == 0
    assert outer(enable_grad()(jax.grad(jnp.sin))) == pytest.approx(-math.sin(0.5))


def test_forward_mode_and_higher_orders():
    def loss(w):
        with no_grad():
            y = mixed(w)
        return w * w * y

    assert jax.jvp(loss, (0.5,), (1.0,))[1] == pytest.approx(MIXED)
    assert jax.hessian(loss)(0.5) == jaxops.laplacian(loss)(0.5) == pytest.approx(2 * MIXED)
    assert slope_of_product(jaxops.laplacian(jnp.sin)) == pytest.approx(-math.sin(0.5))
    assert slope_of_product(jax.hessian(jnp.sin)) == pytest.approx(-math.sin(0.5))


def test_a_plain_call_inside_a_transformation():
    def loss(w):
        set_grad_enabled(False)
        y = mixed(w)
        set_grad_enabled(True)
        return w * y

    with jax.checking_leaks():
        assert jax.grad(loss)(0.5) == jax.grad(jax.jit(loss))(0.5) == pytest.approx(MIXED)


def test_a_jitted_function_follows_the_mode_at_each_call_and_compiles_once_for_each():
    function = jax.jit(lambda w: (mixed(w), enable_grad()(mixed)(w), is_grad_enabled()))

    def loss(w, mode):
        with set_grad_enabled(mode):
            *values, seen = function(w)
        assert seen == mode
        return sum(values)

    for _ in range(2):
        with compilations() as compiled:
            for mode in (True, False):
                assert jax.grad(loss)(0.5, mode) == pytest.approx((1 + mode) * MIXED_SLOPE)
    assert not compiled


def test_an_eager_block_is_no_transformation():
    with no_grad(), jax.set_mesh(jax.make_mesh((2,), ("d",))):
        assert jax.sharding.get_mesh().size == 2


def test_a_block_is_no_new_level_to_libraries_that_guard_their_state():
    def level_is_kept():
        level = get_opaque_trace_state()
        with no_grad():
            return get_opaque_trace_state() == level

    assert jax.jit(level_is_kept)()


def test_a_models_state_can_be_updated_in_a_block():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(w):
        average = nnx.Variable(jnp.zeros(()))
        with no_grad():
            average[...] = mixed(w)
        return w * average[...]

    assert jax.grad(loss)(0.5) == pytest.approx(MIXED)


def test_the_decorator_stops_the_whole_output():
    @no_grad()
    def function(x):
        return {"same": x, "label": "text", "object": types.SimpleNamespace(sine=jnp.sin(x))}

    assert jax.grad(lambda x: function(x)["same"] + function(x)["object"].sine)(0.5) == 0
    assert function(0.5)["label"] == "text"
    assert jax.grad(lambda x: no_grad()(lambda: {0: 2 * x, "a": 1})()[0])(0.5) == 0


@pytest.mark.filterwarnings("error")
def test_the_decorator_leaves_the_callers_objects_alone():
    def loss(weight):
        model = types.SimpleNamespace(weight=weight)
        assert no_grad()(lambda: model)() is model
        return next(no_grad()(iter)([model])).weight

    assert jax.grad(loss)(3.0) == 1


def test_a_generator_may_be_resumed_under_another_transformation():
    @no_grad()
    def generator():
        with enable_grad():
            w = yield
        while True:
            w = yield types.SimpleNamespace(y=mixed(w))

    running = generator()
    jax.jit(lambda: next(running))()
    for _ in range(2):
        assert jax.grad(lambda w: w * running.send(w).y)(0.5) == pytest.approx(MIXED)


@pytest.mark.parametrize("decorator", [no_grad, lambda: set_grad_enabled(False)])
def test_recursion_and_exceptions(decorator):
    @decorator()
    def countdown(n):
        return [is_grad_enabled(), *countdown(n - 1), is_grad_enabled()] if n else []

    assert is_grad_enabled()
    assert countdown(2) == [False] * 4
    assert is_grad_enabled()
    with pytest.raises(TypeError):
        countdown("two")


def test_one_manager_nests_in_itself():
    manager = no_grad()
    with manager:
        with manager:
            pass
        assert not is_grad_enabled()


def test_a_plain_call_sets_its_own_thread_only():
    set_grad_enabled(False)
    modes = is_grad_enabled(), in_new_thread(is_grad_enabled)
    set_grad_enabled(True)
    assert modes == (False, True)
    in_new_thread(lambda: set_grad_enabled(False))


def test_threads_share_a_manager():
    manager, both_inside = enable_grad(), threading.Barrier(2, timeout=60)

    def enter_from(mode):
        set_grad_enabled(mode)
        with manager:
            both_inside.wait()
        return is_grad_enabled()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(enter_from, [True, False])) == [True, False]


def test_a_generator_has_the_mode_only_while_it_runs():
    seen = []

    @no_grad()
    def generator():
        try:
            seen.append((yield is_grad_enabled()))
            with enable_grad():
                yield is_grad_enabled()
                yield is_grad_enabled()
        except KeyError:
            yield is_grad_enabled()
        finally:
            seen.append(is_grad_enabled())

    running = generator()
    assert (next(running), is_grad_enabled()) == (False, True)
    assert (running.send("sent"), next(running)) == (True, True)
    assert (running.throw(KeyError()), is_grad_enabled()) == (False, True)
    running.close()
    assert seen == ["sent", False]


def test_a_generator_yields_and_returns_without_gradient():
    @no_grad()
    def generator(x):
        yield x
        return x

    def delegate(x):
        yield (yield from generator(x))

    assert jax.grad(lambda x: sum(delegate(x)))(0.5) == 0


def test_coroutines_have_the_mode_only_while_they_run():
    async def watch():
        before = is_grad_enabled()
        await asyncio.sleep(0)
        return before, is_grad_enabled()

    @no_grad()
    async def stream():
        yield await watch()
        with enable_grad():
            yield await watch()
            yield await watch()

    async def consume():
        return [(*modes, is_grad_enabled()) async for modes in stream()]

    async def together():
        return await asyncio.gather(no_grad()(watch)(), watch(), consume())

    streamed = [(False, False, True), (True, True, True), (True, True, True)]
    assert asyncio.run(together()) == [(False, False), (True, True), streamed]


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="set_grad_enabled: mode must be a bool, got 0"):
        set_grad_enabled(0)
    with pytest.raises(TypeError, match=r"^no_grad: .* write @no_grad\(\)"):
        no_grad(tanh)
