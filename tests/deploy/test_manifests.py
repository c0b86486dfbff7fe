"""What can be checked of the image, the compose files and the manifests with no container engine and no cluster."""

import itertools
import json
from pathlib import Path

import pytest
import yaml

from benchmarks import programs
from tests.deploy.outside import DEPLOY, MARKS, ROOT, compose, program, run

pytestmark = MARKS

VALIDATE_POD_MONITOR = """
import { PodMonitor } from "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1";
new PodMonitor(JSON.parse(process.argv[1])).validate();
"""


def test_hadolint():
    run(program("hadolint"), ROOT / "Dockerfile")


def test_actionlint():
    run(program("actionlint"), *(ROOT / ".github/workflows").glob("*.yaml"))


@pytest.mark.parametrize("overrides", [(), ("gpu",), ("replicas",), ("gpu", "replicas")])
def test_compose(overrides):
    config = compose(*overrides, INFERLOOM_ADMIN_TOKEN="secret")
    services, server = config["services"].values(), config["services"]["inferloom"]
    ports = [port for service in services for port in service.get("ports", ())]
    assert {(port["host_ip"], port["published"]) for port in ports} == set(
        itertools.product(["127.0.0.1"], ["3000", "8000", "8001", "9090"])
    )
    assert len(ports) == 4
    for volume in (volume for service in services for volume in service["volumes"] if volume["type"] == "bind"):
        assert Path(volume["source"]).exists()
    assert server["environment"]["INFERLOOM_ADMIN_TOKEN"] == "secret"
    assert server["build"]["target"] == ("cuda" if "gpu" in overrides else "cpu")
    if "replicas" in overrides:
        names = [f"inferloom-inferloom-{number + 1}" for number in range(server["deploy"]["replicas"])]
        for variable, port in {"REPLICAS": 8001, "HTTP_REPLICAS": 8000}.items():
            listed = config["services"]["traefik"]["environment"][variable]
            assert listed.split(" ") == [f"{each}:{port}" for each in names]
        assert yaml.safe_load(config["configs"]["targets"]["content"]) == [
            {"targets": [f"{each}:8002" for each in names]}
        ]


def build(name):
    return list(yaml.safe_load_all(run(program("kustomize"), "build", DEPLOY / "kubernetes" / name)))


@pytest.mark.parametrize("name", ["base", "cpu", "gpu"])
def test_kubernetes(name, tmp_path):
    resources = build(name)
    (tmp_path / "built.yaml").write_text(yaml.safe_dump_all(each for each in resources if each["kind"] != "PodMonitor"))
    report = run(program("kubernetes-validate"), "--strict", tmp_path / "built.yaml")
    assert "ERROR" not in report and "WARN" not in report

    by_kind = {each["kind"]: each for each in resources}
    template, settings = by_kind["Deployment"]["spec"]["template"], by_kind["ConfigMap"]["data"]
    draining = int(settings["INFERLOOM_DRAIN_DELAY"]) + int(settings["INFERLOOM_DRAIN_TIMEOUT"])
    assert template["spec"]["terminationGracePeriodSeconds"] > draining
    for kind in by_kind.keys() & {"PodMonitor", "PodDisruptionBudget"}:
        assert by_kind[kind]["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    (container,) = template["spec"]["containers"]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    for service in (each for each in resources if each["kind"] == "Service"):
        assert {port["port"]: named[port["targetPort"]] for port in service["spec"]["ports"]} == {
            8000: 8000,
            8001: 8001,
        }
    assert (container["image"], "nvidia.com/gpu" in container["resources"]["limits"]) == (
        ("inferloom:cuda", True) if name == "gpu" else ("inferloom:cpu", False)
    )


def test_the_custom_resources_fit_their_schemas():
    (monitor,) = (each for each in build("cpu") if each["kind"] == "PodMonitor")
    assert monitor["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    schemas = programs.from_npm("operator-schemas", ["@kubernetes-models/prometheus-operator@6.0.0"])
    run("node", "--input-type=module", "--eval", VALIDATE_POD_MONITOR, json.dumps(monitor), cwd=schemas)
    for name, port in {"kserve": 8001, "kserve-http": 8000}.items():
        (runtime,) = build(name)
        assert runtime["metadata"]["name"] == name.replace("kserve", "inferloom")
        assert [each["containerPort"] for each in runtime["spec"]["containers"][0]["ports"]] == [port]
        run(program("python"), "-P", Path(__file__).with_name("kserve_side.py"), "check", input=json.dumps(runtime))
