"""Attention(q, Concat(past, k), Concat(past, v))   ->   PagedAttention(q, k, v, cache, pages).

It acts on a decoder's graph for one stream, whose past tensors have been marked. They leave the graph: each layer
writes its new keys and values into the stream's pages, and reads them all from there. A page holds every layer's.

Between a cache and its attention an exporter may transpose, and repeat the heads that are shared, in any spelling. So
those layers are not matched but run, on an example whose elements are their own places.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.graph import sizes
from inferloom.graph.facts import Fact, fact, shape_of
from inferloom.graph.layers import label
from inferloom.graph.sizes import Known, Size
from inferloom.ops.base import INTERNAL, Call, qualified_name
from inferloom.ops.caches import PAGE_TOKENS
from inferloom.ops.evaluate import numpy_function
from inferloom.passes.base import Context, Draft, graph_pass, substitute
from inferloom.passes.prune import prune

PAGING = "paging"
_MOVERS = ("Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Cast")
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass
class Paging:
    """In a graph's `meta`. The pass counts `page_elements`."""

    pasts: list[ir.Value]
    # How many tokens are in the pages, and how many are new.
    held: Size
    new: Size
    # Pages are found by their distances from `cache`, which the input `pages` lists.
    cache: ir.Value
    pages: ir.Value
    page_elements: int = 0


@graph_pass
def page_cache(graph: ir.Graph, context: Context) -> None:
    """Raises UnsupportedError, with the reason, unless every use of the past can be paged."""
    if (paging := graph.meta.get(PAGING)) is None:
        return
    rewriter = _Rewriter(paging)
    for node in list(graph):
        if qualified_name(node) == f"{INTERNAL}.Attention":
            rewriter.rewrite(node, context)
    prune(graph, context)
    for past in paging.pasts:
        if past.uses():
            raise UnsupportedError(f"{past.name!r} does not go straight from {label(past.consumers()[0])} to attention")
        graph.inputs.remove(past)


class _Rewriter:
    def __init__(self, paging: Paging) -> None:
        self._paging, self._keys = paging, paging.held + paging.new
        self._example: Any = {sizes.as_symbol(paging.held): 4, sizes.as_symbol(paging.new): 3}
        self._places: dict[ir.Value, int] = {}
        self._causal: ir.Value | None = None

    def rewrite(self, node: ir.Node, context: Context) -> None:
        inputs: Any = [*node.inputs, None, None, None][:6]
        (q, k, v, mask, first, end), paging, y = inputs, self._paging, fact(node.outputs[0])
        heads, (queries, depth) = sizes.product(shape_of(q)[:-2]), shape_of(q)[-2:]
        if not isinstance(heads, int) or shape_of(q)[:-2] != shape_of(node.outputs[0])[:-2] or queries != paging.new:
            return
        if not (key := self._source(k, q, True)) or not (value := self._source(v, q, False)):
            return
        news: Any = key.inputs[1], value.inputs[1]
        if (groups := shape_of(news[0])[1]) != shape_of(news[1])[1]:
            return
        draft, grouping = Draft(node), (groups, heads // groups)  # type: ignore[operator]
        q = _reshaped(draft, q, (*grouping, queries, depth))
        lists = [mask, first, end or self._causal_ends(draft)]
        for slot, each in enumerate(lists):
            if each is not None:
                count, last = sizes.product(shape_of(each)[:-2]), (1, 1, *shape_of(each))[-2:]
                if count not in (1, heads):
                    return
                lists[slot] = _reshaped(draft, each, (*(grouping if count == heads else (1, 1)), *last))
        call = Call(node, context.guards)
        call.require(sizes.at_most(self._keys, shape_of(paging.pages)[0] * PAGE_TOKENS), "it has too few pages")
        attributes = call.attributes | {"keys_at": self._place(key), "values_at": self._place(value)}
        operands = [q, *news, *lists, paging.cache, paging.pages, _sizes(draft, (paging.held,))]
        result = Fact(y.dtype, (*grouping, *shape_of(node.outputs[0])[-2:]))
        paged = draft.add("PagedAttention", operands, result, attributes, INTERNAL)
        substitute(node.outputs[0], _reshaped(draft, paged, shape_of(node.outputs[0])))

    def _source(self, value: ir.Value, q: ir.Value, is_transposed: bool) -> ir.Node | None:
        """The node that appends to a past, if each head of `value` is the one that it shares in that node's result."""
        chain: list[ir.Node] = []
        while (node := value.producer()) and not node.domain and node.op_type in _MOVERS and node.inputs[0]:
            chain.insert(0, node)
            value = node.inputs[0]
        if node is None or len(node.inputs) < 2 or node.inputs[0] not in self._paging.pasts or not node.inputs[1]:
            return None
        is_concat = qualified_name(node) == "Concat" and len(node.inputs) == 2 and Call(node)["axis"] in (2, -2)
        shape: Any = shape_of(node.inputs[1])
        if not (is_concat or node.op_type == "CacheUpdate") or len(shape) != 4 or shape[::2] != (1, self._paging.new):
            return None
        if not all(isinstance(size, int) and size > 0 for size in shape[1::2]):
            return None
        try:
            tokens = sizes.evaluate(self._keys, self._example)
            moved = places = np.arange(shape[1] * tokens * shape[3]).reshape(shape[1], tokens, shape[3])[None]
            for each in chain:
                if each.op_type != "Cast":
                    (moved,) = numpy_function(each)(moved, *(_example(x, self._example) for x in each.inputs[1:]))
            heads: Any = shape_of(q)[:-2]
            moved = np.broadcast_to(moved, (*heads, *moved.shape[-2:])).reshape(shape[1], -1, *moved.shape[-2:])
            return node if ((moved.swapaxes(2, 3) if is_transposed else moved) == places[0, :, None]).all() else None
        except (KeyError, ValueError, InvalidArgumentError):
            return None

    def _place(self, node: ir.Node) -> int:
        """Where in a page its keys or values start. Layers may share them."""
        new: Any = node.inputs[1]
        if new not in self._places:
            self._places[new] = self._paging.page_elements
            self._paging.page_elements += sizes.evaluate(sizes.product(shape_of(new)[1::2]), {}) * PAGE_TOKENS
        return self._places[new]

    def _causal_ends(self, draft: Draft) -> ir.Value:
        """A mask that the graph computes still applies. These only let the kernel skip what a causal one hides."""
        if self._causal is None:
            paging = self._paging
            limits = [_sizes(draft, (each,), ()) for each in (paging.held + 1, self._keys + 1, 1)]
            ends = draft.add("Range", limits, Fact(_INT64, (paging.new,)))
            ends = draft.add("Cast", [ends], Fact(_INT32, (paging.new,)), {"to": ir.DataType.INT32})
            self._causal = _reshaped(draft, ends, (paging.new, 1))
        return self._causal


def _example(value: ir.Value | None, known: Known) -> np.ndarray | None:
    if value is None or fact(value).constant is not None:
        return None if value is None else fact(value).constant
    if (elements := fact(value).sizes) is None:
        raise ValueError("it depends on data")
    return np.array([sizes.evaluate(size, known) for size in elements.flat], np.int64).reshape(elements.shape)


def _sizes(draft: Draft, elements: tuple[Size, ...], shape: tuple[int, ...] | None = None) -> ir.Value:
    array = np.array(elements, object).reshape((len(elements),) if shape is None else shape)
    return draft.add("Sizes", [], Fact(_INT64, array.shape, sizes=array), domain=INTERNAL)


def _reshaped(draft: Draft, value: ir.Value, shape: tuple[Size, ...]) -> ir.Value:
    return draft.add("Reshape", [value, _sizes(draft, shape)], Fact(fact(value).dtype, shape), {"allowzero": 1})
