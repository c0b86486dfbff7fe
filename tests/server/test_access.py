"""The two scopes, and what a client may name."""

from ipaddress import ip_address

import numpy as np
import pytest

from inferloom.rpc.server import resolve_host
from inferloom_client import Client
from tests.server import graphs
from tests.server.calls import health, refused
from tests.server_process import serve

USER, ADMIN = "a-token-for-use", "a-token-for-admin"
X = {"x": np.eye(4)}


def uses(client):
    return [client.list, lambda: client.describe("dense"), lambda: client.infer("dense", X)]


def manages(client, folder):
    return [
        lambda: client.load("extra", folder / "double.onnx"),
        lambda: client.load("extra", str(folder / "double.onnx")),
        lambda: client.infer("dense", X, outputs=["product"]),
        lambda: client.unload("extra"),
    ]


def expect(calls, code=None, *phrases):
    for call in calls:
        if code is None:
            call()
        else:
            with refused(code, *phrases):
                call()


def test_on_loopback_both_scopes_are_open(server, client, served_folder):
    assert "Serving on 127.0.0.1:" in server.log()
    expect(uses(client) + manages(client, served_folder))


def test_on_any_other_address_manage_is_refused(served_folder):
    with serve(served_folder, "--host", "0.0.0.0") as server, Client(server.address, "a-guess") as client:
        expect(uses(client))
        expect(manages(client, served_folder), "PERMISSION_DENIED", "--admin-token-file")


def test_an_admin_token_opens_manage_to_its_holder_alone(served_folder):
    with serve(served_folder, "--host", "0.0.0.0", env={"INFERLOOM_ADMIN_TOKEN": ADMIN}) as server:
        with Client(server.address) as client:
            expect(uses(client))
            expect(manages(client, served_folder), "UNAUTHENTICATED", "admin token")
        with Client(server.address, ADMIN) as client:
            expect(manages(client, served_folder))


@pytest.fixture(scope="module")
def guarded(served_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "use").write_text(f"{USER}\n")
    (folder / "admin").write_text(f"{ADMIN}\r\n", "utf-8-sig")
    with serve(served_folder, "--token-file", folder / "use", "--admin-token-file", folder / "admin") as server:
        yield server
        assert USER not in server.log()
        assert ADMIN not in server.log()


@pytest.mark.parametrize(
    ("token", "use", "manage"),
    [
        (None, "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (USER[:-1], "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (ADMIN + "x", "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (USER, None, "PERMISSION_DENIED"),
        (ADMIN, None, None),
    ],
)
def test_each_token_has_its_scope(guarded, served_folder, token, use, manage):
    with Client(guarded.address, token) as client:
        expect(uses(client), use)
        expect(manages(client, served_folder), manage)


def test_health_needs_no_token(guarded):
    assert health(guarded.address) == "SERVING"


def test_a_client_may_name_nothing_outside_the_allowed_folders(client, served_folder, tmp_path):
    outside = graphs.save(graphs.scale(1), tmp_path / "outside.onnx")
    link = served_folder / ".link.onnx"
    link.symlink_to(outside)
    climbing = f"{served_folder}/../{tmp_path.name}/outside.onnx"
    for source in (outside, tmp_path, tmp_path / "absent.onnx", climbing, link, f"{served_folder}-twin/m.onnx"):
        with refused("PERMISSION_DENIED", "--allow-folder"):
            client.load("outside", str(source))
    link.unlink()


def test_the_operator_may_allow_a_folder_but_has_not_allowed_the_hub(tmp_path):
    file = graphs.save(graphs.scale(1), tmp_path / "inside.onnx")
    with serve("--allow-folder", tmp_path, env={"HF_HUB_OFFLINE": "1"}) as server, Client(server.address) as client:
        assert client.list() == []
        client.load("inside", str(file))
        assert client.infer("inside", {"x": [4]})["y"].tolist() == [4]
        with refused("PERMISSION_DENIED", "--allow-hub"):
            client.load("hub", "hf://org/repo")


def test_a_host_name_is_judged_by_its_address():
    assert resolve_host("localhost").is_loopback
    assert resolve_host("[::1]") == ip_address("::1")
