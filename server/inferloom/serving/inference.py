"""The one path of an inference, whatever protocol it came by. Lives on the event loop.

    access -> receive -> decode -> replay -----------------------------------------------------------------> reply
                                     \\-> admit -> find the model -> its turn in its sequence -> room for its reply
                                            -> read the inputs -> run -> encode -> commit -----------------> reply

A generation's run gives pieces. Each is encoded and sent in turn, and the last is the reply.

A request is a transaction. State advances, and a sequence opens, restarts or closes, only once the reply has been
encoded, and nothing waits between that and the return. So a request that fails or is cancelled has changed nothing.
"""

import asyncio
import copy
import time

from inferloom.errors import DeadlineExceededError, DeviceError, InvalidArgumentError
from inferloom.serving.access import Access
from inferloom.serving.admission import Admission
from inferloom.serving.model import Model
from inferloom.serving.records import Record, Recorder
from inferloom.serving.repository import Repository
from inferloom.serving.request import Caller, InferenceRequest, Results, Run
from inferloom.serving.sequences import Transaction
from inferloom.serving.shares import SMALL_REPLY_BYTES
from inferloom.serving.text.generation import Generation, GenerationRun
from inferloom.serving.text.task import TextRun
from inferloom.serving.timeline import note_tokens
from inferloom.serving.tracing import start_tracing

_MOST_LOGPROBS_ON_THE_LOOP = 32


class Inference:
    def __init__(self, repository: Repository, access: Access, admission: Admission, recorder: Recorder) -> None:
        self._repository = repository
        self._access = access
        self._admission = admission
        self._recorder = recorder
        self._tracer = start_tracing()

    async def reply(self, request: InferenceRequest, caller: Caller) -> bytes:
        """For a transport that has its own way to tell of an error."""
        record = Record(self._recorder, request, caller)
        with self._tracer.follow(record, caller) if self._tracer else record:
            if self._access.token is not None:
                self._access.require_use(caller.credentials)
            if request.is_arriving:
                await request.receive()
            request.decode(caller)
            return self._replay(request, caller, record) or await self._compute(request, caller, record)

    async def reply_or_error(self, request: InferenceRequest, caller: Caller) -> bytes:
        """For a stream of requests, which goes on after one has failed."""
        try:
            return await self.reply(request, caller)
        except Exception as error:
            caller.claim().clear()
            return request.encode_error(error)

    def _replay(self, request: InferenceRequest, caller: Caller, record: Record) -> bytes | None:
        """The reply, if a replay has it at once."""
        model = self._repository.find_loaded(request.model, request.version)
        if model is None or request.replay_key is None or time.monotonic() >= _deadline(request, caller, record):
            return None
        if (body := model.replay(request.replay_key, request.payloads)) is None:
            return None
        record.reached(model)
        reply = request.encode_replay(model, body)
        if (size := len(reply)) > SMALL_REPLY_BYTES:
            if not (claim := caller.claim()).keep(size):
                return None
            claim.settle(size)
        record.reply_bytes = size
        return reply

    async def _compute(self, request: InferenceRequest, caller: Caller, record: Record) -> bytes:
        """One reply, and its effect on the request's sequence."""
        try:
            with self._admission.holding(request.size):
                if request.timeout is None:
                    return await self._transact(request, caller, record)
                async with asyncio.timeout(record.start + request.timeout - time.monotonic()):
                    return await self._transact(request, caller, record)
        except TimeoutError:
            raise _too_late(request) from None
        except DeviceError as error:
            self._repository.notice(error)
            raise

    async def _transact(self, request: InferenceRequest, caller: Caller, record: Record) -> bytes:
        """Once its model is loaded, a request takes its place in its sequence before it first waits."""
        if request.uses_shared_memory:
            self._access.require_shared_memory(caller.credentials)
        record.reached(model := await self._repository.find(request.model, request.version))
        id, start, end = request.sequence_id, request.sequence_start, request.sequence_end
        if not id and (start or end):
            raise InvalidArgumentError(f"{model.name}: sequence_start and sequence_end need a sequence_id other than 0")
        sequences = model.sequences if id and model.interface.is_stateful else None
        size = self._admission.estimate_reply(request.size, model.expansion)
        # The wait for room lasts as long as a client pleases, and must not keep an unloaded model in memory.
        del model
        if sequences is None:
            return await self._answer(request, caller, record, size, None)
        async with sequences.transaction(id, start, end) as transaction:
            reply = await self._answer(request, caller, record, size, transaction)
            # A timer fires only while the request waits, and its client may have given up since it last did.
            if time.monotonic() >= _deadline(request, caller, record):
                raise _too_late(request)
        return reply

    async def _answer(
        self, request: InferenceRequest, caller: Caller, record: Record, size: int, transaction: Transaction | None
    ) -> bytes:
        """`size` is the room to reserve for the reply at first."""
        if request.uses_shared_memory and not record.reply_bytes:
            await request.read_shared_memory()
        claim, deadline = caller.claim(), _deadline(request, caller, record)
        results: Results
        while True:
            await claim.reserve(size, request.size)
            model = await self._repository.find(request.model, record.version if transaction else request.version)
            record.reached(model)
            self._access.require_outputs(caller.credentials, model, request.outputs)
            run = request.read(model)
            if isinstance(run, GenerationRun):
                claim.clear()
                generation = await model.generate(run, record.start, deadline)
                del model
                return await _relay(generation, request, caller, record)
            if isinstance(run, TextRun):
                results = await model.run_text(run, deadline)
            elif transaction is None:
                results = await model.run(run.feeds, run.outputs, run.priority, deadline, run.queue_timeout)
            elif transaction.owner is model.sequences:
                results = await _run_with_state(model, request, run, deadline, transaction)
            else:
                raise model.sequences.not_open(request.sequence_id)
            size = request.reply_size(results, run.outputs)
            model.observe_reply(request.size, size)
            if claim.keep(size):
                break
            del model, run, results
            if transaction:
                transaction.stage(None, 0)
        reply = await request.encode(model, results)
        claim.settle(len(reply))
        record.reply_bytes += len(reply)
        is_plain = not (request.sequence_id or request.uses_shared_memory)
        if is_plain and (key := request.replay_key) and model.wants_replay(key):
            assert isinstance(run, Run)
            if write := request.replay_writer(model):
                model.record_replay(key, run.feeds, run.outputs, write)
        return reply


async def _relay(generation: Generation, request: InferenceRequest, caller: Caller, record: Record) -> bytes:
    """Sends every piece but the last. However this ends, so does the generation."""
    claim = caller.claim()
    try:
        claim.settle(generation.reserved_bytes)
        while True:
            piece = await generation.take()
            if len(piece.logprobs) > _MOST_LOGPROBS_ON_THE_LOOP:
                reply = await asyncio.to_thread(request.encode_piece, record.version, piece)
            else:
                reply = request.encode_piece(record.version, piece)
            claim.settle(len(reply))
            record.reply_bytes += len(reply)
            if piece.finish_reason:
                note_tokens(piece.prompt_tokens, piece.generated_tokens)
                return reply
            await caller.send_early(reply)
            claim.clear()
    finally:
        generation.cancel()


async def _run_with_state(
    model: Model, request: InferenceRequest, run: Run, deadline: float, transaction: Transaction
) -> Results:
    """Every use of a sequence's State. The one that the sequence holds is left as it is, and its successor staged."""
    state = transaction.state
    with model.engine.naming_errors():
        # Whatever else is wrong with the inputs is found when the request is checked.
        shapes = {name: array.shape for name, array in run.feeds.items() if name in model.engine.signature.inputs}
        controls = model.interface.controls(request.sequence_id, request.sequence_start, request.sequence_end, shapes)
        feeds = state.feeds(shapes) | controls | run.feeds
    successor = copy.copy(state)
    results = await model.run(feeds, run.outputs, run.priority, deadline, run.queue_timeout, successor)
    transaction.stage(successor, successor.nbytes)
    return results


def _deadline(request: InferenceRequest, caller: Caller, record: Record) -> float:
    return min(caller.deadline, record.start + request.timeout) if request.timeout else caller.deadline


def _too_late(request: InferenceRequest) -> DeadlineExceededError:
    within = f"within {request.timeout:.3g} s" if request.timeout else "by the call's deadline"
    return DeadlineExceededError(f"{request.model}: there was no answer {within}")
