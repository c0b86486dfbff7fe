"""Tells whether two read-only arrays are the same elements, without reading them or keeping them alive."""

import weakref

import numpy as np


class Identity:
    """A key. It equals another while both are views of one living array, and show the same part of it alike."""

    __slots__ = ("_owner", "layout")

    def __init__(self, array: np.ndarray) -> None:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._owner = weakref.ref(owner)
        self.layout = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)

    @property
    def is_alive(self) -> bool:
        return self._owner() is not None

    def __hash__(self) -> int:
        return hash(self.layout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or self.layout != other.layout:
            return False
        return self is other or (self.is_alive and self._owner() is other._owner())
