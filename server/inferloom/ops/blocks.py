"""Weights that stay quantised: products with them, and embeddings from them.

A matrix has a line for each column of a product, or for each row of an embedding. A line is cut into blocks along its
depth, and a weight is (code - zero point) * scale, or codebook[code] * scale, with the parameters of its block.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define, widened
from inferloom.ops.indexing import BAD_INDEX

# Kernels take blocks of whole words, and of a bounded length.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 256
_LINES_AT_ONCE = 1024


class Quantised(NamedTuple):
    """The arrays are the file's own where they can be, so that making one copies next to nothing."""

    # Bytes, a row of them for each line.
    data: np.ndarray
    # By line and block. Zero points are None where `zero` serves all.
    scales: np.ndarray
    zeros: np.ndarray | None
    depth: int
    block: int
    bits: int
    # Where each code of a byte lies, and what turns it from signed to unsigned by an exclusive or.
    shifts: tuple[int, ...] = (0,)
    flip: int = 0
    zero: float = 0.0
    codebook: tuple[float, ...] = ()

    @staticmethod
    def of(call: Call, data: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> "Quantised":
        given: Any = {name: call[name] for name in Quantised._fields if name in call.attributes}
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        return Quantised(data, scales, zeros, **given)

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in list(self._asdict().items())[3:] if value != ()}

    @property
    def kernel_block(self) -> int:
        """The length of block that kernels work with. It divides every block but the last, and is 0 if none can."""
        block = math.gcd(self.block, _LONGEST_BLOCK) if self.block < self.depth else min(self.block, 64)
        block = 1 << (block - 1).bit_length()
        return max(block, _SHORTEST_BLOCK) if block >= _SHORTEST_BLOCK or self.block >= self.depth else 0

    def with_zeros(self, zeros: np.ndarray) -> "Quantised":
        is_one = zeros.size and (zeros == zeros.flat[0]).all()
        return self._replace(zeros=None, zero=float(zeros.flat[0])) if is_one else self._replace(zeros=zeros)

    def codes(self, lines: Any) -> np.ndarray:
        return unpacked(self.data[lines], self.bits, self.shifts)[..., : self.depth] ^ np.uint8(self.flip)

    def weights(self, lines: Any) -> np.ndarray:
        """Some lines in float32."""
        codes, blocks = self.codes(lines), np.arange(self.depth) // self.block
        values = np.array(self.codebook, np.float32)[codes] if self.codebook else codes.astype(np.float32)
        values -= self.zero if self.zeros is None else self.zeros[lines][..., blocks].astype(np.float32)
        return values * self.scales[lines][..., blocks].astype(np.float32)


def unpacked(data: np.ndarray, bits: int, shifts: tuple[int, ...]) -> np.ndarray:
    """The codes in rows of bytes."""
    codes = np.stack([(data >> shift) & (2**bits - 1) for shift in shifts], -1)
    return codes.reshape(*data.shape[:-1], data.shape[-1] * len(shifts))


def of_integers(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, block: int) -> Quantised:
    """From a matrix of one of ONNX's integer types of four or eight bits. Its parameters are by line and block."""
    bits = 4 if "4" in codes.dtype.name else 8
    flip = 0 if codes.dtype.name.startswith("u") else 1 << bits - 1
    matrix = Quantised(codes.view(np.uint8), scales, None, codes.shape[1], block, bits, flip=flip, zero=float(flip))
    return matrix if zeros is None else matrix.with_zeros((zeros.view(np.uint8) & 2**bits - 1) ^ np.uint8(flip))


def _product_shape(call: Call, x: Tensor, data: Tensor, *parameters: Tensor) -> Shape:
    problem = "shapes {} and {} cannot be multiplied", x.shape, (call["depth"], data.shape[0])
    call.require(sizes.equal(x.shape[-1], call["depth"]) if x.shape else 0, *problem)
    return (*x.shape[:-1], data.shape[0])


def _product(call: Call, x: np.ndarray, data: np.ndarray, scales: np.ndarray, zeros: Any = None) -> np.ndarray:
    """With `int8_activations`, a kernel may round `x` to eight bits, block by block."""
    _product_shape(call, x, data)
    matrix, y = Quantised.of(call, data, scales, zeros), np.empty((*x.shape[:-1], len(data)), x.dtype)
    for first in range(0, len(data), _LINES_AT_ONCE):
        lines = slice(first, first + _LINES_AT_ONCE)
        y[..., lines] = widened(x) @ matrix.weights(lines).T
    return y


def _embedding(call: Call, indices: np.ndarray, data: np.ndarray, scales: np.ndarray, zeros: Any = None) -> np.ndarray:
    """With `zero_outside`, an index out of range gives zeros."""
    is_inside = (indices >= -len(data)) & (indices < len(data))
    if not call["zero_outside"] and not is_inside.all():
        raise ValueError(BAD_INDEX.format(indices[~is_inside].flat[0], len(data)))
    rows = Quantised.of(call, data, scales, zeros).weights(np.where(is_inside, indices, 0))
    return np.where(is_inside[..., None], rows, 0).astype(scales.dtype)


define(f"{INTERNAL}.BlockMatMul", _product, _product_shape, facts=lambda call, x, *others: [Fact(x.dtype)])
define(
    f"{INTERNAL}.BlockGather",
    _embedding,
    lambda call, indices, *others: (*indices.shape, call["depth"]),
    facts=lambda call, indices, data, scales, *others: [Fact(scales.dtype)],
)
