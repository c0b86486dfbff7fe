"""What each operator means: its NumPy function, its shape rule and its traits. Importing this registers them."""

from inferloom.ops import creation, indexing, normalisation, pointwise, products, reductions, views, windows

__all__ = ["creation", "indexing", "normalisation", "pointwise", "products", "reductions", "views", "windows"]
