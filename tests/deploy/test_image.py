"""The `cpu` image, built from the Dockerfile and started as Docker, Compose and KServe start it."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import grpc
import pytest
import yaml
from tritonclient.grpc import InferenceServerClient

from inferloom_client import Client, InferloomError
from tests.deploy.buildah import Storage, terminate
from tests.deploy.outside import DEPLOY, DIGITS, MARKS, SEVEN, compose, eventually, run
from tests.server.calls import call
from tests.server_process import HTTP, serve

pytestmark = MARKS


class Container:
    def __init__(self, settings, command):
        self.settings, self.command = settings, command

    @contextmanager
    def start(self, arguments, **options):
        """On free ports, in place of the container's own."""
        command, *rest = (word for word in arguments if "port=" not in word)
        assert command == "serve"
        with serve(*rest, *HTTP, program=self.command(*self.settings["Entrypoint"], **options)) as server:
            yield server
            terminate(server.process)
            assert server.process.wait(60) == 0, server.log()

    def is_healthy(self, server):
        _, *check = self.settings["Healthcheck"]["Test"]
        words = self.command(*check, env={"INFERLOOM_PORT": server.address.partition(":")[2]})
        return subprocess.run(words).returncode == 0


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    storage = Storage(folder := tmp_path_factory.mktemp("images"))
    try:
        storage.add_base()
        settings = storage.build("cpu")
        with storage.container("cpu") as command:
            yield Container(settings, command)
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def models(tmp_path):
    """A folder that the image's user may read."""
    tmp_path.chmod(0o755)
    return tmp_path


def reads_a_seven(client):
    return client.infer("digits", json.loads(SEVEN.read_text()))["probabilities"].argmax() == 7


def test_it_serves_a_mounted_folder_as_its_own_user(container):
    assert run(*container.command("id", "-u")) == "10001\n"
    assert run(*container.command("find", "/opt/inferloom", "-path", "*/inferloom/cli/__pycache__/serve.*.pyc"))
    with container.start(container.settings["Cmd"], mounts={"/models": DIGITS.parent}) as server:
        with Client(server.address) as client:
            assert reads_a_seven(client)
        assert container.is_healthy(server)
    assert not container.is_healthy(server)
    assert run(*container.command("find", "/var/cache/inferloom", "-path", "*/kernels/*", "-type", "f"))


def test_it_starts_as_compose_starts_it(container, models):
    service = compose()["services"]["inferloom"]
    mount = service["volumes"][0]
    shutil.copytree(mount["source"], models, dirs_exist_ok=True)
    options = {"env": service["environment"], "mounts": {mount["target"]: models}}
    with container.start(service["command"], **options) as server, Client(server.address) as client:
        assert call(server, "/v2/health/ready").json == {"ready": True} and reads_a_seven(client)
        with pytest.raises(InferloomError, match=r"needs an admin token.*INFERLOOM_ADMIN_TOKEN") as refusal:
            client.load("sent", DIGITS)
        assert refusal.value.code == grpc.StatusCode.PERMISSION_DENIED
        shutil.copy(DIGITS, models / "dropped.onnx")
        eventually(lambda: "dropped" in [model.name for model in client.list()])


def test_an_admin_token_allows_loading(container):
    service = compose(INFERLOOM_ADMIN_TOKEN="secret")["services"]["inferloom"]
    with (
        container.start(service["command"], env=service["environment"]) as server,
        Client(server.address, "secret") as client,
    ):
        assert client.load("sent", DIGITS).inputs[0].tensor_name == "image"


def test_it_starts_as_kserve_starts_it(container, models):
    shutil.copy(DIGITS, models / "model.onnx")
    runtime = yaml.safe_load((DEPLOY / "kubernetes/kserve/serving-runtime.yaml").read_text())
    arguments = [word.replace("{{.Name}}", "reader") for word in runtime["spec"]["containers"][0]["args"]]
    with (
        container.start(arguments, mounts={"/mnt/models": models}) as server,
        InferenceServerClient(server.address) as triton,
    ):
        assert triton.is_model_ready("reader")
        terminate(server.process)
        eventually(lambda: not triton.is_server_ready())
        assert triton.is_model_ready("reader")
        server.process.wait(60)
