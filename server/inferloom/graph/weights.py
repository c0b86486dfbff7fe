"""Loads a model's weights from the model file, or from the data files beside it, into a snapshot."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.errors import InvalidModelError
from inferloom.graph.data_files import find_data_file
from inferloom.graph.layers import all_graphs
from inferloom.graph.snapshot import Snapshot

LFS_POINTER = b"version https://git-lfs"

_Holder = ir.Value | tuple[ir.Node, str]


def load_weights(
    model: ir.Model, file: Path | None, cache_dir: Path, progress: Callable[[int, int], None], graph_digest: str | None
) -> Snapshot:
    """Replace every tensor of `model` by a copy that depends on neither the parsed message nor the user's files."""
    numbers = []
    for holder, tensor in list(_tensors(model)):
        if tensor.dtype == ir.DataType.STRING:
            texts = tensor.numpy().copy()
            _put(holder, ir.StringTensor(texts, shape=ir.Shape(tensor.shape.numpy()), name=tensor.name))
        else:
            numbers.append((holder, tensor))

    def arrays() -> Iterator[np.ndarray]:
        for done, (_, tensor) in enumerate(numbers, 1):
            yield _load(tensor, file)
            progress(done, len(numbers))

    snapshot = Snapshot(arrays, cache_dir, graph_digest)
    for (holder, tensor), array in zip(numbers, snapshot.arrays, strict=True):
        _put(holder, ir.Tensor(array, tensor.dtype, name=tensor.name))
    return snapshot


def load_attributes(model: ir.Model, file: Path | None) -> None:
    """Check and read the tensors that the main graph's nodes hold, so that they can be looked at before the rest."""
    for holder, tensor in list(_tensors(model)):
        if not isinstance(holder, ir.Value) and holder[0].graph is model.graph and tensor.dtype != ir.DataType.STRING:
            _put(holder, ir.Tensor(_load(tensor, file), tensor.dtype, name=tensor.name))


def to_numpy(tensor: ir.TensorProtocol) -> np.ndarray:
    """A loaded tensor as the runtime holds it: strings are an object array of str."""
    if tensor.dtype != ir.DataType.STRING:
        return tensor.numpy()
    texts = [bytes(item).decode() for item in tensor.numpy().ravel().tolist()]
    return np.array(texts, dtype=object).reshape(tensor.shape.numpy())


def from_numpy(array: np.ndarray, name: str | None = None) -> ir.TensorProtocol:
    if not array.dtype.hasobject:
        return ir.Tensor(array, name=name)
    return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape), name=name)


def _tensors(model: ir.Model) -> Iterator[tuple[_Holder, ir.TensorProtocol]]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in all_graphs(root):
            for value in graph.initializers.values():
                assert value.const_value is not None
                yield value, value.const_value
            for node in graph:
                for name, attribute in node.attributes.items():
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield (node, name), attribute.value


def _put(holder: _Holder, tensor: ir.TensorProtocol) -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = tensor
    else:
        node, name = holder
        node.attributes[name] = ir.AttrTensor(name, tensor)


def _load(tensor: ir.TensorProtocol, file: Path | None) -> np.ndarray:
    try:
        if any(size < 0 for size in tensor.shape.numpy()):
            raise ValueError("a dimension is negative")
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        return decoded(_read_external(tensor, file), tensor)
    except (ValueError, TypeError, AssertionError) as error:
        raise InvalidModelError(
            f"weight {tensor.name!r} is not a whole tensor of shape {tensor.shape}: {error}"
        ) from None


def decoded(data: bytes, tensor: ir.TensorProtocol) -> np.ndarray:
    """The elements of `tensor`, from its raw data."""
    if tensor.dtype.bitwidth >= 8:
        return np.frombuffer(data, tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    packed = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data)
    return ir.serde.deserialize_tensor(packed).numpy()


def _read_external(tensor: ir.ExternalTensor, file: Path | None) -> bytes:
    location = str(tensor.location)
    about = f"weight {tensor.name!r} is kept in the data file {location!r}"
    if file is None:
        raise InvalidModelError(f"{about}, and a model given as bytes has no folder; load it by its path")
    path = find_data_file(file, location, about)
    offset = tensor.offset or 0
    with path.open("rb") as data:
        if data.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InvalidModelError(f"{about}, which is a Git LFS pointer; run `git lfs pull`")
        if offset < 0 or offset + tensor.nbytes > path.stat().st_size:
            raise InvalidModelError(f"{about}, which is truncated: it should reach byte {offset + tensor.nbytes}")
        data.seek(offset)
        return data.read(tensor.nbytes)
