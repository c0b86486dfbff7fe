"""What a session does: keeps each layer's result, forgets those that an edit affects, and computes what is asked for.

Layers run one at a time and unfused, since any of them may be the next to be edited or read.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Cancellation
from inferloom.backends.resident import Resident, on_host
from inferloom.errors import Error, FailedPreconditionError, ResourceExhaustedError, UnsupportedError
from inferloom.graph.facts import Fact
from inferloom.graph.layers import name_of, subgraphs
from inferloom.ops.base import is_random
from inferloom.runtime.editing import EditedGraph
from inferloom.runtime.engine import Engine
from inferloom.runtime.isolation import reads, weight_of
from inferloom.runtime.layer_plans import Held, LayerPlans
from inferloom.runtime.placement import Wish
from inferloom.runtime.saving import serialize_in_parts
from inferloom.runtime.signature import describe_fact
from inferloom.runtime.state import State
from inferloom.runtime.view import ModelView
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import IOMode, TensorDescriptor
from inferloom_client.formats import pack, unpack, user_shape_of, with_layout

_CHANNELS_LAST = {4: "HWC", 5: "DHWC"}


class LocalSession(ModelView):
    """The `SessionSource` of a network in this process. For one thread at a time; any may `cancel`."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._backend_of = engine.placed()
        self._preferences = engine.preferences.copy()
        model = engine.model.clone()
        super().__init__(model, engine.name, [each.name for each in self._preferences], lambda: self._backend_of)
        self._edits = EditedGraph(self)
        self._own_plans = LayerPlans(engine.plans.building)
        self._held: dict[ir.Value, Held] = {}
        self._state = State(engine.signature)
        self._cancellation = Cancellation()
        self.executed: list[str] = []
        with engine.naming_errors():
            self._state.keep_declared(model)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise FailedPreconditionError("the session is closed")
        return self._engine

    def close(self) -> None:
        self._engine, self._held, self._own_plans = None, {}, LayerPlans(threading.Lock())

    def cancel(self) -> None:
        """Stop the present run and refuse later ones."""
        self._cancellation.cancel()

    def set_input(self, name: str, value: object, format: str) -> None:
        with self.engine.naming_errors():
            array = np.array(self.engine.signature.convert(name, value))
            if format != "LINEAR":
                array = self._from_format(name, array, format)
            self.engine.signature.check_input(name, array)
        self._state.start_from(name, array)
        self._feed(name, array)
        self._feed_state()

    def set_weights(self, layer: str, slot: int, value: object, reshape: bool) -> None:
        node = self._editable(layer, slot)
        self._edits.set_weights(node, slot, value, reshape)
        self._edits.edited.add(node)
        self._held.pop(node.inputs[slot], None)  # type: ignore[arg-type]
        self._affect([node])
        # Packed now, the weights cost the next run nothing. Whether they fit may depend on edits still to come.
        with contextlib.suppress(Error):
            self._prepare(node)

    def map_weights(self, layer: str, slot: int, tensor: str | None) -> None:
        node = self._editable(layer, slot)
        self._edits.map_weights(node, slot, None if tensor is None else self.tensor(tensor))
        self._affect([node])

    def connect(self, layer: str, slot: int, tensor: str | None) -> None:
        node = self._editable(layer, slot)
        self._edits.connect(node, slot, None if tensor is None else self.tensor(tensor))
        self._affect([node])

    def bypass(self, layer: str, is_bypassed: bool) -> None:
        self._edits.bypass(node := self._editable(layer), is_bypassed)
        self._affect([node])

    def place(self, layer: str, backend: str | None, is_pin: bool) -> None:
        node, before = self._editable(layer), self._preferences
        self._preferences = before.copy()
        try:
            with self.engine.naming_errors():
                self._preferences.wish(node, None if backend is None else Wish(backend, is_pin))
                self._prepare(node)
        except Error:
            self._preferences = before
            raise
        self._affect([node])

    def mark_affected(self, layer: str | None) -> None:
        if layer in self.inputs:
            self._affect(self._edits.downstream([self.inputs[layer]]))
        else:
            self._affect(self.model.graph if layer is None else [self._editable(layer)])

    def keep_state(self, output: str, input: str) -> None:
        with self.engine.naming_errors():
            self._state.keep(output, input)

    def reset_state(self) -> None:
        assert self.engine
        self._state.reset()
        for name in self._state.pairs:
            self._feed(name, self._state.values().get(name))

    def run(self, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        with self.engine.naming_errors():
            self.engine.signature.check_outputs([name for name in outputs if name not in self.tensors])
        names = list(outputs or self.engine.output_names)
        with self.engine.naming_errors():
            for name, array in self._state.values().items():
                self.engine.signature.check_input(name, array)
        self._feed_state()
        self.executed = []
        self._compute([*names, *self._state.pairs.values()], self.executed)
        results = {name: np.array(self._array(name), order="C") for name in names}
        self._state.advance({output: self._carried(output) for output in self._state.pairs.values()})
        return results

    def read(self, tensor: str, format: str | None, backend: str | None) -> tuple[TensorDescriptor, np.ndarray]:
        descriptor = self.read_descriptor(tensor, format, backend)
        return descriptor, np.array(pack(self._array(tensor), descriptor), order="C")

    def read_descriptor(self, tensor: str, format: str | None, backend: str | None) -> TensorDescriptor:
        assert self.engine
        self.check_backend(backend)
        value = self.tensor(tensor)
        self._compute([tensor], [])
        array, held = self._array(tensor), self._held[value]
        if format is None:
            format = _CHANNELS_LAST[array.ndim] if held.is_channels_last else "LINEAR"
            while (maker := value.producer()) is not None and maker in self._edits.bypassed:
                value = self._edits.alias(maker)
        with self.engine.naming_errors():
            return describe_fact(name_of(value), Fact.of(array), IOMode.NONE, format)

    def save(self) -> Iterator[bytes]:
        assert self.engine
        model = self._edits.save()
        self._state.declare(model)
        return serialize_in_parts(model)

    def _as_it_runs(self) -> ir.Model:
        return self._edits.applied()

    def _editable(self, layer: str, slot: int | None = None) -> ir.Node:
        assert self.engine
        if slot is not None:
            self.slot(layer, slot)
        return self.node(layer)

    def _from_format(self, name: str, array: np.ndarray, format: str) -> np.ndarray:
        declared = next(each for each in self.engine.describe().inputs if each.tensor_name == name)
        try:
            return unpack(array, with_layout(declared, user_shape_of(array.shape, declared, format), format))
        except ValueError as reason:
            raise self.engine.signature.invalid(name, reason) from None

    def _feed(self, name: str, array: np.ndarray | Resident | None) -> None:
        """None leaves the input as if it had never been set."""
        value = self.tensors[name]
        self._affect(self._edits.downstream([value]))
        self._held.pop(value, None)
        if array is not None:
            self._held[value] = Held.of(array if isinstance(array, Resident) else to_array(array, None))

    def _feed_state(self) -> None:
        """Until this, the layers' results are those of the last run."""
        for name, array in self._state.values().items():
            if self._held.get(self.tensors[name], Held(None)).array is not on_host(array):
                self._feed(name, array)

    def _affect(self, nodes: Iterable[ir.Node]) -> None:
        outputs = [value for node in nodes for value in node.outputs]
        for value in (*outputs, *(value for node in self._edits.downstream(outputs) for value in node.outputs)):
            self._held.pop(value, None)

    def _array(self, name: str) -> np.ndarray:
        held = self._hold(self.tensors[name])
        if held is None or not isinstance(held.array, np.ndarray):
            with self.engine.naming_errors():
                raise UnsupportedError(f"{name!r} is not a tensor, or its layer is bypassed")
        return held.array

    def _carried(self, name: str) -> np.ndarray | Resident:
        array = self._array(name)
        return self._held[self.tensors[name]].resident or array

    def _hold(self, value: ir.Value) -> Held | None:
        if value not in self._held and value.is_initializer():
            self._held[value] = Held(weight_of(value), is_static=True)
        return self._held.get(value)

    def _reads(self, node: ir.Node) -> list[ir.Value]:
        return [self._edits.alias(node)] if node in self._edits.bypassed else reads(node)

    def _compute(self, names: Sequence[str], executed: list[str]) -> None:
        for name in self._state.pairs:
            if self._hold(self.tensors[name]) is None:
                with self.engine.naming_errors():
                    self._feed(name, self._state.feeds(self._input_shapes())[name])
        needed: set[ir.Node] = set()
        pending = [self.tensors[name] for name in names]
        while pending:
            value = pending.pop()
            if self._hold(value) is None and (node := value.producer()) not in needed:
                if node is None:
                    raise self.refuse(f"input {value.name!r} has not been set")
                needed.add(node)
                self._edits.check_connected([node])
                pending += self._reads(node)
        with self.engine.naming_errors():
            self.engine.signature.check_shapes(self._input_shapes())
            # All that a session keeps counts as one request.
            most, kept = self._preferences[0].settings.max_request_bytes, sum(map(_bytes, self._held.values()))
            for node in [node for node in self.model.graph if node in needed]:
                if node in self._edits.bypassed:
                    self._held[node.outputs[0]] = self._held[self._edits.alias(node)]._replace(is_edited=True)
                else:
                    self._run_layer(node)
                    executed.append(str(node.name))
                    if (kept := kept + sum(_bytes(self._held[value]) for value in node.outputs)) > most:
                        self._affect([node])
                        raise ResourceExhaustedError(f"the session would keep {kept:,} bytes, and may use {most:,}")

    def _input_shapes(self) -> dict[str, tuple[int, ...]]:
        given = (value for value in self.model.graph.inputs if value in self._held)
        return {name_of(value): self._held[value].array.shape for value in given}

    def _plans_for(self, node: ir.Node, inputs: Iterable[Held]) -> LayerPlans:
        """Plans that hold this session's weights go with the session."""
        is_own = node in self._edits.edited or any(held.is_static and held.is_edited for held in inputs)
        return self._own_plans if is_own else self.engine.layer_plans

    def _prepare(self, node: ir.Node) -> None:
        inputs = {value: held for value in reads(node) if (held := self._hold(value)) is not None}
        if len(inputs) == len(reads(node)):
            self._plans_for(node, inputs.values()).prepare(self.model, node, inputs, self._preferences)

    def _run_layer(self, node: ir.Node) -> None:
        inputs = {value: self._held[value] for value in reads(node)}
        plans = self._plans_for(node, inputs.values())
        carried = self._state.pairs.values()
        results, is_channels_last, backend = plans.run(
            self.model, node, inputs, self._preferences, self._cancellation, carried
        )
        may_vary = is_random(node) or node.domain or any(True for _ in subgraphs(node))
        is_static = not may_vary and all(held.is_static for held in inputs.values())
        for value, result in zip(node.outputs, results, strict=True):
            self._held[value] = Held.of(
                result, is_static, plans is self._own_plans, is_channels_last and not value.index()
            )
        if backend and self._backend_of.get(str(node.name), backend) != backend:
            self._backend_of[str(node.name)] = backend
            self.forget(shapes=False)


def _bytes(held: Held) -> int:
    return 0 if held.is_static else getattr(held.array, "nbytes", 0)
