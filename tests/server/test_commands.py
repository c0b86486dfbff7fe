"""The `inferloom` command, run as a process against a server."""

import json
import socket
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer.main

from inferloom.cli import tensor_files
from inferloom.cli.commands import app
from inferloom.errors import Error
from tests.server import graphs
from tests.server.calls import command, eventually
from tests.server_process import environment

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(server, tmp_path):
    def run(*arguments, **options):
        return command(*arguments, env={"INFERLOOM_SERVER": server.address}, cwd=tmp_path, **options)

    return run


def output(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def complaint(finished):
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "Traceback" not in finished.stderr
    return finished.stderr.splitlines()[-1]


def test_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert output(command("--version")) == f"inferloom {version}\n"


def test_load_list_describe_unload(run, tmp_path):
    graphs.save(graphs.dense(), tmp_path / "net.onnx")
    loading = run("load", "org/[b]net=net.onnx")
    assert "Loaded org/[b]net" in output(loading)
    assert "org/[b]net: uploading" in loading.stderr
    assert "org/[b]net" in output(run("list"))
    assert "float32 [batch, 4]" in output(run("describe", "org/[b]net"))
    described = json.loads(output(run("describe", "org/[b]net", "--shape", "x=5,4", "--json")))
    assert [(each["user_shape"], each["size_in_bytes"]) for each in described["outputs"]] == [([5, 3], 60)] * 2
    output(run("unload", "org/[b]net"))
    assert "org/[b]net" not in [model["name"] for model in json.loads(output(run("list", "--json")))]


def test_infer_reads_json_npy_and_npz(run, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2]], np.int32))
    np.savez(tmp_path / "both.npz", a=[[1.0, 2.0]], b=[[3.0, 4.0]])
    (tmp_path / "b.json").write_text("[[3, 4]]")
    assert json.loads(output(run("infer", "add", "a=a.npy", "b=b.json", "--json"))) == {"sum": [[4, 6]]}
    assert output(run("infer", "add", "both.npz")).splitlines()[:2] == ["sum: float32 [1, 2]", "  [[4. 6.]]"]
    assert json.loads(output(run("infer", "double", "-", "--json", input='{"x": [1.5]}'))) == {"y": [3]}


def test_infer_saves_a_file(run, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(4))
    output(run("infer", "dense", "x.npy", "--save", "out.npz"))
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["negated"], -graphs.DENSE_WEIGHTS)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["infer", "add", "-"], "say which input this is"),
        (["infer", "absent", "-"], "no model is named 'absent'"),
        (["infer", "double", "absent.json"], "cannot read absent.json"),
        (["load", "absent.onnx"], "--on-server"),
        (["describe", "dense", "--shape", "x=two"], "give whole sizes"),
        (["serve", "absent.onnx"], "there is no file or folder"),
        (["serve", "--backends", "cpuu"], "no back end is named 'cpuu'"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_1(run, arguments, phrase):
    assert phrase in complaint(run(*arguments, input="[1]"))


def test_a_port_in_use_and_a_server_that_is_not_there(server):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        assert f"{address} is unavailable" in complaint(command("list", "--server", address))
    assert "--port" in complaint(command("serve", "--port", server.address.split(":")[1], "--metrics-port", 0))


def test_doctor_says_why_a_back_end_is_missing():
    backends = {entry["name"]: entry for entry in json.loads(output(command("doctor", "--json")))["backends"]}
    assert backends["reference"]["available"]
    assert all(backends[name]["detail"] for name in ("cuda", "cpu"))


def test_every_flag_is_also_a_variable():
    flags = [
        parameter
        for each in typer.main.get_command(app).commands.values()
        for parameter in each.params
        if parameter.opts[0].startswith("--")
    ]
    assert [flag.envvar for flag in flags] == [
        f"INFERLOOM_{flag.opts[0][2:].upper().replace('-', '_')}" for flag in flags
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "x.JSON").write_bytes('{\r\n\t"é": [1, 2.5e0]\r\n}\r\n'.encode(encoding))
    assert tensor_files.read(str(tmp_path / "x.JSON")) == [("é", [1, 2.5])]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("x.json", b'{"x": [1,]}', "line 1 column .*trailing commas"),
        ("x.json", b'// note\n{"x": 1}', "where it has '// note'"),
        ("x.json", b'{"x": [1', "where it ends"),
        ("x.json", b" \n", "is empty"),
        ("x.json", b'{"x": 1, "x": 2}', "'x' twice"),
        ("x.json", b'{"x": "\xe9"}', "save it as UTF-8"),
        ("x.npy", b"", "not a readable .npy"),
        ("x.npz", b"PK", "not a readable .npz"),
        ("x.csv", b"1,2", "not a .npy, .npz or .json"),
    ],
)
def test_an_unreadable_input_file_says_why(tmp_path, name, content, phrase):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=phrase):
        tensor_files.read(str(tmp_path / name))


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], dtype=object))
    with pytest.raises(Error, match="pickle"):
        tensor_files.read(str(tmp_path / "x.npy"))


@pytest.mark.skipif(not (ROOT / ".venv/bin/inferloom").exists(), reason="`make run` uses .venv")
def test_make_run_prints_a_command_that_works(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = tmp_path / "log"
    arguments = ["make", "--old-file", ".venv/.installed", "run", f"PORT={port}", "METRICS_PORT=0"]
    with (
        log.open("w") as file,
        subprocess.Popen(arguments, cwd=ROOT, env=environment(), stdout=file, stderr=file) as make,
    ):
        try:
            eventually(lambda: "Serving on" in log.read_text())
            (line,) = (line for line in log.read_text().splitlines() if "inferloom infer" in line)
            pasted = subprocess.run(line, shell=True, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        finally:
            make.terminate()
    assert "largest: [7]" in output(pasted)


def test_bench_makes_inputs_from_the_descriptors(server, run):
    before = server.metric("inferloom_requests_total", model="add", outcome="ok")
    report = json.loads(output(run("bench", "add", "--dim", "batch=1-9", "--requests", 50, "--json")))
    assert (report["requests"], report["errors"]) == (50, {})
    assert list(report["latency_ms"]) == ["p50", "p90", "p99", "max"]
    assert server.metric("inferloom_requests_total", model="add", outcome="ok") == before + 51
    assert "the dynamic axes are batch" in complaint(run("bench", "add", "--dim", "length=3"))
