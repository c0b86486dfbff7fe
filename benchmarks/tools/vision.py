"""Classifiers, detectors, segmenters and recurrent networks from PyTorch."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.accuracy import FP32_TOLERANCE, Answer, MismatchError, require_close
from benchmarks.inputs import Tensors, images, noise
from benchmarks.peers import onnx_runtime
from benchmarks.tools.base import Environment, ToolFile, close_to_the_peer

_TORCHVISION = Environment(
    "torchvision",
    (
        *("onnx==1.24.0", "onnx-ir==1.2.0", "onnxscript==0.7.2", "timm==1.0.22"),
        *("torch==2.14.1", "torchvision==0.29.1", "transformers==5.27.1", "ultralytics==8.4.190"),
    ),
)


def _file(
    name: str, workloads: Mapping[str, Tensors], judge: Callable[[Path, Tensors, Answer], str] = close_to_the_peer
) -> ToolFile:
    return ToolFile(
        name,
        lambda folder: _TORCHVISION.run("export_vision.py", name, folder / "model.onnx"),
        lambda _: workloads,
        judge,
    )


def _picture(name: str, *shape: int) -> Tensors:
    return {name: np.random.default_rng(0).random(shape, np.float32)}


def _same_detections(file: Path, feeds: Tensors, answer: Answer) -> str:
    """Detections whose scores differ only by rounding may come in either order."""
    expected = onnx_runtime(file, 1)(feeds)
    if not len(expected["scores"]):
        raise MismatchError("ONNX Runtime detects nothing, so there is nothing to compare")
    error = require_close(answer, {"scores": expected["scores"]})
    distances = np.abs(expected["boxes"][:, None] - answer["boxes"]).max(2)
    is_rival = np.abs(expected["scores"][:, None] - answer["scores"]) < FP32_TOLERANCE * expected["scores"].max()
    nearest = np.where(is_rival & (expected["labels"][:, None] == answer["labels"]), distances, np.inf).argmin(1)
    return f"{max(error, require_close({name: answer[name][nearest] for name in expected}, expected)):.0e}"


_SERIES = {f"{batch} x 96 steps": noise("series", batch, 96, 32) for batch in (1, 32)}

FILES = [
    *(
        _file(name, {"224 x 224": images(1)})
        for name in ("efficientnet", "swin", "convnext", "googlenet", "shufflenet")
    ),
    *(
        _file(name, {"300 x 400": _picture("image", 3, 300, 400)}, _same_detections)
        for name in ("ssdlite", "faster-rcnn")
    ),
    _file("deeplab", {"520 x 520": noise("pixel_values", 1, 3, 520, 520)}),
    _file("detr", {"320 x 416": _picture("pixel_values", 1, 3, 320, 416)}),
    _file("yolo11", {"640 x 640": _picture("images", 1, 3, 640, 640)}),
    *(_file(name, _SERIES) for name in ("lstm", "gru", "bilstm")),
]
