"""Resize and GridSample."""

from collections.abc import Sequence

from tandem import functions as td
from tandem.compiler.composites.resize import LINEAR, Points, Ratio, cubic
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, exact_quotient
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.shapes import as_axes
from tandem.importers import sampling
from tandem.importers.building import check_shape
from tandem.importers.quantization import quantize
from tandem.onnx.node import OnnxNode, operator

_HALF = Ratio(1, 2)


def _points(mode: str, size: Size, count: Size, scale: Ratio, roi: Sequence[Ratio]) -> Points:
    step, gaps = scale.inverse, Ratio(count - 1).inverse
    match mode:
        case "pytorch_half_pixel" | "align_corners" if count == 1:
            return Points(Ratio(0), Ratio(0), count)
        case "half_pixel" | "pytorch_half_pixel":
            return Points.centred(step, count)
        case "half_pixel_symmetric":
            return Points((Ratio(size - 1) + Ratio(1 - count) * step) * _HALF, step, count)
        case "align_corners":
            return Points(Ratio(0), Ratio(size - 1) * gaps, count)
        case "asymmetric":
            return Points(Ratio(0), step, count)
        case "tf_half_pixel_for_nn":
            return Points(step * _HALF, step, count)
    require(mode == "tf_crop_and_resize", f"there is no coordinate_transformation_mode {mode!r}")
    start, end = (x * Ratio(size - 1) for x in roi)
    return Points((start + end) * _HALF if count == 1 else start, (end + start * Ratio(-1)) * gaps, count)


def _targets(
    node: OnnxNode, old: Sequence[Size], scales: Tensor | None, sizes: Tensor | None
) -> list[tuple[Size, Ratio]]:
    """For each axis, its new length and its scale."""
    if sizes is None or sizes.raw_size == 0:
        ratios = [Ratio.near(float(x)) for x in (node.get("scales") if scales is None else node.sizes(scales))]
        require(all(x.numerator > 0 for x in ratios), "its scales must be positive")
        return [(size * x.numerator // x.denominator, x) for size, x in zip(old, ratios, strict=True)]
    pairs = list(zip(node.sizes(sizes), old, strict=True))
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return [
            (new, Ratio(new) * Ratio(size).inverse if (whole := exact_quotient(new, size)) is None else Ratio(whole))
            for new, size in pairs
        ]
    above, below = {"not_larger": min, "not_smaller": max}[policy](pairs, key=lambda x: int(x[0]) / int(x[1]))
    return [((2 * size * above + below) // (2 * below), Ratio(above, below)) for size in old]


@operator("Resize", "Upsample")
def _resize(node: OnnxNode, x: Tensor, *inputs: Tensor | None) -> Tensor:
    early, kind, dtype = node.opset < 11, node.get("mode", "nearest"), x.dtype
    roi, scales, sizes = (None, *inputs, None, None)[:3] if early else (*inputs, None, None, None)[:3]
    mode, axes = (
        node.get("coordinate_transformation_mode", "asymmetric" if early else "half_pixel"),
        as_axes(node.get("axes"), x.ndim),
    )
    crops = mode == "tf_crop_and_resize"
    corners = [Ratio.near(float(x)) for x in node.sizes(roi)] if crops and roi is not None else []
    x = x if kind == "nearest" else widened(x)[0]
    for i, (axis, (count, scale)) in enumerate(
        zip(axes, _targets(node, [x.raw_shape[i] for i in axes], scales, sizes), strict=True)
    ):
        if (size := x.raw_shape[axis]) == count and scale == Ratio(1) and not crops:
            continue
        check_shape([count], "its result")
        points = _points(mode, size, count, scale, corners[i :: len(axes)])
        if kind == "nearest":
            x = sampling.nearest(x, axis, points, node.get("nearest_mode", "floor" if early else "round_prefer_floor"))
        else:
            kernel = {"linear": LINEAR, "cubic": cubic(node.get("cubic_coeff_a", -0.75))}[kind]
            stretch = scale.inverse if node.get("antialias") else Ratio(1)
            x = sampling.filtered(x, axis, points, kernel, stretch, within=bool(node.get("exclude_outside")))
        if crops:
            numerators, denominator = points.as_fractions()
            inside = (Tensor(numerators) >= 0) & (Tensor(numerators) <= (size - 1) * denominator)
            inside = td.reshape(inside, (count,) + (1,) * (x.ndim - 1 - axis))
            x = td.where(inside, x, td.asarray(node.get("extrapolation_value", 0.0), x.dtype))
    if x.dtype != dtype and dtype in dtypes.INTEGERS:
        return quantize(x, 1, 0, dtype)
    return td.astype(x, dtype)


@operator("GridSample")
def _grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic()}
    kernel, padding = kernels[node.get("mode", "linear").removeprefix("bi")], node.get("padding_mode", "zeros")
    return sampling.grid_sample(x, grid, kernel, padding, corners=bool(node.get("align_corners")))
