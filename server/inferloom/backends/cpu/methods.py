"""Chooses how to compute each product, and prepares its operands for that. No choice depends on a request."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from inferloom.backends.cpu.abi import Kernel
from inferloom.backends.cpu.balancing import PairedGenerator
from inferloom.backends.cpu.block_microkernels import Microkernels
from inferloom.backends.cpu.block_products import block_product_kernel
from inferloom.backends.cpu.blocks import Multiplication
from inferloom.backends.cpu.loops import loop_kernel
from inferloom.backends.cpu.memory import Weights
from inferloom.backends.cpu.microkernels import WORD, Method
from inferloom.backends.cpu.packing import in_words, is_weights, key_of, packed_weights, packing_launch
from inferloom.backends.cpu.pairing import paired
from inferloom.backends.cpu.patches import (
    SMALL_PATCH,
    Patch,
    float_patch,
    narrow_filters,
    suits_bfloat16,
    suits_integers,
    transformed_filters,
)
from inferloom.backends.cpu.products import ProductGenerator
from inferloom.backends.cpu.sparse import SparseGenerator, suits_skipping
from inferloom.backends.cpu.target import Target
from inferloom.backends.cpu.tiles import Tiles
from inferloom.backends.cpu.winograd import winograd_kernel
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, INT32, Accumulator, Load, Term, load, substituted
from inferloom.backends.lowering.views import Buffer, View

BFLOAT16, _INT16, _UINT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.int16), np.dtype(np.uint8)


def product_kernels(
    launch: Launch, target: Target, weights: Weights, table: Callable[[Microkernels], Address], is_rectified: bool
) -> Iterator[Kernel]:
    """The last one stores the launch's target. `table` gives the addresses of a set of tiles.

    `is_rectified` says that A comes from a ReLU.
    """
    product = launch.core
    assert isinstance(product, Product)
    choice = _Choice(launch, product, target, weights)
    if product.blocks:
        launch = choice.in_float32()
        yield from choice.kernels_before()
        yield block_product_kernel(launch, target, table)
        return
    if patch := float_patch(product):
        given = choice.in_float_patches(patch)
        yield winograd_kernel(given, table(given.tiles), patch)
    elif is_rectified and suits_skipping(product, target):
        given = choice.plain(product, Tiles(target, FLOAT32, Method.SPARSE))
        yield SparseGenerator(given, table(given.tiles)).write()
    elif pairing := paired(launch, product, target, weights):
        given, balancing = pairing
        yield PairedGenerator(given, table(given.tiles), balancing).write()
    else:
        given = choice.of_floats() if product.zero_points is None else choice.of_integers(*product.zero_points)
        yield from choice.kernels_before()
        if choice.is_winograd:
            yield winograd_kernel(given, table(given.tiles), SMALL_PATCH)
        else:
            yield ProductGenerator(given, table(given.tiles)).write()


def _static(size: Any) -> int:
    assert isinstance(size, int)
    return size


def _never_saturates(b: np.ndarray) -> bool:
    """Without VNNI, two products of bytes are added in 16 bits. Weights of seven bits, say, always leave room."""
    pairs = b.reshape(-1, 2, b.shape[-1] or 1)
    return all(np.maximum(sign * pairs, 0).sum(1, np.int16).max(initial=0) <= 128 for sign in (1, -1))


class _Choice:
    def __init__(self, launch: Launch, product: Product, target: Target, weights: Weights) -> None:
        self._launch, self._product, self._target, self._weights = launch, product, target, weights
        self._groups, self._taps = product.b.shape[product.batch_rank], math.prod(product.taps.values())
        # Launches that must run first.
        self.before: list[Launch] = []
        self.is_winograd = False

    def kernels_before(self) -> Iterator[Kernel]:
        for each in self.before:
            if 0 not in each.target.shape:
                kernel = loop_kernel(each, self._target)
                kernel.cost = each.cost
                yield kernel

    def in_float32(self) -> Launch:
        return replace(self._launch, core=replace(self._product, a=self._converted(FLOAT32, lambda x: x)))

    def zeros(self, dtype: np.dtype) -> Address:
        is_read = self._product.a.guard or self._product.image
        # A word may reach a little past the last channel.
        count = _static(self._groups * self._product.depth) + 4 if is_read else 0
        return Address(View.of(np.zeros(count, dtype), None).buffer)

    def of_floats(self) -> Multiplication:
        product = self._product
        if product.a.buffer.dtype == BFLOAT16 and self._fits_words(2):
            if suits_bfloat16(product):
                return self._in_small_patches(product, Method.BF16, product.b.array())
            return self._in_words(product, Method.BF16, lambda: product.b.array().astype(BFLOAT16), BFLOAT16)
        tiles = Tiles.streaming(self._target, product.b.dtype)
        return self.plain(replace(product, a=self._converted(tiles.dtype, lambda x: x)), tiles)

    def in_float_patches(self, patch: Patch) -> Multiplication:
        product, tiles, channels = self._product, Tiles.streaming(self._target, FLOAT32), _static(self._product.depth)
        depth = channels * math.prod(cut.span * cut.pieces for cut in patch)
        panels = packed_weights(
            self._weights, product, tiles, depth, lambda: transformed_filters(product.b.array(), patch, channels), patch
        )
        return Multiplication(self._launch, tiles, panels, channels, self.zeros(FLOAT32))

    def of_integers(self, a_zero: Term, b_zero: View) -> Multiplication:
        """Every way gives the exact sums, modulo 2^32."""
        product, b = self._product, self._product.b
        if not (is_weights(b) and is_weights(b_zero)):
            centred = View.dense(_INT16, b.shape)
            self.before.append(
                Launch(self._launch.layers, "centre", centred, (load(b).to(INT32) - load(b_zero).to(INT32)).to(_INT16))
            )
            a = self._converted(INT32, lambda x: x.to(INT32) - a_zero)
            return self.plain(replace(product, a=a, b=centred), Tiles.streaming(self._target, _INT16))

        centred_weights = b.array().astype(np.int16) - b_zero.array()
        recipe = key_of(b_zero)
        fits_bytes = centred_weights.min(initial=0) >= -128 and centred_weights.max(initial=0) <= 127
        may_use_bytes = fits_bytes and self._fits_words(4) and not product.batch_rank
        is_x86 = self._target.architecture == "x86_64"
        if may_use_bytes and (self._target.multiplies_bytes or (is_x86 and _never_saturates(centred_weights))):
            return self._in_bytes(a_zero, centred_weights.astype(np.int8), recipe)
        if is_x86 and (self._fits_words(2) or self._groups == 1):
            a = self._converted(_INT16, lambda x: x.to(INT32) - a_zero)
            if suits_integers(product, centred_weights):
                return self._in_small_patches(replace(product, a=a), Method.INT16, centred_weights, recipe)
            return self._in_words(replace(product, a=a), Method.INT16, lambda: centred_weights, _INT16, recipe)
        a = self._converted(INT32, lambda x: x.to(INT32) - a_zero)
        centred = View.of(centred_weights, (key_of(b), recipe))
        return self.plain(replace(product, a=a, b=centred), Tiles.streaming(self._target, _INT16))

    def _fits_words(self, per_word: int) -> bool:
        return is_weights(self._product.b) and _static(self._product.depth) % per_word == 0

    def _converted(self, dtype: np.dtype, function: Callable[[Term], Term]) -> Load:
        """A, after its whole buffer has been converted, if that changes anything. Strides and taps stay as they are."""
        a = self._product.a
        if a.buffer.dtype == dtype:
            return a
        # The last word of an odd row reaches one element further, where it meets a weight of zero.
        source, target = (
            View(a.buffer, (a.buffer.count,), (1,)),
            View(Buffer(dtype, a.buffer.count + 1), (a.buffer.count,), (1,)),
        )
        self.before.append(Launch(self._launch.layers, "convert", target, function(load(source)).to(dtype)))
        return Load(target.buffer, a.offset, a.strides, guard=a.guard)

    def plain(self, product: Product, tiles: Tiles) -> Multiplication:
        if is_weights(product.b):
            panels = packed_weights(self._weights, product, tiles, self._taps * _static(product.depth), product.b.array)
        else:
            self.before.append(packing_launch(self._launch, product, tiles))
            panels = self.before[-1].target
        return Multiplication(
            replace(self._launch, core=product), tiles, panels, product.depth, self.zeros(tiles.dtype)
        )

    def _in_words(
        self, product: Product, method: Method, elements: Callable[[], np.ndarray], dtype: np.dtype, recipe: Any = None
    ) -> Multiplication:
        per_word, depth = WORD.itemsize // dtype.itemsize, _static(product.depth)
        words, tiles = -(-depth // per_word), Tiles.streaming(self._target, WORD, method)

        def matrices() -> np.ndarray:
            b = elements()
            return in_words(b.reshape(*b.shape[: product.batch_rank + 1], self._taps, depth, b.shape[-1]))

        panels = packed_weights(self._weights, product, tiles, self._taps * words, matrices, recipe)
        return Multiplication(replace(self._launch, core=product), tiles, panels, words, self.zeros(dtype))

    def _in_small_patches(self, product: Product, method: Method, b: np.ndarray, recipe: Any = None) -> Multiplication:
        assert product.image is not None
        (x, window), dtype, self.is_winograd = product.image, product.a.buffer.dtype, True
        product = replace(product, image=(replace(x, buffer=product.a.buffer), window))
        tiles, words = Tiles.streaming(self._target, WORD, method), _static(product.depth) // 2
        panels = packed_weights(
            self._weights, product, tiles, 16 * words, lambda: in_words(narrow_filters(b, dtype)), (recipe, "Winograd")
        )
        return Multiplication(replace(self._launch, core=product), tiles, panels, words, self.zeros(dtype))

    def _in_bytes(self, a_zero: Term, b: np.ndarray, recipe: Any) -> Multiplication:
        """The instruction takes A unsigned and as it is, so its zero point times each column's sum comes off after."""
        product, shift = self._product, 128 * (self._product.a.buffer.dtype != _UINT8)
        a, a_zero = self._converted(_UINT8, lambda x: x.to(INT32) + shift), a_zero + shift
        column_sums = b.sum(tuple(range(1, b.ndim - 1)), np.int32).ravel()
        sums = Accumulator(INT32, axes=product.result.axes)
        result = sums - a_zero * load(View.of(column_sums, None), [product.column])
        given = self._in_words(replace(product, result=sums, a=a), Method.INT8, lambda: b, b.dtype, recipe)
        given = given._replace(
            launch=replace(given.launch, term=substituted(self._launch.term, product.result, result))
        )
        if not a.guard:
            return given
        padding = View.dense(_UINT8, (self._groups * product.depth,))
        self.before.append(Launch(self._launch.layers, "zero point", padding, a_zero.to(_UINT8)))
        return given._replace(padding=Address(padding.buffer))
