"""The Dockerfile's own install, start and health commands, replayed with its paths moved under a temporary folder."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import yaml
from tritonclient.grpc import InferenceServerClient

from inferloom_client import Client, InferloomError
from tests.deploy.outside import DEPLOY, DIGITS, MARKS, ROOT, SEVEN, compose, eventually, run
from tests.server.calls import call
from tests.server_process import HTTP, environment, serve

pytestmark = MARKS


def stage(name):
    """Its instructions, as (keyword, rest)."""
    text = re.sub(r"\\\n\s*", "", (ROOT / "Dockerfile").read_text())
    body = re.search(rf"^FROM \S+ AS {name}\n(.*?)(?=^FROM|\Z)", text, re.MULTILINE | re.DOTALL)[1]
    return re.findall(r"^([A-Z]+) (.*)", body, re.MULTILINE)


class Image:
    def __init__(self, root):
        self.root, runtime = root, dict(stage("runtime"))
        admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")]
        clean = {"PYTHONPATH": "", "PATH": f"{Path(sys.base_prefix, 'bin')}:/usr/bin:/bin"}
        for keyword, rest in [*stage("install-cpu"), ("COPY", runtime["COPY"])]:
            if keyword == "RUN":
                run("sh", "-c", self.move(rest), cwd=root / "src", env=clean)
            elif keyword == "COPY":
                *names, target = self.move(rest).split()
                assert set(names) <= set(admitted)
                for name in names:
                    _copy(ROOT / name, root / "src" / target / (name if target.endswith("/") else ""))
        pairs = (pair.split("=") for pair in self.move(runtime["ENV"]).replace("$PATH", clean["PATH"]).split())
        self.env = clean | dict(pairs)
        self.entry_point = json.loads(runtime["ENTRYPOINT"])
        self.health_check = json.loads(self.move(runtime["HEALTHCHECK"].partition("CMD")[2]))

    def move(self, text):
        return re.sub(r"(?<![\w/])/(?=opt|var|mnt|models)", f"{self.root}/", text)

    def start(self, arguments, env=None):
        """On free ports, in place of the container's own."""
        command, *rest = (self.move(word) for word in arguments if "port=" not in word)
        assert command == "serve"
        return serve(*rest, *HTTP, program=self.entry_point, env=self.env | (env or {}), cwd=self.root)

    def is_healthy(self, server):
        env = environment(self.env | {"INFERLOOM_PORT": server.address.partition(":")[2]})
        return subprocess.run(self.health_check, env=env).returncode == 0


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    mount = compose()["services"]["inferloom"]["volumes"][0]
    _copy(Path(mount["source"]), Path(image.move(mount["target"])))
    yield image
    shutil.rmtree(image.root)


def test_it_starts_as_compose_starts_it(image):
    assert list(image.root.glob("opt/inferloom/lib/*/site-packages/inferloom/cli/__pycache__/serve.*.pyc"))
    service = compose()["services"]["inferloom"]
    with image.start(service["command"], service["environment"]) as server, Client(server.address) as client:
        assert image.is_healthy(server) and call(server, "/v2/health/ready").json == {"ready": True}
        assert client.infer("digits", json.loads(SEVEN.read_text()))["probabilities"].argmax() == 7
        with pytest.raises(InferloomError, match=r"needs an admin token.*INFERLOOM_ADMIN_TOKEN") as refusal:
            client.load("sent", DIGITS)
        assert refusal.value.code == grpc.StatusCode.PERMISSION_DENIED
        shutil.copy(DIGITS, image.root / "models/dropped.onnx")
        eventually(lambda: "dropped" in [model.name for model in client.list()])
    assert server.process.returncode == 0 and not image.is_healthy(server)


def test_an_admin_token_allows_loading(image):
    service = compose(INFERLOOM_ADMIN_TOKEN="secret")["services"]["inferloom"]
    with image.start(service["command"], service["environment"]) as server, Client(server.address, "secret") as client:
        assert client.load("sent", DIGITS).inputs[0].tensor_name == "image"


def test_it_starts_as_kserve_starts_it(image):
    _copy(DIGITS, image.root / "mnt/models/model.onnx")
    runtime = yaml.safe_load((DEPLOY / "kubernetes/kserve/serving-runtime.yaml").read_text())
    arguments = [word.replace("{{.Name}}", "reader") for word in runtime["spec"]["containers"][0]["args"]]
    with image.start(arguments) as server, InferenceServerClient(server.address) as triton:
        assert triton.is_model_ready("reader")
        server.process.terminate()
        eventually(lambda: not triton.is_server_ready())
        assert triton.is_model_ready("reader")
