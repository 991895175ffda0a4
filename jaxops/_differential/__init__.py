"""Differential operators in one pass: truncated Taylor series pushed through a jaxpr."""

from jaxops._differential.folx_rules import register_if_folx_is_loaded
from jaxops.define._registry import listeners

listeners.append(register_if_folx_is_loaded)
