"""The descriptors, a folder each. The first is the one of an input that names no type."""

from jaxops.deepmd._descriptors import dpa1, se_a

DESCRIPTORS = (se_a.KIND, *dpa1.KINDS)
