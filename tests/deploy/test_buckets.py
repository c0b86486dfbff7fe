"""Models in a real S3-compatible store, MinIO, and in Microsoft's emulator of Azure, Azurite. Both are on loopback."""

import base64
import hmac
import urllib.request
from email.utils import formatdate

import numpy as np
import pytest
from obstore.store import AzureStore, S3Store

from benchmarks import programs
from inferloom_client import Client
from tests.deploy import outside
from tests.server import graphs
from tests.server.calls import command, factor, names
from tests.server.mock_bucket import KEY, SECRET, s3_environment
from tests.server_process import free_port, serve

pytestmark = outside.MARKS


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The server's environment, and a client of the bucket `models`."""
    home, port = tmp_path_factory.mktemp("minio"), free_port()
    (home / "data/models").mkdir(parents=True)
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    words = ("server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", home / "certs", home / "data")
    with outside.running(outside.program("minio"), *words, env=settings | {"HOME": home}):
        address = f"http://127.0.0.1:{port}"
        outside.eventually(lambda: urllib.request.urlopen(f"{address}/minio/health/cluster"), OSError).close()
        access = {"endpoint": address, "access_key_id": KEY, "secret_access_key": SECRET}
        yield s3_environment(port), S3Store("models", **access, client_options={"allow_http": True})


@pytest.fixture
def azurite():
    """The same for a container. Later releases of Azurite send telemetry."""
    port, key = free_port(), base64.b64encode(SECRET.encode()).decode()
    program = programs.from_npm("azurite", ["azurite@3.33.0"]) / "node_modules/.bin/azurite-blob"
    flags = (
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
        "--inMemoryPersistence",
        "--silent",
        "--skipApiVersionCheck",
    )
    with outside.running(program, *flags, env={"AZURITE_ACCOUNTS": f"{KEY}:{key}"}):
        address = f"http://127.0.0.1:{port}/{KEY}"
        outside.eventually(lambda: urllib.request.urlopen(container_request(address)), OSError).close()
        access = {"account_name": KEY, "account_key": key, "endpoint": address}
        variables = {f"AZURE_STORAGE_{name.upper()}": value for name, value in access.items()}
        variables |= {"AZURE_ALLOW_HTTP": "true", "AZURE_MSI_ENDPOINT": address}
        yield variables, AzureStore("models", **access, client_options={"allow_http": True})


def container_request(address):
    """obstore cannot make a container, so this is signed by hand."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{KEY}/{KEY}/models", "restype:container"]
    signature = base64.b64encode(hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {KEY}:{signature}"
    return urllib.request.Request(f"{address}/models?restype=container", headers=headers, method="PUT")


def publish(store, folder, value, scratch):
    """30 MB of external data, in several parts, and then the model."""
    file = graphs.save(graphs.table(30_000, value=value), scratch / str(value) / "model.onnx", external=True)
    for each in (file.with_name("weights.data"), file):
        store.put(f"{folder}/{each.name}", each)


def last_row(client, name, version=None):
    return np.unique(client.infer(name, {"ids": [29_999]}, version=version)["y"]).item()


@pytest.mark.parametrize(("scheme", "program"), [("s3", "minio"), ("az", "azurite")])
def test_a_folder_with_external_data_and_a_new_version(scheme, program, request, tmp_path):
    variables, store = request.getfixturevalue(program)
    flags = ("--watch", "--watch-interval", 0.2, "--cache-dir", tmp_path / "cache")
    publish(store, "live/table/1", 1, tmp_path)
    store.put("live/table/model.toml", b"max_batch = 4")
    store.put("live/größe 100%+#?.onnx", graphs.scale(3).SerializeToString())
    with serve(f"{scheme}://models/live", *flags, env=variables) as server, Client(server.address) as client:
        assert (last_row(client, "table"), factor(client, "größe 100%+#?")) == (1, 3)
        assert "table: downloading" in server.log()
        publish(store, "live/table/2", 2, tmp_path)
        outside.eventually(lambda: last_row(client, "table") == 2)
        assert last_row(client, "table", 1) == 1
        store.delete("live/größe 100%+#?.onnx")
        outside.eventually(lambda: names(client) == {"table"})
        assert server.log().count("Loaded table") == 2
    with serve(f"{scheme}://models/live/table/", *flags, env=variables) as server, Client(server.address) as client:
        assert last_row(client, "table") == 2
        assert "downloading" not in server.log()


def test_wrong_credentials_and_a_missing_bucket_stop_the_start(minio):
    variables, _ = minio
    cases = {"may not read s3://models/live": {"AWS_SECRET_ACCESS_KEY": "wrong"}, "no bucket for s3://absent/live": {}}
    for phrase, changes in cases.items():
        done = command("serve", phrase.split()[-1], env=variables | changes)
        assert (done.returncode != 0, phrase in done.stderr, "Traceback" in done.stderr) == (True, True, False)
