"""The kernel for a launch that is only a term.

for each line of the outer axes             shared out between tasks
    for each vector of the last outer axis  a unit
        reductions
        for the inner axes                  those along which some reduction stays the same
            store
"""

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import divide_up
from inferloom.backends.cpu.elements import SHORTEST_VECTOR, Place, axis_to_vectorise
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.launches import Launch
from inferloom.backends.lowering.terms import Reduce, load, merged, walk
from inferloom.graph import sizes

# What moving one element costs, as multiply-adds.
_ELEMENT_WORK = 16


def loop_kernel(launch: Launch, target: Target) -> Kernel:
    generator, lanes = Generator(target), target.lanes()
    term, destination = launch.term, load(launch.target)
    reductions = [each for each in walk(term) if isinstance(each, Reduce)]
    extents = merged(launch.extents, [term, destination])
    fastest = next(reversed(extents), None)
    inner = {axis: size for axis, size in extents.items() if any(axis not in each.axes for each in reductions)}
    vector_axis = fastest
    if fastest is None or any(fastest in each.axes and axis_to_vectorise(each) is not None for each in reductions):
        vector_axis = None
    elif isinstance(size := extents[fastest], int) and size < SHORTEST_VECTOR:
        vector_axis, inner[fastest] = None, size

    outer = {axis: size for axis, size in extents.items() if axis not in inner}
    last, length = outer.popitem() if outer else (-1, 1)
    step = lanes if last == vector_axis else 1
    for request, first, stop in generator.spans(*generator.share(generator.units)):
        extent = request.size(length)
        for line, low, high in generator.runs(first, stop, divide_up(extent, step)):
            start = Place(generator.code, request, lanes).located(line, outer)
            start.hoist(term, [last, *inner])
            if last == vector_axis:
                units = start.vectors(last, low * step, generator.code.minimum(high * step, extent), length)
            else:
                units = (start.at({last: index}) for index in generator.code.range(low, high))
            for unit in units:
                unit.hoist(term, list(inner))
                for place in unit.nest(inner, vector_axis if vector_axis in inner else None):
                    place.store(destination, term)

    outer_count = sizes.product(outer.values()) * sizes.ceiling_divide(length, step)
    count = outer_count * sizes.minimum(sizes.product(inner.values()), 1)
    reduced = sum(sizes.product(each.extents.values()) for each in reductions)
    work = sizes.product(outer.values()) * length * (sizes.product(inner.values()) + reduced) * _ELEMENT_WORK
    return generator.finish(launch.name, count, work)
