"""Lowerings of products with block-quantised weights, and of embeddings from them. Both read one layout.

codes    [panel, word, 64 lines]     a word has 4 codes of 8 bits, or 8 of 4 bits: the first four in its bytes' low
scales   [panel, block, 64 lines]    halves, and the next four in their high halves. So a vector of words is one
zeros    [panel, block, 64 lines]    operand of a dot product of bytes, or two.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.launches import PANEL, Blocks
from inferloom.backends.lowering.products import matrix_product
from inferloom.backends.lowering.terms import FLOAT32, INDEX, Accumulator, Check, Position, Term, load, where
from inferloom.backends.lowering.views import View
from inferloom.graph.identity import Identity
from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.blocks import Quantised
from inferloom.ops.indexing import BAD_INDEX


def _matrix(call: Call, first: Any, data: Any, scales: Any, zeros: Any = None) -> Quantised:
    return Quantised.of(call, data.constant, scales.constant, zeros and zeros.constant)


def _refusal(call: Call, *inputs: Any) -> str | None:
    if inputs[0].dtype.itemsize > 4 and inputs[0].dtype.kind == "f":
        return "it is not compiled for float64"
    return None if _matrix(call, *inputs).kernel_block else f"it is not compiled for blocks of {call['block']} weights"


def _blocks(site: Site) -> Blocks:
    matrix = _matrix(site.call, *site.inputs)
    lines, block, bits = len(matrix.data), matrix.kernel_block, max(matrix.bits, 4)
    count = -(-matrix.depth // block)

    def in_panels(source: np.ndarray, recipe: Any, length: int, dtype: np.dtype, rows_of: Any) -> View:
        def fill(panels: np.ndarray) -> None:
            for number, panel in enumerate(panels):
                rows = rows_of(slice(number * PANEL, (number + 1) * PANEL))
                panel[:, : len(rows)] = rows.T

        key = (Identity(source), matrix.depth, matrix.block, recipe)
        return View.of(site.keep(key, (-(-lines // PANEL), length, PANEL), dtype, fill), key)

    def words(some: slice) -> np.ndarray:
        codes = np.zeros((len(matrix.data[some]), count * block), np.uint8)
        codes[:, : matrix.depth] = matrix.codes(some)
        quads = codes.view(np.uint32)
        return quads if bits == 8 else quads[:, ::2] | quads[:, 1::2] << 4

    def by_block(parameters: np.ndarray) -> View:
        own = np.arange(count) * block // matrix.block
        return in_panels(parameters, None, count, parameters.dtype, lambda some: parameters[some][:, own])

    recipe = matrix.bits, matrix.shifts, matrix.flip
    codes = in_panels(matrix.data, recipe, count * block * bits // 32, np.dtype(np.uint32), words)
    zeros = None if matrix.zeros is None else by_block(matrix.zeros)
    codebook = View.of(np.array(matrix.codebook, np.float32), None) if matrix.codebook else None
    may_round = bool(site.call["int8_activations"])
    return Blocks(codes, by_block(matrix.scales), zeros, matrix.zero, codebook, bits, block, may_round)


@lowers(Kind.HEAVY, f"{INTERNAL}.BlockMatMul", refusal=_refusal)
def _product(site: Site) -> Formula:
    result, outline = Accumulator(FLOAT32, axes=range(len(site.shape))), (site.call["depth"], site.shape[-1])
    product = matrix_product(site, site.view(0), View.dense(site.operand_type, outline), site.operand_type, result)
    return Formula(result, range(len(site.shape)), replace(product, blocks=_blocks(site)))


@lowers(Kind.LIGHT, f"{INTERNAL}.BlockGather", refusal=_refusal)
def _embedding(site: Site) -> Formula:
    blocks, lines, index = _blocks(site), site.inputs[1].shape[0], load(site.view(0)).to(INDEX)
    is_inside: Term = (index >= -lines) & (index < lines)
    if not site.call["zero_outside"]:
        is_inside = Check(is_inside, site.call.label, BAD_INDEX, index, index * 0 + lines)
    line, k = where(is_inside, where(index < 0, index + lines, index), 0), Position(len(site.shape) - 1)
    word = k / blocks.per_word
    return Formula(where(is_inside, blocks.weight(line, word, k - word * blocks.per_word), 0))
