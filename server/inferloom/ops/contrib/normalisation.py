"""Layer norms with the sums and the embeddings before them."""

import numpy as np

from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.base import contrib


@contrib("SimplifiedLayerNormalization", domain="")
def _rms_norm(
    g: Writer, call: Call, x: Wire, scale: Wire, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Wire:
    _refuse_statistics(call, 1)
    return g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@contrib("SkipLayerNormalization")
def _skip_layer_norm(
    g: Writer,
    call: Call,
    x: Wire,
    skip: Wire,
    gamma: Wire,
    beta: Wire | None = None,
    bias: Wire | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Wire | None]:
    _refuse_statistics(call, 2)
    total = (x + bias if bias else x) + skip
    return [g.LayerNormalization(total, gamma, beta, epsilon=epsilon), None, None, total]


@contrib("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    g: Writer, call: Call, x: Wire, skip: Wire, gamma: Wire, bias: Wire | None = None, *, epsilon: float = 1e-12
) -> list[Wire | None]:
    _refuse_statistics(call, 2)
    total = (x + bias if bias else x) + skip
    return [g.RMSNormalization(total, gamma, epsilon=epsilon), None, None, total]


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    g: Writer,
    call: Call,
    ids: Wire,
    segment_ids: Wire | None,
    words: Wire,
    places: Wire,
    segments: Wire | None,
    gamma: Wire,
    beta: Wire,
    mask: Wire | None = None,
    position_ids: Wire | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Wire]:
    """Its second result is the number of tokens in each row that the mask keeps."""
    call.require(int((segment_ids is None) == (segments is None)), "segment ids and their embedding come together")
    total = g.Gather(words, ids) + g.Gather(places, position_ids or g.positions(ids.size(1)))
    total = total + g.Gather(segments, segment_ids) if segments else total
    if mask:
        lengths = g.ReduceSum(g.Equal(mask, np.int32(1)).to(np.int32), [1], keepdims=0)
    else:
        lengths = g.Expand(np.int32(0), ids.size(0))
    return [g.LayerNormalization(total, gamma, beta, epsilon=epsilon), lengths, total]


def _refuse_statistics(call: Call, count: int) -> None:
    if any(call.wanted[1 : 1 + count]):
        raise NotImplementedError("the statistics that it gives for training are not supported")
