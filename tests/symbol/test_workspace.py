"""What only a server's workspace has: served models, handles, limits and access."""

import gc
import queue
import time

import grpc
import numpy as np
import pytest

import inferloom.symbol
from inferloom_client import Client, InferloomError
from inferloom_client.v1 import graph_pb2 as messages
from inferloom_client.v1.graph_pb2_grpc import GraphServiceStub
from tests.server_process import serve
from tests.symbol.running import noise, refused


@pytest.fixture
def workspace(remote):
    with remote.workspace() as workspace:
        yield workspace


@pytest.fixture
def open_stream(workshop):
    """Opens a stream through the generated stub alone, as another language would. Gives a function that calls on it."""
    with grpc.insecure_channel(workshop.address) as channel:
        queues = []

        def open_stream():
            queues.append(requests := queue.SimpleQueue())
            replies = GraphServiceStub(channel).Workspace(iter(requests.get, None))
            return lambda **fields: (requests.put(messages.WorkspaceRequest(**fields)), next(replies))[1]

        yield open_stream
        for requests in queues:
            requests.put(None)


def test_a_served_model_is_extended_and_outlasts_its_source_and_the_workspace(remote):
    w, x = noise(4, 3), noise(2, 4)
    with remote.workspace() as sym:
        y = sym.variable("x", ("n", 4), "float32") @ sym.variable("w")
        assert sym.serve("base", y, weights={"w": w}, output_names=["y"]).outputs[0].user_shape == (-1, 3)
    with remote.workspace() as sym:
        base = sym.from_model("base")
        remote.unload("base")
        with refused("no model is named 'base'", "NOT_FOUND"):
            sym.from_model("base")
        (dx,) = sym.gradient(base * base, base.internals()["x"])
        with refused("name"):
            sym.serve("", dx)
        sym.serve("slope", dx, version=3)
    np.testing.assert_allclose(remote.infer("slope", {"x": x}, version=3)["x_grad"], 2 * x @ w @ w.T, atol=1e-5)
    with refused("the workspace is gone", "FAILED_PRECONDITION"):
        len(dx)


def test_handles_belong_to_their_stream_and_errors_leave_it_usable(open_stream):
    first, second = open_stream(), open_stream()
    x = first(create_variable={"name": "x", "attrs": {"shape": '["n", 2]'}}).symbol
    cast = first(create_atomic={"op": "Cast", "attrs": {"to": "int32"}}).symbol
    assert first(compose={"symbol": cast, "name": "whole", "arguments": [x]}).WhichOneof("result") is None
    for reply in (
        second(count_outputs={"symbol": x}),
        first(get_graph_symbol={"graph": {"id": x.id}}),
        first(compose={"symbol": cast, "arguments": [x], "keys": ["x", "y"]}),
        first(create_constant={"value": {"data": b"1"}}),
        first(create_constant={}),
        first(from_onnx={"model": b"not a model"}),
        first(),
        first(release=[x.id, 999], count_outputs={"symbol": x}),
    ):
        assert reply.error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0] and reply.error.message
    assert first(list_input_names={"symbol": cast}).names.items == ["x"]


def test_symbols_of_two_places_do_not_mix(remote, workspace):
    with remote.workspace() as other:
        for stranger in (other.variable("y"), inferloom.symbol.variable("y")):
            with refused("belongs to the process or the workspace that made it"):
                workspace.variable("x") + stranger


def test_handles_are_limited_and_go_with_their_last_reference(workspace):
    wide = workspace.op.Sum(*(workspace.variable(f"v{number}") for number in range(100)))
    held = [wide.list_input_variables() for _ in range(19)]
    with refused("2,000 handles", "RESOURCE_EXHAUSTED"):
        wide.list_input_variables()
    held.pop()
    assert len(wide.list_input_variables()) == 100


def test_nodes_and_outputs_are_limited_and_come_back(workspace):
    y = workspace.variable("x")
    with refused("5,000 nodes", "RESOURCE_EXHAUSTED"):
        for _ in range(14):
            y = y + y.copy()
    assert len(y.internals()) == 4095
    y = workspace.variable("x")
    with refused("as many outputs", "RESOURCE_EXHAUSTED"):
        for _ in range(14):
            y = workspace.group([y, y])
    y = workspace.variable("x")
    gc.collect()  # the errors' tracebacks hold symbols
    for _ in range(11):
        y = y + y.copy()


def test_a_workspace_needs_the_manage_scope_counts_as_a_stream_and_does_not_hold_up_a_stop():
    tokens = {"INFERLOOM_TOKEN": "ordinary", "INFERLOOM_ADMIN_TOKEN": "special"}
    with serve("--max-streams", 1, "--drain-timeout", 250, env=tokens) as server:
        with Client(server.address, "ordinary") as client, refused("needs the admin token", "PERMISSION_DENIED"):
            client.workspace().variable("x")
        with Client(server.address, "special") as client:
            with client.workspace() as first:
                first.variable("x")
                with refused("--max-streams", "UNAVAILABLE"):
                    client.workspace().variable("x")
            x = None
            while x is None:  # until the server has seen the first one go
                try:
                    x = client.workspace().variable("x")
                except InferloomError:
                    time.sleep(0.01)
            server.process.terminate()
            assert server.process.wait(200) == 0
            with refused("stopping|unavailable", "UNAVAILABLE"):
                len(x)
            with refused("the workspace is gone", "FAILED_PRECONDITION"):
                len(x)
