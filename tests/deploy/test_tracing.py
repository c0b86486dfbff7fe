"""Spans reach the OpenTelemetry Collector's OTLP receiver. otel-tui is a build of it that shows what it gets."""

import fcntl
import os
import pty
import re
import select
import socket
import struct
import subprocess
import termios
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from inferloom_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.deploy import outside
from tests.server import graphs
from tests.server.calls import request, tensor
from tests.server_process import environment, free_port, serve

pytestmark = outside.MARKS

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


class Screen:
    def __init__(self, terminal):
        self._terminal, self._written = terminal, b""

    def press(self, keys):
        self._written = b""
        os.write(self._terminal, keys)

    def shows(self, *phrases):
        while select.select([self._terminal], [], [], 0)[0]:
            self._written += os.read(self._terminal, 1 << 16)
        text = re.sub(r"\x1b(\[[0-9;?]*[a-zA-Z]|\(B)", "", self._written.decode(errors="replace"))
        return all(phrase in text for phrase in phrases)


@contextmanager
def collector(ports, home):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 120, 300, 0, 0))
    flags = ["--host=127.0.0.1", f"--grpc={ports['grpc']}", f"--http={ports['http/protobuf']}"]
    process = subprocess.Popen(
        ["setsid", "--ctty", outside.program("otel-tui"), *flags, "--disable-internal-metrics"],
        env=environment({"TERM": "xterm", "HOME": home, "LANG": "C.UTF-8"}),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    try:
        for port in ports.values():
            outside.eventually(lambda port=port: socket.create_connection(("127.0.0.1", port)), OSError).close()
        yield Screen(ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_gets_the_spans(protocol, tmp_path):
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": "replica-one",
    }
    file = graphs.save(graphs.scale(2), tmp_path / "double.onnx")
    with collector(ports, tmp_path) as screen:
        with serve(file, env=variables) as server, grpc.insecure_channel(server.address) as channel:
            parent = [("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")]
            InferenceServiceStub(channel).Infer(request("double", tensor("x", np.float32([1]))), metadata=parent)
        outside.eventually(lambda: screen.shows("replica-one"), seconds=30)
        screen.press(b"\r")
        expected = ("inferloom.request", "inferloom.wait", "inferloom.batch", TRACE, "inferloom.model: double")
        outside.eventually(lambda: screen.shows(*expected), seconds=30)
