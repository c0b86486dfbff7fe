"""Tells whether two read-only arrays are the same elements, without reading them or keeping them alive."""

import weakref

import numpy as np


class Identity:
    """A key. It equals another while both are views of one living array, and show the same part of it alike."""

    __slots__ = ("_layout", "_owner")

    def __init__(self, array: np.ndarray) -> None:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._owner = weakref.ref(owner)
        self._layout = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)

    def __hash__(self) -> int:
        return hash(self._layout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identity) or self._layout != other._layout:
            return False
        return self is other or (self._owner() is not None and self._owner() is other._owner())
