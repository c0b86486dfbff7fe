"""Runs each layer by its NumPy function, one request at a time. It is the oracle for the other back ends."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import BACKENDS, Backend, Frame, Progress, Stage, Step
from inferloom.errors import Error
from inferloom.graph.detached import Detached
from inferloom.graph.facts import fact
from inferloom.graph.layers import layers_of, name_of
from inferloom.ops.base import Call, operator_for
from inferloom.ops.evaluate import numpy_function
from inferloom.ops.lookups import FIND
from inferloom.ops.text import MOVERS, RESHAPERS
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED

# Python takes a few tenths of a millisecond to cut so many into tokens.
_BRIEF_CHARACTERS = 2048


class ReferenceBackend(Backend):
    name = "reference"
    compiles = False

    @staticmethod
    def survey() -> tuple[bool, str]:
        return True, f"NumPy {np.__version__}"

    @property
    def fingerprint(self) -> str:
        return self.name

    def refusal(self, node: ir.Node) -> str | None:
        try:
            numpy_function(node)
        except NotImplementedError as reason:
            return str(reason)
        return None

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        (node,) = nodes
        return _Layer(node, outputs, self.settings.max_request_bytes)


class _Layer(Stage):
    def __init__(self, node: ir.Node, outputs: Sequence[ir.Value], max_bytes: int) -> None:
        self._origin = node, outputs, max_bytes
        self._function = numpy_function(node, max_bytes)
        self._arguments = [None if value is None else name_of(value) for value in node.inputs]
        self._results = [(value.index(), name_of(value)) for value in outputs]
        self.inputs = [name for name in self._arguments if name is not None]
        self.outputs = [name for _, name in self._results]
        self._call, self._operator = (call := Call(node)), operator_for(call)
        call.max_bytes, source = max_bytes, "numpy" if self._operator else "onnx.reference"
        self.steps = [Step(ReferenceBackend.name, layers_of(node), f"{node.op_type} ({source})")]
        self.is_on_text = (
            self._operator is not None
            and UNDECIDED not in node.meta
            and any(value is not None and fact(value).dtype == object for value in node.inputs)
            and not any(DEFINES_SIZES in value.meta for value in node.outputs)
            and len(node.outputs) == len(outputs) == 1
        )

    def __reduce__(self) -> Any:
        node, outputs, max_bytes = self._origin
        return _restore, (Detached.of(node), [node.outputs.index(value) for value in outputs], max_bytes)

    def in_place(self, tensors: Mapping[str, np.ndarray]) -> Callable[[], bool]:
        assert self._operator is not None
        compute, call, place = self._operator.compute, self._call, tensors[self.outputs[0]]
        arguments: list[Any] = [name and tensors[name] for name in self._arguments]
        texts = [tensors[name] for name in self.inputs if tensors[name].dtype.hasobject]
        scanned = [] if call.name in {*MOVERS, FIND} else texts
        if call.name in RESHAPERS:
            compute, arguments = (lambda call, x, shape: x.reshape(shape)), [arguments[0], place.shape]

        def run() -> bool:
            for each in scanned:
                if sum(map(len, each.flat)) > _BRIEF_CHARACTERS:
                    return False
            try:
                place[...] = compute(call, *arguments)
            except Exception:  # An ordinary run says what is wrong.
                return False
            return True

        return run

    def run(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            try:
                results = self._function(*(name and frame.tensors[name] for name in self._arguments))
            except Error as error:
                frame.error = error
                continue
            for slot, name in self._results:
                result = results[slot or 0]
                frame.tensors[name] = np.asarray(result) if isinstance(result, np.generic) else result


def _restore(detached: Detached, slots: list[int], max_bytes: int) -> _Layer:
    node = detached.node()
    return _Layer(node, [node.outputs[slot] for slot in slots], max_bytes)


BACKENDS.add(ReferenceBackend.name, ReferenceBackend)
