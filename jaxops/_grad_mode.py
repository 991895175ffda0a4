"""Paddle's per-thread switch for whether operators carry gradients."""

import functools
import inspect
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Never, TypeVar, cast

import jax
import numpy as np

from jaxops._detach import Detacher
from jaxops._detach import detach as detach

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Unlike a Python global, this is part of JAX's cache keys, so jit retraces when it changes.
_mode = jax.make_user_context(True)


def is_grad_enabled() -> bool:
    """Whether jaxops results carry gradients in this thread. Every thread starts with ``True``.

    >>> with no_grad():
    ...     is_grad_enabled()
    False
    """
    return bool(_mode.value)


def _swap_mode(enabled: bool) -> bool:
    previous = is_grad_enabled()
    _mode(enabled).__enter__()  # JAX's only public setter for one thread.
    return previous


@types.coroutine
def _resume_in_mode(body: Any, enabled: bool, finish: Detacher) -> Generator:
    """Drive a generator or an awaitable, which has its own mode only while it runs."""
    resume, argument = body.send, None
    while True:
        callers_mode = _swap_mode(enabled)
        try:
            yielded = resume(argument)
        except StopIteration as stop:
            return finish(stop.value)
        finally:
            enabled = _swap_mode(callers_mode)
        try:
            resume, argument = body.send, (yield finish(yielded))
            finish.spare(argument)
        except BaseException as error:  # GeneratorExit too: clean-up runs in the body's mode.
            resume, argument = body.throw, error


def _decorate(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    def detacher(args: Any, kwargs: Any) -> Detacher:
        return Detacher((function, args, kwargs), active=not enabled)

    def plain(*args: Any, **kwargs: Any) -> Any:
        finish = detacher(args, kwargs)
        with _GradMode(enabled):
            return finish(function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator:
        finish = detacher(args, kwargs)
        return (yield from _resume_in_mode(function(*args, **kwargs), enabled, finish))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        finish = detacher(args, kwargs)
        return await cast(Any, _resume_in_mode(function(*args, **kwargs), enabled, finish))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator:
        finish, body = detacher(args, kwargs), function(*args, **kwargs)
        step = body.asend(None)
        while True:
            try:
                item = await cast(Any, _resume_in_mode(step, enabled, finish))
            except StopAsyncIteration:
                return
            try:
                finish.spare(sent := (yield item))
                step = body.asend(sent)
            except BaseException as error:
                step = body.athrow(error)

    if inspect.isgeneratorfunction(function):
        return generator
    if inspect.iscoroutinefunction(function):
        return coroutine
    if inspect.isasyncgenfunction(function):
        return async_generator
    return plain


class _SavedModes(threading.local):
    def __init__(self) -> None:
        self.stack: list[bool] = []


class _GradMode:
    """A context manager and decorator that threads and nested blocks may share."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._saved = _SavedModes()

    def __enter__(self) -> None:
        self._saved.stack.append(_swap_mode(self._enabled))

    def __exit__(self, *exception: object) -> None:
        _swap_mode(self._saved.stack.pop())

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

    A ``with`` block reaches jaxops operators only: plain ``jax.numpy`` code inside it keeps its
    gradient. The decorator also stops the gradient of the function's whole output, be that a
    pytree, any other object, a closure or an iterator. An object that is no pytree and is older
    than the call, such as ``self``, keeps the gradients of the arrays that it came with. To tell
    those apart, each call under a transformation first visits every Python object that the
    function and its arguments refer to, so hold large data in arrays, not in long lists.

    A jitted function follows the mode at each call. A decorated generator or coroutine has the
    mode only while it runs; a ``with`` block held across ``yield`` or ``await`` in an undecorated
    one leaks its mode to the caller.

    >>> float(jax.grad(no_grad()(jnp.sin))(1.0))
    0.0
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
        self._replaced = {threading.get_ident(): _swap_mode(self._enabled)}

    def _undo_plain_call(self) -> None:
        if threading.get_ident() in self._replaced:
            _swap_mode(self._replaced.pop(threading.get_ident()))

    def __enter__(self) -> None:
        self._undo_plain_call()
        super().__enter__()

    def __call__(self, function: _Function) -> _Function:
        self._undo_plain_call()
        return super().__call__(function)
