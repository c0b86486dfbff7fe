"""What a network's plan is made of, what runs it, and what its steps cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One kernel launch of a plan."""

    backend: str
    # The user's layers whose work it does.
    layers: tuple[str, ...]
    kernel: str
    # Why the back ends before this one refused it, if any did.
    reason: str = ""


@dataclass(frozen=True)
class Fusion:
    """A fusing rule that fired at a layer, or that nearly matched there."""

    rule: str
    layer: str
    fired: bool
    reason: str = ""


@dataclass(frozen=True)
class Timing:
    step: Step
    seconds: float
    # Of products, convolutions and attention as they are defined, counting a multiply-add as two. Otherwise 0.
    operations: int
    # Of the tensors and weights that it reads and writes, each counted once.
    bytes_moved: int


@dataclass(frozen=True)
class BackendReport:
    name: str
    available: bool
    # What it would run on, or why it is missing.
    detail: str
