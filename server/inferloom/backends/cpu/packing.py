"""Lays out the right-hand side of a product as the tiles read it: [*batch, group, panel, *summed, width].

The columns of a group are cut into panels, the last one filled with zeros, so that a tile walks through adjacent
memory. Weights are packed once. Anything else is packed by a launch of its own on every run.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from inferloom.backends.cpu.memory import Weights
from inferloom.backends.cpu.microkernels import WORD
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import Load, Position, SizeOf
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes


def is_weights(view: View) -> bool:
    return view.buffer.constant is not None and view.is_static


def sample(count: int) -> np.ndarray:
    """Up to 64 places, spread by the golden ratio so that they follow no pattern of the weights."""
    return np.unique((np.arange(64) * 0.6180339887 % 1 * count).astype(int))


def is_finite(weights: np.ndarray) -> bool:
    """Huge ones may count as infinite."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(weights.sum(dtype=np.float32)))


def is_whole(weights: np.ndarray) -> bool:
    """Whether they seem to be whole numbers or simple fractions, whose plain sums are exact."""
    with np.errstate(all="ignore"):
        return not np.any(weights.flat[sample(weights.size)] * 256 % 1)


def key_of(view: View) -> Hashable:
    return view.buffer.key or view.buffer, view.shape, view.strides, view.offset


def packed_weights(
    weights: Weights,
    product: Product,
    tiles: Tiles,
    depth: int,
    matrices: Callable[[], np.ndarray],
    recipe: Hashable = None,
) -> View:
    """`matrices` gives B as the tiles want it, [*batch, group, *summed, columns], with `depth` summed elements in all.

    It is called only if no plan has these weights packed by this `recipe` for these tiles, perhaps on another thread.
    """
    shape: Any = product.b.shape
    lead, width = product.batch_rank + 1, tiles.panel_width(shape[-1])

    def fill(panels: np.ndarray) -> None:
        b, whole = matrices(), shape[-1] // width
        by_panel = np.moveaxis(panels.reshape(*panels.shape[: lead + 1], *b.shape[lead:-1], width), lead, -2)
        by_panel[..., :whole, :] = b[..., : whole * width].reshape(*b.shape[:-1], whole, width)
        by_panel[..., whole:, : shape[-1] % width] = b[..., None, whole * width :]

    key = (key_of(product.b), tiles, recipe)
    packed = (*shape[:lead], -(-shape[-1] // width), depth, width)
    return View.of(weights.get(key, packed, tiles.storage, fill, may_wait=True), key)


def in_words(b: np.ndarray) -> np.ndarray:
    """[..., depth, columns] as [..., words, columns]. A word holds neighbours along the depth, and then zeros."""
    (*lead, depth, columns), per_word = b.shape, WORD.itemsize // b.itemsize
    result = np.zeros((*lead, -(-depth // per_word), columns, per_word), b.dtype)
    for part in range(per_word):
        result[..., : len(range(part, depth, per_word)), :, part] = b[..., part::per_word, :]
    return result.view(WORD)[..., 0]


def packing_launch(launch: Launch, product: Product, tiles: Tiles) -> Launch:
    b, lead = product.b, product.batch_rank + 1
    width = tiles.panel_width(b.shape[-1]) if isinstance(b.shape[-1], int) else tiles.widest
    target = View.dense(b.dtype, (*b.shape[:lead], sizes.ceiling_divide(b.shape[-1], width), *b.shape[lead:-1], width))
    strides: Any = (*b.strides[:lead], b.strides[-1] * width, *b.strides[lead:])
    exists = None
    if sizes.exact_quotient(b.shape[-1], width) is None:
        exists = Position(lead) * width + Position(len(b.shape)) < SizeOf(b.shape[-1])
    return Launch(launch.layers, "pack", target, Load(b.buffer, b.offset, dict(enumerate(strides)), guard=exists))
