"""Each operator's gradient, written with standard operators, by family. Importing this registers them."""

from inferloom.ops.gradients import indexing, normalisation, pointwise, products, reductions, views, windows
from inferloom.ops.gradients.base import GRADIENTS, Site

__all__ = ["GRADIENTS", "Site", "indexing", "normalisation", "pointwise", "products", "reductions", "views", "windows"]
