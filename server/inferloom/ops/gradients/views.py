"""Gradients of the operators that show the same elements in another arrangement."""

from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.ops.emit import Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, unbroadcast
from inferloom.ops.gradients.indexing import scatter_along
from inferloom.ops.mutation import ASSIGN
from inferloom.ops.views import cuts, permutation

differentiates("Identity")(lambda site, g, x: [g])
differentiates(ASSIGN)(lambda site, g, variable, value: [None, g])
differentiates("Expand")(lambda site, g, x, shape: [unbroadcast(g, site.y, x)])
differentiates("Trilu")(lambda site, g, x, *k: [site.out.Trilu(g, *k, upper=site.call["upper"])])
differentiates("SpaceToDepth")(lambda site, g, x: [site.out.DepthToSpace(g, blocksize=site.call["blocksize"])])
# Its result depends on a tensor's shape and type alone.
differentiates("EyeLike")(lambda site, g, x: [])


@differentiates("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(site: Site, g: Expression, x: Expression, *arguments: Any) -> Gradients:
    yield site.out.Reshape(g, site.out.shape_of(x), allowzero=1)


@differentiates("Dropout")
def _dropout(site: Site, g: Expression, x: Expression, *arguments: Any) -> Gradients:
    if site.call.is_random:
        raise ValueError("its gradient is only for inference")
    yield g


@differentiates("Transpose")
def _transpose(site: Site, g: Expression, x: Expression) -> Gradients:
    yield g.transpose(np.argsort(permutation(site.call, x)).tolist())


@differentiates("Slice")
def _slice(site: Site, g: Expression, x: Expression, *arguments: Any) -> Gradients:
    out, shape = site.out, list(x.shape)
    parts = cuts(site.call, *site.facts)
    margins = [
        (part.start, size - part.start - part.length) if part.step == 1 else (0, 0)
        for part, size in zip(parts, shape, strict=True)
    ]
    g = g.pad(margins)
    shape = [size if part.step == 1 else part.length for part, size in zip(parts, shape, strict=True)]
    for axis, part in enumerate(parts):
        if part.step != 1:
            places = out.positions(part.length) * part.step + out.sizes([part.start])
            g, shape[axis] = scatter_along(g, shape, axis, places, x.shape[axis]), x.shape[axis]
    yield g


@differentiates("Split")
def _split(site: Site, g: Any, x: Expression, *lengths: Any) -> Gradients:
    pairs = zip(site.gradients, site.results, strict=True)
    yield site.out.Concat(*(each or site.out.filled(y, 0) for each, y in pairs), axis=site.call["axis"])


@differentiates("Tile")
def _tile(site: Site, g: Expression, x: Expression, repeats: Expression) -> Gradients:
    pairs = zip(site.call.sizes(repeats.fact), x.shape, strict=True)
    yield g.reshape([size for pair in pairs for size in pair]).sum(range(0, 2 * x.rank, 2), keep=False)


@differentiates("DepthToSpace")
def _depth_to_space(site: Site, g: Expression, x: Expression) -> Gradients:
    block, (batch, channels, height, width) = site.call["blocksize"], x.shape
    g = g.reshape((batch, sizes.floor_divide(channels, block * block), height, block, width, block))
    yield g.transpose((0, 1, 3, 5, 2, 4) if site.call["mode"] == "CRD" else (0, 3, 5, 1, 2, 4)).reshape(x.shape)
