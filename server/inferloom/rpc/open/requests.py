"""One ModelInferRequest, from its bytes to those of its reply, whether it came alone or on a stream."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence

from inferloom.errors import DeviceError, InvalidArgumentError
from inferloom.rpc.access import Access, Metadata
from inferloom.rpc.open import calls, replies
from inferloom.rpc.open.calls import Call, Output
from inferloom.rpc.open.regions import Region, Regions
from inferloom.rpc.reading import request_id_of
from inferloom.rpc.status import explain
from inferloom.serving import open_tensors
from inferloom.serving.admission import Admission, Record
from inferloom.serving.interface import Arrays
from inferloom.serving.model import Model
from inferloom.serving.repository import Repository
from inferloom_client.codec import Payload

# Copying less than this to or from shared memory takes less time than handing the job to a thread.
_THREADED_BYTES = 512 << 10


class OpenRequests:
    def __init__(self, repository: Repository, access: Access, admission: Admission, regions: Regions) -> None:
        self._repository = repository
        self._access = access
        self._admission = admission
        self._regions = regions

    async def answer(self, buffer: bytes, metadata: Metadata, time_left: float | None, on_stream: bool = True) -> bytes:
        """On a stream, an error is a reply too."""
        id = ""
        try:
            with self._admission.recording(request_id_of(metadata)) as record:
                self._access.require_use(metadata)
                id, rest, payloads = calls.split(buffer)
                record.id = id or record.id
                call = calls.read_call(rest)
                record.request_bytes = len(buffer) + call.shared_input_bytes
                room = self._admission.holding(record.request_bytes)
                model = self._repository.at_hand(call.model, call.version)
                if model and (replayed := model.replay(("open", rest), payloads)):
                    record.model, reply = model, replies.finish(model, id, [replayed], on_stream)
                else:
                    with room:
                        deadline = math.inf if time_left is None else time.monotonic() + time_left
                        model, parts = await self._infer(call, rest, payloads, metadata, deadline, record)
                        reply = replies.finish(model, id, parts, on_stream)
                record.response_bytes += len(reply)
                return reply
        except Exception as error:
            if isinstance(error, DeviceError):
                self._repository.notice(error)
            if not on_stream:
                raise
            return replies.serialize_failure(id, explain(error)[1])

    async def _infer(
        self, call: Call, rest: bytes, payloads: list[Payload], metadata: Metadata, deadline: float, record: Record
    ) -> tuple[Model, list[Payload]]:
        regions: dict[str, Region] = {}
        if call.places:
            self._access.require_shared_memory(metadata)
            regions = {place.region: self._regions.holding(place) for place in call.places}
        record.model = model = await self._repository.find(call.model, call.version)
        outputs = call.outputs or [Output(name) for name in model.interface.outputs]
        names = [output.name for output in outputs]
        self._access.require_outputs(metadata, model, names)
        if call.sequence:
            results = await _run_in_sequence(model, call, payloads, regions, names, deadline)
        elif call.start or call.end:
            raise InvalidArgumentError(f"{model.name}: sequence_start and sequence_end need a sequence_id other than 0")
        else:
            feeds = await _gather(model, call, payloads, regions)
            results = await _submit(model, call, feeds, names, deadline)
            if len(payloads) == len(feeds) and not regions and not any(output.classes for output in outputs):
                model.teach(("open", rest), feeds, names, lambda places: replies.write(model, outputs, places, {})[0])
        if regions and sum(array.nbytes for array in results.values()) > _THREADED_BYTES:
            parts, written = await asyncio.to_thread(replies.write, model, outputs, results, regions)
        else:
            parts, written = replies.write(model, outputs, results, regions)
        record.response_bytes, record.shared_bytes = written, call.shared_input_bytes + written
        return model, parts


async def _run_in_sequence(
    model: Model, call: Call, payloads: list[Payload], regions: Mapping[str, Region], names: list[str], deadline: float
) -> Arrays:
    """It takes its place in its sequence before it first waits. If it fails, the state stays as it was."""
    if not model.interface.is_stateful:
        return await _submit(model, call, await _gather(model, call, payloads, regions), names, deadline)
    async with model.sequences.step(call.sequence, call.start, call.end) as state:
        given = await _gather(model, call, payloads, regions)
        feeds = model.interface.complete(given, state, call.sequence, call.start, call.end)
        results = await _submit(model, call, feeds, list(dict.fromkeys([*names, *state.pairs.values()])), deadline)
        state.advance(results)
        return results


async def _submit(model: Model, call: Call, feeds: Arrays, names: Sequence[str], deadline: float) -> Arrays:
    interface = model.interface
    return await model.run(
        feeds, names, interface.rank(call.priority), deadline, interface.patience(call.queue_microseconds)
    )


async def _gather(model: Model, call: Call, payloads: list[Payload], regions: Mapping[str, Region]) -> Arrays:
    if call.shared_input_bytes > _THREADED_BYTES:
        return await asyncio.to_thread(_read_inputs, model, call, payloads, regions)
    return _read_inputs(model, call, payloads, regions)


def _read_inputs(model: Model, call: Call, payloads: list[Payload], regions: Mapping[str, Region]) -> Arrays:
    # Empty contents look the same as none.
    if payloads and len(payloads) != call.raw_count:
        raise InvalidArgumentError(
            f"{model.name}: raw_input_contents has {len(payloads)} entries; "
            f"expected {call.raw_count}, one for each input that has neither contents nor shared memory"
        )
    feeds, raw, ports = {}, iter(payloads), model.interface.inputs
    for name, dtype, shape, place, array in call.inputs:
        if array is None:
            try:
                payload = regions[place.region].read(place) if place else next(raw, b"")
                array = open_tensors.from_raw(payload, dtype, shape)
            except ValueError as error:
                raise InvalidArgumentError(f"{model.name}: input {name!r}: {error}") from None
        port = ports.get(name)
        feeds[name] = array.reshape(port.inward(shape)) if port and port.inner is not None else array
    return feeds
