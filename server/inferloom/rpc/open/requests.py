"""The codec of the Open Inference Protocol: a ModelInferRequest from its bytes, and results to those of its reply."""

import asyncio
from collections.abc import Mapping

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.open import headers, replies
from inferloom.rpc.open.headers import Output
from inferloom.rpc.open.regions import Region, Regions
from inferloom.rpc.status import explain
from inferloom.serving import open_tensors
from inferloom.serving.model import Model
from inferloom.serving.replays import Write
from inferloom.serving.request import InferenceRequest, Results, Run
from inferloom_client.codec import Payload

# Copying less than this to or from shared memory takes less time than handing the job to a thread.
_THREADED_BYTES = 512 << 10


class OpenRequest(InferenceRequest):
    _regions: Mapping[str, Region] = {}
    _shared_inputs: Mapping[str, Payload] = {}

    def __init__(self, registered: Regions, on_stream: bool, buffer: bytes) -> None:
        self._registered, self._on_stream, self._buffer = registered, on_stream, buffer

    def decode(self, fallback_id: str) -> None:
        self.id, rest, self.payloads = headers.split(self._buffer)
        self._header = header = headers.read_header(rest)
        self.model, self.version, self.outputs = header.model, header.version, header.output_names
        self.size, self.replay_key = len(self._buffer) + header.shared_input_bytes, ("open", rest)
        self.sequence_id, self.sequence_start, self.sequence_end = header.sequence, header.start, header.end
        self.uses_shared_memory = bool(header.places)

    async def read_shared_memory(self) -> None:
        header = self._header
        self._regions = {place.region: self._registered.holding(place) for place in header.places}

        def copy() -> dict[str, Payload]:
            return {name: self._regions[place.region].read(place) for name, _, _, place, _ in header.inputs if place}

        self._shared_inputs = await asyncio.to_thread(copy) if header.shared_input_bytes > _THREADED_BYTES else copy()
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
            feeds[name] = array.reshape(port.inward(shape)) if port and port.inner is not None else array
        self._outputs = header.outputs or [Output(name) for name in interface.outputs]
        names = self.outputs or list(interface.outputs)
        return Run(
            feeds, names, interface.priority(header.priority), interface.queue_timeout(header.queue_microseconds)
        )

    async def encode(self, model: Model, results: Results) -> bytes:
        outputs, regions = self._outputs, self._regions
        if regions and sum(results[output.name].nbytes for output in outputs) > _THREADED_BYTES:
            parts, self.shared_bytes_written = await asyncio.to_thread(replies.write, model, outputs, results, regions)
        else:
            parts, self.shared_bytes_written = replies.write(model, outputs, results, regions)
        return replies.finish(model, self.id, parts, self._on_stream)

    def replay_writer(self, model: Model) -> Write | None:
        if len(self.payloads) != len(self._header.inputs) or any(output.classes for output in self._outputs):
            return None
        return lambda results: replies.write(model, self._outputs, results, {})[0]

    def encode_replay(self, model: Model, body: bytes) -> bytes:
        return replies.finish(model, self.id, [body], self._on_stream)

    def encode_error(self, error: Exception) -> bytes:
        return replies.serialize_failure(self.id, explain(error)[1])
