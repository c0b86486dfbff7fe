"""Whether a model that has failed to load keeps the server from being ready."""

from tritonclient.grpc import InferenceServerClient

from tests.protocol.calls import refused
from tests.server import graphs
from tests.server.calls import call, eventually, health
from tests.server_process import HTTP, serve


def reasons(triton):
    return {each.name: each.reason for each in triton.get_model_repository_index().models}


def test_by_default_it_does_not(triton):
    assert triton.is_server_ready() and reasons(triton)["damaged"] == "not loaded"


def test_strict_readiness_waits_until_each_is_mended_deleted_or_unloaded(tmp_path):
    graphs.save(graphs.scale(2), tmp_path / "good.onnx")
    for name in ("mended", "deleted", "unloaded"):
        (tmp_path / f"{name}.onnx").write_bytes(b"\x08")
    arguments = ["--strict-readiness", "--watch", "--watch-interval", 0.02, "--backends", "reference", *HTTP]
    with serve(tmp_path, *arguments) as server, InferenceServerClient(server.address) as triton:

        def readiness():
            over_http = call(server, "/v2/health/ready").status == 200
            return {triton.is_server_ready(), over_http, health(server.address) == "SERVING"}

        assert readiness() == {False} and triton.is_server_live() and triton.is_model_ready("good")
        assert reasons(triton)["mended"].startswith("mended: ") and reasons(triton)["good"] == ""
        graphs.save(graphs.scale(3), tmp_path / "mended.onnx")
        eventually(lambda: triton.is_model_ready("mended"))
        triton.unload_model("unloaded")
        assert readiness() == {False} and reasons(triton)["unloaded"] == "not loaded"
        (tmp_path / "deleted.onnx").unlink()
        eventually(lambda: readiness() == {True})

        # Neither a client's own bad file counts, nor one whose predecessor is still served.
        with refused("INVALID_ARGUMENT", "sent: "):
            triton.load_model("sent", config="{}", files={"file:1/model.onnx": b"\x08"})
        (tmp_path / "good.onnx").write_bytes(b"\x08")
        eventually(lambda: "Cannot load good" in server.log())
        assert readiness() == {True}

        (tmp_path / "new.onnx").write_bytes(b"\x08")
        eventually(lambda: readiness() == {False})
