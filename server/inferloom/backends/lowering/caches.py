"""Lowerings of the operators on KV caches."""

from inferloom.backends.lowering.base import Formula, Kind, Site, lowers
from inferloom.backends.lowering.launches import Store
from inferloom.backends.lowering.products import attention
from inferloom.backends.lowering.terms import Check, Load, Position, SizeOf, Term, load, where
from inferloom.ops.base import INTERNAL
from inferloom.ops.caches import BAD_CACHE_START, PAGE_TOKENS, PAGE_UNIT_BYTES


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


@lowers(Kind.HEAVY, f"{INTERNAL}.PagedAttention")
def _paged_attention(site: Site) -> Formula:
    """The distances are the server's own, and a guard has checked that there are enough of them."""
    cache, pages, (held,) = site.view(6), site.view(7), site.call.sizes(site.inputs[8])
    news, starts = (site.view(1), site.view(2)), (site.call["keys_at"], site.call["values_at"])
    (_, groups, count, _), key = news[0].shape, len(site.shape)

    def in_pages(which: int, token: Term, channel: int | None) -> Load:
        width, page = news[which].shape[3], token / PAGE_TOKENS
        distance = load(pages, [None], page) * SizeOf(PAGE_UNIT_BYTES // cache.dtype.itemsize)
        strides = {0: PAGE_TOKENS * width} | ({} if channel is None else {channel: 1})
        return Load(cache.buffer, starts[which], strides, distance + (token - page * PAGE_TOKENS) * SizeOf(width))

    stores = [
        Store(in_pages(which, Position(1) + SizeOf(held), 2), load(new, [None, 0, 1, 2]), {2: new.shape[3]})
        for which, new in enumerate(news)
    ]
    site.sweep("write cache", {0: groups, 1: count}, {}, *stores)
    return attention(site, in_pages(0, Position(key), None), in_pages(1, Position(key), None), held + count)
