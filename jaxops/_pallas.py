"""Whether the code being traced is the body of a Pallas kernel."""

import sys

import jax

# For derivative rules, which JAX may trace after the kernel's body has ended.
kernel_context = jax.make_user_context(False)

_NO_SUCH_AXIS = 2**31


def in_pallas_kernel() -> bool:
    # Newer JAX has it under both names, and importing the first does not import the second.
    pallas = sys.modules.get("jax.pallas") or sys.modules.get("jax.experimental.pallas")
    if pallas is None:
        return False
    if kernel_context.value:
        return True
    # Pallas has no predicate for this. Only inside a kernel does it get as far as the grid's axes.
    try:
        pallas.num_programs(_NO_SUCH_AXIS)
    except (AssertionError, AttributeError):
        return False
    except (ValueError, IndexError):
        pass
    return True
