"""Every call of NvNeural's IClassRegistry has a counterpart, in process and from a server."""

import os
import shutil
import subprocess

import grpc
import numpy as np
import onnx
import pytest
from hatchling.builders.wheel import WheelBuilder

import inferloom
from inferloom_client import Client, InferloomError
from inferloom_client.v1 import registry_pb2
from tests.plugins.networks import EVERYTHING, EXAMPLE, build, by_onnxruntime, embedder, numbers
from tests.plugins.test_backends import foreign
from tests.plugins.test_importing import HEAD, listed
from tests.plugins.test_rewrites import with_stand_in
from tests.runtime.harness import assert_close
from tests.server_process import INFERLOOM, environment, serve

MODELS = {
    "embedder": embedder(),
    "small": build("y = test.Twice(x)", {"x": "float[n]"}),
    "foreign": foreign(),
    "unfinished": with_stand_in(),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which the example's own wheel is installed."""
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(EXAMPLE)).build(directory=str(tmp_path_factory.mktemp("wheel")), versions=["standard"])
    shutil.unpack_archive(wheel, folder, "zip")
    return folder


def seeing(*folders):
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]))}


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        onnx.save(model, folder / f"{name}.onnx")
    tokens = {"INFERLOOM_TOKEN": "use", "INFERLOOM_ADMIN_TOKEN": "manage"}
    flags = ("--plugin", EVERYTHING, "--backends", "cpu,onnxruntime,reference")
    with serve(folder, *flags, env=seeing(site) | tokens) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, "manage") as client:
        yield client


@pytest.fixture
def local(registry, site, monkeypatch):
    """As the server has it: the example is found by its entry point, and the other plugin is named."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(registry._staging, "_has_installed", False)
    registry.import_plugins(EVERYTHING)
    return registry


class Place:
    def __init__(self, registry, network):
        self.registry, self.network = registry, network

    def find(self, listing, name):
        (found,) = [each for each in getattr(self.registry, listing)() if each.name == name]
        return found

    def names(self, listing):
        return [each.name for each in getattr(self.registry, listing)()]


def create_object(place):
    x = numbers(2, 3)
    for name, attributes, expected in [
        ("ai.onnx.LeakyRelu", {"alpha": 2}, np.where(x < 0, 2 * x, x)),
        ("Transpose", {"perm": (1, 0)}, x.T),
        ("Snake", {"alpha": np.float32(0.5)}, x + np.sin(x / 2) ** 2 * 2),
        ("example.Normalise", None, x / np.linalg.norm(x, axis=1, keepdims=True)),
    ]:
        network = inferloom.load(place.registry.create(name, [("float32", [-1, 3])], attributes))
        (result,) = network.run({network.describe().inputs[0].tensor_name: x}).values()
        assert_close({"y": result}, {"y": expected})
    for arguments, message in [
        (("Rellu", []), "did you mean 'Relu'"),
        (("Relu", []), "input size 0"),
        (("Relu", [("float33", [1])]), "a type and a shape"),
        (("Relu", [("float32", [-2])]), "-1 for any"),
        (("Relu", [("datetime64", [1])]), "datetime64"),
        (("Elu", [("float32", [1])], {"alpha": "high"}), "alpha"),
        (("Elu", [("float32", [1])], {"alpha": None}), "Elu"),
        (("Softmax", [("float32", [1])], {"axis": 2**70}), "Softmax"),
    ]:
        with pytest.raises((inferloom.Error, InferloomError), match=message):
            place.registry.create(*arguments)


def activation_by_index(place):
    snake = place.find("activations", "test.Snake")
    assert (snake.description, snake.plugin) == ("x + sin(alpha x)^2 / alpha", "everything")
    assert "max(0, x)" in place.find("activations", "Relu").description


def activations_count(place):
    names = set(place.names("activations"))
    assert names >= {"Relu", "Gelu", "Clip", "Sigmoid", "test.Snake"} and not names & {"Add", "Sum", "Cast", "Not"}


def fusing_rule_by_index(place):
    rule = place.find("fusing_rules", "fuse_twice")
    assert (rule.description, rule.plugin) == ("Add(x, x)   ->   test.Twice(x)", "everything")
    assert "Gelu(x)" in place.find("fusing_rules", "recognise_gelu").description


def fusing_rules_count(place):
    assert [each.name for each in place.registry.fusing_rules() if each.plugin] == ["fuse_normalise", "fuse_twice"]


def layer_by_index(place):
    sort = place.registry.operator("Sort")
    assert (sort.name, sort.aliases, sort.description) == ("test.Sort", ("Sort",), "Sorts each row.")
    assert [each.name for each in (*sort.inputs, *sort.attributes, *sort.outputs)] == [
        "x",
        "descending",
        "sorted",
        "order",
    ]
    assert sort == place.find("operators", "test.Sort")


def layers_count(place):
    names = place.names("operators")
    assert len(names) == len(set(names)) > 190 and {"Conv", "example.Normalise"} <= set(names)


def prototype_by_index(place):
    normalise = place.find("prototypes", "example.Normalise")
    assert (normalise.plugin, normalise.has_loops, normalise.has_cuda_source) == ("example", True, True)


def prototypes_count(place):
    assert place.names("prototypes") == ["example.Normalise", "test.Twice"]


def validator_by_index(place):
    assert [each.has_validator for each in place.registry.prototypes()] == [False, True]
    if hasattr(place.registry, "validator"):
        assert place.registry.validator("example.Normalise") is None
        assert place.registry.validator("test.Twice")(place.network("embedder")) == "g has 7 layers"


def import_plugin(place):
    plugin = place.find("plugins", "everything")
    assert (plugin.api_version, plugin.version, len(plugin.provides)) == (1, "", 8)
    assert place.find("backends", "evaluator").detail == "onnx.reference"
    assert place.find("weights_loaders", "json").description == "Nested lists by name."
    assert place.find("passes", "softsign_as_formula").plugin == "everything"
    assert (place.find("stand_ins", "test.Secret").inputs, place.find("stand_ins", "inferloom.StandIn").inputs) == (
        2,
        -1,
    )


def import_plugin_loader(place):
    assert place.names("plugins") == ["onnxruntime", "example", "everything"]
    example = place.find("plugins", "example")
    assert (example.version, example.provides) == ("0.1.0", ("example.Normalise", "fuse_normalise"))


def is_compatible(place):
    small, large = place.network("small"), place.network("embedder")
    asked = [("test.Twice", small), ("test.Twice", large), ("example.Normalise", large), ("test.Unknown", small)]
    assert [place.registry.is_compatible(*each) for each in asked] == [True, False, True, False]


# Lists have lengths and indices. A server imports what its operator names or installs, and a client sees the outcome.
COUNTERPARTS = {
    "createObject": create_object,
    "exportedActivationByIndex": activation_by_index,
    "exportedActivationsCount": activations_count,
    "exportedFusingRuleByIndex": fusing_rule_by_index,
    "exportedFusingRulesCount": fusing_rules_count,
    "exportedLayerByIndex": layer_by_index,
    "exportedLayersCount": layers_count,
    "exportedPrototypeByIndex": prototype_by_index,
    "exportedPrototypeRuntimeValidatorByIndex": validator_by_index,
    "exportedPrototypesCount": prototypes_count,
    "importPlugin": import_plugin,
    "importPluginLoader": import_plugin_loader,
    "isPrototypeRuntimeCompatible": is_compatible,
}


@pytest.mark.parametrize("call", COUNTERPARTS)
def test_in_process(local, call):
    COUNTERPARTS[call](Place(local, lambda name: inferloom.load(MODELS[name])))


@pytest.mark.parametrize("call", COUNTERPARTS)
def test_from_a_server(local, client, call):
    COUNTERPARTS[call](Place(client.registry(), client.network))


def test_a_server_lists_what_the_same_plugins_give_in_process(local, client):
    remote = listed(client.registry())
    assert remote == listed(local)
    assert all(each.description for name in ("fusing_rules", "passes", "backends") for each in remote[name])


def test_kernels_by_back_end_and_format(client):
    def operators(*chosen):
        return {each.operator for each in client.registry().kernels(*chosen)}

    assert {"Conv", "test.Twice"} <= operators("cpu", "HWC") and "example.Normalise" in operators("cuda", "LINEAR")
    assert "test.Sort" in operators("reference") - operators("cpu") and not operators(None, "CHW4")
    for chosen, message in [(["gpu"], "no back end is named 'gpu'"), (["cpu", "NHWC"], "no format is named 'NHWC'")]:
        with pytest.raises(InferloomError, match=message):
            operators(*chosen)


def test_the_installed_example_and_the_onnxruntime_back_end_are_served(client):
    steps = {each.name: each.steps_by_backend for each in client.list()}
    assert (steps["embedder"], steps["foreign"]) == ({"cpu": 2}, {"cpu": 3, "onnxruntime": 1})
    for name, x in [("embedder", numbers(3, 8)), ("foreign", numbers(2, 3, 8))]:
        assert_close({"y": client.infer(name, {"x": x})["y"]}, by_onnxruntime(MODELS[name], {"x": x}))


def test_a_stand_in_is_served_and_described(client):
    assert client.describe("unfinished").outputs[0].data_type == np.float32
    with pytest.raises(InferloomError, match="is a stand-in") as failure:
        client.infer("unfinished", {"x": numbers(1, 3)})
    assert failure.value.code == grpc.StatusCode.UNIMPLEMENTED


def test_listing_needs_use_and_creating_needs_manage_and_no_call_adds(server):
    with Client(server.address) as stranger, pytest.raises(InferloomError, match="needs a token"):
        stranger.registry().plugins()
    with Client(server.address, "use") as user:
        assert user.registry().is_compatible("test.Twice", "small")
        with pytest.raises(InferloomError, match="creating a layer needs the admin token"):
            user.registry().create("Relu", [("float32", [1])])
    methods = {method.name for method in registry_pb2.DESCRIPTOR.services_by_name["RegistryService"].methods}
    assert {name for name in methods if not name.startswith("List")} == {"GetOperator", "CheckPrototype", "CreateLayer"}


def test_a_server_with_broken_plugins_names_them_all_and_does_not_start(tmp_path):
    (tmp_path / "installed.py").write_text(HEAD + "1 / 0")
    (record := tmp_path / "installed-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: installed\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[inferloom.plugins]\nfaulty = installed\n")
    command = [*INFERLOOM, "serve", "--port", "0", "--metrics-port", "0", "--plugin", "absent"]
    done = subprocess.run(command, env=environment(seeing(tmp_path)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "faulty: ZeroDivisionError" in done.stderr and "absent: ModuleNotFoundError" in done.stderr
