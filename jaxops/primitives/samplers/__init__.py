"""The random operators, which take JAX's keys."""
