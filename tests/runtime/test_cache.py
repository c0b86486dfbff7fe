"""The kernel cache saves time, and nothing that happens to it changes an answer."""

import signal
import subprocess
import sys

import pytest

import inferloom
from inferloom.backends import cache
from inferloom.runtime import cache_counts
from tests.runtime.harness import build

MODEL = build("[secret_layer] a = Neg(secret_input); y = Softmax(a)", {"secret_input": "float[secret_size]"})


def compiles(folder):
    """How many kernels a load compiled."""
    before = cache_counts()[1]
    network = inferloom.load(MODEL, backends=["cpu"], cache_dir=folder)
    assert network.run({"secret_input": [3, 3]})["y"].tolist() == [0.5, 0.5]
    return cache_counts()[1] - before


@pytest.fixture
def entries(tmp_path):
    inferloom.load(MODEL)
    assert compiles(tmp_path) == 2
    return sorted((tmp_path / "kernels").iterdir())


def test_a_second_load_compiles_nothing(tmp_path, entries):
    assert compiles(tmp_path) == 0


def test_no_name_from_the_model_reaches_the_code(entries):
    assert not any(b"secret" in entry.read_bytes() for entry in entries)


@pytest.mark.parametrize("damage", [lambda own, other: own[:-9], lambda own, other: b"", lambda own, other: other])
def test_a_damaged_or_foreign_entry_is_rebuilt(tmp_path, entries, damage):
    entries[0].write_bytes(damage(*(entry.read_bytes() for entry in entries)))
    assert (compiles(tmp_path), compiles(tmp_path)) == (1, 0)


def test_a_folder_that_cannot_be_written_is_no_obstacle(tmp_path, entries):
    assert compiles(entries[0] / "below a file") == 2


def test_the_cache_keeps_to_its_bound(tmp_path, entries, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", most := sum(entry.stat().st_size for entry in entries))
    inferloom.load(build("y = Relu(x)", {"x": "float[n]"}), cache_dir=tmp_path)
    kept = set((tmp_path / "kernels").iterdir())
    assert kept - set(entries)
    assert sum(entry.stat().st_size for entry in kept) <= most


def test_a_process_killed_while_it_writes_leaves_nothing_that_is_used(tmp_path):
    program = """
import os, sys, inferloom
def die(partial, mode):
    os.truncate(partial, 100)
    os.kill(os.getpid(), 9)
os.chmod = die
inferloom.load(sys.stdin.buffer.read(), cache_dir=sys.argv[1])
"""
    killed = subprocess.run([sys.executable, "-c", program, tmp_path], input=MODEL.SerializeToString())
    assert killed.returncode == -signal.SIGKILL
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert compiles(tmp_path) >= 2
    assert compiles(tmp_path) == 0
