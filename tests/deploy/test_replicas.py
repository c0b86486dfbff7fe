"""Two real servers behind a real Traefik, with the compose file's flags and routes."""

import json
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from inferloom_client import Client
from tests.deploy.outside import DEPLOY, DIGITS, MARKS, SEVEN, compose, eventually, program, running
from tests.protocol.calls import inputs, streaming
from tests.server import graphs
from tests.server_process import HTTP, free_port, serve

pytestmark = MARKS

SENDERS, MOST_REQUESTS = 4, 50_000


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_replicas_share_the_requests_and_one_stops_without_loss(tmp_path, protocol):
    http_address = f"127.0.0.1:{free_port()}"
    services, address = compose("replicas")["services"], f"127.0.0.1:{free_port()}"
    flags = [
        flag.replace("=:8001", f"={address}")
        .replace("=:8000", f"={http_address}")
        .replace("/etc/traefik", str(DEPLOY / "traefik"))
        for flag in services["traefik"]["command"]
    ]
    arguments = (DIGITS, *HTTP, "--watch", "--watch-interval", 0.2, "--keep-uploads", tmp_path / "uploads")
    settings = services["inferloom"]["environment"]
    image, done = inputs(image=np.array(json.loads(SEVEN.read_text())["image"], np.float32)), threading.Event()

    def answered(server):
        return server.metric("inferloom_requests_total", outcome="ok")

    def over_grpc():
        return triton.infer("digits", image, client_timeout=60).as_numpy("probabilities")

    def over_http():
        tensor = {
            "name": "image",
            "datatype": "FP32",
            "shape": [1, 1, 8, 8],
            "data": json.loads(SEVEN.read_text())["image"],
        }
        body = json.dumps({"inputs": [tensor]}).encode()
        with urllib.request.urlopen(f"http://{http_address}/v2/models/digits/infer", body, timeout=60) as reply:
            return json.load(reply)["outputs"][0]["data"]

    def send():
        """Neither client tries again, so a lost request shows."""
        for _ in range(MOST_REQUESTS):
            if done.wait(0.001):
                return
            assert np.argmax(over_grpc() if protocol == "grpc" else over_http()) == 7

    with (
        serve(*arguments, env=settings) as first,
        serve(*arguments, env=settings) as second,
        running(
            program("traefik"),
            *flags,
            env={
                "REPLICAS": f"{first.address} {second.address}",
                "HTTP_REPLICAS": f"{first.http_address} {second.http_address}",
            },
        ),
        InferenceServerClient(address) as triton,
        Client(address) as client,
    ):
        eventually(triton.is_server_ready, ignoring=InferenceServerException)
        eventually(over_http, ignoring=OSError)
        with streaming(triton) as reply:
            for _ in range(2):
                triton.async_stream_infer("digits", image)
                assert reply()[0].as_numpy("probabilities").argmax() == 7

        client.load("double", graphs.save(graphs.scale(2), tmp_path / "double.onnx"))
        eventually(lambda: all(each.metric("inferloom_models_loaded") == 2 for each in (first, second)))

        with ThreadPoolExecutor(SENDERS) as threads:
            senders = [threads.submit(send) for _ in range(SENDERS)]
            try:
                eventually(lambda: answered(first) + answered(second) > 400)
                assert 0.6 < answered(first) / answered(second) < 1.6
                first.process.terminate()
                assert first.process.wait(60) == 0
                before = answered(second)
                time.sleep(1)
                eventually(lambda: answered(second) > before + 100 or any(each.done() for each in senders))
            finally:
                done.set()
            for sender in senders:
                sender.result()
        assert client.infer("double", {"x": [3]})["y"] == 6
