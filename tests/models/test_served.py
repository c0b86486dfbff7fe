"""Real networks, called through a server process and the client, give ONNX Runtime's answers."""

import pytest

from benchmarks import inputs, networks
from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from inferloom_client import Client
from tests.server_process import serve

pytestmark = pytest.mark.models


class Served:
    """Serves the subclass's `network` once for all of its cases, so each case follows other shapes."""

    @pytest.fixture(scope="class")
    @classmethod
    def check(cls):
        file = networks.path(cls.network)
        peer = onnx_runtime(file, threads=1)
        with serve(f"{cls.network}={file}") as server, Client(server.address) as client:
            yield lambda feeds: require_close(client.infer(cls.network, feeds, timeout=120), peer(feeds))


class TextEncoder(Served):
    @pytest.mark.parametrize(("batch", "length"), [(1, 16), (16, 64), (1, 2), (3, 37), (1, 128), (1, 512)])
    def test_full_rows(self, check, batch, length):
        check(inputs.text(batch, length))

    @pytest.mark.parametrize(("batch", "length"), [(1, 16), (5, 23), (16, 64), (2, 200)])
    def test_padded_rows(self, check, batch, length):
        check(inputs.text(batch, length, padded=True))

    def test_rows_padded_on_the_left(self, check):
        check({name: rows[:, ::-1].copy() for name, rows in inputs.text(4, 70, padded=True).items()})

    def test_one_shape_with_different_masks(self, check):
        for seed in range(3):
            check(inputs.text(3, 20, padded=True, seed=seed))

    def test_sentence_pairs(self, check):
        feeds = inputs.text(2, 31)
        feeds["token_type_ids"][:, 12:] = 1
        check(feeds)


class ImageClassifier(Served):
    @pytest.mark.parametrize("batch", [1, 8, 3])
    def test_images(self, check, batch):
        check(inputs.images(batch, seed=batch))


class TestMiniLM(TextEncoder):
    network = "minilm"


class TestBert(TextEncoder):
    network = "bert"


class TestResNet50(ImageClassifier):
    network = "resnet50"


class TestViT(ImageClassifier):
    network = "vit"
