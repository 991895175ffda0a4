"""Paddle's per-thread switch for whether results carry gradients."""

import functools
import inspect
import operator
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, MappingView
from typing import Any, Never, TypeVar, cast

import jax
import numpy as np

from jaxops import _grad_trace
from jaxops._grad_trace import State, is_transforming, stopped, swap_state

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether what this thread computes carries gradients. Every thread starts with ``True``.

    >>> with no_grad():
    ...     is_grad_enabled()
    False
    """
    return bool(_grad_trace.mode.value)


def _output(result: Any, enabled: bool) -> Any:
    """A decorated function's result, which may hold arrays that it only passed on."""
    if enabled or not is_transforming():
        return result
    try:
        # Unless it is given is_leaf, JAX warns about leaves that are iterators.
        leaves, structure = jax.tree.flatten(
            result, is_leaf=lambda x: isinstance(x, Iterator | MappingView)
        )
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted is no pytree.
        return result
    detached = list(map(stopped, leaves))
    is_same = all(map(operator.is_, leaves, detached))
    return result if is_same else jax.tree.unflatten(structure, detached)


@types.coroutine
def _resume_in_mode(body: Any, state: list[State], enabled: bool) -> Generator:
    """Drive a generator or an awaitable, which has its own state only while it runs."""
    resume, argument = body.send, None
    while True:
        callers_state = swap_state(state[0])
        try:
            yielded = resume(argument)
        except StopIteration as stop:
            return _output(stop.value, enabled)
        finally:
            state[0] = swap_state(callers_state)
        try:
            resume, argument = body.send, (yield _output(yielded, enabled))
        except BaseException as error:  # GeneratorExit too: clean-up runs in the body's mode.
            resume, argument = body.throw, error


def _decorate(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    def plain(*args: Any, **kwargs: Any) -> Any:
        with _GradMode(enabled):
            return _output(function(*args, **kwargs), enabled)

    def generator(*args: Any, **kwargs: Any) -> Generator:
        return (yield from _resume_in_mode(function(*args, **kwargs), [State(enabled)], enabled))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        body = function(*args, **kwargs)
        return await cast(Any, _resume_in_mode(body, [State(enabled)], enabled))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator:
        # All steps share one state, since a block in the body may span several.
        body, state = function(*args, **kwargs), [State(enabled)]
        step = body.asend(None)
        while True:
            try:
                item = await cast(Any, _resume_in_mode(step, state, enabled))
            except StopAsyncIteration:
                return
            try:
                step = body.asend((yield item))
            except BaseException as error:
                step = body.athrow(error)

    if inspect.isgeneratorfunction(function):
        return generator
    if inspect.iscoroutinefunction(function):
        return coroutine
    if inspect.isasyncgenfunction(function):
        return async_generator
    return plain


class _SavedStates(threading.local):
    def __init__(self) -> None:
        self.stack: list[State] = []


class _GradMode:
    """A context manager and decorator that threads and nested blocks may share."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._saved = _SavedStates()

    def __enter__(self) -> None:
        self._saved.stack.append(swap_state(State(self._enabled)))

    def __exit__(self, *exception: object) -> None:
        swap_state(self._saved.stack.pop())

    def __call__(self, function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"{type(self).__name__}: function must be callable, got {function!r}")
        return cast(_Function, functools.wraps(function)(_decorate(function, self._enabled)))


def _refuse_arguments(name: str, arguments: tuple[Any, ...]) -> None:
    if arguments:
        raise TypeError(
            f"{name}: expected no arguments, got {arguments[0]!r}; as a decorator, write @{name}()"
        )


class no_grad(_GradMode):
    """Turn gradients off, as ``with no_grad():`` or as the decorator ``@no_grad()``.

    Whatever is computed meanwhile, by jaxops or any other JAX code, is a constant to the
    derivatives that are being taken outside. A ``jax.grad`` that begins inside gives the true
    derivative, which is such a constant too. The decorator also stops the gradient of arrays that
    the function only passes on in a pytree.

    A jitted function follows the mode at each call. A decorated generator or coroutine has the
    mode only while it runs. A ``with`` block sets its thread's mode until it ends, even across
    ``yield`` or ``await``.

    >>> float(jax.grad(lambda x: x * no_grad()(jnp.exp)(x))(0.0))
    1.0
    >>> with no_grad():
    ...     float(jax.grad(jnp.sin)(0.0))
    1.0
    """

    def __init__(self, *unexpected: Never) -> None:
        _refuse_arguments("no_grad", unexpected)
        super().__init__(False)


class enable_grad(_GradMode):
    """Turn gradients back on, as ``with enable_grad():`` or as the decorator ``@enable_grad()``.

    >>> with no_grad(), enable_grad():
    ...     is_grad_enabled()
    True
    """

    def __init__(self, *unexpected: Never) -> None:
        _refuse_arguments("enable_grad", unexpected)
        super().__init__(True)


class set_grad_enabled(_GradMode):
    """Set this thread's mode: at once as a plain call, or for a block or a decorated function.

    >>> with set_grad_enabled(False):
    ...     is_grad_enabled()
    False
    >>> is_grad_enabled()
    True
    """

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool | np.bool_):
            raise TypeError(f"set_grad_enabled: mode must be a bool, got {mode!r}")
        super().__init__(bool(mode))
        self._replaced = {threading.get_ident(): swap_state(State(self._enabled))}

    def _undo_plain_call(self) -> None:
        if threading.get_ident() in self._replaced:
            swap_state(self._replaced.pop(threading.get_ident()))

    def __enter__(self) -> None:
        self._undo_plain_call()
        super().__enter__()

    def __call__(self, function: _Function) -> _Function:
        self._undo_plain_call()
        return super().__call__(function)
