"""The kernel for a copy that changes which axis is adjacent, such as an image's to channels last and back.

for each strip of the target, one vector high    a unit
    for each square of the strip
        load its columns, exchange their lanes in registers, and store its rows
"""

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import F32, Value, divide_up
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.launches import Launch
from inferloom.backends.lowering.terms import Load, load, merged
from inferloom.graph import sizes

_MOST_LANES = 8
# What moving one element costs, as multiply-adds.
_ELEMENT_WORK = 16


def transposing_kernel(launch: Launch, target: Target) -> Kernel | None:
    source, destination, side = launch.term, load(launch.target), min(target.lanes(), _MOST_LANES)
    if not isinstance(source, Load) or source.parts or source.buffer.dtype != launch.target.dtype:
        return None
    outer = merged(launch.extents, [source, destination])
    down, across = (next((axis for axis in outer if each.strides.get(axis) == 1), -1) for each in (source, destination))
    if launch.target.dtype.itemsize != 4 or down == across or -1 in (down, across):
        return None
    tall, wide = outer.pop(down), outer.pop(across)
    if any(isinstance(size, int) and size < side for size in (tall, wide)):
        return None

    generator = Generator(target)
    code, strips = generator.code, sizes.ceiling_divide(tall, side)
    for request, first, stop in generator.spans(*generator.share(generator.units)):
        height, width = request.size(tall), request.size(wide)
        for line, low, high in generator.runs(first, stop, divide_up(height, side)):
            start = Place(code, request, side).located(line, outer)
            for top in code.range(low * side, high * side, side):
                whole = code.select(top + side <= height, width - width % side, 0)
                for left in code.range(0, whole, side):
                    corners = (start.at({down: top, across: left + column}).address(source) for column in range(side))
                    for row, values in enumerate(transposed([each.load(F32.by(side)) for each in corners])):
                        start.at({down: top + row, across: left}).address(destination).store(values)
                for column in code.range(whole, width):
                    for index in code.range(top, code.minimum(top + side, height)):
                        start.at({down: index, across: column}).store(destination, source)
    lines = sizes.product(outer.values())
    return generator.finish(launch.name, lines * strips * sizes.minimum(wide, 1), lines * tall * wide * _ELEMENT_WORK)


def transposed(square: list[Value]) -> list[Value]:
    """Each round swaps one bit of an element's row with the same bit of its lane."""
    side = len(square)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        square = [
            square[row & ~bit].shuffled(
                [side * bool(lane & bit) + (lane & ~bit | row & bit) for lane in range(side)], square[row | bit]
            )
            for row in range(side)
        ]
    return square
