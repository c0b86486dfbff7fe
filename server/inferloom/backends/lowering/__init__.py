"""Turns a run of nodes into launches that any compiling back end can render. Importing this registers the lowerings."""

from inferloom.backends.lowering import movement, pointwise, products, reductions, windows
from inferloom.backends.lowering.program import Program, lower, refusal

__all__ = ["Program", "lower", "movement", "pointwise", "products", "reductions", "refusal", "windows"]
