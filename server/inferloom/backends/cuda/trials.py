"""Before a device first uses a family of tuned kernels, it runs a small launch with them and with plain loops.

A family that disagrees is set aside for that device, with a warning, and the next best takes its work.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace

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
from inferloom.backends.lowering.launches import Attention, Launch, Product
from inferloom.backends.lowering.terms import Accumulator, Constant, Load, Position, load, working_type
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


def trial_runs(family: Family, architecture: int) -> tuple[Program, list[list[Kernel]]]:
    """The trial, and the kernels of each way to run it: first the plain ones, and then the tuned one with each tile."""
    launch = (_product if family.kind == "product" else _attention)(family.dtype, _random_views(family))
    target = launch.target
    # Without this, a kernel that stores nothing could pass on the answer that the run before left in memory.
    blank = loop_kernel(Launch((), "blank", target, Constant(np.nan, target.dtype)))
    (tuned,) = kernels_for(launch, architecture, family.__eq__)
    runs = [[blank, replace(tuned, variants=[variant])] for variant in tuned.variants]
    plain = list(kernels_for(launch, architecture, lambda family: False))
    return Program([launch], {}, {"y": (target.buffer, target.shape)}), [plain, *runs]


def _fault(device: Device, family: Family, cache: KernelCache) -> str | None:
    program, (plain, *tuned) = trial_runs(family, device.architecture)

    # Compiled together, they take no longer than one does.
    device.load(codes_of([kernel for run in (plain, *tuned) for kernel in run]), cache)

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
    return lambda dtype, *shape: View.of(random.standard_normal(shape).astype(held).astype(dtype), None)


def _product(dtype: np.dtype, random: Callable[..., View]) -> Launch:
    """A padded convolution in one dimension, with tails on every axis and more slabs than stages."""
    rows, columns, taps, depth = 70, 264, 3, 200
    x, result = random(dtype, rows, depth), Accumulator(working_type(dtype), axes=(0, 1))
    place = Position(0) + Position(2) - 1
    a = Load(x.buffer, -depth, {0: depth, 2: depth}, guard=(place >= 0) & (place < rows))
    core = Product(result, a, {2: taps}, depth, random(dtype, 1, taps, depth, columns), 0, 1)
    return Launch((), "trial", View.dense(result.dtype, (rows, columns)), result, core)


def _attention(dtype: np.dtype, random: Callable[..., View]) -> Launch:
    queries, keys, depth = 20, 70, 24
    result = Accumulator(working_type(dtype), axes=(0, 1))
    q, k, v = (load(random(dtype, rows, depth), [axis, None]) for rows, axis in ((queries, 0), (keys, 2), (keys, 2)))
    product = Accumulator(result.dtype, axes=range(3))
    score = product * 0.25 + load(random(result.dtype, queries, keys), [0, 2])
    core = Attention(result, q, k, v, product, score, 2, keys, depth)
    return Launch((), "trial", View.dense(result.dtype, (queries, depth)), result, core)
