"""The kernel cache saves time, and nothing that happens to it changes an answer."""

import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import inferloom
from inferloom.backends import cache
from inferloom.runtime import Engine, Options, cache_counts, plans
from tests.runtime.harness import assert_close, assert_same_bits, build, reference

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


def stored_model(path, factor=1.0):
    """Packed, transposed, reversed, folded and gathered weights, a guard and a check."""
    chain = "; ".join(f"h{number + 1} = Tanh(h{number})" for number in range(16))
    body = f"""[embed] e = Gather(table, ids); t = Transpose(w); [dense] p = MatMul(e, t); n = Neg(b)
        r = Slice(n, last, first, axis, last); h0 = Add(p, r); {chain}; y = Add(h16, x)"""
    random = np.random.default_rng(0)
    weights = {
        "table": "float[30,100]",
        "w": (random.normal(0, 0.1, (200, 100)) * factor).astype("f"),
        "b": "float[200]",
    }
    bounds = {"last": [-1], "first": [-999], "axis": [0]}
    onnx.save(build(body, {"ids": "int64[n]", "x": "float[m,1]"}, weights | bounds), path)
    return path


FEEDS = {"ids": np.arange(20), "x": np.ones((1, 1), "f")}


def answer(engine, feeds=FEEDS, outputs=None):
    engine.run([request := engine.request(feeds, outputs)])
    return request.error or request.results


@pytest.fixture
def builds(monkeypatch):
    """One entry for each plan that is built."""
    built, plan = [], plans.Plan
    monkeypatch.setattr(plans, "Plan", lambda *given: built.append(None) or plan(*given))
    return built


def test_a_stored_plan_is_the_same_network(tmp_path, builds):
    options, file = Options(("cpu", "reference"), cache_dir=tmp_path), stored_model(tmp_path / "m.onnx")
    built, stored = Engine(file, options), Engine(file, options)
    assert len(builds) == 1
    assert (stored.steps, stored.describe(), stored.memory_bytes) == (built.steps, built.describe(), built.memory_bytes)
    assert_same_bits(answer(stored), answer(built))
    assert_close(answer(stored), reference(file).run(FEEDS))
    assert "'embed' (Gather): index 30" in str(answer(stored, FEEDS | {"ids": np.array([30])}))
    assert "do not broadcast" in str(answer(stored, FEEDS | {"x": np.ones((3, 1), "f")}))
    before = stored.memory_bytes
    assert_same_bits(answer(stored, outputs=["p"]), answer(built, outputs=["p"]))
    assert stored.memory_bytes - before < 200 * 100


def test_a_stored_plan_serves_no_other_weights_or_options(tmp_path, builds):
    options, file = Options(("cpu",), cache_dir=tmp_path), stored_model(tmp_path / "m.onnx")
    Engine(file, options)
    changed = Engine(stored_model(file, 2.0), options)
    Engine(file, replace(options, disabled_rules=("recognise_gelu",)))
    assert len(builds) == 3
    assert_close(answer(changed), reference(file).run(FEEDS))


@pytest.mark.parametrize("place", [2, 5000, -5])
def test_a_damaged_plan_is_built_again(tmp_path, builds, place):
    options, file = Options(("cpu",), cache_dir=tmp_path), stored_model(tmp_path / "m.onnx")
    expected = answer(Engine(file, options))
    (entry,) = (tmp_path / "plans").iterdir()
    damaged = bytearray(entry.read_bytes())
    damaged[place] ^= 0x40
    entry.write_bytes(damaged)
    assert_same_bits(answer(Engine(file, options)), expected)
    Engine(file, options)
    assert len(builds) == 2
