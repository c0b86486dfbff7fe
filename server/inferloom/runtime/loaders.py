"""Weights from somewhere other than the model's own file: a safetensors or .npz checkpoint, or another ONNX file."""

import fnmatch
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors

from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.graph.reader import read
from inferloom.graph.weights import from_numpy, to_numpy
from inferloom.registry import Table, import_installed_plugins
from inferloom.runtime.view import ModelView
from inferloom_client.layers import Layer, LayerGraph
from inferloom_client.sessions import WeightsLoader, fetch_weights

# By file suffix: how to read all the arrays of a checkpoint.
WEIGHTS_READERS: Table[Callable[[Path], Mapping[str, np.ndarray]]] = Table("weights loader")


class Checkpoint:
    """Gives a network the weights in a file.

    It is asked for every floating-point initializer of more than one element, or for those whose names match a
    pattern in `only`, and one that it lacks is an error. It looks under the name that `names` gives, then under the
    initializer's own, and then under a name that differs from that by a prefix such as `model.`.

    PyTorch exports the matrix of a linear layer transposed and without its name. Such a matrix is found through the
    name of the bias that is added to the product. In `names`, the ending `.T` asks for a transpose.
    """

    def __init__(
        self, path: str | os.PathLike[str], names: Mapping[str, str] | None = None, only: Sequence[str] | None = None
    ) -> None:
        self.path, self._names = Path(path).expanduser().absolute(), dict(names or {})
        self._only = [only] if isinstance(only, str) else only
        self.name = self.path.suffix.removeprefix(".").lower()
        import_installed_plugins()
        if self.name not in WEIGHTS_READERS:
            raise InvalidArgumentError(
                f"{self.path} is not a checkpoint; expected a .{' or .'.join(WEIGHTS_READERS)} file"
            )
        self._arrays: Mapping[str, np.ndarray] | None = None

    def load(self, network: LayerGraph, layer: Layer, weight: str) -> np.ndarray | None:
        slot = layer.slot(weight)
        wanted = (
            [self._names[slot.tensor]]
            if slot.tensor in self._names
            else [slot.tensor, *_linear_names(network, layer, weight)]
        )
        if slot.tensor not in self._names and not self._is_wanted(network, layer, weight, wanted):
            return None
        for name in [*wanted, *_old_names(slot.tensor)]:
            if (key := self._key(name.removesuffix(".T"))) is not None:
                return self._read()[key].T if name.endswith(".T") else self._read()[key]
        raise LookupError(
            f"{self.path.name} has nothing named {' or '.join(repr(name.removesuffix('.T')) for name in wanted)}"
        )

    def close(self) -> None:
        """Free the arrays. They are read again if more are asked for."""
        self._arrays = None

    def _is_wanted(self, network: LayerGraph, layer: Layer, weight: str, names: list[str]) -> bool:
        if self._only is not None:
            return any(fnmatch.fnmatchcase(name.removesuffix(".T"), each) for name in names for each in self._only)
        descriptor = network.weights_descriptor(layer, weight)
        is_learnt = "float" in descriptor.data_type.name and np.prod(descriptor.user_shape or ()) > 1
        # A Constant layer holds what an exporter worked out, unless the checkpoint has it by name.
        return bool(is_learnt) and (
            layer.slot(weight).connection is None or any(self._key(name.removesuffix(".T")) for name in names)
        )

    def _key(self, name: str) -> str | None:
        if name in self._read():
            return name
        near = [key for key in self._read() if key.endswith(f".{name}") or ("." in key and name.endswith(f".{key}"))]
        if len(near) > 1:
            raise LookupError(f"it could be any of {', '.join(map(repr, near[:5]))}; choose with `names`")
        return near[0] if near else None

    def _read(self) -> Mapping[str, np.ndarray]:
        if self._arrays is None:
            if not self.path.is_file():
                raise NotFoundError(f"there is no file {self.path}")
            try:
                self._arrays = WEIGHTS_READERS[self.name](self.path)
            except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
                raise InvalidArgumentError(f"{self.path} is not a whole .{self.name} file: {error}") from None
        return self._arrays


def replace_weights(model: ir.Model, name: str, loader: WeightsLoader) -> None:
    view = ModelView(model, "", [])
    given: dict[ir.Value, np.ndarray] = {}
    try:
        fetched = fetch_weights(LayerGraph(name, view), loader)
    finally:
        if isinstance(loader, Checkpoint):
            loader.close()
    for slot, array in fetched.items():
        value = view.tensors[slot.tensor]
        if value in given and given[value] is not array and not np.array_equal(given[value], array, equal_nan=True):
            raise InvalidArgumentError(f"layers share the weight {slot.tensor!r}, and the loader gives it two values")
        given[value] = array
    for value, array in given.items():
        if (maker := value.producer()) is None:
            value.const_value = from_numpy(array, value.name)
        else:
            maker.attributes.clear()
            maker.attributes["value"] = ir.AttrTensor("value", from_numpy(array))


def _linear_names(network: LayerGraph, layer: Layer, weight: str) -> list[str]:
    if layer.op != "MatMul" or weight != "B":
        return []
    added = (slot.tensor for reader in network.acceptors(layer) if reader.op == "Add" for slot in reader.input_slots)
    return [f"{name.removesuffix('bias')}weight.T" for name in added if name.endswith(".bias")]


def _old_names(name: str) -> list[str]:
    """Checkpoints that were converted from TensorFlow, BERT's among them, keep its names for these."""
    pairs = (("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))
    return [name.removesuffix(new) + old for new, old in pairs if name.endswith(new)]


def _read_onnx(path: Path) -> dict[str, np.ndarray]:
    """The initializers of another ONNX file."""
    graph = read(path, Path(os.devnull), lambda done, total: None).model.graph
    return {
        name: to_numpy(value.const_value) for name, value in graph.initializers.items() if value.const_value is not None
    }


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """A safetensors file, as Hugging Face models come."""
    with safetensors.safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """An archive of NumPy arrays."""
    with np.load(path) as file:
        return dict(file)


WEIGHTS_READERS.add("onnx", _read_onnx)
WEIGHTS_READERS.add("safetensors", _read_safetensors)
WEIGHTS_READERS.add("npz", _read_npz)
