"""A model as clients of the Open Inference Protocol see it: its tensors, as its config.pbtxt and settings present them.

State and control inputs are hidden, since the server fills them in. A scalar is [1], and an unknown rank [-1].
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.runtime import Engine, State
from inferloom.runtime.signature import Signature
from inferloom.serving import open_tensors
from inferloom.serving.sequences import SequenceId
from inferloom.serving.settings import ModelSettings
from inferloom.serving.triton_folder import CONFIG_FILE, TritonConfig
from inferloom_client.descriptors import UNKNOWN, TensorDescriptor, signature
from inferloom_client.v1.open_inference_pb2 import DataType, ModelConfig, ModelInput, ModelOutput, ModelSequenceBatching

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]
_Control = ModelSequenceBatching.Control

# Said of a model whose configuration names no limit. Clients need a number, and the server has none.
_ANY_BATCH = 1024
_LONGEST_MICROSECONDS = 10**15
_LOWEST_PRIORITY = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Port:
    """`shape` is the clients'. Where the network's differs, it is `inner`, with its dynamic sizes in the same order."""

    name: str
    dtype: np.dtype
    shape: Shape
    inner: Shape | None
    optional: bool
    # Whether [N, 1] stands for its [N], as it does wherever Triton finds by itself that a model batches.
    takes_column: bool = False

    def inward(self, shape: Shape) -> Shape:
        if self.takes_column and shape[1:] == (1,):
            return shape[:1]
        return shape if self.inner is None else _translate(shape, self.shape, self.inner)

    def outward(self, shape: Shape) -> Shape:
        return shape if self.inner is None else _translate(shape, self.inner, self.shape)


class _ConfiguredState(State):
    """Where the network and the request leave a size of the first zeros open, `dims` gives it."""

    def __init__(self, signature: Signature, dims: Mapping[str, Shape]) -> None:
        super().__init__(signature)
        self._dims = dims

    def feeds(self, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        feeds = super().feeds(shapes)
        for name in (self._dims.keys() & feeds.keys()) - self.values().keys():
            dims, zeros = self._dims[name], feeds[name]
            found = zeros.shape or (1,) * len(dims)
            shape = [size if size > 1 or given < 0 else given for size, given in zip(found, dims, strict=True)]
            feeds[name] = np.full(shape, "" if zeros.dtype.hasobject else 0, zeros.dtype)
        return feeds


class Interface:
    """Raises InvalidArgumentError or UnsupportedError where the settings do not fit the network."""

    def __init__(self, engine: Engine, settings: ModelSettings) -> None:
        triton = settings.triton or TritonConfig(ModelConfig(), (), {}, {})
        self.config, self.labels, self._is_ragged = triton.message, triton.labels, triton.is_ragged
        self.sequence_timeout = settings.sequences.sequence_timeout
        policy = self.config.dynamic_batching.default_queue_policy
        self._refuses_late = policy.timeout_action == policy.REJECT
        self._queue_microseconds = policy.default_timeout_microseconds
        self._priority_levels = self.config.dynamic_batching.priority_levels
        self._default_priority = self.config.dynamic_batching.default_priority_level or _LOWEST_PRIORITY + 1
        self._signature = engine.signature
        description, sequencing = engine.describe(), self.config.sequence_batching
        inputs = {each.tensor_name: each for each in description.inputs}
        outputs = {each.tensor_name: each for each in description.outputs}

        with engine.naming_errors():
            (declared := State(engine.signature)).keep_declared(engine.model)
        configured = {state.input_name: state.output_name for state in sequencing.state}
        self._pairs = {**declared.pairs, **configured, **settings.state}
        self._controls = {each.name: control for each in sequencing.control_input for control in each.control}
        self._initial: dict[str, np.ndarray] = {}
        self._state_dims: dict[str, Shape] = {}
        self.is_stateful = bool(self._pairs or self._controls)
        with engine.naming_errors():
            self.new_state()
            for name, control in self._controls.items():
                _find(inputs, name, "input")
                if control.kind != _Control.CONTROL_SEQUENCE_CORRID and len(_false_and_true(control)) != 2:
                    raise InvalidArgumentError(f"{CONFIG_FILE}: control input {name!r} needs a false and a true value")

            shown = [each for name, each in inputs.items() if name not in self._pairs and name not in self._controls]
            answered = [each for name, each in outputs.items() if name not in self._pairs.values()]
            # What a request in a sequence gets by default. Its state stays on the server.
            self.stateless_outputs = [each.tensor_name for each in answered] or list(outputs)
            self.max_batch_size = self.config.max_batch_size
            if not (self.max_batch_size or self.config.input) and all(map(_has_batch, shown + answered)):
                self.max_batch_size = _ANY_BATCH
            # Triton asks less before it takes the first dimension for a batch, and its clients count on that.
            self.has_rows = self.max_batch_size > 0 or (
                not self.config.input and all(_has_rows(each) for each in shown + answered if not each.optional)
            )
            self.inputs = self._ports(inputs, "input", self.config.input) | {
                each.tensor_name: _plain(each) for each in shown if not _lists(self.config.input, each)
            }
            for name, port in self.inputs.items():
                if self.has_rows and port.shape == inputs[name].user_shape == (UNKNOWN,):
                    self.inputs[name] = replace(port, takes_column=True)
            # Clients take every input that they are told of for one to send, and older files list each weight as one.
            self.listed_inputs = {
                name: port
                for name, port in self.inputs.items()
                if not port.optional or _lists(self.config.input, inputs[name])
            }
            self.outputs = self._ports(outputs, "output", self.config.output) or {
                each.tensor_name: _plain(each) for each in answered or outputs.values()
            }
            for state in sequencing.state:
                self._read_initial(state, inputs[state.input_name], triton.initial_states)

    def priority(self, priority: int) -> int:
        """A priority in the queue's terms, where higher goes first and the default is 0."""
        if not priority or 0 < self._priority_levels < priority:
            return 0
        return self._default_priority - min(priority, _LOWEST_PRIORITY)

    def queue_timeout(self, microseconds: int) -> float | None:
        """The most seconds that a request with this timeout waits in the queue."""
        seconds = min(microseconds or self._queue_microseconds, _LONGEST_MICROSECONDS) / 1e6
        return seconds if seconds and self._refuses_late else None

    def new_state(self) -> State:
        state = _ConfiguredState(self._signature, self._state_dims)
        for input, output in self._pairs.items():
            state.keep(output, input)
        for input, array in self._initial.items():
            state.start_from(input, array)
        return state

    def controls(self, id: SequenceId, start: bool, end: bool, shapes: Mapping[str, Shape]) -> Arrays:
        """The inputs that tell a network where a request stands in its sequence."""
        flags = {_Control.CONTROL_SEQUENCE_START: start, _Control.CONTROL_SEQUENCE_END: end}
        feeds = {}
        for name, control in self._controls.items():
            feeds[name] = array = self._signature.zeros(name, shapes)
            if control.kind != _Control.CONTROL_SEQUENCE_CORRID:
                array[...] = _false_and_true(control)[flags.get(control.kind, True)]
            elif isinstance(id, str) == array.dtype.hasobject and np.array(id).astype(array.dtype).item() == id:
                array[...] = id
            else:
                raise InvalidArgumentError(f"sequence_id {id!r} does not fit the type of input {name!r}")
        return feeds

    def _ports(
        self, tensors: Mapping[str, TensorDescriptor], kind: str, entries: Sequence[ModelInput | ModelOutput]
    ) -> dict[str, Port]:
        return {entry.name: self._port(_find(tensors, entry.name, kind), kind, entry) for entry in entries}

    def _port(self, tensor: TensorDescriptor, kind: str, entry: ModelInput | ModelOutput) -> Port:
        batch = (UNKNOWN,) * (self.max_batch_size > 0)
        shape = (*batch, *entry.dims)
        inner = (*batch, *entry.reshape.shape) if entry.HasField("reshape") else shape
        if tensor.user_shape == () and shape == (1,):
            inner = ()
        if entry.data_type and entry.data_type != open_tensors.config_type_of(tensor.data_type):
            given = DataType.Name(entry.data_type)
        elif not entry.dims and inner == shape:
            return _plain(tensor)
        elif self._is_ragged and not _agree(inner, tensor.user_shape):
            raise UnsupportedError(
                f"{CONFIG_FILE} asks for ragged batches, which are not supported, since requests of any shapes batch "
                f"without them; remove it, and send each request as the network takes it, where {kind} {entry.name!r} "
                f"is {signature(tensor)}"
            )
        elif not _agree(inner, tensor.user_shape):
            given = f"{list(inner)}{', counting the batch' if batch else ''},"
        elif (shape.count(UNKNOWN), abs(math.prod(shape))) != (inner.count(UNKNOWN), abs(math.prod(inner))):
            given = f"{list(shape)} reshaped to {list(inner)}"
        else:
            return Port(entry.name, tensor.data_type, shape, None if inner == shape else inner, tensor.optional)
        raise InvalidArgumentError(
            f"{kind} {entry.name!r} is {given} in {CONFIG_FILE}, but {signature(tensor)} in the network"
        )

    def _read_initial(
        self, state: ModelSequenceBatching.State, tensor: TensorDescriptor, files: Mapping[str, bytes]
    ) -> None:
        name, dtype = state.input_name, tensor.data_type
        if not state.initial_state:
            if state.dims and _agree(
                dims := (UNKNOWN,) * (self.max_batch_size > 0) + (*state.dims,), tensor.user_shape
            ):
                self._state_dims[name] = dims
            return
        shape = (1,) * (self.config.max_batch_size > 0) + tuple(state.initial_state[0].dims)
        try:
            if name in files:
                array = open_tensors.from_raw(files[name], dtype, shape)
            else:
                array = np.full(shape, "" if dtype.hasobject else 0, dtype)
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"{CONFIG_FILE}: the initial state of {name!r}: {error}") from None
        self._signature.check_input(name, array)
        self._initial[name] = array


def _plain(tensor: TensorDescriptor) -> Port:
    shape = (UNKNOWN,) if tensor.user_shape is None else tensor.user_shape
    return Port(tensor.tensor_name, tensor.data_type, shape or (1,), None if shape else (), tensor.optional)


def _find(tensors: Mapping[str, TensorDescriptor], name: str, kind: str) -> TensorDescriptor:
    if name not in tensors:
        raise InvalidArgumentError(f"{CONFIG_FILE} names the {kind} {name!r}, but the network has {', '.join(tensors)}")
    return tensors[name]


def _lists(entries: Sequence[ModelInput], tensor: TensorDescriptor) -> bool:
    return any(entry.name == tensor.tensor_name for entry in entries)


def _has_rows(tensor: TensorDescriptor) -> bool:
    return (tensor.user_shape or ())[:1] == (UNKNOWN,)


def _has_batch(tensor: TensorDescriptor) -> bool:
    return _has_rows(tensor) and len(tensor.user_shape or ()) > 1


def _false_and_true(control: _Control) -> Sequence[float]:
    return control.int32_false_true or control.fp32_false_true or control.bool_false_true


def _agree(shape: Shape, other: Shape | None) -> bool:
    if other is None:
        return True
    return len(shape) == len(other) and all(UNKNOWN in (a, b) or a == b for a, b in zip(shape, other, strict=True))


def _translate(shape: Shape, source: Shape, target: Shape) -> Shape:
    """A shape that does not fit `source` is left for the network to judge."""
    if not _agree(shape, source):
        return shape
    dynamic = (size for size, wanted in zip(shape, source, strict=True) if wanted == UNKNOWN)
    return tuple(next(dynamic) if size == UNKNOWN else size for size in target)
