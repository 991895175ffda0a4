"""Stopping the gradient of every traced array in a result, whatever holds it."""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, MappingView
from typing import Any, Never

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

Objects = dict[int, Any]  # By id. Holding them keeps the ids from being reused.

# Through these the whole program could be reached.
_PROGRAM = (type, types.ModuleType, types.CodeType, types.FrameType)
# Attributes of built-in types that can be set, but are no slots.
_SETTABLE: dict[type, str] = {
    types.CellType: "cell_contents",
    types.FunctionType: "__defaults__",
    BaseException: "args",
}

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def detach(tree: Any) -> Any:
    """Stop the gradient of every traced leaf. A tree with none is returned as it is."""
    return _map_leaves(lambda x: jax.lax.stop_gradient(x) if _is_tracer(x) else x, tree)


class Detacher:
    """Detaches the results of one call. It is made before the call, from the call's inputs.

    A pytree is rebuilt. Any other object keeps its identity and has its arrays replaced in place,
    except where the object and the array are both older than the call: the caller owns those, and
    may still differentiate through them.
    """

    def __init__(self, inputs: Any, *, active: bool) -> None:
        self._active = active
        self._older: Objects = {}
        self.spare(inputs)

    def spare(self, inputs: Any) -> None:
        """Count everything that can be reached from ``inputs`` as older than the call."""
        if self._active and _is_transforming():
            self._older |= _reachable([inputs], with_globals=True)

    def __call__(self, result: Any) -> Any:
        if not self._active:
            return result
        result = detach(result)
        if not _is_transforming():
            return result
        holders = _reachable(x for x in _pytree_parts(result) if not _is_tracer(x))
        if not any(map(_is_tracer, holders.values())):
            return result
        # Python may make an object's dict only when asked for it, so a dict has its owner's age.
        for owner in list(holders.values()):
            if not _is_jax(owner) and (attributes := _attributes(owner)):
                holders[id(attributes)] = attributes
                if id(owner) in self._older:
                    self._older[id(attributes)] = attributes
        for holder in holders.values():
            if not (_is_jax(holder) or isinstance(holder, tuple) or _is_built_in_iterator(holder)):
                self._detach_in_place(holder)
        return _map_leaves(
            lambda x: x if _is_jax(x) else self._replacement(x, in_older=False), result
        )

    def _detach_in_place(self, holder: Any) -> None:
        def replacement(value: Any) -> Any:
            return self._replacement(value, in_older=id(holder) in self._older)

        changes = {id(x): (x, new) for x in _parts(holder) if (new := replacement(x)) is not x}
        if not changes:
            return
        for read, write in _places(holder):
            # An empty slot or cell cannot be read, and a built-in type's slot may be read-only.
            with contextlib.suppress(AttributeError, ValueError):
                if id(value := read()) in changes:
                    write(changes[id(value)][1])
        if isinstance(holder, functools.partial):
            args = changes.get(id(holder.args), (None, holder.args))[1]
            holder.__setstate__((holder.func, args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        for name, value in (attributes := _attributes(holder)).items():
            if id(value) in changes:
                attributes[name] = changes[id(value)][1]
        _refuse_derivatives(holder, [x for x in _parts(holder) if id(x) in changes])

    def _replacement(self, value: Any, *, in_older: bool) -> Any:
        """A detached stand-in for a value that cannot be changed in place, or else the value."""
        is_older = id(value) in self._older
        if in_older and is_older:
            return value
        if _is_jax(value):
            # An array that outlived its own transformation has no gradient to stop.
            with contextlib.suppress(jax.errors.UnexpectedTracerError):
                return detach(value)
        elif isinstance(value, tuple):
            items = [self._replacement(item, in_older=in_older) for item in value]
            return value if _are_same(value, items) else tuple.__new__(type(value), items)
        elif _is_built_in_iterator(value) and not is_older:
            holds_arrays = any(map(_is_tracer, _reachable([value]).values()))
            return _DetachedIterator(value, self) if holds_arrays else value
        return value


class _DetachedIterator:
    """Stands in for a generator or a built-in iterator, whose variables cannot be replaced."""

    def __init__(self, iterator: Any, detacher: Detacher) -> None:
        self._iterator, self._detacher = iterator, detacher

    def __iter__(self) -> "_DetachedIterator":
        return self

    def __next__(self) -> Any:
        return self._resume(next, self._iterator)

    def send(self, value: Any) -> Any:
        self._detacher.spare(value)
        return self._resume(self._iterator.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._iterator.throw, *error)

    def close(self) -> None:
        self._iterator.close()

    def _resume(self, step: Any, *arguments: Any) -> Any:
        try:
            item = step(*arguments)
        except StopIteration as stop:
            stop.value = self._detacher(stop.value)
            raise
        return self._detacher(item)


def _is_transforming() -> bool:
    """Outside every transformation nothing is traced, so no object needs to be searched."""
    return bool(get_opaque_trace_state() != _UNTRANSFORMED)


def _is_jax(value: Any) -> bool:
    """JAX's own objects lead to the state of its traces, which must stay as it is."""
    return str(type(value).__module__).partition(".")[0] in ("jax", "jaxlib")


def _is_tracer(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _is_object_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype == object


def _is_built_in_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and type(value).__module__ in ("builtins", "itertools")


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    # Unless it is given is_leaf, JAX warns about leaves that are iterators.
    return jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Iterator | MappingView))


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = _flatten(tree)
    mapped = list(map(function, leaves))
    return tree if _are_same(leaves, mapped) else structure.unflatten(mapped)


def _pytree_parts(tree: Any) -> list[Any]:
    """The leaves and the static data of a pytree."""
    parts, structure = _flatten(tree)
    nodes = [structure]
    for node in nodes:
        nodes += node.children()
        parts += node.node_data() or ()
    return parts


def _reachable(roots: Iterable[Any], *, with_globals: bool = False) -> Objects:
    found: Objects = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in found or issubclass(type(value), (*_PROGRAM, Detacher, _DetachedIterator)):
            continue
        found[id(value)] = value
        pending += _parts(value)
        if with_globals and type(value) is types.FunctionType:
            pending += map(value.__globals__.get, value.__code__.co_names)
    return found


def _parts(value: Any) -> list[Any]:
    """What a value refers to, less numbers, strings and the like, which can hold no array."""
    if type(value) is types.FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    elif _is_jax(value):
        parts = [*_pytree_parts(value), getattr(value, "__wrapped__", None)]
    elif _is_object_array(value):
        parts = [*gc.get_referents(value), *np.asarray(value).flat]
    else:
        parts = gc.get_referents(value)
    # The collector tracks neither a NumPy array nor a dict or tuple that holds only such.
    return [x for x in parts if gc.is_tracked(x) or type(x) in (dict, tuple) or _is_object_array(x)]


def _attributes(holder: Any) -> dict[str, Any]:
    """The instance's dict, found without running a ``__getattr__``."""
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    """A getter and a setter for each item and slot. They bypass overrides, such as frozen ones."""
    partial, kind = functools.partial, type(holder)
    if _is_object_array(holder):
        items = np.asarray(holder)
        for index in np.ndindex(items.shape):
            yield partial(items.__getitem__, index), partial(items.__setitem__, index)
    for base in kind.__mro__:
        if base in (dict, list, collections.deque):
            for key in list(dict.keys(holder)) if base is dict else range(base.__len__(holder)):
                yield partial(base.__getitem__, holder, key), partial(base.__setitem__, holder, key)
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) or name == _SETTABLE.get(base):
                yield partial(slot.__get__, holder), partial(slot.__set__, holder)


def _refuse_derivatives(holder: Any, parts: list[Any]) -> None:
    """Under ``jit`` it is not yet known whether anything is differentiated, so raise only then."""
    arrays = [x for x in _flatten(parts)[0] if _is_tracer(x)]
    if not arrays:
        return
    kind = type(holder).__name__

    def refuse(*_: Any) -> Never:
        raise TypeError(
            f"no_grad: cannot stop the gradient of an array inside the result's {kind}; "
            "return the array in a pytree or an ordinary object"
        )

    unchanged = jax.custom_jvp(lambda arrays: arrays)
    unchanged.defjvp(refuse)
    unchanged(arrays)
