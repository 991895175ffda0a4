import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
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
