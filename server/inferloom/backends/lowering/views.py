"""Where a tensor's elements are: a buffer, and strides that may depend on the request. Strides count elements."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.views import Cut


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    count: Size
    # The contents, for weights. Offsets count from the array's first element.
    constant: np.ndarray | None = None
    # Equal for buffers that show the same weights, in any plan.
    key: Hashable = None


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(dtype: np.dtype, shape: Shape, order: Sequence[int] | None = None) -> View:
        """A new buffer with no gaps, whose axes go from slowest to fastest as in `order`."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step = step * (1 if shape[axis] == 0 else shape[axis])
        return View(Buffer(dtype, sizes.product(shape)), tuple(shape), tuple(strides))

    @staticmethod
    def of(array: np.ndarray, key: Hashable) -> View:
        array = np.require(array, requirements="A")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(Buffer(array.dtype, array.size, array, key), array.shape, strides)

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest. Those that do not move come first."""

        def pace(axis: int) -> float:
            stride = 0 if self.shape[axis] == 1 else abs(sizes.typical(self.strides[axis]))
            return -stride or -np.inf

        return tuple(sorted(range(len(self.shape)), key=pace))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in C order."""
        flat = self.reshaped((sizes.product(self.shape),))
        return flat is not None and flat.is_unit(0) and self.offset == 0 and flat.shape[0] == self.buffer.count

    @property
    def is_static(self) -> bool:
        return not sizes.symbols_of([*self.shape, *self.strides, self.offset])

    def is_unit(self, axis: int) -> bool:
        """Whether neighbours along `axis` are neighbours in memory."""
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def array(self) -> np.ndarray:
        """The elements of a view of weights."""
        this: Any = self
        size = self.dtype.itemsize
        bits = this.buffer.constant.view(f"u{size}")
        first = np.lib.stride_tricks.as_strided(bits, (2,), (this.offset * size,))[1:]
        strides = [stride * size for stride in this.strides]
        return np.lib.stride_tricks.as_strided(first, this.shape, strides, writeable=False).view(self.dtype)

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def cut(self, cuts: Sequence[Cut]) -> View:
        pairs = list(zip(cuts, self.strides, strict=True))
        offset = self.offset + sum(cut.start * stride for cut, stride in pairs)
        shape = tuple(cut.length for cut in cuts)
        return View(self.buffer, shape, tuple(cut.step * stride for cut, stride in pairs), offset)

    def split(self, axis: int, outer: Size, inner: Size) -> View:
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return replace(
            self, shape=shape, strides=(*self.strides[:axis], self.strides[axis] * inner, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> View:
        strides: list[Size] = [0] * (len(shape) - len(self.shape))
        for size, stride, wanted in zip(self.shape, self.strides, shape[len(strides) :], strict=True):
            strides.append(stride if size == wanted else stride * (1 - sizes.equal(size, 1)))
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape, if that provably needs no copy."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == stride * size:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        if not runs or 0 in self.shape:
            runs = [(1, 1)]
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            strides.insert(0, runs[-1][1] * covered)
            covered = covered * size
            # The slowest run takes whatever is left, since the totals are known to agree.
            if len(runs) > 1 and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return replace(self, shape=tuple(shape), strides=tuple(strides)) if len(runs) == 1 else None
