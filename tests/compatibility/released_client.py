"""A program written against release 96e8609. Given a server's address and a folder, it prints its results as JSON."""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np

import inferloom_client
from inferloom_client import AsyncClient, Client, InferloomError

# Enough float32 elements to go through shared memory.
LARGE = 2**20


def status(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InferloomError as error:
        return error.code.name
    return "OK"


def life_cycle(client, folder):
    stages = set()
    client.load("cycled", folder / "double.onnx", version=1, progress=lambda stage, *_: stages.add(stage))
    client.load("cycled", str(folder / "triple.onnx"), version=2, pins={"*": "reference"})
    listed = [[each.version, each.steps_by_backend, each.loaded] for each in client.list() if each.name == "cycled"]
    answers = [client.infer("cycled", {"x": [1]}, version=version)["y"].item() for version in (1, None)]
    client.unload("cycled", delete_uploads=True)
    return [sorted(stages & {"uploading", "warming up"}), listed, answers, status(client.describe, "cycled")]


def description(client, folder):
    (x,) = client.describe("double", {"x": [5]}).inputs
    return [x.tensor_name, str(x.data_type), x.user_shape, x.size_in_bytes, x.io_mode]


def inference(client, folder):
    result = client.infer("double", {"x": [1, 2]}, priority=1, request_id="mine")
    large = client.infer("double", {"x": np.ones(LARGE, np.float32)})["y"]
    return [result["y"].tolist(), result.version, result.request_id, large.sum().item() / LARGE]


def stream(client, folder):
    results = client.infer_stream("org/kept", [{"x": [1]}, {"x": [1] * 4}, {"x": [2]}])
    return [each.code.name if isinstance(each, InferloomError) else each["y"].item() for each in results]


def errors(client, folder):
    return [status(client.infer, "absent", {}), status(client.infer, "double", {"x": [1]}, outputs=["absent"])]


def asynchronous(client, folder):
    async def ask():
        async with AsyncClient(sys.argv[1]) as client:
            streamed = [each["y"].item() async for each in client.infer_stream("double", [{"x": [1]}, {"x": [2]}])]
            return [*streamed, (await client.infer("double", {"x": [3]}))["y"].item()]

    return asyncio.run(ask())


def network(client, folder):
    kept = client.network("org/kept")
    timed = len(kept.profile({"x": [1]}, runs=1)) == len(kept.steps)
    return [kept.layer("scale").op, kept.weights("scale", "B").item(), kept.run({"x": [2]}, "t")["t"].item(), timed]


def session(client, folder):
    with client.network("session").session() as session:
        session.set_input("x", [1])
        answers = [session.run()["y"].item() for _ in range(2)]
        session.reset_state()
        session.set_weights("scale", "B", [1])
        return [*answers, session.run()["y"].item(), len(session.save().graph.output)]


def workspace(client, folder):
    with client.workspace() as sym:
        sym.serve("negated", sym.op.Neg(sym.from_model("double")), output_names=["y"])
    return client.infer("negated", {"x": [4]})["y"].item()


def registry(client, folder):
    listing = client.registry()
    return [listing.operator("Relu").name, "reference" in {each.name for each in listing.backends()}]


if __name__ == "__main__":
    uses = (life_cycle, description, inference, stream, errors, asynchronous, network, session, workspace, registry)
    with Client(sys.argv[1]) as connected:
        results = {use.__name__: use(connected, Path(sys.argv[2])) for use in uses}
    json.dump({"client": inferloom_client.__file__} | results, sys.stdout)
