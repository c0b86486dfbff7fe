"""What each operator means: its NumPy function, its shape rule and its traits. Importing this registers them."""

from inferloom.ops import (
    contractions,
    creation,
    indexing,
    normalisation,
    pointwise,
    products,
    quantisation,
    recurrence,
    reductions,
    resampling,
    scattering,
    selection,
    views,
    windows,
)

__all__ = [
    "contractions",
    "creation",
    "indexing",
    "normalisation",
    "pointwise",
    "products",
    "quantisation",
    "recurrence",
    "reductions",
    "resampling",
    "scattering",
    "selection",
    "views",
    "windows",
]
