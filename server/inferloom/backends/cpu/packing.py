"""Lays out the right-hand side of a product as the tiles read it: [*batch, group, panel, *summed, width].

The columns of a group are cut into panels, the last one filled with zeros, so that a tile walks through adjacent
memory. Weights are packed once. Anything else is packed by a launch of its own on every run.
"""

from typing import Any

import numpy as np

from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import Load, Position, SizeOf
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.graph.sizes import Shape


def packed_shape(product: Product, width: int) -> Shape:
    shape, lead = product.b.shape, product.batch_rank + 1
    return (*shape[:lead], sizes.ceiling_divide(shape[-1], width), *shape[lead:-1], width)


def pack_weights(product: Product, panels: np.ndarray) -> None:
    """Fill `panels`, which start as zeros."""
    weights, width = product.b.array(), panels.shape[-1]
    by_panel = np.moveaxis(panels, product.batch_rank + 1, 0)
    for number, panel in enumerate(by_panel):
        part = weights[..., number * width : (number + 1) * width]
        panel[..., : part.shape[-1]] = part


def packing_launch(launch: Launch, product: Product, width: int) -> Launch:
    b, lead = product.b, product.batch_rank + 1
    target = View.dense(b.dtype, packed_shape(product, width))
    strides: Any = (*b.strides[:lead], b.strides[-1] * width, *b.strides[lead:])
    exists = None
    if sizes.exact_quotient(b.shape[-1], width) is None:
        exists = Position(lead) * width + Position(len(b.shape)) < SizeOf(b.shape[-1])
    return Launch(launch.layers, "pack", target, Load(b.buffer, b.offset, dict(enumerate(strides)), guard=exists))
