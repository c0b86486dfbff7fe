"""A plugin's back end. It is shown ONNX models, and runs one request at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.backends import base
from inferloom.backends.base import Frame, Progress, Settings, Stage, Step
from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from inferloom.graph.facts import Fact, fact
from inferloom.graph.layers import label, layers_of, name_of
from inferloom.graph.sizes import Size, symbol
from inferloom.graph.weights import from_numpy
from inferloom.ops.base import INTERNAL
from inferloom.ops.standard import CAPTURES
from inferloom.plugins.operators import TensorInfo, read_only

Function = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]

# The first that has all the types of ours, so that older runtimes read the models too.
_IR_VERSION = 10


class Backend(ABC):
    """One instance serves one network. `threads` is None where there is no limit.

    A model that it is given has the weights as initializers, typed inputs, and outputs that have only names.
    """

    def __init__(self, threads: int | None, precision: str) -> None:
        self.threads, self.precision = threads, precision

    @staticmethod
    @abstractmethod
    def survey() -> tuple[bool, str]:
        """Whether it can run on this machine, and on what or why not."""

    @abstractmethod
    def refusal(self, model: onnx.ModelProto) -> str | None:
        """Why it cannot run this model of one layer, or None if it can."""

    def infer_outputs(self, model: onnx.ModelProto) -> Sequence[TensorInfo] | None:
        """For a model of one layer whose operator is not ours. A size is an int, the name of an input's, or None."""
        return None

    @abstractmethod
    def compile(self, model: onnx.ModelProto) -> Function:
        """A function from inputs to outputs by name. It is called for each request, from several threads at once."""


def adapt(backend_name: str, plugin: type[Backend]) -> type[base.Backend]:
    class Adapted(_Adapter):
        name, _plugin = backend_name, plugin

        @staticmethod
        def survey() -> tuple[bool, str]:
            try:
                return plugin.survey()
            except Exception as error:  # It is a plugin's code, and the other back ends still work.
                return False, f"it failed with {type(error).__name__}: {error}"

    return Adapted


class _Adapter(base.Backend):
    compiles = False
    takes_runs = True
    _plugin: type[Backend]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        try:
            self.backend = self._plugin(settings.threads, settings.precision)
        except Exception as error:
            raise UnsupportedError(f"the {self.name} back end cannot start: {type(error).__name__}: {error}") from error

    def refusal(self, node: ir.Node) -> str | None:
        if node.domain == INTERNAL:
            return "it is given only the operators of files, not fused ones"
        if any(value is not None and fact(value).dtype is None for value in node.inputs):
            return "an input is not a tensor, or its type is only known at run time"
        try:
            return self.backend.refusal(_model([node], node.outputs, {}))
        except Exception as error:
            return f"it failed with {type(error).__name__}: {error}"

    def advise(self, node: ir.Node) -> list[Fact] | None:
        names: dict[Size, str] = {}
        try:
            told = self.backend.infer_outputs(_model([node], node.outputs, names))
            known = {name: size for size, name in names.items()}
            found = dict(zip((value for value in node.outputs if value.name), told or (), strict=True))
            return [_fact(found[value], known) if value in found else Fact() for value in node.outputs]
        except Exception:  # It has no advice. If it also cannot run the layer, its refusal says why.
            return None

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        parts = []
        for part in _of_one_version(nodes):
            made = [value for node in part for value in node.outputs]
            wanted = [value for value in made if value in outputs or not set(part).issuperset(value.consumers())]
            model = _model(part, wanted, {})
            try:
                function = self.backend.compile(model)
            except Exception as error:
                raise UnsupportedError(f"{_labels(part)}: {self.name} cannot compile it: {error}") from error
            trail = tuple(dict.fromkeys(name for node in part for name in layers_of(node)))
            step = Step(self.name, trail, "+".join(dict.fromkeys(node.op_type for node in part)))
            parts.append(_Part(function, model, step, _labels(part)))
        return _Subgraph(parts, [name_of(value) for value in outputs])


class _Part:
    def __init__(self, function: Function, model: onnx.ModelProto, step: Step, layers: str) -> None:
        self._function, self.step, self._layers = function, step, layers
        self.inputs, self.outputs = ([each.name for each in side] for side in (model.graph.input, model.graph.output))

    def run(self, tensors: dict[str, np.ndarray]) -> None:
        try:
            results = self._function({name: read_only(tensors[name]) for name in self.inputs})
            tensors.update({name: results[name] for name in self.outputs})
        except MemoryError as error:
            raise ResourceExhaustedError(f"{self._layers}: out of memory: {error}") from None
        except Exception as error:  # A runtime rejects bad inputs with errors of its own types.
            raise InvalidArgumentError(f"{self._layers}: {self.step.backend} failed: {error}") from error


class _Subgraph(Stage):
    def __init__(self, parts: list[_Part], outputs: list[str]) -> None:
        self._parts, self.outputs, self.steps = parts, outputs, [part.step for part in parts]
        made = {name for part in parts for name in part.outputs}
        self.inputs = list(dict.fromkeys(name for part in parts for name in part.inputs if name not in made))

    def run(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            tensors = {name: frame.tensors[name] for name in self.inputs}
            try:
                for part in self._parts:
                    part.run(tensors)
                frame.tensors.update({name: tensors[name] for name in self.outputs})
            except Error as error:
                frame.error = error


def _of_one_version(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """A model has one operator set for each domain, and passes write their nodes in sets of their own."""
    part: list[ir.Node] = []
    versions: dict[str, int | None] = {}
    for node in nodes:
        if versions.setdefault(node.domain, node.version) != node.version:
            yield part
            part, versions = [], {node.domain: node.version}
        part.append(node)
    yield part


def _model(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], names: dict[Size, str]) -> onnx.ModelProto:
    """Adds to `names` what it calls each size that is no number."""
    assert nodes[0].graph is not None
    versions = {"": 17, **nodes[0].graph.opset_imports} | {node.domain: node.version or 1 for node in nodes}
    imports = [onnx.helper.make_opsetid(*pair) for pair in versions.items()]
    model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=imports)
    graph, inside = model.graph, set(nodes)
    graph.name = "layers"
    for value in dict.fromkeys(value for node in nodes for value in node.inputs):
        if value is None or value.producer() in inside:
            continue
        if (known := fact(value)).constant is not None:
            ir.serde.serialize_tensor_into(graph.initializer.add(), from_numpy(known.constant, name_of(value)))
            continue
        shape: Any = known.shape and [
            size if isinstance(size, int) else names.setdefault(size, f"size_{len(names)}") for size in known.shape
        ]
        dtype = ir.DataType.from_numpy(known.dtype)  # type: ignore[arg-type]
        graph.input.append(onnx.helper.make_tensor_value_info(name_of(value), dtype, shape))
    for number, node in enumerate(nodes):
        inputs = [value.name if value else "" for value in node.inputs]
        proto = graph.node.add(op_type=node.op_type, domain=node.domain, name=f"{layers_of(node)[-1]} ({number})")
        proto.input.extend(map(str, inputs[: len(inputs) - len(node.meta.get(CAPTURES, ()))]))
        proto.output.extend(map(name_of, node.outputs))
        for attribute in node.attributes.values():
            ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs if value.name)
    return model


def _fact(info: TensorInfo, known: Mapping[str, Size]) -> Fact:
    shape = info.shape and tuple(
        size if isinstance(size, int) and size >= 0 else known.get(size, symbol()) for size in info.shape
    )
    return Fact(None if info.dtype is None else np.dtype(info.dtype), shape)


def _labels(nodes: Sequence[ir.Node]) -> str:
    return label(nodes[0]) + (f" to {label(nodes[-1])}" if len(nodes) > 1 else "")
