"""The kernels for a sweep, a descent, and a launch that is only a term: pointwise, movement, norms, pooling, softmax.

for each position of the outer axes     a unit, for a team of one thread, one warp or one block
    reductions                          shared out within the team
    for the inner axes                  those along which some reduction stays the same; shared out likewise
        store
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from inferloom.backends.cuda.elements import Body, Place, kernel_row, lanes_along, new_arguments
from inferloom.backends.cuda.kernels import Kernel, Variant, kernel_code
from inferloom.backends.lowering.launches import Descent, Launch, Store, Sweep
from inferloom.backends.lowering.terms import Load, Reduce, Term, load, merged, walk
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

_WARP, _BLOCK = 32, 256
# A warp is worth a run of adjacent elements this long, or of any elements this long. A block is worth a longer one.
_ADJACENT_RUN, _ANY_RUN, _LONG_RUN = 16, 256, 4096


def loop_kernel(launch: Launch) -> Kernel:
    term, destination = launch.term, load(launch.target)
    reductions = _reductions(term)
    extents = merged(launch.extents, [term, destination])
    inner = {axis: size for axis, size in extents.items() if any(axis not in each.axes for each in reductions)}
    outer = {axis: size for axis, size in extents.items() if axis not in inner}
    fastest, lanes = next(reversed(extents), None), 1
    if fastest is not None and (fastest in inner or not any(map(_runs_through_neighbours, reductions))):
        lanes = lanes_along(fastest, extents[fastest], [term, destination])
    outer_lanes, inner_lanes = (1, lanes) if fastest in inner else (lanes, 1)
    team, arguments = _team(reductions, inner), new_arguments()
    body = Body(arguments)
    with _each_unit(body, team):
        unit = Place(body, team).located("unit", outer, outer_lanes)
        unit.hoist(term, inner)
        for place in unit.nest(inner, inner_lanes, is_shared=True):
            place.store(destination, term)
    units = sizes.floor_divide(sizes.product(outer.values()), outer_lanes)
    row = kernel_row(units * sizes.minimum(sizes.product(inner.values()), 1), arguments)
    return Kernel(launch.name, [_variant("loop", body, team)], row)


def sweep_kernel(sweep: Sweep) -> Kernel:
    """A unit is a line. Its team shares out each store, and meets before the next."""
    widest = max(sizes.typical(sizes.product(store.extents.values())) for store in sweep.stores)
    teams = [_team(_reductions(store.term), {}) for store in sweep.stores]
    team, arguments = max(*teams, _BLOCK if widest >= _ANY_RUN else _WARP if widest > 2 else 1), new_arguments()
    body, meeting = Body(arguments), {1: "", _WARP: "__syncwarp();", _BLOCK: "__syncthreads();"}[team]
    with _each_unit(body, team):
        for step in Place(body, team).located("unit", sweep.lines).nest(sweep.steps, 1, is_shared=False):
            if sweep.goes_on is not None:
                body.add(f"if (!{step.at({}).value(sweep.goes_on)}) break; {meeting}")
            for store in sweep.stores:
                fresh = step.at({})
                fresh.hoist(store.term, store.extents)
                if _is_read_by_all(store):
                    body.add(meeting)
                for place in fresh.nest(merged(store.extents, [store.term, store.target]), 1, is_shared=True):
                    place.store(store.target, store.term)
                body.add(meeting)
    row = kernel_row(sizes.product(sweep.lines.values()), arguments)
    return Kernel(sweep.name, [_variant("sweep", body, team)], row)


def descent_kernel(launch: Launch, core: Descent) -> Kernel:
    """A unit is one row in one tree, for one thread."""
    body = Body(arguments := new_arguments())
    with _each_unit(body, 1):
        place = Place(body).located("unit", launch.extents)
        body.add(f"int node = {place.value(core.root)};")
        with body.block("while (node >= 0)"):
            body.add(f"node = {place.at({}, {core.result: 'node'}).value(core.child)};")
        place.at({}, {core.result: "node"}).store(load(launch.target), launch.term)
    return Kernel(
        launch.name, [_variant("descent", body, 1)], kernel_row(sizes.product(launch.target.shape), arguments)
    )


def _is_read_by_all(store: Store) -> bool:
    """Whether every member of a team reads from the buffer that one of them is about to change."""
    loads = (each for each in walk(store.term) if isinstance(each, Load) and each.buffer is store.target.buffer)
    return any(each.axes.isdisjoint(store.extents) for each in loads)


def _each_unit(body: Body, team: int) -> AbstractContextManager[None]:
    body.add(f"const word units = request.units(), member = threadIdx.x % {team}, teams = {_BLOCK // team};")
    body.add("await_previous_kernel();")
    return body.block(
        f"for (word unit = blockIdx.x * teams + threadIdx.x / {team}; unit < units; unit += gridDim.x * teams)"
    )


def _variant(kind: str, body: Body, team: int) -> Variant:
    text = f"if (blockIdx.y >= batch.count()) return;\nconst Request request = batch.request(blockIdx.y);\n{body}"
    shared_bytes = 8 * (_BLOCK // _WARP) if team > _WARP else 0
    return Variant(kernel_code(kind, "common.cuh", "", text, _BLOCK, shared_bytes), _BLOCK // team)


def _reductions(term: Term) -> list[Reduce]:
    return [each for each in walk(term) if isinstance(each, Reduce)]


def _team(reductions: Sequence[Reduce], inner: Mapping[int, Size]) -> int:
    """It follows from the plan alone, since it settles the order of sums."""
    runs = [sizes.typical(sizes.product(each.values())) for each in (inner, *(each.extents for each in reductions))]
    if max(runs) >= _LONG_RUN:
        return _BLOCK
    return _WARP if max(runs) >= _ANY_RUN or any(map(_runs_through_neighbours, reductions)) else 1


def _runs_through_neighbours(term: Reduce) -> bool:
    extents = merged(term.extents, [term.body])
    axis = next(reversed(extents), None)
    if axis is None or sizes.typical(extents[axis]) < _ADJACENT_RUN:
        return False
    return any(each.strides.get(axis) == 1 for each in walk(term.body) if isinstance(each, Load))
