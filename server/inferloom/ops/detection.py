"""The last steps of a detector: decoding boxes, and suppressing those that overlap a better one."""

from typing import Any

import numpy as np
from onnx.defs import OpSchema

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define
from inferloom.ops.domain import declare


def _suppress(corners: np.ndarray, scores: np.ndarray, eligible: np.ndarray, most: int, overlap: float) -> list[int]:
    """The boxes that are kept, best first, with NaN as the lowest score. `corners` is [box, low or high, axis]."""
    left = np.flatnonzero(eligible)
    left = left[np.argsort(np.where(np.isnan(scores), np.inf, -scores)[left], kind="stable")]
    kept: list[int] = []
    while len(left) and len(kept) < most:
        kept.append(left[0])
        low, high = corners[left, 0], corners[left, 1]
        areas = (high - low).prod(1)
        shared = np.maximum(np.minimum(high[1:], high[0]) - np.maximum(low[1:], low[0]), 0).prod(1)
        left = left[1:][~(shared / (areas[1:] + areas[0] - shared) > overlap)]
    return kept


def _around(centres: np.ndarray, extents: np.ndarray) -> np.ndarray:
    return np.stack([centres - extents / 2, centres + extents / 2], -2)


def _non_max_suppression(
    call: Call, boxes: np.ndarray, scores: np.ndarray, most: Any = None, overlap: Any = None, least: Any = None
) -> np.ndarray:
    _suppressed_shape(call, boxes, scores, most, overlap, least)
    if call["center_point_box"]:
        corners = _around(boxes[..., :2], boxes[..., 2:])
    else:
        corners = np.sort(boxes.reshape(*boxes.shape[:2], 2, 2), 2)
    most, overlap = (0 if each is None or not each.size else each.item() for each in (most, overlap))
    eligible = np.ones(scores.shape, bool) if least is None or not least.size else scores > least.item()
    selected = [
        (image, class_, box)
        for image, class_ in np.argwhere(eligible.any(2))
        for box in _suppress(corners[image], scores[image, class_], eligible[image, class_], most, overlap)
    ]
    return np.array(selected, np.int64).reshape(-1, 3)


def _suppressed_shape(call: Call, boxes: Tensor, scores: Tensor, *limits: Tensor) -> Shape:
    problem = ("boxes of shape {} do not fit scores of shape {}", boxes.shape, scores.shape)
    call.require(int(len(scores.shape) == 3), *problem)
    call.same(boxes.shape, (scores.shape[0], scores.shape[2], 4), *problem)
    for limit in (each for each in limits if each is not None):
        is_single = sizes.at_most(sizes.product(limit.shape), 1)
        call.require(is_single, "a limit has shape {}; expected one element", limit.shape)
    return sizes.symbol(), 3


def _detection_shapes(
    call: Call, encodings: Tensor = None, scores: Tensor = None, anchors: Tensor = None
) -> list[Shape]:
    most = call["max_detections"] * (1 if call["use_regular_nms"] else call["max_classes_per_detection"])
    call.require(int(min(most, call["max_classes_per_detection"]) > 0), "it is to find no detections")
    if encodings is not None:
        problem = ("encodings {}, scores {} and anchors {} do not fit", encodings.shape, scores.shape, anchors.shape)
        count = anchors.shape[0] if anchors.shape else 0
        call.same((*encodings.shape, *anchors.shape, *scores.shape[:-1]), (1, count, 4, count, 4, 1, count), *problem)
        call.require(sizes.less(1, scores.shape[-1]), *problem)
    return [(1, most, 4), (1, most), (1, most), (1,)]


def _detect(call: Call, *inputs: np.ndarray) -> list[np.ndarray]:
    shapes: Any = _detection_shapes(call, *inputs)
    (encodings,), (scores,), anchors = (each.astype(np.float32) for each in inputs)
    scores = scores[:, 1:]
    encodings = encodings / np.array([call[f"scale_{name}"] for name in "yxhw"], np.float32)
    corners = _around(encodings[:, :2] * anchors[:, 2:] + anchors[:, :2], np.exp(encodings[:, 2:]) * anchors[:, 2:])

    def survivors(column: np.ndarray, most: int) -> list[int]:
        return _suppress(corners, column, column >= call["nms_score_threshold"], most, call["nms_iou_threshold"])

    if call["use_regular_nms"]:
        per_class = call["detections_per_class"]
        found = [(box, class_) for class_, column in enumerate(scores.T) for box in survivors(column, per_class)]
        found = sorted(found, key=lambda pair: -scores[pair])[: call["max_detections"]]
    else:
        kept, per_box = survivors(scores.max(1), call["max_detections"]), call["max_classes_per_detection"]
        found = [(box, class_) for box in kept for class_ in np.argsort(-scores[box], kind="stable")[:per_box]]
    boxes, classes, best, count = results = [np.zeros(shape, np.float32) for shape in shapes]
    for place, (box, class_) in enumerate(found):
        boxes[0, place], classes[0, place], best[0, place] = corners[box].ravel(), class_, scores[box, class_]
    count[0] = len(found)
    return results


define("NonMaxSuppression", _non_max_suppression, _suppressed_shape)
define(
    declare(
        "DetectionPostProcess",
        """Decodes (y, x, h, w) encodings against their anchors and suppresses overlaps, for each class or once on each
box's best score. Scores have the background first. Boxes are (ymin, xmin, ymax, xmax), and zeros follow the last.""",
        "encodings scores anchors",
        "boxes classes best_scores count",
        max_detections=OpSchema.AttrType.INT,
        max_classes_per_detection=1,
        detections_per_class=1,
        use_regular_nms=0,
        nms_score_threshold=0.0,
        nms_iou_threshold=OpSchema.AttrType.FLOAT,
        **{f"scale_{name}": OpSchema.AttrType.FLOAT for name in "yxhw"},
    ),
    _detect,
    _detection_shapes,
    facts=lambda call, *inputs: [Fact(np.dtype(np.float32), shape) for shape in _detection_shapes(call)],
)
