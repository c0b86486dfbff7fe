"""Products and embeddings whose weights alone are quantised."""

import math
from typing import Any

import numpy as np

from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.blocks import Quantised, of_integers, unpacked
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.base import contrib, refuse_unless

_INT8_ACCURACY = 4
# The numbers of bitsandbytes' two formats, FP4 and NF4.
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODEBOOKS = (
    (*_FP4, *(-each for each in _FP4)),
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)


def _write(g: Writer, op_type: str, x: Wire, matrix: Quantised, **options: Any) -> Wire:
    return g.write(op_type, x, *matrix[:3], domain=INTERNAL, version=1, **matrix.attributes, **options)


def _shaped(wire: Wire, name: str, *shape: int) -> np.ndarray:
    if wire.constant.size != math.prod(shape):
        raise ValueError(f"its {name} have the shape {list(wire.constant.shape)}; expected {list(shape)}")
    return wire.constant.reshape(shape)


def _in_bytes(data: Wire, scales: Wire, zeros: Wire | None, lines: int, depth: int, block: int, bits: int) -> Quantised:
    """Codes and integer zero points fill each byte from its low end."""
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"weights of {bits} bits are not supported")
    if min(lines, depth, block) <= 0 or data.dtype != np.uint8:
        raise ValueError(f"it cannot have {lines} by {depth} weights of type {data.dtype} in blocks of {block}")
    blocks, shifts = -(-depth // block), tuple(range(0, 8, bits))
    row = max(data.constant.size // lines, -(-depth // len(shifts)))
    arrays = _shaped(data, "weights", lines, row), _shaped(scales, "scales", lines, blocks)
    matrix = Quantised(*arrays, None, depth, block, bits, shifts, zero=2.0 ** (bits - 1))
    if zeros is None:
        return matrix
    if zeros.dtype != np.uint8:
        return matrix.with_zeros(_shaped(zeros, "zero points", lines, blocks))
    packed = _shaped(zeros, "zero points", lines, -(-blocks // len(shifts)))
    return matrix.with_zeros(unpacked(packed, bits, shifts)[:, :blocks])


@contrib("MatMulNBits")
def _matmul_n_bits(
    g: Writer,
    call: Call,
    x: Wire,
    data: Wire,
    scales: Wire,
    zeros: Wire | None = None,
    groups: Wire | None = None,
    bias: Wire | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Wire:
    refuse_unless(weight_prepacked=(weight_prepacked, 0))
    if not data.constant.size:
        raise NotImplementedError("a product with no weights is not supported")
    matrix = _in_bytes(data, scales, zeros, N, K, block_size, bits)
    if groups and not np.array_equal(groups.constant.ravel()[:K], np.arange(K) // block_size):
        # GPTQ scatters a block over the depth. Both operands are put in the order of the blocks.
        order = np.argsort(groups.constant.ravel()[:K], stable=True)
        if not np.array_equal(groups.constant.ravel()[order], np.arange(K) // block_size):
            raise NotImplementedError("its groups of weights differ in size")
        x, matrix = g.Gather(x, order, axis=-1), matrix._replace(data=matrix.codes(...)[:, order], shifts=(0,))
    y = _write(g, "BlockMatMul", x, matrix, int8_activations=int(accuracy_level >= _INT8_ACCURACY))
    return y + bias if bias else y


@contrib("MatMulBnb4")
def _matmul_bitsandbytes(
    g: Writer,
    call: Call,
    x: Wire,
    data: Wire,
    scales: Wire,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Wire:
    """Its blocks run on from one line into the next."""
    if min(K, N, block_size) <= 0 or quant_type not in (0, 1) or data.dtype != np.uint8:
        raise ValueError(f"it cannot have {N} by {K} weights of format {quant_type} in blocks of {block_size}")
    flat = _shaped(data, "weights", 1, -(-N * K // 2)), _shaped(scales, "scales", 1, -(-N * K // block_size))
    matrix = Quantised(*flat, None, N * K, block_size, 4, (4, 0), codebook=_CODEBOOKS[quant_type])
    block = math.gcd(K, block_size)
    if block % 8 or not transB:
        weights = matrix.weights(0).reshape(N, K).astype(scales.dtype)
        return g.MatMul(x, weights.T if transB else weights)
    by_block = flat[1][0] if block == block_size else flat[1].repeat(block_size // block)[: N * K // block]
    matrix = matrix._replace(data=flat[0].reshape(N, -1), scales=by_block.reshape(N, -1), depth=K, block=block)
    return _write(g, "BlockMatMul", x, matrix)


@contrib("GatherBlockQuantized")
def _gather_block_quantised(
    g: Writer,
    call: Call,
    data: Wire,
    indices: Wire,
    scales: Wire,
    zeros: Wire | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Wire:
    axes = call.axis(gather_axis, data.rank), call.axis(quantize_axis, data.rank)
    if "int" not in data.dtype.name or data.rank != 2 or axes != (0, 1) or not data.constant.size:
        raise NotImplementedError("it is supported for the rows of a matrix of integers, with blocks along each row")
    lines, width = data.constant.shape
    call.require(int(min(block_size, bits) > 0), "it cannot have blocks of {} weights of {} bits", block_size, bits)
    if data.dtype == np.uint8:
        matrix = _in_bytes(data, scales, zeros, lines, width * 8 // bits, block_size, bits)
    else:
        shape = lines, -(-width // block_size)
        parameters = _shaped(scales, "scales", *shape), None if zeros is None else _shaped(zeros, "zero points", *shape)
        matrix = of_integers(data.constant, *parameters, block_size)
    return _write(g, "BlockGather", indices, matrix, zero_outside=1)
