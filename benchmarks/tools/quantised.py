"""Files with 8-bit activations, from ONNX Runtime's static and dynamic quantisers with their default types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

import inferloom
from benchmarks import networks
from benchmarks.accuracy import Answer, MismatchError, require_close
from benchmarks.inputs import Tensors, images, noise, text
from benchmarks.peers import Run, onnx_runtime
from benchmarks.tools import language, vision
from benchmarks.tools.base import ToolFile

# Two right answers lie this much nearer to the float one or further from it, by the luck of their roundings.
_LUCK = 1.15
_FORECASTS = 128


class _Examples(quantization.CalibrationDataReader):
    def __init__(self, example: Callable[..., Tensors]) -> None:
        self._examples = (example(seed=seed) for seed in range(1, 5))

    def get_next(self) -> Tensors | None:
        return next(self._examples, None)


def _static(example: Callable[..., Tensors], format_: str, **options: Any) -> Callable[[Path, Path], None]:
    options["quant_format"] = quantization.QuantFormat[format_]
    if format_ == "QOperator":  # It warns that signed activations are slow on x86.
        options["activation_type"] = quantization.QuantType.QUInt8

    def quantise(source: Path, file: Path) -> None:
        quantization.quant_pre_process(source, prepared := file.with_name("prepared.onnx"), skip_symbolic_shape=True)
        quantization.quantize_static(prepared, file, _Examples(example), **options)
        prepared.unlink()

    return quantise


# The quantiser cannot infer the types after ONNX Runtime's own operators.
_dynamic = partial(quantization.quantize_dynamic, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def _as_close_to_float(source: Callable[[], Path], file: Path, feeds: Tensors, answer: Answer) -> str:
    """One rounding that falls the other way changes all those after it, so ONNX Runtime differs from itself."""
    exact, *peers = (run(feeds) for run in _oracles(source(), file))
    return _compare(exact, peers, answer)


def _as_close_on_many_series(file: Path, feeds: Tensors, answer: Answer) -> str:
    """One forecast has so few numbers that one right answer in eight would fail. So the sample is larger."""
    ours, shape = inferloom.load(file).run, feeds["series"].shape
    require_close(answer, ours(feeds))
    more = np.random.default_rng(0).standard_normal((_FORECASTS // shape[0], *shape), np.float32)
    pooled, exact, *peers = (
        {"forecast": np.stack([run({"series": each})["forecast"] for each in (feeds["series"], *more)])}
        for run in (ours, *_oracles(_made("lstm")(), file))
    )
    return _compare(exact, peers, pooled)


def _oracles(source: Path, file: Path) -> list[Run]:
    return [onnx_runtime(source, 1), onnx_runtime(file, 1), onnx_runtime(file, 1, optimise=False)]


def _compare(exact: Answer, peers: Sequence[Answer], answer: Answer) -> str:
    worst = 0.0
    for name, wanted in exact.items():
        if (answer[name].dtype, answer[name].shape) != (wanted.dtype, wanted.shape):
            raise MismatchError(f"output {name!r} is {answer[name].dtype} {list(answer[name].shape)}")
        ours, *theirs = (float(np.linalg.norm(each[name] - wanted)) for each in (answer, *peers))
        if not ours <= _LUCK * min(theirs):
            raise MismatchError(f"output {name!r} is {ours:.3g} from the float one; ONNX Runtime is {min(theirs):.3g}")
        worst = max(worst, ours / min(theirs))
    return f"{worst:.2f} of its own"


def _file(
    name: str, source: Callable[[], Path], quantise: Callable[[Path, Path], None], workloads: Mapping[str, Tensors]
) -> ToolFile:
    judge = partial(_as_close_to_float, source)
    return ToolFile(name, lambda folder: quantise(source(), folder / "model.onnx"), lambda _: workloads, judge)


def _both_formats(
    name: str,
    source: Callable[[], Path],
    example: Callable[..., Tensors],
    workloads: Mapping[str, Tensors],
    **options: Any,
) -> list[ToolFile]:
    return [
        _file(f"{name}-{format_.lower()}", source, _static(example, format_, **options), workloads)
        for format_ in ("QDQ", "QOperator")
    ]


def _made(name: str) -> Callable[[], Path]:
    return lambda: next(file for file in (*language.FILES, *vision.FILES) if file.name == name).path()


_RESNET, _MINILM = (partial(networks.path, name) for name in ("resnet50", "minilm"))
_IMAGE, _SENTENCES = partial(images, 1), partial(text, 4, 64, padded=True)
_PICTURE, _TEXT = {"224 x 224": _IMAGE()}, {"1 x 16": text(1, 16), "4 x 64": _SENTENCES()}
_SERIES = {f"{batch} x 96 steps": noise("series", batch, 96, 32) for batch in (1, 32)}

FILES = [
    *_both_formats("efficientnet", _made("efficientnet"), _IMAGE, _PICTURE, per_channel=True),
    *_both_formats("googlenet", _made("googlenet"), _IMAGE, _PICTURE),
    *_both_formats("resnet50", _RESNET, _IMAGE, _PICTURE, per_channel=True),
    # With its masks and norms in bytes too, nothing would be left of its answers.
    *_both_formats("minilm", _MINILM, _SENTENCES, _TEXT, op_types_to_quantize=["MatMul", "Gather"]),
    _file("minilm-optimised-dynamic", _made("minilm-optimised"), _dynamic, _TEXT),
    replace(_file("lstm-dynamic", _made("lstm"), _dynamic, _SERIES), judge=_as_close_on_many_series),
]
