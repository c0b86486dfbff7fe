"""Q(Mul(DQ(x), DQ(Q(Sigmoid(DQ(x))))))   ->   Lookup(x), in a table of its 256 results.

Pointwise layers that read only one tensor of bytes and single numbers are a function of a byte, however many they are.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import dtype_of, fact, shape_of
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import INTERNAL, Call, operator_for, qualified_name
from inferloom.ops.evaluate import numpy_function
from inferloom.passes.base import UNDECIDED, Context, graph_pass, replace
from inferloom.passes.matching import is_free, operands

_QUANTISE, _DEQUANTISE = f"{INTERNAL}.QuantizeLinear", f"{INTERNAL}.DequantizeLinear"
# Each of these takes longer than a lookup, and so do two roundings.
_SLOW = {"Elu", "Erf", "Exp", "Gelu", "Log", "Selu", "Sigmoid", "Softplus", "Tanh"}


class _Function(NamedTuple):
    source: ir.Value
    # From the source's lowest value up.
    results: np.ndarray
    nodes: tuple[ir.Node, ...] = ()


@graph_pass
def tabulate_bytes(graph: ir.Graph, context: Context) -> None:
    functions: dict[ir.Value, _Function] = {}
    for node in graph:
        if function := _function_of(node, functions):
            functions[node.outputs[0]] = function
    last = [value for value in functions if _has_other_readers(value, functions)]
    for value in last:
        _, results, nodes = functions[value]
        names = [qualified_name(node) for node in nodes]
        if results.dtype != np.bool_ and (names.count(_QUANTISE) > 1 or _SLOW.intersection(names)):
            # The source may itself have been replaced by now, so it is asked of its reader.
            replace(value, "Lookup", operands(nodes[0])[:1], {"table": from_numpy(results)}, nodes, INTERNAL)


def _has_other_readers(value: ir.Value, functions: dict[ir.Value, _Function]) -> bool:
    readers = (functions.get(node.outputs[0]) for node in value.consumers())
    return value.is_graph_output() or not all(each and each.source is functions[value].source for each in readers)


def _function_of(node: ir.Node, functions: dict[ir.Value, _Function]) -> _Function | None:
    name, inputs = qualified_name(node), operands(node)
    if (name != _DEQUANTISE and functions.keys().isdisjoint(inputs)) or not _may_join(node):
        return None
    known = {value: functions[value] for value in inputs if value in functions}
    if name == _DEQUANTISE and dtype_of(x := inputs[0]).itemsize == 1 and (x not in known or _is_stored(x)):
        limits = np.iinfo(dtype_of(x))
        known = {x: _Function(x, np.arange(limits.min, limits.max + 1).astype(limits.dtype))}
    sources = {each.source for each in known.values()}
    numbers = {value: fact(value).constant for value in inputs if value not in known}
    if len(sources) != 1 or any(each is None or each.size != 1 for each in numbers.values()):
        return None
    (source,) = sources
    is_real = name == _QUANTISE or dtype_of(node.outputs[0]) in (np.float32, np.bool_)
    if not is_real or shape_of(node.outputs[0]) != shape_of(source):
        return None
    arrays = {value: np.reshape(each, ()) for value, each in numbers.items()}  # type: ignore[arg-type]
    arrays |= {value: each.results for value, each in known.items()}
    (results,) = numpy_function(node)(*(value and arrays[value] for value in node.inputs))
    return _Function(source, results, (*dict.fromkeys(node for each in known.values() for node in each.nodes), node))


def _may_join(node: ir.Node) -> bool:
    """A plugin's operator may have no NumPy function, or one with a state."""
    operator = operator_for(Call(node)) if node.domain in ("", INTERNAL) else None
    return bool(operator and operator.is_pointwise) and is_free(node) and UNDECIDED not in node.meta


def _is_stored(x: ir.Value) -> bool:
    """Then it is the better source, since the one before it need not be kept."""
    return x.is_graph_output() or any(qualified_name(node) != _DEQUANTISE for node in x.consumers())
