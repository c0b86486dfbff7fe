"""Weights from somewhere other than the model's own file: a safetensors or .npz checkpoint, or another ONNX file."""

import fnmatch
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors

from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.graph.reader import read
from inferloom.graph.weights import from_numpy, to_numpy
from inferloom.registry import Table, import_installed_plugins
from inferloom.runtime.view import ModelView
from inferloom_client.layers import InputSlot, Layer, LayerGraph, original_name
from inferloom_client.sessions import Session, WeightsLoader, fetch_weights

# By file suffix: how to read all the arrays of a checkpoint.
WEIGHTS_READERS: Table[Callable[[Path], Mapping[str, np.ndarray]]] = Table("weights loader")


class Checkpoint:
    """Gives a network the weights in a file.

    It is asked for every floating-point initializer of more than one element, or for those whose names match a
    pattern in `only`, and one that it lacks is an error. It looks under the name that `names` gives, then under the
    initializer's own, and then under a name that differs from that by a prefix such as `model.`, the same for all.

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
        self._surveyed: LayerGraph | None = None
        self._prefixes: list[tuple[str, str]] = []

    def load(self, network: LayerGraph, layer: Layer, weight: str) -> np.ndarray | None:
        if self._surveyed is not network:
            self._survey(network)
        slot = layer.slot(weight)
        wanted = self._names_for(network, slot)
        if not self._is_wanted(network, slot, wanted):
            return None
        for name in [*wanted, *_old_names(original_name(slot.tensor))]:
            if (key := self._key(name.removesuffix(".T"))) is not None:
                return self._read()[key].T if name.endswith(".T") else self._read()[key]
        raise LookupError(
            f"{self.path.name} has nothing named {' or '.join(repr(name.removesuffix('.T')) for name in wanted)}"
        )

    def close(self) -> None:
        """Free the arrays. They are read again if more are asked for."""
        self._arrays = self._surveyed = None

    def _survey(self, network: LayerGraph) -> None:
        """Settle on the prefix, and refuse whatever would leave the old weights in place without a word."""
        slots = [slot for layer in network.layers for slot in layer.input_slots if slot.is_constant]
        tensors = {original_name(slot.tensor) for slot in slots}
        names = tensors | {name.removesuffix(".T") for slot in slots for name in self._names_for(network, slot)}
        self._prefixes = _commonest_prefixes(names.union(*map(_old_names, tensors)), self._read())
        for layer in network.layers if isinstance(network, Session) else ():
            for name in layer._record.captures:
                if self._is_chosen([name]) and (name in self._names or self._key(name)):
                    raise InvalidArgumentError(
                        f"a session cannot change {name!r} inside layer {layer.name!r}; load the network with `weights`"
                    )
        unknown = [name for name in self._names if name not in tensors]
        unknown += [each for each in self._only or () if not any(fnmatch.fnmatchcase(name, each) for name in names)]
        if unknown:
            raise InvalidArgumentError(f"{self.path.name}: the network has no weight that matches {unknown[0]!r}")
        self._surveyed = network

    def _names_for(self, network: LayerGraph, slot: InputSlot) -> list[str]:
        name = original_name(slot.tensor)
        return [self._names[name]] if name in self._names else [name, *_linear_names(network, slot)]

    def _is_chosen(self, names: list[str]) -> bool:
        patterns = ["*"] if self._only is None else self._only
        return any(fnmatch.fnmatchcase(name.removesuffix(".T"), each) for name in names for each in patterns)

    def _is_wanted(self, network: LayerGraph, slot: InputSlot, names: list[str]) -> bool:
        if original_name(slot.tensor) in self._names:
            return True
        if self._only is not None:
            return self._is_chosen(names)
        descriptor = network.weights_descriptor(slot.layer, slot.name)
        is_learnt = "float" in descriptor.data_type.name and np.prod(descriptor.user_shape or ()) > 1
        # A Constant layer holds what an exporter worked out, unless the checkpoint has it by name.
        return bool(is_learnt) and (
            slot.connection is None or any(self._key(name.removesuffix(".T")) for name in names)
        )

    def _key(self, name: str) -> str | None:
        if name in self._read():
            return name
        renamed = (theirs + name.removeprefix(ours) for ours, theirs in self._prefixes if name.startswith(ours))
        near = [key for key in renamed if key in self._read()]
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


class _DeepView(ModelView):
    is_deep = True


def replace_weights(model: ir.Model, name: str, loader: WeightsLoader) -> None:
    view = _DeepView(model, "", [])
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


def _commonest_prefixes(names: Collection[str], keys: Collection[str]) -> list[tuple[str, str]]:
    """As (the network's, the checkpoint's), one of which is empty. There are several only where they tie.

    One pair serves a whole checkpoint, or a missing `layer1.bn1.weight` would be taken for the stem's `bn1.weight`.
    """

    def splits(text: str) -> Iterator[tuple[str, str]]:
        return ((text[: dot.end()], text[dot.end() :]) for dot in re.finditer(r"\.", text))

    votes = Counter(("", "") for name in names if name in keys)
    votes.update((prefix, "") for name in names for prefix, rest in splits(name) if "." in rest and rest in keys)
    votes.update(("", prefix) for key in keys for prefix, rest in splits(key) if rest in names)
    best = [pair for pair, count in votes.items() if count == max(votes.values())]
    return [] if ("", "") in best else best


def _linear_names(network: LayerGraph, matrix: InputSlot) -> list[str]:
    if matrix.layer.op != "MatMul" or matrix.index != 1:
        return []
    readers = (reader for reader in network.acceptors(matrix.layer) if reader.op == "Add")
    added = (original_name(slot.tensor) for reader in readers for slot in reader.input_slots)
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
