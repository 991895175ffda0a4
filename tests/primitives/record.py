"""What an operator's author writes to have it put through `jaxops.testing.check_op`.

Any ``tests/primitives/**/records*.py`` may list records, and ``test_every_primitive.py`` runs them
all (``-k name`` picks one)::

    RECORDS = [
        Record("tanh", jaxops.tanh, jnp.tanh),
        Record("mod", jaxops.mod, jnp.mod, [7.3, -7.3], 2.1, dtypes=[*FLOATS, "int32"]),
        Record("gaussian", jaxops.gaussian_random, norm.cdf, 0.5, 2.0, kind="random"),
        Record("reverse", jaxops.sequence_reverse, reverse, tensor, kind="structured", linear=[0]),
    ]

A skipped check needs its reason: ``skip={"jet": "JAX has no Taylor rule for scatter"}``.
"""

from unittest import mock

from jaxops.testing import _check_op, check_op

FLOATS = ("float16", "bfloat16", "float32", "float64")


class Record:
    """A unique name, followed by the arguments of `check_op`."""

    def __init__(self, name, op, reference, *examples, skip=None, **options):
        skip = {} if skip is None else skip
        if not isinstance(skip, dict) or not all(skip.values()) or "only" in options:
            raise TypeError(f"{name}: leave a check out with skip={{check: reason}}")
        self.name, self.op, self.reference, self.examples = name, op, reference, examples
        self.skip, self.options = skip, options

    def check(self, **overrides):
        options = {"name": self.name, "skip": list(self.skip), **self.options, **overrides}
        check_op(self.op, self.reference, *self.examples, **options)

    def subject(self):
        """The operator and its example as the checks would get them, without running any."""
        run_checks = mock.Mock(return_value={})
        with mock.patch.multiple(_check_op, run_checks=run_checks, _try_reference=mock.DEFAULT):
            self.check()
        return run_checks.call_args.args[1]
