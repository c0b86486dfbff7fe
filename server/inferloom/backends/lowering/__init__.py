"""Turns a run of nodes into launches that any compiling back end can render. Importing this registers the lowerings."""

from inferloom.backends.lowering import (
    contractions,
    detection,
    integer_products,
    movement,
    normalisation,
    pointwise,
    products,
    quantisation,
    recurrence,
    reductions,
    resampling,
    selection,
    sweeps,
    trees,
    windows,
)
from inferloom.backends.lowering.program import Program, lower, refusal

__all__ = [
    "Program",
    "contractions",
    "detection",
    "integer_products",
    "lower",
    "movement",
    "normalisation",
    "pointwise",
    "products",
    "quantisation",
    "recurrence",
    "reductions",
    "refusal",
    "resampling",
    "selection",
    "sweeps",
    "trees",
    "windows",
]
