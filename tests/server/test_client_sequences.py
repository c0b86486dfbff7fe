"""Sequences through both Python clients."""

import asyncio

import grpc
import numpy as np
import pytest

from inferloom.ops.mutation import STATE
from inferloom_client import AsyncClient, InferloomError
from inferloom_client._errors import DisconnectedError
from tests.server import graphs
from tests.server.calls import refused
from tests.server.test_pipelining import awaited, blocking


@pytest.fixture
def model(upload):
    made = graphs.parse("g (float[1] x, float[1] sum) => (float[1] y, float[1] next) { y = Add(x, sum) next = Abs(y) }")
    made.metadata_props.add(key=STATE, value='{"sum": "next"}')
    return upload(made)


def test_both_clients_continue_one_sequence(server, client, model):
    async def second():
        async with AsyncClient(server.address) as other:
            return await other.infer(model, {"x": [2]}, outputs=["next"], sequence_id=7)

    assert dict(client.infer(model, {"x": [1]}, sequence_id=np.int64(7), sequence_start=True)) == {"y": 1}
    assert dict(asyncio.run(second())) == {"next": 3}
    assert client.infer(model, {"x": [3]}, sequence_id=7, sequence_end=True)["y"] == 6
    for id, phrase in [(7, "not open"), (-1, "sequence_id is -1"), (1.5, "sequence_id is 1.5"), (None, "need a seq")]:
        with refused("INVALID_ARGUMENT", phrase):
            client.infer(model, {"x": [1]}, sequence_id=id, sequence_end=True)


@pytest.mark.parametrize("stream", [blocking, awaited])
def test_a_stream_starts_with_its_first_request_and_ends_with_its_last(server, model, stream):
    def sums(*values, **flags):
        def refilled(buffer=np.zeros(1)):  # noqa: B008
            for value in values:
                buffer[:] = value or 0
                yield {"x": buffer if value else [buffer]}

        results = stream(server.address, model, refilled(), sequence_id="a", **flags)
        return [each.code.name if isinstance(each, InferloomError) else each["y"].item() for each in results]

    assert sums(1, 2, None, 3, sequence_start=True) == [1, 3, "INVALID_ARGUMENT", 6]
    assert sums(1, 2, 3, sequence_end=True) == [7, 9, 12]
    assert sums(1) == ["INVALID_ARGUMENT"]
    assert sums(5, sequence_start=True, sequence_end=True) == [5]


def test_a_step_whose_reply_is_lost_is_not_sent_again(client, model, monkeypatch):
    client.infer(model, {"x": [1]}, sequence_id=1, sequence_start=True)
    start = client._connection.start

    def losing_reply(*arguments):
        start(*arguments)
        raise grpc.RpcError

    with monkeypatch.context() as patch, pytest.raises(DisconnectedError):
        patch.setattr(client._connection, "start", losing_reply)
        patch.setattr(client._connection, "translate", lambda *_: client._connection.disconnected("it was cut off"))
        client.infer(model, {"x": [10]}, sequence_id=1)
    assert client.infer(model, {"x": [100]}, sequence_id=1, sequence_end=True)["y"] == 111
