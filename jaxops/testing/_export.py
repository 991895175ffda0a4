"""Checks on exporting, and on lowering for accelerators."""

import importlib.util
from collections.abc import Iterator

import jax
from jax import export

from jaxops.testing._compare import Unavailable, step
from jaxops.testing._probe import Probe
from jaxops.testing._subject import Subject


def symbolic_shapes(s: Subject) -> Iterator[Probe]:
    """A structured operator's shapes are tied to each other, so a batch axis is the free one."""
    (size,) = export.symbolic_shape("n")
    if s.kind == "elementwise":
        call, leaves, expected = s.call, s.leaves, s.truth.value
    else:
        call, leaves, expected = jax.vmap(s.call), s.batch, s.looped().value
    with step("export"):
        types = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in leaves]
        exported = export.export(jax.jit(call))(*types)
    yield Probe("calling the export", exported.call, leaves, expected)


def serialization(s: Subject) -> Iterator[Probe]:
    if importlib.util.find_spec("flatbuffers") is None:
        raise Unavailable("it needs flatbuffers: pip install flatbuffers")
    with step("a round trip"):
        exported = export.export(jax.jit(s.call))(*s.leaves)
        restored = export.deserialize(exported.serialize(vjp_order=int(s.differentiable)))
    gradient = s.first_order(restored.call)
    yield Probe("grad of the restored export", gradient, s.leaves, s.truth.first_order, order=1)


def platforms(s: Subject) -> None:
    # Export itself refuses host callbacks, and custom calls that are not known to be stable.
    with step("lowering for CUDA and TPU, with the gradient"):
        export.export(jax.jit(s.first_order()), platforms=("cuda", "tpu"))(*s.leaves)
