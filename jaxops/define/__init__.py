"""Declare an operator as a JAX primitive from its formula and its derivative rules.

Each declaring function registers abstract evaluation, the XLA lowering, the JVP, the transpose,
batching and Taylor mode, and returns a callable that checks its operands.
"""

from jaxops._public import publish as _publish
from jaxops.define._elementwise import elementwise
from jaxops.define._operator import Operator, composite
from jaxops.define._sampler import sampler
from jaxops.define._smooth import smooth
from jaxops.define._structured import structured

__all__ = ["Operator", "composite", "elementwise", "sampler", "smooth", "structured"]

_publish(__name__)
