"""The codec of the Open Inference Protocol: what its two transports share, and its form for gRPC."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.open import headers, layouts, replies
from inferloom.rpc.open.headers import Header, Output
from inferloom.rpc.open.regions import Region, Regions
from inferloom.rpc.status import explain
from inferloom.serving import open_tensors
from inferloom.serving.model import Model
from inferloom.serving.replays import ReplayKey, Write
from inferloom.serving.request import THREADED_SHARED_BYTES, Caller, InferenceRequest, Results, Run
from inferloom_client.codec import Payload

# Ranking fewer elements than this, all of which may be spelled out, takes less time than handing the job to a thread.
_THREADED_CLASSES = 2048


class OpenRequest(InferenceRequest):
    _outputs: Sequence[Output]
    _regions: Mapping[str, Region] = {}
    _shared_inputs: Mapping[str, Payload] = {}

    def __init__(self, registered: Regions) -> None:
        self._registered = registered

    def _take(self, header: Header, size: int, replay_key: ReplayKey) -> None:
        """A subclass calls it when it decodes, and sets the id and the payloads."""
        self._header, self._outputs = header, header.outputs
        self.model, self.version, self.outputs = header.model, header.version, header.output_names
        self.size, self.replay_key = size + header.shared_input_bytes, replay_key
        self.sequence_id, self.sequence_start, self.sequence_end = header.sequence, header.start, header.end
        self.uses_shared_memory = bool(header.places)

    async def read_shared_memory(self) -> None:
        header = self._header
        self._regions = {place.region: self._registered.holding(place) for place in header.places}

        def copy() -> dict[str, Payload]:
            return {name: self._regions[place.region].read(place) for name, _, _, place, _ in header.inputs if place}

        is_slow = header.shared_input_bytes > THREADED_SHARED_BYTES
        self._shared_inputs = await asyncio.to_thread(copy) if is_slow else copy()
        self.shared_bytes_read = header.shared_input_bytes

    def read(self, model: Model) -> Run:
        header, payloads, interface = self._header, self.payloads, model.interface
        # Empty contents look the same as none.
        if payloads and len(payloads) != header.raw_count:
            raise InvalidArgumentError(
                f"{model.name}: raw_input_contents has {len(payloads)} entries; "
                f"expected {header.raw_count}, one for each input that has neither contents nor shared memory"
            )
        feeds, raw = {}, iter(payloads)
        for name, dtype, shape, place, array in header.inputs:
            if array is None:
                try:
                    array = open_tensors.from_raw(self._shared_inputs[name] if place else next(raw, b""), dtype, shape)
                except ValueError as error:
                    raise InvalidArgumentError(f"{model.name}: input {name!r}: {error}") from None
            port = interface.inputs.get(name)
            feeds[name] = array.reshape(inner) if port and (inner := port.inward(shape)) != shape else array
        self._outputs = header.outputs or [Output(name) for name in interface.outputs]
        names = self.outputs or list(interface.outputs)
        return Run(
            feeds, names, interface.priority(header.priority), interface.queue_timeout(header.queue_microseconds)
        )

    async def encode(self, model: Model, results: Results) -> bytes:
        if self._is_slow_to_write(results):
            return self._finish(model, await asyncio.to_thread(self._write, model, results, self._regions))
        return self._finish(model, self._write(model, results, self._regions))

    def replay_writer(self, model: Model) -> Write | None:
        if len(self.payloads) != len(self._header.inputs) or any(output.classes for output in self._outputs):
            return None
        return lambda results: self._write(model, results, {})

    def encode_replay(self, model: Model, body: bytes) -> bytes:
        return self._finish(model, [body])

    def _is_slow_to_write(self, results: Results) -> bool:
        if sum([results[each.name].size for each in self._outputs if each.classes]) > _THREADED_CLASSES:
            return True
        return bool(self._regions) and sum(results[each.name].nbytes for each in self._outputs) > THREADED_SHARED_BYTES

    @abstractmethod
    def _write(self, model: Model, results: Results, regions: Mapping[str, Region]) -> list[Payload]:
        """The parts of the reply that do not depend on the request's id."""

    @abstractmethod
    def _finish(self, model: Model, parts: list[Payload]) -> bytes: ...


class GrpcRequest(OpenRequest):
    def __init__(self, registered: Regions, on_stream: bool, buffer: bytes) -> None:
        self._registered, self._on_stream, self._buffer = registered, on_stream, buffer

    def decode(self, caller: Caller) -> None:
        self.id, rest, self.payloads = layouts.split(self._buffer)
        self._take(headers.read_header(rest), len(self._buffer), ("open", rest))

    def encode_error(self, error: Exception) -> bytes:
        return replies.serialize_failure(self.id, explain(error)[1])

    def _write(self, model: Model, results: Results, regions: Mapping[str, Region]) -> list[Payload]:
        arrays, self.shared_bytes_written = replies.lay_out(model, self._outputs, results, regions)
        return replies.write(model, self._outputs, arrays)

    def _finish(self, model: Model, parts: list[Payload]) -> bytes:
        return replies.finish(model, self.id, parts, self._on_stream)
