"""The kernels for a launch that is only a term, and for a sweep. The first is:

for each line of the outer axes             shared out between tasks
    for each vector of the last outer axis  a unit
        reductions
        for the inner axes                  those along which some reduction stays the same, and a short fastest one
            store
"""

from collections.abc import Iterator, Mapping

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import divide_up
from inferloom.backends.cpu.elements import SHORTEST_VECTOR, Place, axis_to_vectorise
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.launches import Launch, Store, Sweep
from inferloom.backends.lowering.terms import Load, Lookup, Reduce, Term, load, merged, walk
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

# What moving one element costs, as multiply-adds.
_ELEMENT_WORK = 16
# Finding a line takes divisions, which a line no longer than this does not repay.
_SHORT_LINE = 1024


def loop_kernel(launch: Launch, target: Target) -> Kernel:
    generator = Generator(target)
    term, destination = launch.term, load(launch.target)
    reductions = _reductions(term)
    extents = merged(launch.extents, [term, destination])
    fastest, vector_axis = next(reversed(extents), -1), _vector_axis(extents, term)
    lanes = target.lanes() * _registers(extents, term, vector_axis, target)
    inner = {axis: size for axis, size in extents.items() if any(axis not in each.axes for each in reductions)}
    if isinstance(size := extents.get(fastest), int):
        lines = sizes.product(extents.values()) if inner else sizes.product(list(extents.values())[:-1])
        if size < SHORTEST_VECTOR or (not inner and size <= _SHORT_LINE and sizes.typical(lines) >= 16):
            inner[fastest] = size

    outer = {axis: size for axis, size in extents.items() if axis not in inner}
    last, length = outer.popitem() if outer else (-1, 1)
    is_interleaved = vector_axis is None and _interleaves(launch, last, inner)
    step = lanes if last == vector_axis or is_interleaved else 1
    for request, first, stop in generator.spans(*generator.share(generator.units)):
        extent = request.size(length)
        for line, low, high in generator.runs(first, stop, divide_up(extent, step)):
            start = Place(generator.code, request, lanes).located(line, outer)
            start.hoist(term, [last, *inner])
            if last == vector_axis or is_interleaved:
                units = start.vectors(last, low * step, generator.code.minimum(high * step, extent), length)
            else:
                units = (start.at({last: index}) for index in generator.code.range(low, high))
            for unit in units:
                unit.hoist(term, list(inner))
                places = unit.nest(inner, vector_axis if vector_axis in inner else None)
                if is_interleaved:
                    unit.store_interleaved(destination, [place.stored(term, launch.target.dtype) for place in places])
                else:
                    for place in places:
                        place.store(destination, term)

    outer_count = sizes.product(outer.values()) * sizes.ceiling_divide(length, step)
    count = outer_count * sizes.minimum(sizes.product(inner.values()), 1)
    return generator.finish(launch.name, count, _work(extents, term))


def sweep_kernel(sweep: Sweep, target: Target) -> Kernel:
    """A unit is a line."""
    generator = Generator(target)
    code = generator.code
    for request, first, stop in generator.spans(*generator.share(generator.units)):
        for line in code.range(first, stop):
            start = Place(code, request, target.lanes()).located(line, sweep.lines)
            for step in _steps(start, sweep):
                for store in sweep.stores:
                    write_store(step, store, target)
    return generator.finish(sweep.name, sizes.product(sweep.lines.values()), sweep_work(sweep))


def write_store(step: Place, store: Store, target: Target) -> None:
    extents = merged(store.extents, [store.term, store.target])
    fresh, vector_axis = step.at({}), _vector_axis(extents, store.term)
    fresh.hoist(store.term, list(store.extents))
    fresh.lanes *= _registers(extents, store.term, vector_axis, target)
    for place in fresh.nest(extents, vector_axis):
        place.store(store.target, store.term)


def sweep_work(sweep: Sweep) -> Size:
    work = sum(
        sizes.product(each.product.b.shape[-2:]) if each.product else _work(each.extents, each.term)
        for each in sweep.stores
    )
    return sizes.product([*sweep.lines.values(), *sweep.steps.values()]) * work


def _steps(line: Place, sweep: Sweep) -> Iterator[Place]:
    if sweep.goes_on is None:
        yield from line.nest(sweep.steps, unrolls=False)
        return
    ((axis, extent),) = sweep.steps.items()
    counter = line.code.variable(0)
    with line.code.loop() as loop:
        loop.leave_unless((index := counter.value) < line.request.size(extent))
        loop.leave_unless(line.at({axis: index}).value(sweep.goes_on))
        yield line.at({axis: index})
        counter.value = index + 1


def _reductions(term: Term) -> list[Reduce]:
    return [each for each in walk(term) if isinstance(each, Reduce)]


def _vector_axis(extents: Mapping[int, Size], term: Term) -> int | None:
    """The fastest axis, unless it is too short or a reduction makes better use of the lanes."""
    fastest = next(reversed(list(extents)), None)
    if fastest is None or (isinstance(size := extents[fastest], int) and size < SHORTEST_VECTOR):
        return None
    is_taken = any(fastest in each.axes and axis_to_vectorise(each) is not None for each in _reductions(term))
    return None if is_taken else fastest


def _interleaves(launch: Launch, axis: int, inner: Mapping[int, Size]) -> bool:
    """Whether it joins a few planes, as in putting an image's colours last. Its vectors then run along `axis`."""
    if len(inner) != 1 or _reductions(launch.term):
        return False
    ((short, count),), strides = inner.items(), load(launch.target).strides
    loads = [each for each in walk(launch.term) if isinstance(each, Load)]
    are_planes = all(each.shift is None and each.strides.get(axis, 1) == 1 for each in loads)
    return are_planes and isinstance(count, int) and (strides.get(short), strides.get(axis)) == (1, count)


def _registers(extents: Mapping[int, Size], term: Term, axis: int | None, target: Target) -> int:
    """How many make one vector. A reduction is a chain of steps that wait for each other, so several run abreast."""
    reductions = _reductions(term)
    if axis is None or not isinstance(size := extents[axis], int) or not reductions:
        return 1
    if all(axis not in each.axes and axis_to_vectorise(each) is not None for each in reductions):
        return 2 if size % (2 * target.lanes()) == 0 else 1
    loads = [each for each in walk(term) if isinstance(each, Load) and axis in each.axes]
    loads = [each for each in loads if not isinstance(each, Lookup)]
    is_adjacent = all(
        each.strides.get(axis) == 1 and not any(axis in part.axes for part in each.parts) for each in loads
    )
    if not is_adjacent or any(axis not in each.axes or each.dtype.itemsize > 4 for each in reductions):
        return 1
    if any(each.buffer.dtype.itemsize == 1 for each in loads):
        # Only AVX-512 can load part of a vector of bytes.
        return next((count for count in (4, 2) if size % (count * target.lanes()) == 0), 1)
    return 4 if size > 3 * target.lanes() else 2 if size > target.lanes() else 1


def _work(extents: Mapping[int, Size], term: Term) -> Size:
    work = sizes.product(extents.values())
    for each in _reductions(term):
        results = sizes.product(size for axis, size in extents.items() if axis in each.axes)
        work += results * sizes.product(each.extents.values())
    return work * _ELEMENT_WORK
