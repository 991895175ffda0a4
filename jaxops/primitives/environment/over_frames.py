"""From a primitive on one frame, with strict dtypes, to an operator on a batch of frames."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxops._dtypes import working_dtype


def float_dtypes(*operands: Any) -> tuple[np.dtype, np.dtype]:
    """The dtype of the results, and the one to compute in, which is at least float32."""
    result = np.dtype(jnp.result_type(*(x.dtype for x in operands if x is not None), float))
    return result, working_dtype(result)


def over_frames(function: Callable[..., Any], operands: Sequence[jax.Array]) -> Any:
    """Map over the first axis. If an operand is explicitly sharded along it, all become so."""
    shardings = [jax.typeof(x).sharding for x in operands]
    for sharding in shardings:
        if (axis := sharding.spec.partitions[0]) is not None:
            operands = jax.reshard(list(operands), sharding.update(spec=PartitionSpec(axis)))
            break
    return jax.vmap(function)(*operands)
