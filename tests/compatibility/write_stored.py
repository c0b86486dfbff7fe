"""Wrote stored/, with the code of release 96e8609. Those files must keep opening, so never write them with later code.

mkdir /tmp/release && git archive 96e8609 server client | tar -x -C /tmp/release
PYTHONPATH=/tmp/release/server:/tmp/release/client python -m tests.compatibility.write_stored
"""

import json
import tempfile
from pathlib import Path

import onnx
from tritonclient.grpc import InferenceServerClient

from inferloom_client import Client
from tests.server import graphs
from tests.server_process import serve

STORED = Path(__file__).with_name("stored")


def write_uploads(client, triton, scratch):
    """The server writes each model's folder, with the settings file or config.pbtxt in it."""
    model = graphs.parse("g (float[n] x) => (float[n] y) { [scale] t = Mul(x, k) [flip] y = Neg(t) }")
    model.graph.initializer.extend(graphs.scale(3).graph.initializer)
    client.load(
        "org/kept",
        graphs.save(model, scratch / "kept.onnx", external=True),
        version=4,
        hints={"scale": "cpu"},
        pins={"flip": "reference"},
        disabled_rules=["recognise_attention"],
        profiles={"short": {"x": {"min": [1], "opt": [2], "max": [3]}}},
    )
    config = {"backend": "onnxruntime", "output": [{"name": "y", "label_filename": "labels.txt"}]}
    files = {"file:2/model.onnx": graphs.scale(5).SerializeToString(), "file:labels.txt": b"low\nhigh\n"}
    triton.load_model("labelled", config=json.dumps(config), files=files)


def write_symbol(client):
    """y = relu(x @ [[1, 2], [3, 4]].T), and a total that each run adds its sum to."""
    with client.workspace() as sym:
        x = sym.variable("x", shape=("batch", 2), dtype="float32", note="kept")
        weight = sym.variable("w", dtype="float32", value=[[1, 2], [3, 4]])
        y = sym.op.Relu(sym.op.Gemm(x, weight, name="fc", transB=1), name="act")
        total = sym.variable("total", dtype="float32", value=10.0)
        added = sym.op.Assign(total, total + sym.op.ReduceSum(y, keepdims=0), name="add")
        (STORED / "symbol.json").write_text(sym.group([y, added]).to_json())


def write_session(client, scratch):
    """next = memory + 7 x and y = next, after a new weight and a bypass."""
    text = """g (float[1] x, float[1] memory) => (float[1] y, float[1] next) {
        [scale] t = Mul(x, k)  [flip] u = Neg(t)  [sum] next = Add(u, memory)  [copy] y = Identity(next)
    }"""
    model = graphs.parse(text)
    model.graph.initializer.extend(graphs.scale(2).graph.initializer)
    client.load("edited", graphs.save(model, scratch / "edited.onnx"))
    with client.network("edited").session() as session:
        session.set_weights("scale", "B", [7])
        session.bypass("flip")
        session.keep_state("next", "memory")
        onnx.save(session.save(), STORED / "session.onnx")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        with serve("--keep-uploads", STORED / "uploads") as server, Client(server.address) as client:
            write_uploads(client, InferenceServerClient(server.address), Path(scratch))
        with serve(Path(scratch) / "kept.onnx") as server, Client(server.address) as client:
            write_symbol(client)
            write_session(client, Path(scratch))


if __name__ == "__main__":
    main()
