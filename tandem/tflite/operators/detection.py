"""TFLite_Detection_PostProcess, the custom operator that ends an SSD: box decoding and non-maximum suppression."""

import math
import struct

from flatbuffers import flexbuffers

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.errors import ProgramError
from tandem.frontend import control_flow
from tandem.frontend.tensor import Tensor
from tandem.tflite.node import TfliteNode, any_type

_MOST_DETECTIONS = 1 << 16


def _option(node: TfliteNode, name: str, default: float | None = None) -> float:
    try:
        found = flexbuffers.GetRoot(node.operation.custom_options).AsMap[name]
        require(found.IsNumeric or found.IsBool, f"its option {name} is not a number")
        return float(found.Value)
    except (AssertionError, LookupError, TypeError, ValueError, struct.error) as error:
        if default is None or not isinstance(error, KeyError):
            raise ProgramError(f"its option {name} is missing or corrupt") from error
        return default


def _corners(node: TfliteNode, offsets: Tensor, anchors: Tensor) -> Tensor:
    """Boxes as [top, left, bottom, right], from their offsets and their anchors, which are [y, x, height, width]."""
    offsets = offsets[:, :4] / td.asarray([_option(node, f"{name}_scale") for name in "yxhw"])
    centres, halves = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], 0.5 * td.exp(offsets[:, 2:]) * anchors[:, 2:]
    return td.concat([centres - halves, centres + halves], -1)


def _overlaps(box: Tensor, boxes: Tensor) -> Tensor:
    """The intersection over union of one box with each of the others, or 0 where either is empty."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = td.maximum(high - low, 0)
        return sides[..., 0] * sides[..., 1]

    shared = area(td.maximum(box[:2], boxes[:, :2]), td.minimum(box[2:], boxes[:, 2:]))
    return td.where(shared > 0, shared / (area(box[:2], box[2:]) + area(boxes[:, :2], boxes[:, 2:]) - shared), 0)


@any_type("TFLite_Detection_PostProcess")
def _detections(node: TfliteNode, *inputs: Tensor) -> list[Tensor]:
    """Gives the boxes, classes and scores of the best detections, and their number. Rows past that number are 0."""
    offsets, scores, anchors = (node.real(i, x) for i, x in enumerate(inputs))
    is_fast = not _option(node, "use_regular_nms", 0) and _option(node, "max_classes_per_detection") == 1
    require(is_fast, "only its fast suppression, with one class for each detection, is supported")
    count, labels = int(_option(node, "max_detections")), int(_option(node, "num_classes"))
    require(0 < count <= _MOST_DETECTIONS, f"it cannot give {count} detections")
    require(scores.raw_shape[-1] - labels in (0, 1), f"{scores.type} are not the scores of {labels} classes")
    boxes, scores = _corners(node, td.squeeze(offsets, 0), anchors), td.squeeze(scores, 0)[:, -labels:]
    best, classes = td.max(scores, -1), td.astype(td.argmax(scores, -1), dtypes.float32)
    places = td.arange(boxes.raw_shape[0], dtype=dtypes.int32)

    def pick(left: Tensor, _: None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        chosen = td.astype(td.argmax(left), dtypes.int32)
        is_covered = _overlaps(td.take(boxes, chosen, 0), boxes) > _option(node, "nms_iou_threshold")
        return td.where(is_covered | (places == chosen), -math.inf, left), (chosen, td.max(left) > -math.inf)

    candidates = td.where(best >= _option(node, "nms_score_threshold"), best, -math.inf)
    _, (chosen, found) = control_flow.scan(pick, candidates, None, length=count)
    return [
        td.where(found[:, None], td.take(boxes, chosen, 0), 0)[None],
        *(td.where(found, td.take(x, chosen, 0), 0)[None] for x in (classes, best)),
        td.sum(td.astype(found, dtypes.float32), keepdims=True),
    ]
