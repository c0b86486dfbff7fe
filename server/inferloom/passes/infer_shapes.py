"""Attaches a fact to every tensor, starting from the facts of the graph's inputs.

Shapes that the file claims for inner tensors are ignored. Each comes from the operator's own rule, with guards for
what the rule needs, or else is compared with the real tensor on every run. Tensors that follow from constants are
computed here, since shapes depend on them.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import Error, InvalidModelError
from inferloom.graph import sizes
from inferloom.graph.facts import MOST_SIZES, Fact, fact, input_facts, set_fact
from inferloom.graph.layers import is_fixed, subgraphs
from inferloom.graph.weights import to_numpy
from inferloom.ops import standard
from inferloom.ops.base import Call, DependsOnDataError, Operator, operator_for
from inferloom.ops.creation import constant
from inferloom.ops.evaluate import numpy_function
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED, Context, graph_pass
from inferloom.passes.branches import is_control_flow
from inferloom.passes.expand import expand
from inferloom.passes.foreign import foreign_results
from inferloom.passes.infer_control_flow import control_flow_results
from inferloom.passes.keep_packed import stays_packed
from inferloom.passes.selectors import decide

# A result larger than this and than its inputs is computed on each run instead of being kept.
_MOST_FOLDED_ELEMENTS = 2**20


@graph_pass
def infer_shapes(graph: ir.Graph, context: Context) -> None:
    for value in graph.initializers.values():
        assert value.const_value is not None
        set_fact(value, Fact.of(to_numpy(value.const_value)))
    defined = set(sizes.symbols_of(size for value in graph.inputs for size in fact(value).shape or ()))
    for known in map(fact, graph.inputs):
        defined |= sizes.symbols_of(() if known.sizes is None else known.sizes.flat)
    for node in graph:
        call = Call(node, context.guards)
        try:
            if call.schema and call.name != "Constant" and not any(True for _ in subgraphs(node)):
                standard.check_schema(node, call)
            given = context.complete(node)
            if context.expands(node) and expand(node, call, decide(node, context), context.may_fuse):
                continue
            results = given or _results(node, call, context)
        except (ValueError, TypeError, IndexError, OverflowError) as error:  # The last three come from odd attributes.
            raise InvalidModelError(f"{call.label}: {error}") from None
        for value, result in zip(node.outputs, results, strict=True):
            set_fact(value, result)
            if fresh := sizes.symbols_of(result.shape or ()) - defined - _read_symbols(node):
                value.meta[DEFINES_SIZES] = True
                defined |= fresh
        for used in node.inputs:
            if used is not None and fact(used).is_read:
                used.meta[DEFINES_SIZES] = True
                defined |= _read_symbols(node)


def _read_symbols(node: ir.Node) -> frozenset[sizes.Atom]:
    read = [fact(value).sizes for value in node.inputs if value is not None and fact(value).is_read]
    return sizes.symbols_of(size for each in read if each is not None for size in each.flat)


def _results(node: ir.Node, call: Call, context: Context) -> list[Fact]:
    inputs = input_facts(node)
    if call.name == "Constant":
        return [Fact.of(constant(call))]
    if is_control_flow(node):
        return control_flow_results(node, context)
    operator, given = operator_for(call), [each for each in inputs if each is not None]
    if call.schema is None and not (operator and operator.facts):
        return foreign_results(node, context)

    results = None
    try:
        if operator is None:
            raise DependsOnDataError("")
        if not context.optimise or any(each.dtype is None or each.shape is None for each in given):
            raise DependsOnDataError("the type or rank of an input is only known at run time")
        results = _by_rule(node, call, operator, inputs)
    except DependsOnDataError as reason:
        node.meta[UNDECIDED] = str(reason)
    results = results or standard.outline(node, call, operator, inputs)
    if operator and not context.optimise and all(each.dtype is not None and each.shape is not None for each in given):
        _fill_ranks(node, operator, inputs, results)

    is_constant = all(each.constant is not None for each in given)
    if is_constant and not stays_packed(node, context) and _may_fold(node, call, given, results):
        with contextlib.suppress(NotImplementedError, Error):  # What fails here fails with its message when it runs.
            arrays = numpy_function(node, context.max_bytes)(*(each and each.constant for each in inputs))
            if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
                return [Fact.of(np.asarray(array)) for array in arrays]
    return results


def _fill_ranks(node: ir.Node, operator: Operator, inputs: Sequence[Fact | None], results: list[Fact]) -> None:
    """Compositions need ranks, which the onnx package often loses and which a rule gives without assuming anything."""
    if all(each.shape is not None or each.dtype is None for each in results):
        return
    with contextlib.suppress(DependsOnDataError, ValueError):
        shapes = operator.shapes(Call(node), *(each and dataclasses.replace(each) for each in inputs))
        for result, shape in zip(results, shapes if isinstance(shapes, list) else [shapes], strict=True):
            result.shape = tuple(sizes.symbol() for _ in shape) if result.shape is None else result.shape


def _may_fold(node: ir.Node, call: Call, inputs: list[Fact], results: list[Fact]) -> bool:
    if is_fixed(node) or call.is_random or any(True for _ in subgraphs(node)):
        return False
    allowed = _MOST_FOLDED_ELEMENTS + sum(sizes.typical(sizes.product(each.shape or ())) for each in inputs)
    return all(sizes.typical(sizes.product(each.shape or ())) <= allowed for each in results)


def _by_rule(node: ir.Node, call: Call, operator: Operator, inputs: Sequence[Fact | None]) -> list[Fact]:
    outlines = operator.facts and operator.facts(call, *inputs)
    types = [each.dtype for each in outlines] if outlines else standard.result_types(node, call, inputs)
    shapes = operator.shapes(call, *inputs)
    results = [Fact(*pair) for pair in zip(types, shapes if isinstance(shapes, list) else [shapes], strict=True)]
    inherited = {size for each in inputs if each for size in each.shape or ()}
    for result in results:
        for size in set(result.shape or ()) - inherited:
            call.require(sizes.at_most(0, size), "its result would have the shape {}", result.shape or ())

    if operator.on_sizes and not is_fixed(node) and all(_may_hold_sizes(result) for result in results):
        found = operator.on_sizes(call, *inputs)
        if found is not None:
            for result, elements in zip(results, found if isinstance(found, list) else [found], strict=True):
                _hold(call, result, np.array(elements, dtype=object))
    return results


def _may_hold_sizes(result: Fact) -> bool:
    shape: Any = result.shape
    is_small = all(isinstance(size, int) for size in shape) and np.prod(shape, dtype=object) <= MOST_SIZES
    return is_small and result.dtype in (np.int64, np.int32, np.bool_)


def _hold(call: Call, result: Fact, elements: np.ndarray) -> None:
    assert result.dtype is not None
    if any(size is None for size in elements.flat):
        result.some_sizes = elements
        return
    half = 2 ** (8 * result.dtype.itemsize - 1)
    if all(isinstance(size, int) for size in elements.flat):
        result.constant = np.asarray((elements + half) % (2 * half) - half).astype(result.dtype)
        return
    result.sizes = elements
    # Sizes do not wrap round as tensors' integers do.
    for size in elements.flat:
        call.assume(sizes.both(sizes.at_most(-half, size), sizes.at_most(size, half)))
