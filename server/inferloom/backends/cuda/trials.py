"""Before a device first uses a family of tuned kernels, it runs a small launch with them and with plain loops.

A family that disagrees is set aside for that device, with a warning, and the next best takes its work.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inferloom.backends.base import Cancellation, Frame
from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import Device
from inferloom.backends.cuda.kernels import Family, Kernel, codes_of
from inferloom.backends.cuda.loops import loop_kernel
from inferloom.backends.cuda.memory import Replicas
from inferloom.backends.cuda.selection import kernels_for
from inferloom.backends.cuda.stage import CudaStage
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.launches import PANEL, Attention, Blocks, Launch, Product
from inferloom.backends.lowering.terms import FLOAT32, INT32, Accumulator, Constant, Load, Position, load, working_type
from inferloom.backends.lowering.views import View
from inferloom.errors import DeviceError, Error, ResourceExhaustedError

_log = logging.getLogger(__name__)
_verdicts: weakref.WeakKeyDictionary[Device, dict[Family, bool]] = weakref.WeakKeyDictionary()
_judging = threading.Lock()
# Over the largest magnitude. A product's operands are the same numbers both ways, but attention rounds its weights.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 2e-2


def is_trusted(device: Device, family: Family, cache: KernelCache) -> bool:
    with _judging:
        verdicts = _verdicts.setdefault(device, {})
        if family not in verdicts:
            fault = _fault(device, family, cache)
            if fault:
                _log.warning("GPU %d (%s): the %s is set aside, since %s", device.number, device.name, family, fault)
            verdicts[family] = not fault
        return verdicts[family]


class Trial(NamedTuple):
    program: Program
    plain: list[Kernel]
    # One run for each tile.
    tuned: list[list[Kernel]]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for run in (self.plain, *self.tuned) for kernel in run]


def trials_of(family: Family, architecture: int) -> Iterator[Trial]:
    for launch in _launches(family):
        target = launch.target
        # Without this, a kernel that stores nothing could pass on the answer that the run before left in memory.
        blank = loop_kernel(Launch((), "blank", target, Constant(np.nan, target.dtype)))
        *before, tuned = kernels_for(launch, architecture, family.__eq__)
        runs = [[blank, *before, replace(tuned, variants=[variant])] for variant in tuned.variants]
        plain = list(kernels_for(launch, architecture, lambda family: False))
        yield Trial(Program([launch], {}, {"y": (target.buffer, target.shape)}), plain, runs)


def _launches(family: Family) -> list[Launch]:
    random = _random_views(family)
    if family.kind == "attention":
        return [_attention(family.dtype, random)]
    if family.kind == "quantised product":
        return [_quantised_product(random)]
    # The first has tails on every axis and more slabs than stages. The second has its depth split.
    shapes = [(70, 264, 200), (20, 24, 768)] if family.dtype.itemsize in (2, 4) else [(70, 264, 200)]
    return [_product(family.dtype, random, *shape) for shape in shapes]


def _fault(device: Device, family: Family, cache: KernelCache) -> str | None:
    trials = list(trials_of(family, device.architecture))
    # Compiled together, they take no longer than one does.
    device.load(codes_of([kernel for trial in trials for kernel in trial.kernels]), cache)
    return next(filter(None, (_fault_in(trial, device, family, cache) for trial in trials)), None)


def _fault_in(trial: Trial, device: Device, family: Family, cache: KernelCache) -> str | None:
    program, plain, tuned = trial

    def result(kernels: list[Kernel]) -> np.ndarray:
        frame = Frame({}, Cancellation())
        CudaStage(program, [], kernels, Replicas([device]), cache, device.total_bytes).run([frame])
        if frame.error:
            raise frame.error
        answer: np.ndarray = frame.tensors["y"]
        return answer

    expected = result(plain)
    is_rounded = family.kind == "attention" and family.dtype.itemsize == 2
    for kernels in tuned:
        try:
            error = np.abs(result(kernels) - expected).max() / np.abs(expected).max()
        except (DeviceError, ResourceExhaustedError):
            raise
        except Error as failure:
            return f"it failed: {failure}"
        if not error <= (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):
            return f"it differs from the plain kernel by {error:.1e} of the largest result"
    return None


def _random_views(family: Family) -> Callable[..., View]:
    """Of numbers that the family multiplies without rounding them."""
    random, held = np.random.default_rng(0), np.float16 if family.is_tf32 else np.float64

    def draw(dtype: np.dtype, *shape: int) -> View:
        if dtype.kind in "iu":
            return View.of(random.integers(0, 2**32, shape).astype(dtype), None)
        return View.of(random.standard_normal(shape).astype(held).astype(dtype), None)

    return draw


def _product(dtype: np.dtype, random: Callable[..., View], rows: int, columns: int, depth: int) -> Launch:
    """A padded convolution in one dimension."""
    taps, is_integer = 3, dtype.itemsize == 1
    x, b = random(dtype, rows, depth), random(dtype, 1, taps, depth, columns)
    result, place = (
        Accumulator(INT32 if is_integer else working_type(dtype), axes=(0, 1)),
        Position(0) + Position(2) - 1,
    )
    a = Load(x.buffer, -depth, {0: depth, 2: depth}, guard=(place >= 0) & (place < rows))
    zeros = (Constant(3, INT32), random(dtype, columns).broadcast(b.shape)) if is_integer else None
    term = result.to(FLOAT32) if is_integer else result
    core = Product(result, a, {2: taps}, depth, b, 0, 1, zeros)
    return Launch((), "trial", View.dense(term.dtype, (rows, columns)), term, core)


def _quantised_product(random: Callable[..., View]) -> Launch:
    rows, panels, depth, block, half = 20, 2, 1024, 32, np.dtype(np.float16)
    codes, scales = random(np.dtype(np.uint32), panels, depth // 8, PANEL), random(half, panels, depth // block, PANEL)
    blocks, columns = Blocks(codes, scales, None, 8, None, 4, block, False), panels * PANEL - 6
    result, a = Accumulator(FLOAT32, axes=(0, 1)), load(random(half, rows, depth), [0, None])
    core = Product(result, a, {}, depth, View.dense(half, (1, depth, columns)), 0, 1, blocks=blocks)
    return Launch((), "trial", View.dense(FLOAT32, (rows, columns)), result, core)


def _attention(dtype: np.dtype, random: Callable[..., View]) -> Launch:
    queries, keys, depth = 20, 70, 24
    result = Accumulator(working_type(dtype), axes=(0, 1))
    q, k, v = (load(random(dtype, rows, depth), [axis, None]) for rows, axis in ((queries, 0), (keys, 2), (keys, 2)))
    product = Accumulator(result.dtype, axes=range(3))
    score = product * 0.25 + load(random(result.dtype, queries, keys), [0, 2])
    core = Attention(result, q, k, v, product, score, 2, keys, depth)
    return Launch((), "trial", View.dense(result.dtype, (queries, depth)), result, core)
