"""Check that an operator works under every JAX transformation, and how accurate it is."""

from jaxops._public import publish as _publish
from jaxops.testing._check_accuracy import check_accuracy
from jaxops.testing._check_op import check_op

__all__ = ["check_accuracy", "check_op"]

_publish(__name__)
