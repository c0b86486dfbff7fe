"""What a generator makes, and how a kernel is called.

    kernel(batch, words, row)    one step, for every request of a batch

    batch    in device memory: the number of requests, and then a table of `words` words for each
    row      where the step's row starts in a table: its units, the units of the requests before, and its arguments

The grid's second axis counts requests. Along the first, a block takes every so-manieth piece of its request's work, so
any grid gives the same result, and one captured graph serves requests of any sizes.
"""

import enum
import hashlib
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


def kernel_code(kind: str, header: str, definitions: str, body: str, threads: int, shared_bytes: int) -> Code:
    """`kind` starts the kernel's name, which profilers show."""
    entry = f"{kind}_{hashlib.sha256(f'{header}{definitions}{body}{threads}'.encode()).hexdigest()[:24]}"
    # Told that one block on a multiprocessor will do, the assembler never spills to make room for another.
    source = (
        f"#include <{header}>\n{definitions}\n"
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {entry}(word* memory, int words, int row) {{\n'
        f"const Batch batch{{memory, words, row}};\n{body}\n}}\n"
    )
    return Code(entry, source, threads, shared_bytes)


def kernel_arguments(batch: int, words: int, row: int) -> tuple[np.generic, ...]:
    return np.uint64(batch), np.int32(words), np.int32(row)


def most_shared_bytes(architecture: int) -> int:
    """What every GPU of this architecture gives a block that asks."""
    return (64 if architecture < 80 else 99) * 1024


class Variant(NamedTuple):
    code: Code
    # `blocks` blocks share each `units` units.
    units: int = 1
    blocks: int = 1


class Family(NamedTuple):
    """Tuned kernels that are trusted or set aside together."""

    kind: str
    dtype: np.dtype
    on_tensor_cores: bool

    def __str__(self) -> str:
        return f"{'tensor-core' if self.on_tensor_cores else 'tiled'} {self.kind} in {self.dtype.name}"


@dataclass
class Kernel:
    name: str
    # They give the same bits. The last is used when it has enough blocks to occupy the device, and else the first.
    variants: list[Variant]
    row: list[Argument | Check]
    # Whether the units of all the requests are taken as one run, by a grid that has no axis for requests.
    is_tall: bool = False
    # Its operations and the bytes that it moves, for profiles.
    cost: tuple[Size, Size] = (0, 0)
