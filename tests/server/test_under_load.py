"""Batching, priorities, deadlines and stopping. A gate holds a model busy, so nothing here depends on speed."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from inferloom.cgroup import usable_cores
from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.server import graphs
from tests.server.calls import eventually, factor, first_output, floats, health, refused, request, tensor
from tests.server.gated import BREAK_DEVICE, EXHAUST_MEMORY, HOLD, Gate
from tests.server_process import serve

MAX_QUEUE = 8


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(served_folder, gate):
    limits = ["--max-queue", MAX_QUEUE, "--max-batch", 6, "--max-batch-ms", 1e9, "--max-queued-bytes", "1MB"]
    with serve(served_folder, *limits, **gate.launch) as running:
        yield running


def double(*values, **fields):
    return request("double", tensor("x", floats(*values)), **fields)


@pytest.fixture
def busy(server, stub, gate):
    """Keeps a model running `blocker`, and gives a function that puts a request in its queue."""

    def enqueue(message, **options):
        depth = server.metric("inferloom_queue_depth")
        future = stub.Infer.future(message, **options)
        eventually(lambda: server.metric("inferloom_queue_depth") == depth + 1)
        return future

    @contextmanager
    def busy(blocker=None):
        with gate.closed():
            running = stub.Infer.future(blocker or double(HOLD))
            eventually(gate.batches)
            yield enqueue
        running.result()

    return busy


def test_what_waits_becomes_the_next_batches_whatever_its_shapes(server, gate, busy):
    with busy() as enqueue:
        futures = [enqueue(double(*[size] * size)) for size in range(1, 9)]
    assert [first_output(future.result()) for future in futures] == [[2 * size] * size for size in range(1, 9)]
    assert gate.batches() == [[HOLD], [1, 2, 3, 4, 5, 6], [7, 8]]
    assert server.metric("inferloom_queue_depth") == server.metric("inferloom_queued_bytes") == 0


@pytest.mark.skipif(usable_cores() < 2, reason="one core has one batch in flight")
def test_a_model_answers_while_another_of_its_batches_is_in_flight(served_folder, tmp_path):
    gate = Gate(tmp_path)
    gate.launch["env"]["MOST_BATCHES"] = 2
    with serve(served_folder, **gate.launch) as server, grpc.insecure_channel(server.address) as channel:
        stub = InferenceServiceStub(channel)
        with gate.holding(lambda: stub.Infer(double(HOLD))) as (held,):
            assert first_output(stub.Infer(double(4))) == [8]
            assert not held.done()
        assert first_output(held.result()) == [2 * HOLD]


def test_a_network_that_mixes_rows_answers_as_it_does_alone(stub, upload, gate, busy):
    name = upload(graphs.parse("g (float[n, 3] x) => (float[n, 3] y) { y = Softmax<axis = 0>(x) }"))
    random = np.random.default_rng(0)
    messages = [request(name, tensor("x", random.random((rows, 3), np.float32))) for rows in (2, 5, 2)]
    solo = [stub.Infer(message).outputs[0].data for message in messages]
    with busy(request(name, tensor("x", [floats(HOLD, 0, 0)]))) as enqueue:
        futures = list(map(enqueue, messages))
    assert [future.result().outputs[0].data for future in futures] == solo
    assert list(map(len, gate.batches())) == [1, 3]


def test_batched_requests_each_get_the_outputs_they_asked_for(stub, gate, busy):
    wanted = [["negated"], ["positive"], ["product"], ["negated", "positive"]]
    messages = [
        request("dense", tensor("x", [floats(index, 1, 2, 3)]), outputs=names) for index, names in enumerate(wanted)
    ]
    solo = [stub.Infer(message).outputs for message in messages]
    with busy(request("dense", tensor("x", [floats(HOLD, 0, 0, 0)]))) as enqueue:
        futures = list(map(enqueue, messages))
    assert [future.result().outputs for future in futures] == solo
    assert [[each.tensor_descriptor.tensor_name for each in outputs] for outputs in solo] == wanted
    assert gate.batches() == [[HOLD], [0, 1, 2, 3]]


def test_one_bad_request_among_good_ones_fails_alone(gate, busy):
    with busy(request("table", tensor("ids", [HOLD]))) as enqueue:
        before, bad, after = (enqueue(request("table", tensor("ids", [token]))) for token in (1, 99, 2))
    with refused("INVALID_ARGUMENT", "embed"):
        bad.result()
    assert first_output(before.result()) == first_output(after.result()) == [1, 1]
    assert gate.batches() == [[HOLD], [1, 99, 2]]


def test_running_out_of_memory_in_a_batch_fails_one_request(busy):
    with busy() as enqueue:
        good, greedy = enqueue(double(1)), enqueue(double(EXHAUST_MEMORY))
    with refused("RESOURCE_EXHAUSTED", "out of memory"):
        greedy.result()
    assert first_output(good.result()) == [2]


def test_a_higher_priority_runs_first(gate, busy):
    with busy() as enqueue:
        futures = [enqueue(double(value, priority=priority)) for value, priority in [(1, -1), (2, 0), (3, 7), (4, 0)]]
    assert [first_output(future.result()) for future in futures] == [[2], [4], [6], [8]]
    assert gate.batches() == [[HOLD], [3, 2, 4, 1]]


def test_the_client_does_not_retry_a_full_queue(server, client, busy):
    with busy() as enqueue:
        futures = [enqueue(double(1)) for _ in range(MAX_QUEUE)]
        before = server.metric("inferloom_requests_total", outcome="unavailable")
        with refused("UNAVAILABLE", "double: the queue is full"):
            factor(client, "double")
        assert server.metric("inferloom_requests_total", outcome="unavailable") == before + 1
    assert [first_output(future.result()) for future in futures] == [[2]] * MAX_QUEUE


def test_a_fast_stream_is_slowed_down_and_not_refused(stub):
    messages = [double(1)] * 100 + [double(*[1] * 100_000)] * 10
    assert [reply.error.message for reply in stub.InferStream(iter(messages))] == [""] * 110


def test_a_slow_load_holds_up_neither_other_models_nor_health(server, client, upload, gate):
    with ThreadPoolExecutor() as threads, gate.closed():
        loading = threads.submit(upload, graphs.scale(3), "slow")
        eventually(gate.batches)
        assert (factor(client, "double"), health(server.address)) == (2, "SERVING")
        with refused("NOT_FOUND"):
            factor(client, "slow")
    assert factor(client, loading.result()) == 3


def test_a_model_is_warmed_up_before_it_is_served(server, upload, gate):
    with gate.closed():
        name = upload(graphs.table(3))
    assert gate.batches() == [[1]]
    assert server.metric("inferloom_batch_size_count", model=name) == 0


def test_requests_accepted_before_a_reload_with_other_tensors_get_the_old_answer(client, upload, busy):
    name = upload(graphs.scale(3))
    with busy(request(name, tensor("x", floats(HOLD)))) as enqueue:
        accepted = enqueue(request(name, tensor("x", floats(1))))
        upload(graphs.table(1, 2))
        assert client.infer(name, {"ids": [0]})["y"].tolist() == [[1, 1]]
    assert first_output(accepted.result()) == [3]


def test_a_reload_with_the_same_tensors_takes_over_the_queue_and_its_bound(stub, upload, busy):
    name = upload(graphs.scale(3))
    one = request(name, tensor("x", floats(1)))
    with busy(request(name, tensor("x", floats(HOLD)))) as enqueue:
        waiting = [enqueue(one) for _ in range(MAX_QUEUE - 1)]
        upload(graphs.scale(4))
        waiting.append(enqueue(one))
        with refused("UNAVAILABLE", "the queue is full"):
            stub.Infer(one)
    assert [first_output(each.result()) for each in waiting] == [[4]] * MAX_QUEUE


def test_an_inner_tensor_comes_from_the_model_that_accepted_the_request(stub, upload, busy):
    def shifted(factor):
        return graphs.parse("g (float[n] x) => (float[n] y) { t = Mul(x, k) y = Neg(t) }", k=np.float32([factor]))

    name = upload(shifted(3))
    inner = request(name, tensor("x", floats(1)), outputs=["t"])
    with busy(request(name, tensor("x", floats(HOLD)))) as enqueue:
        before = enqueue(inner)
        upload(shifted(4))
        after = enqueue(inner)
    assert [first_output(each.result()) for each in (before, after)] == [[3], [4]]


def test_an_inner_tensor_that_a_reload_removes_is_still_answered(upload, gate, stub):
    def through(inner):
        return graphs.parse(f"g (float[n] x) => (float[n] y) {{ {inner} = Neg(x) y = Relu({inner}) }}")

    name = upload(through("t"))
    with gate.closed():
        running = stub.Infer.future(request(name, tensor("x", floats(HOLD)), outputs=["t"]))
        eventually(gate.batches)
        upload(through("renamed"))
    assert first_output(running.result()) == [-HOLD]


def test_a_fatal_device_error_fails_health_and_sigterm_drains(served_folder, tmp_path):
    gate = Gate(tmp_path)
    arguments = [served_folder / "double.onnx", "--drain-timeout", 1000]
    with serve(*arguments, **gate.launch) as server, grpc.insecure_channel(server.address) as channel:
        with refused("INTERNAL", "fell off the bus"):
            InferenceServiceStub(channel).Infer(double(BREAK_DEVICE))
        eventually(lambda: health(server.address) == "NOT_SERVING")
        assert server.process.wait(60) == 1

    with serve(*arguments, **gate.launch) as server, grpc.insecure_channel(server.address) as channel:
        stub, requests = InferenceServiceStub(channel), queue.SimpleQueue()
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        with gate.closed():
            running = stub.Infer.future(double(HOLD))
            eventually(gate.batches)
            waiting, stream = stub.Infer.future(double(1)), stub.InferStream(iter(requests.get, None))
            requests.put(double(2))
            eventually(lambda: server.metric("inferloom_queue_depth") == 2)
            server.process.terminate()
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert server.process.poll() is None
        assert [first_output(reply) for reply in (running.result(), waiting.result(), next(stream))] == [[-2], [2], [4]]
        with refused("UNAVAILABLE", "stopping"):
            next(stream)
        requests.put(None)
        assert server.process.wait(120) == 0
