"""TLS, mutual TLS, Unix sockets, and which ports are opened."""

import socket
import ssl
import urllib.request

import pytest
import trustme

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.server import read_credentials
from inferloom_client import TLS, Client
from tests.server.calls import call, command, factor, refused
from tests.server_process import HTTP, serve

AS_BY_DEFAULT = {"INFERLOOM_NO_HTTP": False}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ours")
    theirs.cert_pem.write_to_path(folder / "theirs")
    for name, authority in {"server": ours, "client": ours, "stranger": theirs}.items():
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / name)
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def serve_tls(served_folder, pem, *more):
    return serve(
        served_folder / "double.onnx", "--tls-cert", pem / "server", "--tls-key", pem / "server.key", *HTTP, *more
    )


def accepts(server, tls):
    with Client(server.address, tls=tls) as client:
        assert factor(client, "double") == 2
    accepts_http(server, tls)


def accepts_http(server, tls):
    context = ssl.create_default_context(cafile=tls and tls.ca)
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    url = f"{'https' if tls else 'http'}://{server.http_address}/v2/models/double/infer"
    body = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [100000], "data": [%b3]}]}' % (b"1," * 99_999)
    with urllib.request.urlopen(url, body, timeout=60, context=context) as reply:
        assert reply.read().endswith(b"2.0,6.0]}]}\n")


def refuses(server, tls):
    with refused("UNAVAILABLE"):
        accepts(server, tls)
    with pytest.raises(OSError):
        accepts_http(server, tls)


def test_tls(served_folder, pem):
    with serve_tls(served_folder, pem) as server:
        accepts(server, TLS(pem / "ours"))
        for tls in (None, TLS(pem / "theirs")):
            refuses(server, tls)


def test_mutual_tls(served_folder, pem):
    with serve_tls(served_folder, pem, "--client-ca", pem / "ours") as server:
        accepts(server, TLS(pem / "ours", pem / "client", pem / "client.key"))
        for tls in (TLS(pem / "ours"), TLS(pem / "ours", pem / "stranger", pem / "stranger.key")):
            refuses(server, tls)
        flags = ["--server-ca", pem / "ours", "--client-cert", pem / "client", "--client-key", pem / "client.key"]
        assert "double" in command("list", "--server", server.address, *flags).stdout


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (["server", None, None], "both --tls-cert and --tls-key"),
        ([None, None, "ours"], "both --tls-cert and --tls-key"),
        (["server", "client.key", None], "not a PEM certificate and its unencrypted key"),
        (["server", "server.key", "server.key"], "holds no PEM certificate"),
        (["absent", "server.key", None], "cannot read .*absent"),
    ],
)
def test_unusable_files_stop_the_start(pem, files, phrase):
    with pytest.raises(InvalidArgumentError, match=phrase):
        read_credentials(*(name and pem / name for name in files))


def test_a_unix_socket_is_local_and_is_not_taken_from_a_live_server(served_folder, tmp_path):
    arguments = ["--unix-socket", tmp_path / "s", "--host", "0.0.0.0"]
    with serve(*arguments, env=AS_BY_DEFAULT) as server, Client(f"unix:{tmp_path / 's'}") as client:
        assert server.address.startswith("unix:") and server.url is None
        assert "another server is listening" in command("serve", *arguments).stderr
        client.load("double", served_folder / "double.onnx")
        assert factor(client, "double") == 2


@pytest.mark.slow
def test_http_beyond_loopback_beside_a_unix_socket_closes_the_manage_scope(tmp_path):
    with serve("--unix-socket", tmp_path / "s", "--host", "0.0.0.0", *HTTP) as server:
        call(server, "/v2/repository/models/m/unload", b"").require(403, "needs an admin token")
        assert call(server, "/v2", headers={"Host": "inference.example"}).status == 200
        page = {"Host": "inference.example", "Origin": "http://inference.example"}
        call(server, "/v2", headers=page).require(403, "--allow-origin")


@pytest.mark.slow
def test_a_port_that_was_asked_for_must_be_free():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", "--port", 0, "--metrics-port", 0, "--http-port", taken.getsockname()[1])
    assert done.returncode == 1 and "Address already in use; choose another --http-port" in done.stderr


@pytest.mark.slow
def test_a_command_line_with_no_http_port_starts_twice(served_folder):
    file = served_folder / "double.onnx"
    with serve(file, env=AS_BY_DEFAULT), serve(file, env=AS_BY_DEFAULT) as second, Client(second.address) as client:
        assert factor(client, "double") == 2
        assert "Going on without HTTP" in second.log() and second.url is None
