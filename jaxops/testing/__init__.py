"""Check that an operator works under every JAX transformation."""

from jaxops.testing._check_op import check_op

__all__ = ["check_op"]
