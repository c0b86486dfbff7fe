"""Lowerings of the operators on KV caches."""

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.terms import Check, Position, SizeOf, load, where
from inferloom.ops.base import INTERNAL
from inferloom.ops.caches import BAD_CACHE_START


@lowers(Kind.LIGHT, f"{INTERNAL}.CacheUpdate")
def _update(site: Site) -> Formula:
    past, new, start = site.view(0), site.view(1), load(site.view(2), [0])
    held, count = SizeOf(past.shape[2]), SizeOf(new.shape[2])
    fits = (start >= 0) & (start <= held) & (start <= SizeOf(site.shape[2]) - count)
    is_valid, place = Check(fits, site.call.label, BAD_CACHE_START, start, held), Position(2) - start
    is_old, is_new = is_valid & (place < 0), is_valid & (place >= 0) & (place < count)
    return Formula(
        where(is_old, load(past, guard=is_old), load(new, [0, 1, None, 3], place * SizeOf(new.strides[2]), is_new))
    )
