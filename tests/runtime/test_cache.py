"""The kernel cache saves time, and nothing that happens to it changes an answer."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

import inferloom
from inferloom.backends import cache
from inferloom.backends.cpu import codegen, compile_queue, compiler
from inferloom.backends.cpu.runner import runner_source
from inferloom.backends.cpu.target import host
from inferloom.runtime import Engine, Options, cache_counts, plans
from inferloom.serving.text import heads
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
    entry.unlink()
    entry.write_bytes(damaged)
    assert_same_bits(answer(Engine(file, options)), expected)
    Engine(file, options)
    assert len(builds) == 2


def test_what_is_stored_is_mapped_from_the_first_load_on(tmp_path):
    engine = Engine(heavy_model(tmp_path / "m.onnx"), Options(("cpu",), cache_dir=tmp_path))
    assert {file_of(array) for array in engine.plans.main.weights if array.nbytes > 2**16} == {
        str(file) for folder in ("plans", "weights") for file in (tmp_path / folder).iterdir()
    }


def heavy_model(path, seed=0, last=1.0, external=False):
    """Its weights are enough to be kept. `last` is one element in the middle of the second matrix."""
    random = np.random.default_rng([seed, *map(ord, path.parent.name)])
    shapes = {"table": (600, 256), "w": (256, 512), "v": (512, 256)}
    weights = {name: random.normal(0, 0.05, shape).astype("f") for name, shape in shapes.items()}
    weights["v"][250, 7] = last
    chain = "; ".join(f"h{number + 1} = Tanh(h{number})" for number in range(16))
    body = f"e = Gather(table, ids); h0 = MatMul(e, w); {chain}; y = MatMul(h16, v)"
    path.with_suffix(".data").unlink(missing_ok=True)
    model = build(body, {"ids": "int64[n]"}, weights)
    onnx.save(model, path, save_as_external_data=external, location=path.with_suffix(".data").name)
    return path


IDS = {"ids": np.arange(20)}


def file_of(array):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return " ".join(line.split()[5:])


@pytest.mark.parametrize("external", [False, True])
def test_one_changed_weight_is_noticed_whatever_the_times_say(tmp_path, builds, external):
    options, file = Options(("cpu",), cache_dir=tmp_path), tmp_path / "m.onnx"
    engines = []
    for last in (1.0, 2.0, 1.0, 2.0):
        for each in tmp_path.glob("m.*") if heavy_model(file, last=last, external=external) else ():
            os.utime(each, (0, 0))
        engines.append(Engine(file, options))
        assert_close(answer(engines[-1], IDS), inferloom.load(onnx.load(file), backends=["reference"]).run(IDS))
    assert len(builds) == 2 + 4
    assert len(list((tmp_path / "weights").iterdir())) == 2


@pytest.mark.parametrize("folder", ["weights", "plans"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:300] + b"\x7f" * 4 + data[304:], lambda data: data[:-100], lambda data: b""]
)
def test_a_damaged_copy_is_not_served(tmp_path, folder, damage):
    options, file = Options(("cpu",), cache_dir=tmp_path), heavy_model(tmp_path / "m.onnx")
    expected = answer(Engine(file, options), IDS)
    (entry,) = (tmp_path / folder).iterdir()
    whole = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(damage(whole))
    assert_same_bits(answer(Engine(file, options), IDS), expected)
    assert entry.read_bytes()[:10_000] == whole[:10_000]


def test_a_changed_copy_of_a_model_shares_the_weights_that_it_kept(tmp_path):
    options = Options(("cpu",), cache_dir=tmp_path)
    first = Engine(heavy_model(tmp_path / "a.onnx"), options)
    for _ in ("cold", "warm"):
        second = Engine(file := heavy_model(tmp_path / "b.onnx", last=5.0), options)
        ours, theirs = ({x.ctypes.data: x.nbytes for x in each.plans.main.weights} for each in (second, first))
        (own,) = (size for address, size in ours.items() if address not in theirs and size > 2**16)
        # Pairing packs a few more rows.
        assert 512 <= own / (256 * 4) <= 528
        assert_close(answer(second, IDS), reference(file).run(IDS))


@pytest.mark.parametrize(
    "middle",
    [
        "u = Unique(h16); y = Det(square); z = StringNormalizer(text)",
        """y = Loop(count, yes, h16) <body = b (int64 i, bool c, float[] a) => (bool d, float[] z) {
            d = Identity(c)  z = Concat<axis=0>(a, h0)
        }>""",
    ],
    ids=["reference", "loop"],
)
def test_plans_with_steps_in_python_are_stored(tmp_path, builds, middle):
    chain = "; ".join(f"h{number + 1} = Tanh(h{number})" for number in range(16))
    inputs = {"h0": "float[n]", "square": "float[3,3]", "count": "int64", "text": "string[2]"}
    onnx.save(build(f"{chain}; {middle}", inputs, {"yes": np.array(True)}), file := tmp_path / "m.onnx")
    feeds = {"h0": np.array([1, 2, 1], "f"), "square": np.diag([1, 2, 3]).astype("f"), "count": np.array(3)}
    feeds["text"] = np.array(["a", "b"], object)
    options = Options(("cpu", "reference"), cache_dir=tmp_path)
    built = Engine(file, options)
    count, stored = len(builds), Engine(file, options)
    assert len(builds) == count
    assert not all(each.stage.is_exact for each in stored.plans.main._schedule)
    assert_same_bits(answer(stored, feeds), answer(built, feeds))
    assert_close(answer(stored, feeds), reference(file).run(feeds))


def test_a_derived_plan_is_stored_by_its_change_and_without_the_weights(tmp_path, builds):
    options, file = Options(("cpu",), cache_dir=tmp_path), heavy_model(tmp_path / "m.onnx")
    for _ in ("cold", "warm"):
        engine = Engine(file, options)
        alone = engine.memory_bytes
        for bias in (1.0, 2.0):
            dense = partial(heads.Head.dense, weight=np.eye(2, 256), bias=np.full(2, bias), activation="Identity")
            derived = engine.derive(partial(heads.attach, output="y", stages=[dense]), lambda *_: None)
            (found,) = answer(derived, IDS).values()
            np.testing.assert_allclose(found, answer(engine, IDS)["y"][:, :2] + bias, rtol=1e-6)
        assert len(builds) == 3
        assert engine.memory_bytes - alone < 2**17, "what the plans share is counted once"
    assert sorted(entry.stat().st_size > 2**17 for entry in (tmp_path / "plans").iterdir()) == [False, False, True]


def in_new_process(prelude, file, cache_dir):
    program = f"""{prelude}
import sys, inferloom
try:
    print(inferloom.load(sys.argv[1], backends="cpu", cache_dir=sys.argv[2]).run({{"ids": [3]}})["y"][0, 0])
except inferloom.Error as error:
    print(error)
"""
    return subprocess.run([sys.executable, "-c", program, file, cache_dir], capture_output=True, text=True)


@pytest.mark.slow
def test_a_full_disk_is_no_obstacle(tmp_path):
    prelude = """
import errno, io, os, tempfile
class Full(io.FileIO):
    def write(self, data):
        if self.tell() + len(data) > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)
tempfile.NamedTemporaryFile = lambda dir, delete: io.BufferedRandom(Full(tempfile.mktemp(dir=dir), "w+"))
os.pwritev = lambda file, parts, offset: Full(file, "w", closefd=False).write(bytes(2000))
"""
    result = in_new_process(prelude, file := heavy_model(tmp_path / "m.onnx"), tmp_path / "cache")
    assert float(result.stdout) == pytest.approx(reference(file).run({"ids": [3]})["y"][0, 0], rel=1e-4)
    assert not [each for each in (tmp_path / "cache").rglob("*") if each.is_file()]


@pytest.mark.slow
def test_a_process_that_may_not_run_new_code_says_so(tmp_path):
    prelude = "import ctypes; assert not ctypes.CDLL(None).prctl(65, 1, 0, 0, 0), 'no PR_SET_MDWE'"
    result = in_new_process(prelude, heavy_model(tmp_path / "m.onnx"), tmp_path)
    if "no PR_SET_MDWE" in result.stderr:
        pytest.skip("this kernel cannot deny executable memory")
    assert "MemoryDenyWriteExecute=no" in result.stdout


@pytest.mark.parametrize("script", [codegen.__file__, os.devnull], ids=["working", "dying"])
def test_other_processes_compile_the_same_code_or_are_done_without(monkeypatch, script):
    source, queue = runner_source(host()), compile_queue.CompileQueue(2)
    expected, own = compiler.compile_object(source, host()), []
    monkeypatch.setattr(compile_queue, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(codegen, "__file__", script)
    monkeypatch.setattr(codegen, "generate", lambda *given: own.append(None) or expected)
    compilations = [compile_queue.Compilation(source, compiler._processor(host())) for _ in range(2)]
    for each in compilations:
        queue.submit(each)
    while queue._waiting and queue._processes:
        time.sleep(0.01)
    while queue.finish(compilations):
        pass
    assert [each.code for each in compilations] == [expected] * 2
    assert len(own) == (2 if script == os.devnull else 0)
