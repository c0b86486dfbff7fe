"""Judges Kokoro in parts.

It takes the sine of a running phase, and then the phases of a spectrum with bins that are 0 but for rounding. Both
magnify rounding without bound, so two right waveforms differ as much as they are loud. The network is therefore cut at
those two tensors: each becomes an output, and the layers after it are given ONNX Runtime's value.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks import networks
from benchmarks.accuracy import Answer, MismatchError, require_close
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime

_TOLERANCE = 1e-3
# With their ranks.
_CUTS = {
    "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0": 3,
    "/decoder/decoder/generator/STFT_output_0": 4,
}


def cut_file() -> Path:
    file = networks.CACHE / "kokoro-cut.onnx"
    if not file.exists():
        model = _with_cuts_as_outputs()
        model.graph.input.extend(_tensor(_given(name), rank) for name, rank in _CUTS.items())
        for node in model.graph.node:
            node.input[:] = [_given(name) if name in _CUTS else name for name in node.input]
        onnx.save(model, draft := file.with_suffix(".draft"))
        draft.replace(file)
    return file


def judge(run_cut: Callable[[Tensors], Answer]) -> Callable[[Tensors, Answer], str]:
    """`run_cut` runs the cut file. The answer of the whole one can only be asked to be as long, and finite."""
    peer = onnx_runtime(_with_cuts_as_outputs().SerializeToString(), 1)

    def check(feeds: Tensors, answer: Answer) -> str:
        expected = peer(feeds)
        ours, theirs = answer["waveform"], expected["waveform"]
        if ours.shape != theirs.shape or not np.isfinite(ours).all():
            raise MismatchError("the waveform is not finite, or not as long as ONNX Runtime's")
        parts = run_cut(feeds | {_given(name): expected[name] for name in _CUTS})
        return f"{require_close(parts, expected, _TOLERANCE):.0e} in parts"

    return check


def _with_cuts_as_outputs() -> onnx.ModelProto:
    model = onnx.load(networks.path("kokoro"))
    model.graph.output.extend(_tensor(name, rank) for name, rank in _CUTS.items())
    return model


def _tensor(name: str, rank: int) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * rank)


def _given(name: str) -> str:
    return f"{name} (given)"
