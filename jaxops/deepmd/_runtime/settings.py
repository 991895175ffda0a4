"""Shielding the application from the settings of the program that calls it."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxops import enable_grad


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """The settings that this package is written for, in this thread, for a block or a function.

    Every entry point runs under it. The 64-bit mode is not among them, as it depends on the model.
    """
    with (
        enable_grad(),  # Forces are derivatives, and yet results.
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
        jax.threefry_partitionable(True),  # A seed gives the same initial weights everywhere.
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        # Compiled calls report faults as NaN or infinity, which the host then mends or explains.
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="warn", under="ignore"),
    ):
        yield
