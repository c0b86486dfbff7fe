"""The kernel that sends a request to another step, and what a loop asks of the buffers round it."""

from collections.abc import Sequence

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Jump
from inferloom.backends.lowering.stage import Header
from inferloom.graph import sizes

# Stands in a row for the number of the step to go to, until all the steps are known.
TARGET = sizes.symbol("target")


def jump_kernel(jump: Jump, target: Target) -> Kernel:
    generator = Generator(target)
    for request, _, _ in generator.spans(*generator.share(generator.units)):
        with generator.code.when(Place(generator.code, request, 1).value(jump.condition)):
            request.table.at(Header.NEXT_STEP).store(request.word(TARGET))
    kernel = generator.finish(jump.name, 1, 1)
    kernel.row += map(Address, jump.holds)
    return kernel


def kept_through(rows: Sequence[Sequence[object]], top: int) -> list[Address]:
    """What the launches from `top` on share with those before. The jump back names it, so that it lives until then."""
    before, inside = (
        {each.buffer: None for row in part for each in row if isinstance(each, Address)}
        for part in (rows[:top], rows[top:])
    )
    return [Address(buffer) for buffer in inside if buffer in before and buffer.constant is None]
