"""How training computes the embedding: the one place where another method plugs in.

A method is a frozen dataclass of JSON values. It is static under `jit`, so changing it
recompiles. Its arrays are traced, so changing their values does not. Checkpoints hold both.
A step whose `error` is above 1 is not applied: the method is refined and the step is redone.
"""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxops.deepmd._embedding import Embed, embed_directly
from jaxops.deepmd._energy import Prediction
from jaxops.deepmd._model import Architecture, Model, Params

Arrays = dict[str, Any]


class Method(Protocol):
    def embed(self, arrays: Arrays) -> Embed:
        """The embedding function. It is traced."""

    def error(
        self, arrays: Arrays, architecture: Architecture, params: Params, prediction: Prediction
    ) -> jax.Array:
        """This device's error as a fraction of what is tolerated. It is traced, at every step."""

    def refined(self, arrays: Arrays, model: Model, error: float) -> "Embedding":
        """A better choice for these weights. It runs on the host, and alike in every process."""


class Embedding(NamedTuple):
    method: Method
    arrays: Arrays


@dataclass(frozen=True)
class Direct:
    """The embedding net on every neighbour slot, which has no error."""

    def embed(self, arrays: Arrays) -> Embed:
        return embed_directly

    def error(
        self, arrays: Arrays, architecture: Architecture, params: Params, prediction: Prediction
    ) -> jax.Array:
        return jnp.zeros((), architecture.dtype)

    def refined(self, arrays: Arrays, model: Model, error: float) -> Embedding:
        return Embedding(self, arrays)


# By the name under which checkpoints store them.
METHODS: dict[str, Any] = {"direct": Direct}


def choose_embedding(model: Model, exact: bool, saved: Embedding | None) -> Embedding:
    """The embedding that a run starts with; `saved` is that of the checkpoint it resumes."""
    return Embedding(Direct(), {}) if exact or saved is None else saved


def method_as_json(method: Any) -> dict[str, Any]:
    name = next(name for name, kind in METHODS.items() if kind is type(method))
    return {"name": name, "settings": asdict(method)}
