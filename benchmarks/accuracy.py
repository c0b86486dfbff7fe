"""What it means for answers to agree. The benchmarks and the real-network tests hold to the same rules."""

from collections.abc import Mapping, Sequence

import numpy as np

FP32_TOLERANCE = 1e-4
TOKEN_COSINE = 0.97

Answer = Mapping[str, np.ndarray]


class MismatchError(AssertionError):
    """Two answers that should agree do not."""


def require_close(actual: Answer, expected: Answer, tolerance: float = FP32_TOLERANCE) -> float:
    """Checks every expected output, and returns the worst error: a difference over the output's largest magnitude."""
    worst = 0.0
    for name, wanted in expected.items():
        _require_same_type(name, actual[name], wanted)
        error = float(np.abs(actual[name] - wanted).max() / np.abs(wanted).max())
        if not error < tolerance:  # written so that NaN fails
            raise MismatchError(
                f"output {name!r} is off by {error:.1e} of its largest magnitude; expected under {tolerance:.0e}"
            )
        worst = max(worst, error)
    return worst


def require_same_directions(actual: Answer, expected: Answer) -> float:
    """For quantised embeddings. Returns the lowest cosine between a token's vector and the expected one."""
    lowest = 1.0
    for name, wanted in expected.items():
        _require_same_type(name, found := actual[name], wanted)
        cosine = float(
            ((found * wanted).sum(-1) / np.linalg.norm(found, axis=-1) / np.linalg.norm(wanted, axis=-1)).min()
        )
        if not cosine >= TOKEN_COSINE:
            raise MismatchError(f"a token of output {name!r} has a cosine of {cosine:.3f}; expected {TOKEN_COSINE}")
        lowest = min(lowest, cosine)
    return lowest


def require_same_bits(batched: Sequence[Answer | Exception], solo: Sequence[Answer]) -> None:
    """Checks the entries that `run_batch` returned against solo runs of the same requests."""
    for index, (actual, expected) in enumerate(zip(batched, solo, strict=True)):
        if isinstance(actual, Exception):
            raise actual
        for name, wanted in expected.items():
            _require_same_type(name, actual[name], wanted)
            if actual[name].tobytes() != wanted.tobytes():
                raise MismatchError(f"output {name!r} of request {index} has other bits in a batch than alone")


def _require_same_type(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise MismatchError(
            f"output {name!r} is {actual.dtype} {list(actual.shape)}; expected {expected.dtype} {list(expected.shape)}"
        )
