"""Loss functions, and their module forms."""

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import replace_axis, require
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import scaled, widened
from tandem.functions.creation import TensorLike
from tandem.functions.custom import with_gradient
from tandem.functions.shape_guards import with_shape
from tandem.functions.sizes import check
from tandem.nn.layers import as_operand
from tandem.nn.module import Stateless

__all__ = ["BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "KLDivLoss", "L1Loss", "MSELoss", "NLLLoss"]


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    require(reduction in ("mean", "sum", "none"), f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        return F.mean(losses) if weights is None else F.sum(losses) / F.sum(weights)
    return F.sum(losses) if reduction == "sum" else losses


def _paired(x: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor]:
    """Checks that the input and the target have one shape, since [n, 1] against [n] would compare every pair."""
    x, _ = widened(x)
    target = F.astype(target, x.dtype)
    message = f"a loss needs an input and a target of one shape, not {x.type} and {target.type}"
    return x, with_shape(target, x.raw_shape, message)


def mse_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    return _reduced(F.square(F.subtract(*_paired(x, target))), reduction)


def l1_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    return _reduced(F.abs(F.subtract(*_paired(x, target))), reduction)


def kl_div(x: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence, of log-probabilities. 'batchmean' divides the sum by the batch size."""
    x, target = _paired(x, target)
    losses = F.exp(target) * (target - x) if log_target else F.where(target == 0, 0, target * (F.log(target) - x))
    return F.sum(losses) / (x.raw_shape or (1,))[0] if reduction == "batchmean" else _reduced(losses, reduction)


def binary_cross_entropy(
    x: TensorLike, target: TensorLike, weight: TensorLike = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. Logarithms stop at -100, so the loss and its gradient stay finite."""
    x, target = _paired(x, target)

    def logarithms(x: Tensor) -> tuple[Tensor, Tensor]:
        return F.maximum(F.log(x), -100), F.maximum(F.log1p(-x), -100)

    def gradients(cotangent: Tensor, _: Tensor, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return cotangent * (x - target) / F.maximum(x * (1 - x), 1e-12), -cotangent * F.subtract(*logarithms(x))

    hit, miss = logarithms(x)
    losses = with_gradient((target - 1) * miss - target * hit, gradients, x, target)
    return _reduced(losses if weight is None else losses * as_operand(weight, x), reduction)


def binary_cross_entropy_with_logits(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
) -> Tensor:
    x, target = _paired(x, target)
    hits = target if pos_weight is None else target * as_operand(pos_weight, x)
    losses = hits * F.logaddexp(0, -x) + (1 - target) * F.logaddexp(0, x)
    return _reduced(losses if weight is None else losses * as_operand(weight, x), reduction)


def _class_axis(x: Tensor) -> int:
    require(x.ndim > 0, "a loss over classes needs an input with an axis of classes")
    return min(x.ndim - 1, 1)


def _per_class(values: TensorLike, x: Tensor) -> Tensor:
    axis, values = _class_axis(x), as_operand(values, x)
    require(
        values.raw_shape == x.raw_shape[axis : axis + 1],
        f"{x.shape[axis]} classes cannot have the weights {values.type}",
    )
    return F.reshape(values, values.raw_shape + (1,) * (x.ndim - 1 - axis))


@implicit_jit
def _log_loss(
    x: Tensor, target: TensorLike, weight: TensorLike, ignore_index: int, reduction: str, smoothing: float = 0.0
) -> Tensor:
    """The loss of class numbers. It picks a class by comparing, so that it needs no gather, nor a scatter back."""
    axis, target = _class_axis(x), F.asarray(target)
    classes = x.raw_shape[axis]
    shape = replace_axis(x.raw_shape, axis)
    message = (
        f"{x.type} has its classes in axis {axis}, so its target is integers of shape {list(shape)}, not {target.type}"
    )
    require(target.dtype in dtypes.INTEGERS, message)
    target = F.astype(with_shape(target, shape, message), dtypes.int64)
    kept = target != ignore_index
    check(F.any(kept & ((target < 0) | (target >= classes))), f"a target is not one of the {classes} classes")
    chosen = (_per_class(F.arange(classes), x) == F.expand_dims(target, axis)) & F.expand_dims(kept, axis)
    shares = F.ones((), x.dtype) if weight is None else _per_class(weight, x)
    losses = -F.sum(F.where(chosen, x * shares, 0), axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * F.where(kept, F.mean(x * shares, axis), 0)
    return _reduced(losses, reduction, F.astype(kept, x.dtype) if weight is None else F.where(chosen, shares, 0))


def nll_loss(
    x: TensorLike, target: TensorLike, weight: TensorLike = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood of log-probabilities, with the classes in axis 1."""
    return _log_loss(widened(x)[0], target, weight, ignore_index, reduction)


def cross_entropy(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, with the classes in axis 1, against class numbers or probabilities."""
    require(0 <= label_smoothing <= 1, f"label_smoothing is from 0 to 1, not {label_smoothing}")
    x, target = widened(x)[0], F.asarray(target)
    x = F.log_softmax(x, axis := _class_axis(x))
    if target.dtype not in dtypes.FLOATS or target.ndim != x.ndim:
        return _log_loss(x, target, weight, ignore_index, reduction, label_smoothing)
    target = _paired(x, target)[1] * (1 - label_smoothing) + label_smoothing / F.asarray(x.raw_shape[axis], x.dtype)
    return _reduced(-F.sum(scaled(target if weight is None else target * _per_class(weight, x), x), axis), reduction)


class MSELoss(Stateless, of=mse_loss, operands=2): ...


class L1Loss(Stateless, of=l1_loss, operands=2): ...


class KLDivLoss(Stateless, of=kl_div, operands=2): ...


class BCELoss(Stateless, of=binary_cross_entropy, operands=2): ...


class BCEWithLogitsLoss(Stateless, of=binary_cross_entropy_with_logits, operands=2): ...


class NLLLoss(Stateless, of=nll_loss, operands=2): ...


class CrossEntropyLoss(Stateless, of=cross_entropy, operands=2): ...
