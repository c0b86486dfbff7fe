"""For each of the networks beyond the main four: some requests, and how an answer to one is judged."""

from collections.abc import Callable
from functools import partial

import inferloom
from benchmarks import inputs, kokoro, networks
from benchmarks.accuracy import Answer, require_close, require_same_directions
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime

# ONNX Runtime differs from itself by 8e-5 on Piper when its optimiser is turned off.
_PIPER_TOLERANCE = 1e-3

# What is timed.
_WORKLOADS: dict[str, dict[str, Callable[[], Tensors]]] = {
    "minilm-int8": {"16x64": partial(inputs.text, 16, 64)},
    "piper": {"40 phonemes": partial(inputs.piper_phonemes, 40)},
    "kokoro": {"30 phonemes": partial(inputs.kokoro_phonemes, 30)},
    "distilgpt2": {"64 new": partial(inputs.decoding, 1, 64, 0), "1 after 128": partial(inputs.decoding, 1, 1, 128)},
    "whisper": {"30 s": partial(inputs.noise, "input_features", 1, 80, 3000)},
    "mobilenet": {"1": partial(inputs.images, 1)},
    "unet": {"256x256": partial(inputs.noise, "pixel_values", 1, 3, 256, 256)},
    "ocr-detector": {"480x640": partial(inputs.written_lines, 480, 640)},
    "ocr-reader": {"48x320": partial(inputs.written_lines, 48, 320)},
    "ocr-angle": {"48x192": partial(inputs.written_lines, 48, 192)},
    "magika": {"1": partial(inputs.file_bytes, 1)},
    "basic-pitch": {"2 s": partial(inputs.noise, "serving_default_input_2:0", 1, 43844, 1)},
}


def workloads(name: str) -> dict[str, Tensors]:
    return {size: make() for size, make in _WORKLOADS[name.removesuffix("-torchscript")].items()}


def judge(name: str) -> Callable[[Tensors, Answer], str]:
    """A function that raises unless an answer to some inputs agrees with ONNX Runtime's, and says how nearly."""
    if name == "kokoro":
        return kokoro.judge(inferloom.load(kokoro.cut_file()).run)
    peer = onnx_runtime(networks.path(name), 1)
    if name == "minilm-int8":
        return lambda feeds, answer: f"cosine {require_same_directions(answer, peer(feeds)):.3f}"
    check = partial(require_close, tolerance=_PIPER_TOLERANCE) if name == "piper" else require_close
    return lambda feeds, answer: f"{check(answer, peer(feeds)):.0e}"
