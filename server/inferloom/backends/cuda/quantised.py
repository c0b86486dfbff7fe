"""Lays block-quantised weights out for tensor cores, which get them from codes in registers. See `multiply_codes`.

[slab of 64 along the depth][8 columns]    one record: a block copies its tile's records as one run
record    [column][4 lanes][words]         a lane's 16 codes. A word's low half has the first of each pair.
          [column][groups]                 a scale, and 1024 plus the zero point, as a pair of halves
"""

from typing import NamedTuple

import numpy as np

from inferloom.backends.lowering.launches import PANEL, Blocks, Product
from inferloom.backends.lowering.views import View

_SLAB, _WIDEST_TILE = 64, 128
# In the halves from this one on, the last bit is worth 1. A code is made a number by putting it there.
_BIAS = 1024


class Records(NamedTuple):
    # [slab, columns rounded up to the widest tile / 8, halves of a record]
    view: View
    bits: int
    # How many scales a column has in a slab.
    groups: int

    @property
    def size(self) -> int:
        """Of one, in bytes."""
        return 8 * (_SLAB * self.bits // 8 + 4 * self.groups)


def suits_records(product: Product) -> bool:
    blocks = product.blocks
    if not blocks or blocks.codebook or blocks.block % 32 or product.batch_rank or product.a.buffer.dtype != np.float16:
        return False
    scales, zeros = blocks.scales.array().astype(np.float32), _zeros(blocks).astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        is_kept = np.abs(scales.astype(np.float16) - scales) <= np.abs(scales).max(1, keepdims=True) / 2**10
    return bool(is_kept.all() and ((zeros == np.rint(zeros)) & (zeros >= 0) & (zeros < _BIAS)).all())


def records_of(blocks: Blocks) -> Records:
    words, scales, zeros = blocks.codes.array(), blocks.scales.array(), _zeros(blocks)
    depth, groups = scales.shape[1] * blocks.block, max(_SLAB // blocks.block, 1)
    slabs, fragments = -(-depth // _SLAB), PANEL // 8
    # Past the last block, A is zero and any finite scale will do.
    own = np.minimum(np.arange(slabs * groups) * (_SLAB // groups) // blocks.block, scales.shape[1] - 1)
    width, code_halves = -(-len(words) * PANEL // _WIDEST_TILE) * _WIDEST_TILE, 8 * _SLAB * blocks.bits // 16
    records = np.zeros((slabs, width // 8, code_halves + 16 * groups), np.float16)
    for panel in range(len(words)):
        target = records[:, panel * fragments : (panel + 1) * fragments]
        target[..., :code_halves] = _in_lanes(words[panel], blocks.bits, slabs).view(np.float16)
        factors = np.stack([scales[panel, own].astype(np.float32), zeros[panel, own].astype(np.float32) + _BIAS], -1)
        by_column = factors.reshape(slabs, groups, fragments, 8, 2).transpose(0, 2, 3, 1, 4)
        target[..., code_halves:] = by_column.reshape(slabs, fragments, -1)
    return Records(View.of(records, None), blocks.bits, groups)


def _zeros(blocks: Blocks) -> np.ndarray:
    return blocks.zeros.array() if blocks.zeros else np.broadcast_to(blocks.zero, blocks.scales.array().shape)


def _in_lanes(panel: np.ndarray, bits: int, slabs: int) -> np.ndarray:
    """From a panel's words, as lowering/blocks.py has them, to the bytes of its records' codes."""
    codes: np.ndarray = np.ascontiguousarray(panel.T).view(np.uint8).reshape(PANEL, -1, 4)
    codes = (codes if bits == 8 else np.concatenate([codes & 15, codes >> 4], -1)).reshape(PANEL, -1)
    codes = np.pad(codes, [(0, 0), (0, slabs * _SLAB - codes.shape[1])])
    # Of each eight codes along the depth, a lane has a neighbouring pair.
    fragment, column, slab, word, pair, lane, half = range(7)
    codes = codes.reshape(PANEL // 8, 8, slabs, bits // 2, 16 // bits, 4, 2)
    codes = codes.transpose(slab, fragment, column, lane, word, half, pair).reshape(slabs, PANEL // 8, -1)
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
