"""Tensors that stay in a back end's own memory, between stages and between runs."""

import math
import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

Shape = tuple[int, ...]

_claiming = threading.Lock()


class Storage(ABC):
    """Memory for a dense tensor, freed with the last reference to it.

    A tensor that grows is the first part of it along one axis. What has been written never changes, so the tensors of
    earlier runs stay good, and a run that fails leaves them as they were.
    """

    def __init__(self, dtype: np.dtype, shape: Shape, address: int) -> None:
        self.dtype, self.shape, self.address = dtype, shape, address
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.axis: int | None = None
        # The shape of the longest tensor that has been given a place in it.
        self._claimed: Shape | None = None

    @abstractmethod
    def read(self) -> np.ndarray:
        """All of it on the host, not to be written."""

    def claim(self, present: Shape | None, wanted: Shape) -> bool:
        """Whether a tensor of the `present` shape may grow into the `wanted` one. Of two that try, only one may."""
        with _claiming:
            if self._claimed != present or any(size > room for size, room in zip(wanted, self.shape, strict=True)):
                return False
            self._claimed = wanted
            return True


class Resident:
    """A tensor that is in a storage, on the host, or both. Its elements never change."""

    __slots__ = ("_host", "dtype", "shape", "storage")

    def __init__(self, dtype: np.dtype, shape: Shape, storage: Storage | None, host: np.ndarray | None = None) -> None:
        self.dtype, self.shape, self.storage, self._host = dtype, shape, storage, host

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def array(self) -> np.ndarray:
        """On the host, with any strides, and not to be written. It is copied from a device once at most."""
        if self._host is None:
            assert self.storage is not None
            part: Any = (*map(slice, self.shape), ...)
            self._host = self.storage.read()[part]
        return self._host


def on_host(tensor: Any) -> Any:
    """Anything but a resident tensor is returned as it is."""
    return tensor.array() if isinstance(tensor, Resident) else tensor


def shareable(tensor: Any) -> Any:
    """An array as a tensor that the first stage to upload it leaves on the device, for the stages after it."""
    is_plain = isinstance(tensor, np.ndarray) and not tensor.dtype.hasobject
    return Resident(tensor.dtype, tensor.shape, None, tensor) if is_plain else tensor
