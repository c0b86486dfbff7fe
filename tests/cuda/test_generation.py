"""Small decoders on a GPU."""

import pytest

from inferloom.backends.cuda import backend
from inferloom.backends.cuda.backend import CudaBackend
from inferloom.runtime import Options
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.generation.networks import VOCABULARY, decoder, generate, greedy_by_onnx_runtime, load_decoder, prompt
from tests.runtime.harness import assert_close


def on_gpu(driver, spelling, precision="fp32"):
    class OnGpu(Options):
        def create_backends(self):
            return [CudaBackend(self.settings, driver)]

    found = load_decoder(decoder(spelling), OnGpu(precision=precision))
    assert not found.reason
    return found


def test_the_cache_never_crosses_to_the_host():
    found = on_gpu(EmulatedDriver(device := EmulatedDevice()), "grouped")
    device.uploaded = device.downloaded = 0
    (rows,) = generate(found, [prompt(126)], 4)
    assert_close({"logits": rows}, {"logits": greedy_by_onnx_runtime(decoder("grouped"), prompt(126), 4)}, 1e-4)
    # A step sends its table and tokens, and fetches the table's status and one row of logits.
    assert device.downloaded < 4 * (4 * VOCABULARY + 4096) and device.uploaded < 4 * 8192 < found.page_bytes * 3


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "is_fused"), [("fp16", True), ("fp32", False)])
def test_logits_keep_their_bits_in_a_crowd(driver, monkeypatch, precision, is_fused):
    """Where attention is not fused, keys are gathered from their pages."""
    if not is_fused:
        monkeypatch.setattr(backend, "is_trusted", lambda device, family, cache: family.kind != "attention")
    found, prompts = on_gpu(driver, "spelt out", precision), [prompt(70), prompt(3, 1)]
    for tokens, rows in zip(prompts, generate(found, prompts, 2), strict=True):
        assert_close({"row": rows[0]}, {"row": greedy_by_onnx_runtime(decoder("spelt out"), tokens, 1)[0]}, 1e-2)
        assert rows.tobytes() == generate(found, [tokens], 2)[0].tobytes()
