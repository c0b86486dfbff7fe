"""A real Prometheus, with deploy/'s configuration, scraping a real server, which has an emulated GPU."""

import json
import re
import shutil
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
import yaml

from inferloom_client import Client, InferloomError
from tests.chat import tiny
from tests.cuda.program import EMULATED
from tests.deploy.outside import DEPLOY, DIGITS, MARKS, SEVEN, compose, eventually, program, run, running
from tests.server_process import free_port, serve

pytestmark = MARKS

ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")


def queries():
    """As Grafana and the adapter would send them. An alert loses its threshold, or a healthy server would not match."""
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        yield target["expr"].replace("$__rate_interval", "1m").replace("$model", "digits|decoder")
    for variable in dashboard["templating"]["list"]:
        yield re.sub(r"label_values\((.*), (\w+)\)", r'\1{\2!=""}', variable["query"])
    for alert in ALERTS:
        yield re.sub(r"\s(==|>) [\d.]+$", "", alert["expr"])
    (rule,) = yaml.safe_load((DEPLOY / "kubernetes/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    yield rule["seriesQuery"]
    yield rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod="one"')


@pytest.mark.parametrize("overrides", [(), ("replicas",)])
def test_promtool_accepts_the_configuration(folder, overrides):
    (folder / "targets.yaml").write_text(compose(*overrides)["configs"]["targets"]["content"])
    assert f"{len(ALERTS)} rules found" in run(program("promtool"), "check", "config", folder / "prometheus.yaml")


def test_every_alert_fires_when_it_should():
    cases = DEPLOY.parent / "tests/deploy/alert_cases.yaml"
    run(program("promtool"), "test", "rules", cases)
    assert all(alert["alert"] in cases.read_text() for alert in ALERTS)


def test_every_query_finds_its_series(folder, tmp_path):
    address, image = f"127.0.0.1:{free_port()}", json.loads(SEVEN.read_text())

    def get(path, **parameters):
        with urllib.request.urlopen(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as reply:
            return json.load(reply)["data"]

    def finds(query):
        return any(series["value"][1] != "NaN" for series in get("query", query=query)["result"])

    def has_seen_traffic():
        client.infer("digits", image)
        list(client.generate("decoder", "a", max_tokens=2, ignore_eos=True))
        with suppress(InferloomError):
            client.infer("digits", {"image": [[[[0.0]]]]}, version=1, outputs=["absent"])
        return finds('rate(inferloom_requests_total{model="digits",outcome="invalid_argument"}[1m]) > 0')

    models = DIGITS, tiny.write(tmp_path / "decoder")
    with serve(*models, program=EMULATED, cwd=DEPLOY.parent) as server, Client(server.address) as client:
        target = urllib.parse.urlsplit(server.metrics_url).netloc
        labels = {"namespace": "default", "pod": "one"}
        (folder / "targets.yaml").write_text(json.dumps([{"targets": [target], "labels": labels}]))
        flags = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data")
        with running(program("prometheus"), *flags, f"--web.listen-address={address}"):
            eventually(has_seen_traffic, ignoring=OSError)
            assert [query for query in queries() if not finds(query)] == []
            assert [rule["name"] for rule in get("rules")["groups"][0]["rules"]] == [each["alert"] for each in ALERTS]
            assert [alert["alert"] for alert in ALERTS if finds(alert["expr"])] == []
