"""Reads an ONNX model into a well-formed graph that nothing changes afterwards, or says what is wrong with it."""

import copy
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from inferloom.errors import InvalidArgumentError, InvalidModelError, NotFoundError, UnsupportedError
from inferloom.graph.layers import all_graphs, forget_layers, name_everything, tensors_by_name
from inferloom.graph.outline import outline
from inferloom.graph.snapshot import Snapshot
from inferloom.graph.weights import LFS_POINTER, decoded, load_attributes, load_weights

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

_PYTORCH = "is a PyTorch checkpoint or another archive, not ONNX; export the network with torch.onnx.export"
_OTHER_FILES = {
    LFS_POINTER: "is a Git LFS pointer, not the model itself; run `git lfs pull`",
    b"PK\x03\x04": _PYTORCH,
    b"\x80\x02": _PYTORCH,
    b"<": "is a web page, not ONNX; download the raw file",
}


@dataclass(frozen=True)
class UserModel:
    """The graph as the user's file has it. Passes work on clones."""

    model: ir.Model
    snapshot: Snapshot


def read(
    source: Source,
    cache_dir: Path,
    progress: Callable[[int, int], None],
    prepare: Callable[[ir.Model], None] = lambda model: None,
) -> UserModel:
    """`prepare` may check the model and replace its weights before they are copied."""
    file = Path(source).expanduser().absolute() if isinstance(source, str | os.PathLike) else None
    if file is None:
        return _read(_deserialize(_without_maps(_parse(source))), None, cache_dir, progress, prepare, None)
    try:
        with file.open("rb") as opened:
            message, spans = outline(opened)
            model = _deserialize(proto := _without_maps(_parse(message)))
            for number, span in spans.items():
                _read_later(model.graph.initializers.get(proto.graph.initializer[number].name), opened, *span)
            return _read(model, file, cache_dir, progress, prepare, hashlib.sha256(message).hexdigest())
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {file!s}") from None
    except OSError as error:
        raise InvalidArgumentError(f"{file!s} cannot be read: {error.strerror}") from None


def _read_later(weight: ir.Value | None, file: BinaryIO, start: int, end: int) -> None:
    empty = None if weight is None else weight.const_value
    if weight is None or empty is None or isinstance(empty, ir.ExternalTensor):
        return

    def tensor() -> ir.Tensor:
        file.seek(start)
        return ir.Tensor(decoded(file.read(end - start), empty), empty.dtype)

    weight.const_value = ir.LazyTensor(tensor, empty.dtype, ir.Shape(empty.shape.numpy()), name=empty.name)


def _read(
    model: ir.Model,
    file: Path | None,
    cache_dir: Path,
    progress: Callable[[int, int], None],
    prepare: Callable[[ir.Model], None],
    graph_digest: str | None,
) -> UserModel:
    _check(model)
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for node in ir.traversal.RecursiveGraphIterator(root):
            forget_layers(node)
    name_everything(model.graph)
    try:
        load_attributes(model, file)
        prepare(model)
        return UserModel(model, load_weights(model, file, cache_dir, progress, graph_digest))
    except OSError as error:
        raise InvalidArgumentError(f"its weights could not be copied: {error}") from None


def _parse(source: Source) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, bytes):
        raise InvalidArgumentError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    if not source:
        raise InvalidModelError("the file is empty")
    for start, what in _OTHER_FILES.items():
        if source.startswith(start):
            raise InvalidModelError(f"the file {what}")
    try:
        return onnx.ModelProto.FromString(source)
    except DecodeError:
        # Writers put the IR version first, and its tag is 8.
        what = "is truncated or damaged" if source[0] == 8 else "is not an ONNX model"
        raise InvalidModelError(f"the file {what} ({len(source)} bytes)") from None


def _without_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ZipMap's result, a map from class to probability for each row, is served as the tensor of probabilities."""

    def zipped(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        return [
            each
            for each in (*graph.output, *graph.value_info)
            if each.type.sequence_type.elem_type.HasField("map_type")
        ]

    for value in proto.graph.input:
        if value.type.HasField("map_type"):
            raise UnsupportedError(f"input {value.name!r} is a map; inputs must be tensors")
    if zipped(proto.graph):
        proto = copy.deepcopy(proto)
        for value in zipped(proto.graph):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return proto


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidModelError("the file is truncated or is not an ONNX model: it has no graph or no operator set")
    if proto.graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported; save the weights dense")
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidModelError(f"the graph is malformed: {str(cause)[:300]}") from None


def _check(model: ir.Model) -> None:
    graph = model.graph
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    if (version := graph.opset_imports.get("", 0)) > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"it needs operator set {version}, and the installed onnx package ends at {newest}")
    if not graph.outputs:
        raise InvalidModelError("the graph has no outputs")
    if len({value.name for value in graph.inputs}) < len(graph.inputs):
        raise InvalidModelError("two of the graph's inputs have the same name")
    for value in graph.inputs:
        if value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.UNDEFINED):
            raise InvalidModelError(f"input {value.name!r} has no type")
    for inner in (each for root in (graph, *(f.graph for f in model.functions.values())) for each in all_graphs(root)):
        # protobuf hands over bytes in place of a string that is not UTF-8.
        texts = [*inner.opset_imports, *tensors_by_name(inner)]
        texts += [text for node in inner for text in (node.name, node.domain, node.op_type, *node.attributes)]
        if (damaged := next((text for text in texts if isinstance(text, bytes)), None)) is not None:
            raise InvalidModelError(f"the file is damaged: the name {damaged!r} is not UTF-8")
    for inner in all_graphs(graph):
        for used in (*(value for node in inner for value in node.inputs), *inner.outputs):
            if used is not None and not (used.producer() or used.is_graph_input() or used.is_initializer()):
                raise InvalidModelError(f"tensor {used.name!r} is used, but no input, weight or layer gives it")
    try:
        graph.sort()
    except ValueError:
        raise InvalidModelError("the graph has a cycle") from None
