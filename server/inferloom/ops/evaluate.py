"""Runs one node on NumPy arrays. Constant folding and the reference back end both come through here."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.graph.facts import Fact, fact, input_facts
from inferloom.graph.layers import subgraphs
from inferloom.ops import standard
from inferloom.ops.base import Call, DependsOnDataError, Operator, operator_for
from inferloom.ops.containers import Tensors
from inferloom.ops.contrib.base import DECLINED
from inferloom.ops.domain import DOMAIN


def numpy_function(node: ir.Node, max_bytes: int = sys.maxsize) -> Callable[..., list[Any]]:
    """A function from the node's inputs to its outputs, whose errors name the layer.

    Raises NotImplementedError, with the reason, if there is none.
    """
    call = Call(node)
    operator, call.max_bytes = operator_for(call), max_bytes
    if operator is None and call.schema is None:
        unknown = f"ONNX has no operator {call.name} in version {call.version} of its set"
        raise NotImplementedError(node.meta.get(DECLINED, unknown))
    if operator is None and call.domain == DOMAIN:
        raise NotImplementedError("the type and rank of its inputs must be known before a request arrives")
    if operator and operator.refusal:
        raise NotImplementedError(operator.refusal)
    borrowed = None if operator else standard.implementation(node, input_facts(node))
    has_subgraphs = any(True for _ in subgraphs(node))
    widths = [8 if (dtype := fact(value).dtype) is None else dtype.itemsize for value in node.outputs]

    def run(*arrays: Any) -> list[Any]:
        try:
            call.reserve(0 if has_subgraphs else _result_bytes(node, call, operator, arrays, widths))
            with np.errstate(all="ignore"):
                if borrowed:
                    return [Tensors(each) if isinstance(each, list) else each for each in borrowed(*arrays)]
                assert operator is not None
                result = operator.compute(call, *arrays)
                return result if type(result) is list else [result]  # A sequence is a subclass.
        except MemoryError as error:
            raise ResourceExhaustedError(f"{call.label}: out of memory: {error}") from None
        except Exception as error:  # NumPy and onnx.reference reject bad arguments with errors of every type.
            raise InvalidArgumentError(f"{call.label}: {error or type(error).__name__}") from error

    return run


def _result_bytes(
    node: ir.Node, call: Call, operator: Operator | None, arrays: tuple[Any, ...], widths: list[int]
) -> int:
    """As far as it can be told beforehand. A size that depends on data counts as 1."""
    if not all(array is None or isinstance(array, np.ndarray) for array in arrays):
        return 0
    if arrays and arrays[0] is None:  # An empty optional.
        return 0
    shapes: Any = None
    if operator:
        with contextlib.suppress(DependsOnDataError):
            shapes = operator.shapes(call, *arrays)
    if shapes is None:
        known = [None if array is None else Fact.of(array) for array in arrays]
        shapes = [result.shape or () for result in standard.outline(node, call, operator, known)]
    pairs = zip(shapes if isinstance(shapes, list) else [shapes], widths, strict=False)
    return sum(math.prod(size for size in shape if isinstance(size, int)) * width for shape, width in pairs)
