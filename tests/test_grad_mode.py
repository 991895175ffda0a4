import asyncio
import collections
import dataclasses
import functools
import math
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import enable_grad, is_grad_enabled, no_grad, set_grad_enabled, tanh

SLOPE = pytest.approx(math.cosh(0.5) ** -2)


@pytest.fixture(autouse=True)
def _mode_is_restored():
    yield
    assert is_grad_enabled()


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_block_reaches_operators_but_not_plain_jnp():
    key = jax.random.key(0)
    with no_grad():
        assert jax.grad(tanh)(0.5) == 0
        assert jax.grad(lambda x: jaxops.mod(x, 2.0))(0.5) == 0
        assert jax.grad(lambda x: jaxops.gaussian_random(key, (), x))(0.5) == 0
        assert jax.grad(jnp.tanh)(0.5) == SLOPE
        with enable_grad():
            assert jax.grad(tanh)(0.5) == SLOPE


def test_the_decorator_stops_the_whole_output():
    @no_grad()
    def function(x):
        return {"same": x, "label": "text", "sine": jnp.sin(x)}

    assert jax.grad(lambda x: function(x)["same"] + function(x)["sine"])(0.5) == 0
    assert function(0.5)["label"] == "text"


@dataclasses.dataclass
class Box:
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    y: object

    def read(self):
        return self.y


Pair = collections.namedtuple("Pair", "first second")


def _cycle(y):
    box = Box(y)
    box.itself = box
    return box


def _chain(y):
    return Box(functools.reduce(lambda inner, _: [inner], range(3000), [y]))


def _end_of_chain(box):
    return functools.reduce(lambda outer, _: outer[0], range(3001), box.y)


# How to put an array into something that is no pytree, and how to get it out.
def object_array(y):
    array = np.empty((1, 2), object)
    array[0, 1] = y
    return array


HOLDERS = {
    "dataclass": (Box, lambda r: r.y),
    "frozen slots": (Frozen, lambda r: r.y),
    "namespace": (lambda y: types.SimpleNamespace(y=y), lambda r: r.y),
    "inside a pytree": (lambda y: {"box": [Box(y)]}, lambda r: r["box"][0].y),
    "pytrees inside": (lambda y: Box({"a": [Pair(1, (y,))]}), lambda r: r.y["a"][0].second[0]),
    "LoDTensor": (lambda y: Box(jaxops.LoDTensor(y[None], [[0, 1]])), lambda r: r.y.data[0]),
    "deque": (lambda y: collections.deque([y]), lambda r: r[0]),
    "dict view": (lambda y: {"y": y}.values(), sum),
    "exception": (ValueError, lambda r: r.args[0]),
    "cycle": (_cycle, lambda r: r.itself.y),
    "deep": (_chain, _end_of_chain),
    "closure": (lambda y: lambda: y, lambda r: r()),
    "jitted closure": (lambda y: jax.jit(lambda: y), lambda r: r()),
    "default": (lambda y: lambda a=y, *, b=y: (a + b) / 2, lambda r: r()),
    "method": (lambda y: Frozen(y).read, lambda r: r()),
    "partial": (lambda y: functools.partial(jnp.add, y), lambda r: r(0)),
    "JAX's partial": (lambda y: Box(jax.tree_util.Partial(jnp.add, y)), lambda r: r.y(0)),
    "static data": (lambda y: jax.tree_util.Partial(lambda: y), lambda r: r()),
    "object array": (object_array, lambda r: r[0, 1]),
    "object array inside": (lambda y: Box({0: (object_array(y),)}), lambda r: r.y[0][0][0, 1]),
    "generator": (lambda y: (item for item in (y,)), sum),
    "iterator inside": (lambda y: Box(map(Box, (y,))), lambda r: next(r.y).y),
}


@pytest.mark.parametrize(("pack", "unpack"), HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_decorator_stops_a_result_that_is_no_pytree(pack, unpack, transform):
    computed, passed_on = no_grad()(lambda x: pack(x * x)), no_grad()(pack)
    function = transform(lambda x: unpack(computed(x)) + unpack(passed_on(x)) + x)
    assert jax.value_and_grad(function)(jnp.float32(3)) == (15, 1)


def test_objects_keep_their_identity_and_the_callers_gradients():
    class Model:
        @no_grad()
        def update(self, log):
            self.square = self.weight * self.weight
            log.append(Box(self))
            return log[-1]

    def loss(weight):
        model, log = Model(), []
        model.weight, model.layers = weight, [weight, (weight,)]
        result = model.update(log)
        assert result is log[0] and result.y is model and model.weight is weight
        assert no_grad()(lambda: model)() is model
        return model.square + model.weight + model.layers[0] + model.layers[1][0]

    assert jax.value_and_grad(loss)(3.0) == jax.value_and_grad(jax.jit(loss))(3.0) == (18, 3)


GLOBAL = Box(None)


def test_a_global_object_keeps_its_gradients():
    def loss(x):
        GLOBAL.y = x
        return no_grad()(lambda: GLOBAL)().y

    assert jax.grad(loss)(3.0) == 1
    GLOBAL.y = None


def test_generators_yield_objects_without_gradient_but_spare_what_is_sent():
    def generator(x):
        return (yield (yield Box(x * x)))

    def loss(x, function):
        running, mine = function(x), Box(x)
        made = next(running)
        assert running.send(mine) is mine
        with pytest.raises(StopIteration) as stop:
            running.send(x)
        return made.y + mine.y + stop.value.value

    for function in (generator, lambda x: generator(x)):
        assert jax.value_and_grad(loss)(3.0, no_grad()(function)) == (15, 1)


def test_an_array_out_of_reach_is_refused_only_if_it_is_differentiated():
    def function(x):
        return no_grad()(lambda: slice(x * x))().stop

    assert jax.jit(function)(3.0) == 9
    for differentiated in (function, jax.jit(function)):
        with pytest.raises(TypeError, match=r"^no_grad: .* inside the result's slice"):
            jax.grad(differentiated)(3.0)


def test_a_jitted_function_follows_the_mode_at_each_call():
    outer, inner = jax.jit(jax.grad(tanh)), jax.grad(jax.jit(tanh))
    for mode in (True, False, True):
        with set_grad_enabled(mode):
            assert outer(0.5) == inner(0.5) == (SLOPE if mode else 0)


def test_rules_ignore_the_mode_in_which_they_run():
    enabled = jax.jit(enable_grad()(tanh))
    with no_grad():
        second = jax.grad(jax.grad(enabled))(0.5)
    assert second == pytest.approx(-2 * math.tanh(0.5) / math.cosh(0.5) ** 2)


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
    assert in_new_thread(lambda: (set_grad_enabled(False), jax.grad(tanh)(0.5))[1]) == 0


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
        yield await watch()

    async def consume():
        return [(*modes, is_grad_enabled()) async for modes in stream()]

    async def together():
        return await asyncio.gather(no_grad()(watch)(), watch(), consume())

    assert asyncio.run(together()) == [(False, False), (True, True), [(False, False, True)] * 2]


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="set_grad_enabled: mode must be a bool, got 0"):
        set_grad_enabled(0)
    with pytest.raises(TypeError, match=r"^no_grad: .* write @no_grad\(\)"):
        no_grad(tanh)
