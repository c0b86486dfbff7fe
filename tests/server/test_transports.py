"""TLS, mutual TLS and Unix sockets."""

import pytest
import trustme

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.server import read_credentials
from inferloom_client import TLS, Client
from tests.server.calls import command, factor, refused
from tests.server_process import serve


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
    return serve(served_folder / "double.onnx", "--tls-cert", pem / "server", "--tls-key", pem / "server.key", *more)


def accepts(server, tls):
    with Client(server.address, tls=tls) as client:
        assert factor(client, "double") == 2


def test_tls(served_folder, pem):
    with serve_tls(served_folder, pem) as server:
        accepts(server, TLS(pem / "ours"))
        for tls in (None, TLS(pem / "theirs")):
            with refused("UNAVAILABLE"):
                accepts(server, tls)


def test_mutual_tls(served_folder, pem):
    with serve_tls(served_folder, pem, "--client-ca", pem / "ours") as server:
        accepts(server, TLS(pem / "ours", pem / "client", pem / "client.key"))
        for tls in (TLS(pem / "ours"), TLS(pem / "ours", pem / "stranger", pem / "stranger.key")):
            with refused("UNAVAILABLE"):
                accepts(server, tls)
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
    with serve(*arguments) as server, Client(f"unix:{tmp_path / 's'}") as client:
        assert server.address.startswith("unix:")
        assert "another server is listening" in command("serve", *arguments).stderr
        client.load("double", served_folder / "double.onnx")
        assert factor(client, "double") == 2
