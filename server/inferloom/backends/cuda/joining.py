"""Joins neighbouring products of one form into one launch, such as those that make queries, keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from inferloom.backends.cuda.kernels import Kernel, Row
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Sweep

# The grid's third axis ends at 65,535, and all that the members read and write is alive at once.
_MOST_JOINED = 8

Chosen = tuple[Launch | Sweep, Kernel]


def joined(chosen: Sequence[Chosen]) -> Iterator[tuple[tuple[str, ...], Kernel]]:
    """Each kernel that is left, after the layers that it stands for."""
    groups: list[list[Chosen]] = []
    for each in chosen:
        if groups and len(groups[-1]) < _MOST_JOINED and all(_can_join(member, each) for member in groups[-1]):
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        launches, kernels = zip(*group, strict=True)
        row = [argument for kernel in kernels for argument in kernel.row]
        operations, moved = map(sum, zip(*(kernel.cost for kernel in kernels), strict=True))
        layers = tuple(dict.fromkeys(name for launch in launches for name in launch.layers))
        yield layers, replace(kernels[0], row=row, cost=(operations, moved), joined=len(group))


def _can_join(one: Chosen, other: Chosen) -> bool:
    a, b = one[1], other[1]
    is_alike = a.is_tall and b.is_tall and (a.variants, a.row[Row.UNITS]) == (b.variants, b.row[Row.UNITS])
    return is_alike and not _touches(a, other[0]) and not _touches(b, one[0])


def _touches(kernel: Kernel, launch: Launch | Sweep) -> bool:
    assert isinstance(launch, Launch)
    return any(isinstance(each, Address) and each.buffer is launch.target.buffer for each in kernel.row)
