"""A private, editable run of a network. The same class serves a network in this process and one on a server."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from inferloom_client.arrays import to_array
from inferloom_client.descriptors import TensorDescriptor
from inferloom_client.layers import INPUT_OP, GraphSource, InputSlot, Layer, LayerGraph, OutputSlot


class WeightsLoader(Protocol):
    def load(self, network: LayerGraph, layer: Layer, weight: str) -> np.ndarray | None:
        """The weight in the slot of that name. None leaves it as it is; one that is missing must raise."""


class SessionSource(GraphSource, Protocol):
    """The calls of a session, in names and numbers. A call that raises has changed nothing."""

    executed: list[str]

    def set_input(self, name: str, value: object, format: str) -> None: ...

    def set_weights(self, layer: str, slot: int, value: object, reshape: bool) -> None: ...

    def map_weights(self, layer: str, slot: int, tensor: str | None) -> None: ...

    def connect(self, layer: str, slot: int, tensor: str | None) -> None:
        """None disconnects."""

    def bypass(self, layer: str, is_bypassed: bool) -> None: ...

    def place(self, layer: str, backend: str | None, is_pin: bool) -> None: ...

    def mark_affected(self, layer: str | None) -> None:
        """None marks every layer."""

    def keep_state(self, output: str, input: str) -> None: ...

    def reset_state(self) -> None: ...

    def run(self, outputs: Sequence[str]) -> dict[str, np.ndarray]: ...

    def read(self, tensor: str, format: str | None, backend: str | None) -> tuple[TensorDescriptor, np.ndarray]:
        """With no format, as it is held."""

    def read_descriptor(self, tensor: str, format: str | None, backend: str | None) -> TensorDescriptor: ...

    def save(self) -> Iterable[bytes]:
        """Serialised ModelProtos, which merged or joined are the network."""

    def close(self) -> None: ...


class Session(LayerGraph):
    """Keeps every layer's result, so that a run computes only what has changed since the last.

    Its edits are its own: other sessions and plain requests never see them. Its `layers` show the edited graph. Use it
    from one thread at a time.
    """

    def __init__(self, name: str, source: SessionSource) -> None:
        super().__init__(name, source)
        self._source = source

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    def set_input(self, name: str, value: object, format: str = "LINEAR") -> None:
        self._source.set_input(name, value, format)

    def run(self, outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """The declared outputs, or any tensors named in `outputs`."""
        return self._source.run([outputs] if isinstance(outputs, str) else outputs or ())

    @property
    def executed(self) -> list[str]:
        """The layers that the last run computed, in order."""
        return list(self._source.executed)

    def tensor(self, layer: Layer | OutputSlot | str, format: str = "LINEAR", backend: str | None = None) -> np.ndarray:
        """A layer's output in `format`, computed first if it is out of date."""
        return self._source.read(self._output(layer), format, backend)[1]

    def internal_tensor(self, layer: Layer | OutputSlot | str) -> np.ndarray:
        """A layer's output in the layout in which it is held. A bypassed layer gives the tensor that it aliases."""
        return self._source.read(self._output(layer), None, None)[1]

    def internal_descriptor(self, layer: Layer | OutputSlot | str) -> TensorDescriptor:
        return self._source.read_descriptor(self._output(layer), None, None)

    def set_weights(self, layer: Layer | str, name: str, value: object, reshape: bool = False) -> None:
        """Replace a weight for this layer alone. Its shape must stay the same, unless `reshape` is set."""
        slot = self.layer(layer).slot(name)
        self._source.set_weights(slot.layer.name, slot.index, value, reshape)

    def load_weights(self, loader: WeightsLoader) -> None:
        """Take every weight that `loader` gives. If one is missing or misshapen, none is changed."""
        for slot, array in fetch_weights(self, loader).items():
            self._source.set_weights(slot.layer.name, slot.index, array, False)

    def map_layer_as_weights(self, layer: Layer | str, name: str, source: Layer | OutputSlot | str | None) -> None:
        """Use the output of `source` as this weight. None puts back the weight that was there."""
        slot = self.layer(layer).slot(name)
        self._source.map_weights(slot.layer.name, slot.index, None if source is None else self._output(source))

    def bypass(self, layer: Layer | str, bypassed: bool = True) -> None:
        """The layer's output becomes its first input that is no weight."""
        self._source.bypass(self.layer(layer).name, bypassed)

    def connect(self, output: Layer | OutputSlot | str, input: InputSlot) -> None:
        """Feed an empty slot."""
        self._source.connect(input.layer.name, input.index, self._output(output))

    def disconnect(self, input: InputSlot) -> None:
        self._source.connect(input.layer.name, input.index, None)

    def hint(self, layer: Layer | str, backend: str | None) -> None:
        """Try this back end first. None removes a hint or a pin."""
        self._source.place(self.layer(layer).name, backend, False)

    def pin(self, layer: Layer | str, backend: str) -> None:
        """Run the layer on this back end, or fail with the reason."""
        self._source.place(self.layer(layer).name, backend, True)

    def mark_affected(self, layer: Layer | str) -> None:
        """Have the next run compute this layer and everything downstream."""
        self._source.mark_affected(self.layer(layer).name)

    def reshape_later(self, layer: Layer | str | None = None) -> None:
        """Have the next run work out shapes again, from this layer on or everywhere. New inputs do this themselves."""
        self._source.mark_affected(None if layer is None else self.layer(layer).name)

    def keep_state(self, output: str, input: str) -> None:
        """Give `input` what `output` was in the run before. It starts as it was set, as its default, or as zeros."""
        self._source.keep_state(output, input)

    def reset_state(self) -> None:
        self._source.reset_state()

    def save(self) -> Any:
        """The edited network as an `onnx.ModelProto`, for `onnx.save` or `inferloom.load`."""
        try:
            import onnx
        except ImportError:
            raise self._source.refuse("saving a session needs the onnx package: pip install onnx") from None
        model = onnx.ModelProto()
        for part in self._source.save():
            model.MergeFromString(part)
        return model

    def _output(self, layer: Layer | OutputSlot | str) -> str:
        if isinstance(layer, OutputSlot):
            return layer.tensor
        # A tensor's name will do where no layer has it.
        if isinstance(layer, str) and layer not in self._index.layers and layer in self._index.producers:
            return layer
        named = [slot.tensor for slot in self.layer(layer).output_slots if slot.tensor]
        if not named:
            raise self._source.refuse(f"layer {self.layer(layer).name!r} has no output")
        return named[0]


def fetch_weights(network: LayerGraph, loader: WeightsLoader) -> dict[InputSlot, np.ndarray]:
    """Ask `loader` for every weight, and check each answer. One error lists all that are wrong."""
    found, problems = {}, []
    if not any(layer.constants for layer in network.layers):
        raise network._graph_source.refuse("none of its layers has a weight that a loader could replace")
    for layer in network.layers:
        for slot in layer.input_slots if layer.op != INPUT_OP else ():
            if not slot.is_constant:
                continue
            expected = network.weights_descriptor(layer, slot.name)
            try:
                if (given := loader.load(network, layer, slot.name)) is None:
                    continue
                found[slot] = array = to_array(given, expected.data_type)
                if array.shape != expected.user_shape:
                    raise ValueError(
                        f"it has the shape {list(array.shape)}; expected {list(expected.user_shape or ())}"
                    )
            except (LookupError, ValueError) as reason:
                problems.append(f"  {slot.tensor!r}, weight {slot.name} of layer {layer.name!r}: {reason}")
    if problems:
        more = [f"  and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise network._graph_source.refuse("\n".join(["these weights could not be loaded:", *problems[:10], *more]))
    return found
