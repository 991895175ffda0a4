"""How many frames of each system make a batch, and how often each system is drawn.

An input's lists and ranges count groups of systems, so that a file is one entry however it splits.
"""

from collections.abc import Sequence

import numpy as np

from jaxops.deepmd._config import BatchRule, DataInput
from jaxops.deepmd._data.groups import SystemGroup, system_groups
from jaxops.deepmd._data.system import System
from jaxops.deepmd._errors import InputError


def kept_systems(systems: Sequence[System], options: DataInput) -> list[System]:
    """The systems that a "filter:n" batch size leaves."""
    rule = options.batch_size
    if not (isinstance(rule, BatchRule) and rule.kind == "filter"):
        return list(systems)
    kept = [system for system in systems if system.natoms <= rule.size]
    if not kept:
        raise InputError(
            f'batch_size is "filter:{rule.size}", which drops every system; '
            f"the smallest has {min(system.natoms for system in systems)} atoms"
        )
    return kept


def draws_per_batch(options: DataInput) -> int:
    rule = options.batch_size
    return rule.size if isinstance(rule, BatchRule) and rule.kind == "mixed" else 1


def batch_sizes(systems: Sequence[System], options: DataInput) -> tuple[int, ...]:
    """The frames that one draw takes from each system."""
    rule = options.batch_size
    if isinstance(rule, int):
        return (rule,) * len(systems)
    if isinstance(rule, tuple):
        groups = system_groups(systems)
        _check_length("batch_size", rule, groups)
        return tuple(size for size, group in zip(rule, groups, strict=True) for _ in group.systems)
    if rule.kind == "mixed":
        return (1,) * len(systems)
    if rule.kind == "auto":
        return tuple(-(-rule.size // system.natoms) for system in systems)
    return tuple(max(1, rule.size // system.natoms) for system in systems)


def probabilities(systems: Sequence[System], batches: np.ndarray, options: DataInput) -> np.ndarray:
    """The chance of drawing each system, given how many ``batches`` each holds."""
    groups = system_groups(systems)
    group_of = np.repeat(np.arange(len(groups)), [len(group.systems) for group in groups])
    totals = np.bincount(group_of, batches)
    return _group_probabilities(groups, totals, options)[group_of] * (batches / totals[group_of])


def _group_probabilities(
    groups: Sequence[SystemGroup], batches: np.ndarray, options: DataInput
) -> np.ndarray:
    if options.sys_probs is not None:
        _check_length("sys_probs", options.sys_probs, groups)
        weights = _given_probabilities(np.array(options.sys_probs), batches)
    elif isinstance(options.auto_prob, str):
        weights = np.ones(len(groups)) if options.auto_prob == "prob_uniform" else batches
    else:
        weights = np.zeros(len(groups))
        for block in options.auto_prob:
            if block.start >= len(groups):
                raise InputError(
                    f"auto_prob has the range {block.start}:{block.stop}, "
                    f"but the systems found are numbered from 0 to {len(groups) - 1}"
                )
            share = batches[block.start : block.stop]
            weights[block.start : block.stop] = block.weight * (share / share.sum())
    return weights / weights.sum()


def _given_probabilities(given: np.ndarray, batches: np.ndarray) -> np.ndarray:
    open_share = np.where(given < 0, batches, 0)
    total = given[given > 0].sum()
    if total > 1 + 1e-5 or (total < 1 - 1e-5 and not open_share.any()):
        raise InputError(
            f"sys_probs adds up to {total:g}, but it must add up to 1, "
            "or to less if negative entries share the rest"
        )
    return np.maximum(given, 0) + max(0, 1 - total) * open_share / max(1, open_share.sum())


def _check_length(key: str, entries: Sequence[float], groups: Sequence[SystemGroup]) -> None:
    if len(entries) != len(groups):
        names = ", ".join(group.name for group in groups[:5]) + ", ..." * (len(groups) > 5)
        raise InputError(
            f"{key} has {len(entries)} entries, but it needs one for each of the "
            f"{len(groups)} systems found ({names})"
        )
