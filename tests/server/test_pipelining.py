"""`infer_stream`, sync and async."""

import asyncio

import pytest

from inferloom_client import AsyncClient, Client, InferloomError
from tests.server.calls import eventually, refused


def blocking(address, model, requests, **options):
    with Client(address) as client:
        return list(client.infer_stream(model, requests, **options))


def awaited(address, model, requests, **options):
    async def arriving():
        for inputs in requests:
            yield inputs

    async def collect():
        async with AsyncClient(address) as client:
            return [result async for result in client.infer_stream(model, arriving(), **options)]

    return asyncio.run(collect())


@pytest.mark.parametrize("stream", [blocking, awaited])
@pytest.mark.parametrize("window", [1, 7, 1000])
def test_results_come_in_order_with_errors_in_their_places(server, stream, window):
    requests = [{"x": [index]} for index in range(100)]
    requests[10], requests[20] = {"x": [[1]]}, {"x": ["text"]}
    results = stream(server.address, "double", requests, window=window)
    failed = {index: result.code.name for index, result in enumerate(results) if isinstance(result, InferloomError)}
    assert failed == {10: "INVALID_ARGUMENT", 20: "INVALID_ARGUMENT"}
    good = [index for index in range(100) if index not in failed]
    assert [results[index]["y"].item() for index in good] == [2 * index for index in good]


@pytest.mark.parametrize("stream", [blocking, awaited])
def test_an_unknown_model_is_raised_and_no_requests_give_no_results(server, stream):
    with refused("NOT_FOUND", "absent"):
        stream(server.address, "absent", [{"x": [1]}] * 3)
    assert stream(server.address, "double", []) == []


def test_requests_are_taken_only_as_needed_and_leaving_closes_the_stream(server, client):
    requests = iter([{"x": [1]}] * 100)
    results = client.infer_stream("double", requests, window=5)
    assert next(results)["y"].item() == 2
    assert len(list(requests)) == 95
    eventually(lambda: server.metric("inferloom_open_streams") == 1)
    results.close()
    eventually(lambda: server.metric("inferloom_open_streams") == 0)
