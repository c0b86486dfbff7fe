"""Large tensors go through shared memory unasked, and nothing that happens to a region harms either side."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from inferloom.serving.request import THREADED_SHARED_BYTES
from inferloom_client import Client, shared_memory
from inferloom_client._regions import Region
from inferloom_client.shared_memory import read_range
from inferloom_client.v1.tensor_pb2 import SharedRange
from tests.server.calls import eventually, factor, floats, refused, request, tensor
from tests.server_process import serve

ADMIN = "a-token-for-admin"
AS_ADMIN = [("authorization", f"Bearer {ADMIN}")]
LARGE = np.random.default_rng(0).random(100_000, np.float32)


@pytest.fixture(scope="module")
def server(served_folder):
    with serve(served_folder, "--allow-shared-memory", env={"INFERLOOM_ADMIN_TOKEN": ADMIN}) as running:
        yield running
        running.require_clean_log()


@pytest.fixture(autouse=True)
def nothing_is_held_afterwards():
    yield
    eventually(lambda: not held_regions())


@pytest.fixture
def client(server):
    with Client(server.address, ADMIN) as client:
        yield client


@pytest.fixture
def region():
    region = Region()
    yield region
    region.remove()


def shared_while(server, client, x=LARGE):
    """The bytes that a correct answer took through shared memory."""
    before = server.metric("inferloom_shared_memory_bytes_total")
    np.testing.assert_array_equal(client.infer("double", {"x": x})["y"], 2 * x)
    return server.metric("inferloom_shared_memory_bytes_total") - before


def held_regions():
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # Closed since the listing.
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [link for link in links if link.startswith(f"{shared_memory.FOLDER.resolve()}/inferloom-")]


def from_region(key, offset=0, size=8):
    x = tensor("x", floats(0, 0), data=b"")
    x.shared.CopyFrom(SharedRange(offset=offset, size_in_bytes=size))
    return request("double", x, shared_region=key)


def test_large_tensors_use_it_both_ways_and_closing_removes_it(server, client):
    assert shared_while(server, client) == 2 * LARGE.nbytes
    assert shared_while(server, client, LARGE[:100]) == 0
    (path,) = held_regions()
    client.close()
    assert not os.path.exists(path)


def test_results_are_the_callers_own_on_a_stream_too(client):
    results = list(client.infer_stream("double", ({"x": LARGE + index} for index in range(40))))
    for index, result in enumerate(results):
        np.testing.assert_array_equal(result["y"], 2 * (LARGE + index))
        assert result["y"].flags.writeable


def test_a_tensor_too_large_for_the_event_loop_uses_it_too(server, client):
    x, before = np.resize(LARGE, THREADED_SHARED_BYTES // 4 + 1), server.metric("inferloom_shared_memory_bytes_total")
    assert np.array_equal(client.infer("double", {"x": x})["y"], 2 * x)
    assert server.metric("inferloom_shared_memory_bytes_total") - before == 2 * x.nbytes


def test_it_needs_the_manage_scope(server, stub, region):
    with Client(server.address) as ordinary:
        assert shared_while(server, ordinary) == 0
    with refused("FAILED_PRECONDITION", "--allow-shared-memory"):
        stub.Infer(from_region(region.key))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10)], ids=["vanishes", "shrinks"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_the_client_answers_when_its_region_is_damaged_in_flight(server, client, monkeypatch, damage, moment):
    start, damaged = client._connection.start, []

    def damaging_start(method, *arguments):
        reply = start(method, *arguments) if moment == "after" else None
        for path in held_regions():
            damage(path)
            damaged.append(path)
        return reply or start(method, *arguments)

    monkeypatch.setattr(client._connection, "start", damaging_start)
    shared_while(server, client)
    assert len(damaged) == 1


@pytest.mark.parametrize(
    ("offset", "size", "code", "phrase"),
    [
        (4, 8, "FAILED_PRECONDITION", "ends before byte 12"),
        (2**64 - 1, 8, "FAILED_PRECONDITION", "ends before"),
        (0, 4, "INVALID_ARGUMENT", "takes 8 bytes, but 4 came"),
        (0, 2**40, "RESOURCE_EXHAUSTED", "--max-message-bytes"),
    ],
)
def test_a_range_that_does_not_fit(client, stub, region, offset, size, code, phrase):
    os.write(region.descriptor, floats(1, 2).tobytes())
    assert stub.Infer(from_region(region.key), metadata=AS_ADMIN).outputs[0].data == floats(2, 4).tobytes()
    with refused(code, phrase):
        stub.Infer(from_region(region.key, offset, size), metadata=AS_ADMIN)
    assert factor(client, "double") == 2


def test_a_region_is_only_ever_a_plain_file_with_a_random_name(stub, region, tmp_path):
    with refused("INVALID_ARGUMENT", "16 bytes"):
        stub.Infer(from_region(b"../file"), metadata=AS_ADMIN)
    path = shared_memory.region_path(region.key)
    (tmp_path / "other").write_bytes(bytes(8))
    for replace in (lambda: path.symlink_to(tmp_path / "other"), lambda: os.mkfifo(path)):
        path.unlink()
        replace()
        with refused("FAILED_PRECONDITION", "cannot read the shared region"):
            stub.Infer(from_region(region.key), metadata=AS_ADMIN)


def test_a_killed_clients_region_is_swept_and_a_live_ones_is_not(server, client, region):
    left = shared_memory.region_path(os.urandom(16))
    left.touch()
    shared_while(server, client)
    assert (left.exists(), shared_memory.region_path(region.key).exists()) == (False, True)


def test_a_large_range_is_read_whole_in_two_halves(tmp_path):
    (file := tmp_path / "region").write_bytes(content := np.random.default_rng(0).bytes(2**23))
    with file.open("rb") as region:
        assert read_range(region.fileno(), 3, 2**22 + 5) == content[3 : 2**22 + 8]


@pytest.mark.parametrize("size_before", [0, 2**22, 2**24])
def test_a_large_range_is_written_whole_whatever_the_file_held(region, size_before):
    os.write(region.descriptor, b"\1" * size_before)
    shared_memory.write_range(region.descriptor, 3, content := np.random.default_rng(0).bytes(2**22 + 5))
    expected = bytearray((b"\1" * size_before).ljust(3, b"\0"))
    expected[3 : 2**22 + 8] = content
    assert os.pread(region.descriptor, 2**25, 0) == expected


def shrink_before_copying(region, monkeypatch, size):
    """From 8 MiB, once both halves have been mapped."""
    os.ftruncate(region.descriptor, 8 << 20)
    call, mapped = shared_memory._system_call, threading.Barrier(2, lambda: os.ftruncate(region.descriptor, size), 60)
    monkeypatch.setattr(shared_memory, "_system_call", lambda name: (mapped.wait(), call(name))[1])


def test_a_region_that_shrinks_under_a_mapping_is_still_written(region, monkeypatch):
    content = np.random.default_rng(0).bytes(8 << 20)
    shrink_before_copying(region, monkeypatch, 6 << 20)
    shared_memory.write_range(region.descriptor, 0, content)
    assert os.pread(region.descriptor, 2**24, 0) == content


@pytest.mark.parametrize("size_between", [0, (6 << 20) + 5, (8 << 20) - 5, 8 << 20])
def test_a_region_that_has_shrunk_since_the_last_write_is_written_whole(region, size_between):
    os.ftruncate(region.descriptor, 8 << 20)
    shared_memory.write_range(region.descriptor, 0, bytes(8 << 20))
    os.ftruncate(region.descriptor, size_between)
    shared_memory.write_range(region.descriptor, 0, content := np.random.default_rng(0).bytes(8 << 20))
    assert os.pread(region.descriptor, 2**24, 0) == content


@pytest.mark.parametrize("size_after", [0, 6 << 20, (8 << 20) - 5])
def test_a_region_that_shrinks_while_it_is_read_is_too_short(region, monkeypatch, size_after):
    shrink_before_copying(region, monkeypatch, size_after)
    with pytest.raises(OSError, match="ends before byte 8388608"):
        read_range(region.descriptor, 0, 8 << 20)


def test_ranges_are_copied_where_the_system_forbids_going_through_a_mapping(region, monkeypatch):
    monkeypatch.setattr(shared_memory, "_system_call", lambda name: lambda *arguments: -1)
    os.ftruncate(region.descriptor, 8 << 20)
    shared_memory.write_range(region.descriptor, 3, content := np.random.default_rng(0).bytes(2**22 + 5))
    assert read_range(region.descriptor, 3, len(content)) == content


def test_few_mappings_are_kept_and_none_for_long(region):
    os.ftruncate(region.descriptor, 8 << 20)
    before = len(held_regions())
    for number in range(2 * shared_memory._MOST_MAPPINGS):
        shared_memory.write_range(region.descriptor, 0, bytes((2 << 20) + number))
    assert len(held_regions()) <= before + shared_memory._MOST_MAPPINGS
    region.remove()
    eventually(lambda: not held_regions())


def test_a_thread_that_outlives_the_main_one_can_still_use_it(server):
    script = """if True:
        import sys, threading, numpy, inferloom_client
        def later(client):
            threading.main_thread().join()
            print(client.infer("double", {"x": numpy.ones(2**20, "f")})["y"].sum())
        threading.Thread(target=later, args=[inferloom_client.Client(*sys.argv[1:])]).start()
    """
    before = server.metric("inferloom_shared_memory_bytes_total")
    assert float(subprocess.check_output([sys.executable, "-c", script, server.address, ADMIN], timeout=120)) == 2**21
    assert server.metric("inferloom_shared_memory_bytes_total") - before == 2**23
