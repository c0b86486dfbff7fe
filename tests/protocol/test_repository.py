"""A Triton model folder, served as it is."""

import json

import pytest
from tritonclient.grpc import InferRequestedOutput

from tests.protocol.calls import inputs, refused
from tests.server import graphs


def factor(triton, name, version=""):
    return triton.infer(name, inputs(x=[1]), model_version=version).as_numpy("y").item()


@pytest.mark.parametrize(
    ("name", "versions"), [("latest", [10]), ("two", [2, 10]), ("all", [1, 2, 10]), ("specific", [1, 2])]
)
def test_version_policies(triton, name, versions):
    assert triton.get_model_metadata(name).versions == list(map(str, versions))
    assert [factor(triton, name, str(version)) for version in versions] == versions
    assert factor(triton, name) == versions[-1]


def test_a_model_file_by_another_name_or_in_a_folder(triton):
    assert (factor(triton, "renamed"), factor(triton, "nested")) == (3, 4)


def test_the_configuration_is_given_back_and_what_is_ignored_is_logged_once(triton, open_server):
    config = triton.get_model_config("classifier").config
    assert (config.max_batch_size, config.output[0].label_filename, config.input[0].dims) == (8, "labels.txt", [3])
    (line,) = [line for line in open_server.log().splitlines() if "classifier: ignoring" in line]
    assert json.loads(line)["message"].endswith(
        ": instance_group, dynamic_batching.preferred_batch_size, dynamic_batching.max_queue_delay_microseconds, "
        "optimization, parameters"
    )


def test_an_input_with_a_default_is_listed_only_if_the_configuration_names_it(triton):
    """perf_analyzer refuses a model whose two lists differ."""
    for name, expected in {"weighted": ["x", "weight"], "biased": ["bias", "x", "weight"]}.items():
        for listed in (triton.get_model_config(name).config.input, triton.get_model_metadata(name).inputs):
            assert [each.name for each in listed] == expected
    result = triton.infer("weighted", inputs(x=[[0, 0, 0]], weight=[1], bias=[0, 0, 5]))
    assert result.as_numpy("p").tolist() == [[0, 0, 5]]


@pytest.mark.parametrize("name", ["weighted", "weighted_batches"])
def test_a_vector_of_rows_may_be_sent_as_a_column(triton, name):
    for weight in ([1, -1], [[1], [-1]]):
        assert triton.infer(name, inputs(x=[[1, 5, 2]] * 2, weight=weight)).as_numpy("label").tolist() == [1, 0]
    with refused("INVALID_ARGUMENT", r"input 'weight' is float32 \[1, 2\]"):
        triton.infer(name, inputs(x=[[1, 5, 2]] * 2, weight=[[1, -1]]))


def test_leading_zeros_and_narrower_dims_are_let_through(triton):
    assert triton.get_model_metadata("narrowed").inputs[0].shape == [1]
    assert triton.infer("narrowed", inputs(x=[1, 2]), "7").as_numpy("y").tolist() == [2, 4]


def test_reshape(triton):
    assert triton.get_model_metadata("reshaped").inputs[0].shape == [-1, 1]
    assert triton.infer("reshaped", inputs(x=[[1], [2]])).as_numpy("y").tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("ensemble", "UNIMPLEMENTED", "'ensemble' back end, and only ONNX models are served"),
        ("damaged", "INVALID_ARGUMENT", "config.pbtxt: it is not valid protobuf text: 1:"),
        ("mistyped", "INVALID_ARGUMENT", "input 'x' is TYPE_INT64 in config.pbtxt, but float32"),
        ("misshapen", "INVALID_ARGUMENT", "counting the batch, in config.pbtxt, but float32"),
        ("ragged", "UNIMPLEMENTED", "config.pbtxt asks for ragged batches, which are not supported"),
        ("prying", "INVALID_ARGUMENT", "is not inside the model's folder"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(triton, open_server, name, status, text):
    assert text in open_server.log() and not triton.is_model_ready(name)
    with refused(status, text):
        triton.load_model(name)


def test_unloading_and_loading_by_name(triton):
    def states():
        return [each.state for each in triton.get_model_repository_index().models if each.name == "two"]

    triton.unload_model("two")
    triton.unload_model("two")
    assert states() == ["UNAVAILABLE"] * 2
    triton.load_model("two", config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
    assert factor(triton, "two") == 1
    with refused("INVALID_ARGUMENT", "names the input 'z'"):
        triton.load_model("two", config='{"input": [{"name": "z"}]}')
    with refused("INVALID_ARGUMENT", "not a model configuration in JSON"):
        triton.load_model("two", config="[1")
    assert factor(triton, "two") == 1
    triton.load_model("two")
    assert states() == ["READY"] * 2 and factor(triton, "two") == 10
    with refused("NOT_FOUND", "hold no model named '../two'"):
        triton.load_model("../two")


def test_loading_files(triton):
    config = json.dumps({"backend": "onnxruntime", "output": [{"name": "y", "label_filename": "names.txt"}]})
    files = {"file:3/model.onnx": graphs.scale(5).SerializeToString(), "file:names.txt": b"only"}
    triton.load_model("sent", config=config, files=files)
    result = triton.infer("sent", inputs(x=[1]), "3", [InferRequestedOutput("y", class_count=4)])
    assert result.as_numpy("y").tolist() == [b"5.000000:0:only"]
    with refused("INVALID_ARGUMENT", "not inside the model's folder"):
        triton.load_model("sent", config=config, files=files | {"file:3/../out": b""})
    with refused("INVALID_ARGUMENT", "needs a parameter file:<version>/model.onnx"):
        triton.load_model("sent", config=config, files={"file:model.onnx": b""})
    triton.unload_model("sent")
    assert not triton.is_model_ready("sent")
