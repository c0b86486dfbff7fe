"""Keepalive, balancing, proxies, and the addresses that are listened on."""

import asyncio
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from inferloom_client import AsyncClient, Client
from inferloom_client._connection import _is_this_machine
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.server.calls import eventually, factor, first_output, floats, health, refused, request, tensor
from tests.server.relay import relay
from tests.server_process import HTTP, serve

PINGING = [
    ("grpc.keepalive_time_ms", 100),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
DOUBLE_ONE = request("double", tensor("x", floats(1)))


@pytest.fixture(scope="module")
def tolerant(served_folder):
    arguments = ["--backends", "reference", "--min-ping-interval", 0.02, "--host", "0.0.0.0", *HTTP]
    with serve(served_folder / "double.onnx", *arguments) as running:
        yield running


def test_a_call_goes_through_on_a_new_connection_when_the_old_one_falls_silent(tolerant):
    with relay(tolerant.address) as between, Client(between.address, keepalive=0.3) as client:
        assert factor(client, "double") == 2
        between.links[-1].is_silent = True
        assert factor(client, "double") == 2
        assert not between.links[-1].is_silent


def test_an_idle_async_client_drops_a_silent_connection(tolerant):
    async def run(between):
        async with AsyncClient(between.address, keepalive=0.3) as client:
            await client.list()
            (silent := between.links[-1]).is_silent = True
            await asyncio.to_thread(eventually, lambda: silent.has_ended)
            return await client.infer("double", {"x": [1]})

    with relay(tolerant.address) as between:
        assert asyncio.run(run(between))["y"] == 2


@pytest.mark.parametrize("keepalive", [0, -1, float("nan"), float("inf")])
def test_a_keepalive_that_is_no_time(keepalive):
    with refused("INVALID_ARGUMENT", "keepalive is", "or None"):
        Client(keepalive=keepalive)


@pytest.mark.slow
def test_pings_are_allowed_as_often_as_the_flag_says(tolerant, shared_server):
    """gRPC sends at most one a second, and puts up with two that come too soon."""
    with relay(tolerant.address) as between, grpc.insecure_channel(between.address, PINGING) as channel:
        InferenceServiceStub(channel).Infer(DOUBLE_ONE)
        (link,) = between.links
        eventually(lambda: link.pings > 7 or link.has_ended)
        assert not link.has_ended
    with relay(shared_server.address) as between, grpc.insecure_channel(between.address, PINGING) as channel:
        InferenceServiceStub(channel).Infer(DOUBLE_ONE)
        eventually(lambda: between.links[0].has_ended)


@pytest.mark.slow
def test_the_default_server_allows_the_default_clients_pings(shared_server):
    with relay(shared_server.address) as between, Client(between.address) as client:
        client.list()
        (link,) = between.links
        for _ in range(5):
            eventually(lambda before=link.pings: link.pings > before or link.has_ended)
        assert not link.has_ended


def test_round_robin_reaches_every_address(tolerant):
    with relay(tolerant.address) as first, relay(tolerant.address) as second:

        def reached(client, mark):
            client.infer("double", {"x": [1]}, request_id=mark)
            return sum(any(mark.encode() in link.sent for link in each.links) for each in (first, second))

        with Client(both := f"ipv4:{first.address},{second.address}") as client:
            assert {reached(client, "by default") for _ in range(10)} == {1}
        with Client(both, round_robin=True) as client:
            eventually(lambda: reached(client, "in turn") == 2)


def test_an_old_connection_is_replaced_and_its_stream_goes_on(served_folder):
    with (
        serve(served_folder / "double.onnx", "--backends", "reference", "--max-connection-age", 0.2) as server,
        relay(server.address) as between,
        grpc.insecure_channel(between.address) as channel,
    ):
        stub = InferenceServiceStub(channel)

        def has_reconnected_twice():
            assert first_output(stub.Infer(DOUBLE_ONE)) == [2]
            return len(between.links) > 2

        def requests():
            yield DOUBLE_ONE
            eventually(has_reconnected_twice)
            yield DOUBLE_ONE

        assert [first_output(each) for each in stub.InferStream(requests())] == [[2], [2]]


def test_a_proxy_gets_every_call_but_those_to_this_machine(tolerant, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as threads:
        proxy.settimeout(60)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("grpc_proxy", "no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        for host in ("127.0.0.1", "localhost", "dns:///localhost"):
            with Client(tolerant.address.replace("127.0.0.1", host)) as client:
                assert factor(client, "double") == 2
        with Client("inference.invalid:8001") as client:
            threads.submit(client.list)
            with proxy.accept()[0] as tunnel:
                assert tunnel.recv(100).startswith(b"CONNECT inference.invalid:8001 ")


def test_which_addresses_are_this_machine():
    here = ["localhost", "LocalHost.:1", "a.localhost:1", "127.8.0.1:1", "0.0.0.0:1", "[::1]:1", "[::ffff:127.0.0.1]:1"]
    here += ["dns:localhost:1", "dns://resolver.invalid/localhost:1", "ipv4:127.0.0.1:1,127.0.0.1:2", "ipv6:[::1]:1"]
    elsewhere = ["", "notlocalhost:1", "localhost.invalid:1", "192.0.2.1:1", "[2001:db8::1]:1", "dns://127.0.0.1/a:1"]
    assert [address for address in here + elsewhere if _is_this_machine(address)] == here


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_every_address_means_ipv4_and_ipv6_for_every_port(tolerant, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert health(tolerant.address.replace("127.0.0.1", host)) == "SERVING"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for url, text in {f"{tolerant.url}/v2": b"extensions", tolerant.metrics_url: b"inferloom_models_loaded"}.items():
        with direct.open(url.replace("127.0.0.1", host), timeout=60) as reply:
            assert text in reply.read()
