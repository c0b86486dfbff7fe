"""ResNet-50 and BERT-base with seeded weights against ONNX Runtime, on a real GPU."""

import onnxruntime
import pytest

from benchmarks import inputs, seeded
from tests.cuda.loading import ON_HARDWARE, load_on, sentences
from tests.runtime.harness import assert_close, assert_compiled, assert_same_bits

pytestmark = pytest.mark.skipif(not ON_HARDWARE, reason="run by `make test-gpu`")
NETWORKS = {
    "resnet50": lambda: (seeded.resnet_model(), [inputs.images(batch, seed=batch) for batch in (1, 9, 2)]),
    "bert": lambda: (seeded.bert_model(), [sentences(*shape) for shape in ((1, 128), (9, 200), (1, 7))]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_network(driver, name):
    model, requests = NETWORKS[name]()
    peer = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = [{"y": peer.run(None, feeds)[0]} for feeds in requests]
    for precision, tolerance in (("fp32", 1e-4), ("tf32", 1e-2), ("fp16", 1e-2), ("bf16", 5e-2)):
        network = load_on(driver, model, precision=precision)
        assert_compiled(network)
        for feeds, together, wanted in zip(requests, network.run_batch(requests), expected, strict=True):
            assert_close(together, wanted, tolerance)
            # The first run launches, the second captures, and the third replays.
            for _ in range(3):
                assert_same_bits(network.run(feeds), together)
