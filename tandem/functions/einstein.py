"""`einsum`, which is lowered to views and matmuls."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.frontend.tensor import Tensor
from tandem.functions import reductions
from tandem.functions.arithmetic import matmul, promoted
from tandem.functions.creation import TensorLike, asarray
from tandem.functions.shapes import broadcast_shapes, broadcast_to, diagonal, permute_dims, reshape

__all__ = ["einsum"]

Labels: TypeAlias = list[str | int]
"""The labels of a tensor's axes. Those that an ellipsis stands for are numbered from the last."""
Term: TypeAlias = tuple[Tensor, Labels]


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Contracts tensors as NumPy does. Of three or more operands, the pair with the smallest result goes first."""
    term = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
    text = equation.replace(" ", "")
    require(bool(re.fullmatch(rf"{term}(?:,{term})*(?:->{term})?", text)), f"{equation!r} is not an einsum equation")
    left, arrow, right = text.partition("->")
    require(left.count(",") + 1 == len(operands), f"{equation!r} does not take {len(operands)} operands")
    tensors = promoted(*map(asarray, operands))
    terms = [(x, _labels(spec, x.ndim)) for x, spec in zip(tensors, left.split(","), strict=True)]
    every = [label for _, labels in terms for label in labels]
    dots = len({label for label in every if isinstance(label, int)})
    if not arrow:
        right = "..." + "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + (dots if "..." in right else 0))
    require(len(set(wanted)) == len(wanted) and set(wanted) <= set(every), f"{equation!r} has an impossible result")
    sizes = {
        label: _common([n for x, own in terms for n, at in zip(x.raw_shape, own, strict=True) if at == label])
        for label in every
    }
    terms = [_without_repeats(broadcast_to(x, [sizes[label] for label in labels]), labels) for x, labels in terms]

    def kept(*used: int) -> Labels:
        elsewhere = [*wanted, *(label for i, (_, labels) in enumerate(terms) if i not in used for label in labels)]
        return [label for label in dict.fromkeys(x for i in used for x in terms[i][1]) if label in elsewhere]

    terms = [_summed(term, kept(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = ((i, j) for j in range(len(terms)) for i in range(j))
        i, j = min(pairs, key=lambda pair: vmax(product(sizes[label] for label in kept(*pair))))
        terms = [_contracted(terms[i], terms[j], kept(i, j)), *(x for k, x in enumerate(terms) if k not in (i, j))]
    return _arranged(terms[0], [[label] for label in wanted])


def _labels(spec: str, rank: int) -> Labels:
    before, dots, after = spec.partition("...")
    spare = rank - len(before + after)
    require(spare == 0 or (spare > 0 and bool(dots)), f"{spec!r} does not name the {rank} axes of its tensor")
    return [*before, *reversed(range(spare)), *after]


def _common(sizes: Sequence[Size]) -> Size:
    return broadcast_shapes(*((size,) for size in sizes))[0]


def _without_repeats(x: Tensor, labels: Labels) -> Term:
    while (label := next((at for at in labels if labels.count(at) > 1), None)) is not None:
        first, second, *_ = (i for i, at in enumerate(labels) if at == label)
        x, labels = (
            diagonal(x, first, second),
            [*(at for i, at in enumerate(labels) if i not in (first, second)), label],
        )
    return x, labels


def _summed(term: Term, kept: Labels) -> Term:
    x, labels = term
    axes = [i for i, label in enumerate(labels) if label not in kept]
    return reductions.sum(x, axes, dtype=x.dtype), [label for label in labels if label in kept]


def _arranged(term: Term, groups: Sequence[Labels]) -> Tensor:
    """Permutes and reshapes a tensor so that each group of labels is one axis."""
    x, labels = term
    moved = permute_dims(x, [labels.index(label) for group in groups for label in group])
    return reshape(moved, [product(x.raw_shape[labels.index(label)] for label in group) for group in groups])


def _contracted(a: Term, b: Term, kept: Labels) -> Term:
    batch, depth = ([x for x in a[1] if x in b[1] and (x in kept) == keep] for keep in (True, False))
    rows, columns = [x for x in a[1] if x not in b[1]], [x for x in b[1] if x not in a[1]]
    apart = [[label] for label in batch]
    left, right = _arranged(a, [*apart, rows, depth]), _arranged(b, [*apart, depth, columns])
    sizes = dict(zip([*a[1], *b[1]], a[0].raw_shape + b[0].raw_shape, strict=True))
    labels = [*batch, *rows, *columns]
    return reshape(matmul(left, right) if depth else left * right, [sizes[label] for label in labels]), labels
