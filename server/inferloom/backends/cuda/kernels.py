"""What a generator makes, and how a kernel is called.

    kernel(batch, words, row, length)    one step, for every request of a batch

    batch    in device memory: the number of requests, and then a table of `words` words for each
    row      where the step's row starts in a table: its units, the units of the requests before, and its arguments
    length   of that row. A step that joins several launches of one form has a row for each, end to end.

The grid's second axis counts requests, and its third the joined launches. Along the first, a block takes every
so-manieth piece of the work, so any grid gives the same result, and one captured graph serves requests of any sizes.
"""

import enum
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inferloom.backends.lowering.binding import Argument
from inferloom.backends.lowering.terms import Check
from inferloom.graph.sizes import Size

HEADERS = Path(__file__).with_name("source")
OLDEST_ARCHITECTURE = 75


class Row(enum.IntEnum):
    UNITS = 0
    START = 1


class Code(NamedTuple):
    """The source holds no weight, address or name from a model, so layers of one form share their code."""

    entry: str
    source: str
    threads: int
    shared_bytes: int


def kernel_code(
    kind: str, header: str, definitions: str, body: str, threads: int, shared_bytes: int, blocks: int = 1
) -> Code:
    """`kind` starts the kernel's name. The assembler spills if it must, to fit `blocks` on a multiprocessor."""
    entry = f"{kind}_{hashlib.sha256(f'{header}{definitions}{body}{threads}'.encode()).hexdigest()[:24]}"
    source = (
        f"#include <{header}>\n{definitions}\n"
        f'extern "C" __global__ void __launch_bounds__({threads}, {blocks})\n'
        f"{entry}(word* memory, int words, int row, int length) {{\n"
        f"const Batch batch{{memory, words, row + int(blockIdx.z) * length}};\n{body}\n}}\n"
    )
    return Code(entry, source, threads, shared_bytes)


def kernel_arguments(batch: int, words: int, row: int, length: int) -> tuple[np.generic, ...]:
    return np.uint64(batch), np.int32(words), np.int32(row), np.int32(length)


def most_shared_bytes(architecture: int, blocks: int = 1) -> int:
    """What every GPU of this architecture can give each of so many blocks on a multiprocessor."""
    kilobytes = {75: 64, 80: 164, 87: 164, 90: 228, 100: 228}.get(architecture, 100)
    # From sm_80 on, CUDA keeps a kilobyte of each block's share.
    return 1024 * (kilobytes // blocks - (architecture >= 80))


class Variant(NamedTuple):
    code: Code
    # `blocks` blocks share each `units` units.
    units: int = 1
    blocks: int = 1


class Unit(enum.Enum):
    """What multiplies, as in product.cu: FMA instructions, a warp's `mma.sync`, or a warpgroup's `wgmma`."""

    PLAIN = "tiled"
    WARP = "tensor-core"
    WARPGROUP = "warpgroup tensor-core"


class Family(NamedTuple):
    """Tuned kernels that are trusted or set aside together."""

    kind: str
    dtype: np.dtype
    unit: Unit

    @property
    def is_tf32(self) -> bool:
        return self.dtype.itemsize == 4 and self.unit is not Unit.PLAIN

    def __str__(self) -> str:
        return f"{self.unit.value} {self.kind} in {'tf32' if self.is_tf32 else self.dtype.name}"


@dataclass
class Kernel:
    name: str
    # They give the same bits, and may be run any number of times if there are several. The fastest is found by timing.
    variants: list[Variant]
    row: list[Argument | Check]
    # Whether the units of all the requests are taken as one run, by a grid that has no axis for requests.
    is_tall: bool = False
    # Its operations and the bytes that it moves, for profiles.
    cost: tuple[Size, Size] = (0, 0)
    # How many launches it joins. `row` holds the rows of them all.
    joined: int = 1


def codes_of(kernels: Sequence[Kernel]) -> list[Code]:
    return list(dict.fromkeys(variant.code for kernel in kernels for variant in kernel.variants))
