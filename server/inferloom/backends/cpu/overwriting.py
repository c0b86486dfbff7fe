"""Lets a product write its result over a tensor that it adds and that nothing reads later, such as a residual.

Memory that has just been read is in the cache, so the store need not fetch it.
"""

from collections.abc import Iterable, Sequence

from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Launch, Product
from inferloom.backends.lowering.terms import Load, Reduce, load, walk
from inferloom.backends.lowering.views import Buffer


def overwritten(program: Program, rows: Sequence[Iterable[object]]) -> dict[Buffer, Buffer]:
    """For each result that can, the buffer whose place it takes. `rows` has the arguments of each launch's kernels."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for step, row in enumerate(rows):
        for buffer in (each.buffer for each in row if isinstance(each, Address)):
            first_use.setdefault(buffer, step)
            last_use[buffer] = step
    outside = {*program.inputs.values(), *(buffer for buffer, _ in program.outputs.values())}
    places: dict[Buffer, Buffer] = {}
    for step, launch in enumerate(program.launches):
        for old in _read_where_it_writes(launch):
            assert isinstance(launch, Launch)
            new = launch.target.buffer
            if first_use.get(new) == last_use.get(old) == step and outside.isdisjoint((old, new)):
                places[new] = places.get(old, old)
                break
    return places


def _read_where_it_writes(launch: object) -> list[Buffer]:
    if not isinstance(launch, Launch) or not isinstance(product := launch.core, Product) or product.zero_points:
        return []
    terms, written = list(walk(launch.term, product.a)), load(launch.target)
    if any(isinstance(term, Reduce) for term in terms):
        return []

    def form(access: Load) -> object:
        return access.buffer.dtype, access.buffer.count, access.offset, access.strides, access.shift, access.guard

    loads = [term for term in terms if isinstance(term, Load) and term.buffer.constant is None]
    elsewhere = {product.a.buffer, product.b.buffer, *(each.buffer for each in loads if form(each) != form(written))}
    elsewhere |= {product.image[0].buffer} if product.image else set()
    return [each.buffer for each in loads if each.buffer not in elsewhere]
