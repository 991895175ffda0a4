"""Check that an operator works under every JAX transformation."""

from jaxops._public import publish as _publish
from jaxops.testing._check_op import check_op

__all__ = ["check_op"]

_publish(__name__)
