"""Gradient: the outputs become the gradients of `grad_ys` with respect to `grad_xs`, as more ordinary nodes.

`grad_ys_out_grad` holds the gradient of each y, and is ones if it is not set.
"""

import functools
import itertools
import operator

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.graph.facts import fact
from inferloom.graph.layers import label, name_of, run_after, tensors_by_name
from inferloom.graph.ordering import Ordered, post_order
from inferloom.ops.base import DependsOnDataError, qualified_name, widened
from inferloom.ops.emit import Emitter, Expression
from inferloom.ops.gradients import GRADIENTS, Site
from inferloom.ops.mutation import Writes
from inferloom.passes.composed.annotate import annotate
from inferloom.passes.composed.base import ComposedContext, composed_pass


@composed_pass("Gradient", needs=("grad_ys", "grad_xs"))
def gradient(graph: ir.Graph, context: ComposedContext) -> None:
    if not {"grad_ys", "grad_xs"} <= context.entries.keys():
        raise InvalidArgumentError("grad_ys and grad_xs are lists of entries, not JSON")
    names = {key: [value.name for value in values] for key, values in context.entries.items()}
    # An expansion keeps only the results that are in use.
    graph.outputs.extend(value for values in context.entries.values() for value in values)
    Writes(list(graph)).resolve(list(graph))
    graph.extend(Ordered(graph, tensors_by_name(graph).values()).nodes)
    annotate(graph, context, lambda node: qualified_name(node) not in GRADIENTS)
    tensors, nodes = tensors_by_name(graph), list(graph)
    ys, xs, seeds = (
        [tensors[name] for name in names.get(key, ())] for key in ("grad_ys", "grad_xs", "grad_ys_out_grad")
    )
    if "grad_ys_out_grad" in names and len(seeds) != len(ys):
        raise InvalidArgumentError(f"there are {len(seeds)} seeds for {len(ys)} ys")
    _check(ys, xs)
    reached = _upstream([*ys, *seeds])

    varying = set(xs)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(filter(_is_real, node.outputs))
    out = Emitter(graph)
    parts: dict[ir.Value, list[Expression]] = {}

    def total(value: ir.Value) -> Expression | None:
        if value in parts:
            parts[value] = [functools.reduce(operator.add, parts[value])]
        return parts.get(value, [None])[0]

    for y, seed in itertools.zip_longest(ys, seeds):
        out.prefix = f"{y.name}_grad"
        parts.setdefault(y, []).append(_seed(out.old(y), seed))
    for node in reversed(nodes):
        wanted = [slot for slot, value in enumerate(node.inputs) if value in varying]
        if wanted and any(value in parts for value in node.outputs):
            out.prefix = f"{node.name}_grad"
            found = _backward(node, out, [total(value) for value in node.outputs], wanted[-1] + 1)
            for value, part in zip(node.inputs, found, strict=False):
                if value is not None and value in varying and part is not None:
                    parts.setdefault(value, []).append(part)

    graph.outputs.clear()
    for x in xs:
        out.prefix = f"{x.name}_grad"
        graph.outputs.append(out.Identity(total(x) or out.filled(out.old(x), 0), name=out.prefix).value)
        # So that a gradient takes the inputs that the ys and seeds take, even those that it has no use for.
        run_after(graph[-1], [name_of(value) for value in graph.inputs if value in reached])


def _is_real(value: ir.Value) -> bool:
    dtype = fact(value).dtype
    return dtype is None or widened(np.empty(0, dtype)).dtype.kind == "f"


def _upstream(values: list[ir.Value]) -> set[ir.Value]:
    def sources(value: ir.Value) -> list[ir.Value]:
        producer = value.producer()
        return [] if producer is None else [each for each in producer.inputs if each is not None]

    return set(post_order(values, sources))


def _check(ys: list[ir.Value], xs: list[ir.Value]) -> None:
    reached = _upstream(ys)
    for x in xs:
        if x not in reached:
            raise InvalidArgumentError(f"{x.name!r} is unreachable: none of the ys depends on it")
    for value in (*ys, *xs):
        if not _is_real(value):
            raise InvalidArgumentError(
                f"{value.name!r} is {fact(value).dtype}; gradients are for floating-point tensors"
            )


def _seed(y: Expression, given: ir.Value | None) -> Expression:
    out, ones = y.out, y.out.filled(y, 1)
    if given is None:
        return ones
    seed = out.old(given)
    if seed.fact.shape is not None and y.fact.shape is not None:
        pairs = zip(reversed(seed.shape), reversed(y.shape), strict=False)
        if seed.rank > y.rank or any(isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs):
            raise InvalidArgumentError(f"the seed of {y.value.name!r} is {list(seed.shape)}; expected {list(y.shape)}")
    # The product broadcasts the seed, and gives y's type to one that has none. The Reshape refuses one larger than y.
    product = ones * (seed if given.is_graph_input() and given.type is None else seed.to(y.dtype))
    return out.Reshape(product, out.shape_of(y), allowzero=1)


def _backward(node: ir.Node, out: Emitter, gradients: list[Expression | None], count: int) -> list[Expression | None]:
    rule = GRADIENTS.get(qualified_name(node))
    if rule is None:
        raise UnsupportedError(f"{label(node)}: there is no gradient rule for {qualified_name(node)}")
    site = Site(node, out, gradients)
    try:
        if gradients[0] is None and node.op_type != "Split":
            site.require_first_only()
        return list(
            itertools.islice(rule(site, gradients[0], *(value and out.old(value) for value in node.inputs)), count)
        )
    except (ValueError, DependsOnDataError) as reason:
        raise UnsupportedError(f"{label(node)} has no gradient here: {reason}") from None
