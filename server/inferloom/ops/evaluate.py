"""Runs one node on NumPy arrays. Constant folding and the reference back end both come through here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.graph.facts import input_facts
from inferloom.ops import standard
from inferloom.ops.base import Call, operator_for


def numpy_function(node: ir.Node) -> Callable[..., list[Any]]:
    """A function from the node's inputs to its outputs, whose errors name the layer.

    Raises NotImplementedError, with the reason, if there is none.
    """
    call = Call(node)
    operator = operator_for(call)
    if operator is None and call.schema is None:
        raise NotImplementedError(f"ONNX has no operator {call.name} in version {call.version} of its set")
    borrowed = None if operator else standard.implementation(node, input_facts(node))

    def run(*arrays: Any) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                if borrowed:
                    return borrowed(*arrays)
                assert operator is not None
                result = operator.compute(call, *arrays)
                return result if isinstance(result, list) and isinstance(arrays[0], np.ndarray) else [result]
        except MemoryError as error:
            raise ResourceExhaustedError(f"{call.label}: out of memory: {error}") from None
        except Exception as error:  # NumPy and onnx.reference reject bad arguments with errors of every type.
            raise InvalidArgumentError(f"{call.label}: {error or type(error).__name__}") from error

    return run
