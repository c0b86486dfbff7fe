"""The discrete Fourier transform, with the rounding that vocoders have come to rely on.

A vocoder takes the phase of every bin of a short frame, even of one that is 0 or real but for rounding, where the sign
of the error decides between pi and -pi. With an exact transform such a network sounds different than it does in ONNX
Runtime. So short float32 frames get the coefficients that it ends up with: those of Bluestein's algorithm, with angles
rounded to float32. They are within 3e-5 of the exact ones.
"""

import functools

import numpy as np

_SHORT_FRAME = 40
_PI = np.float32(np.pi)


def fourier(frames: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The transform of each row, in double precision, for a signal of this type."""
    length = frames.shape[-1]
    if dtype != np.float32 or length > _SHORT_FRAME or length.bit_count() == 1:
        return np.fft.fft(frames)
    return frames @ _coefficients(length)


@functools.cache
def _coefficients(length: int) -> np.ndarray:
    """A transform of any length is a convolution with a chirp, which transforms of a power of two can do."""
    padded = 1 << (2 * length - 2).bit_length()
    steps = np.arange(length, dtype=np.float32)
    chirp = _turns(-_PI * steps * steps / np.float32(length))
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1, chirp.dtype), chirp[:0:-1]]).conj()
    impulses = np.eye(length, padded) * chirp[:, None]
    backwards = _by_halves(_by_halves(impulses) * _by_halves(kernel)) / padded
    return backwards[:, -np.arange(length)] * chirp


def _by_halves(rows: np.ndarray) -> np.ndarray:
    """The transform of rows whose length is a power of two."""
    if (length := rows.shape[-1]) == 1:
        return rows
    even, odd = (np.tile(_by_halves(rows[..., first::2]), 2) for first in (0, 1))
    return even + odd * _turns(np.arange(length, dtype=np.float32) * (-2 * _PI / length))


def _turns(angles: np.ndarray) -> np.ndarray:
    return np.exp(1j * angles.astype(np.float64)).astype(np.complex64)
