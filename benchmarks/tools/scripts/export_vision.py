"""Exports one of torchvision's, Ultralytics' or torch.nn's networks, or DETR, as its own documentation does.

Usage: python export_vision.py NAME FILE. Only DETR has trained weights; the rest are seeded.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

_DETECTIONS = ["boxes", "scores", "labels"]


def calibrated(model: nn.Module, run: Callable[[nn.Module], object]) -> nn.Module:
    """Batch norms get the statistics of some noise, so that no layer's values die away or grow."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
            nn.init.normal_(module.bias, 1.0, 0.2)
    with torch.no_grad():
        run(model)
    return model.eval()


def classifier(create: Callable[[], nn.Module], file: Path) -> None:
    model = calibrated(create(), lambda model: model(torch.randn(4, 3, 224, 224)))
    _export(model, torch.zeros(2, 3, 224, 224), file, "pixel_values", ["logits"], {0: "batch"})


def detector(create: Callable[..., nn.Module], names: list[str], file: Path, **options: Any) -> None:
    """With its resizing and its post-processing, for one image of any size."""
    model = calibrated(create(weights_backbone=None, **options), lambda model: model(list(torch.rand(4, 3, 320, 320))))
    _export(model, [torch.rand(3, 300, 400)], file, "image", names, {1: "height", 2: "width"})


def deeplab(file: Path) -> None:
    create = models.segmentation.deeplabv3_mobilenet_v3_large
    model = calibrated(create(weights_backbone=None), lambda model: model(_tinted_noise(8, 160)))
    _export(
        model, torch.zeros(2, 3, 320, 320), file, "pixel_values", ["out"], {0: "batch", 2: "height", 3: "width"}, 11
    )


def _tinted_noise(count: int, side: int) -> torch.Tensor:
    """The images differ in their means, which is all that a batch norm after a global pool sees."""
    return torch.randn(count, 3, side, side) + torch.randn(count, 3, 1, 1)


def detr(file: Path) -> None:
    import transformers

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    _export(model, torch.zeros(2, 3, 320, 416), file, "pixel_values", ["logits", "pred_boxes"], {0: "batch"})


def yolo(file: Path) -> None:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(file.parent)}
    from ultralytics import YOLO

    os.chdir(file.parent)
    network = YOLO("yolo11n.yaml")
    calibrated(network.model, lambda model: model(torch.rand(4, 3, 320, 320)))
    Path(network.export(format="onnx", imgsz=640, simplify=False)).rename(file)


class Forecaster(nn.Module):
    """Two recurrent layers, and a linear one on the last step."""

    def __init__(self, kind: Callable[..., nn.Module], bidirectional: bool) -> None:
        super().__init__()
        self.layers = kind(32, 128, num_layers=2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(128 * (1 + bidirectional), 24)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(series)[0][:, -1])


def recurrent(kind: Callable[..., nn.Module], file: Path, bidirectional: bool = False) -> None:
    model = Forecaster(kind, bidirectional).eval()
    _export(model, torch.zeros(1, 96, 32), file, "series", ["forecast"], {0: "batch", 1: "steps"})


def _export(
    model: nn.Module, example: Any, file: Path, name: str, outputs: list[str], axes: dict[int, str], opset: int = 17
) -> None:
    names = {"input_names": [name], "output_names": outputs}
    torch.onnx.export(model, (example,), file, dynamo=False, opset_version=opset, dynamic_axes={name: axes}, **names)


RECIPES: dict[str, Callable[[Path], None]] = {
    "efficientnet": partial(classifier, models.efficientnet_b0),
    "swin": partial(classifier, models.swin_t),
    "convnext": partial(classifier, partial(models.convnext_tiny, layer_scale=0.2)),
    "googlenet": partial(classifier, partial(models.googlenet, aux_logits=False, init_weights=False)),
    "shufflenet": partial(classifier, models.shufflenet_v2_x1_0),
    "ssdlite": partial(detector, models.detection.ssdlite320_mobilenet_v3_large, _DETECTIONS),
    "faster-rcnn": partial(
        detector,
        models.detection.fasterrcnn_mobilenet_v3_large_320_fpn,
        ["boxes", "labels", "scores"],
        box_score_thresh=0.012,
    ),
    "deeplab": deeplab,
    "detr": detr,
    "yolo11": yolo,
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
    "bilstm": partial(recurrent, nn.LSTM, bidirectional=True),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    RECIPES[sys.argv[1]](Path(sys.argv[2]).resolve())
