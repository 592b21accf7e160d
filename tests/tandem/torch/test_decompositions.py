"""Tandem's own decompositions and grouped matmuls, and what a forward graph saves, against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import tandem as td


def compiled(function):
    return torch.compile(function, backend="tandem", fullgraph=True, options={"device": "numpy"})


def assert_same_with_gradients(function, *inputs):
    found = []
    for runner in (function, compiled(function)):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        result = runner(*leaves)
        result.backward(torch.linspace(-1, 2, result.numel()).reshape(result.shape))
        found.append([result, *(x.grad for x in leaves)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)(*inputs)
    return saved


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    logits, labels = 5 * torch.randn(7, 13), torch.tensor([0, 12, -100, 3, 3, -100, 5])
    logits[0, 1:4] = -torch.inf
    assert_same_with_gradients(lambda x, y: functional.cross_entropy(x, y, reduction=reduction), logits, labels)


@pytest.mark.parametrize("label", [13, -1])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(td.TandemError, match="a label is out of range"):
        compiled(functional.cross_entropy)(torch.randn(2, 13), torch.tensor([0, label]))


def test_cross_entropy_saves_only_its_logits():
    x, weights = (torch.randn(size, 8, dtype=torch.bfloat16, requires_grad=True) for size in (40, 50))
    saved = saved_by(lambda x, w, y: functional.cross_entropy((x @ w.T).float(), y), x, weights, torch.arange(40))
    assert [x.dtype for x in saved if x.numel() == 40 * 50] == [torch.bfloat16]


@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 5), (2, 12, 3, 7)])
def test_group_norm(shape):
    x = torch.randn(shape) + torch.arange(12.0).reshape(12, *[1] * (len(shape) - 2))
    assert_same_with_gradients(lambda x, w, b: functional.group_norm(x, 3, w, b), x, *torch.randn(2, 12))


@pytest.mark.parametrize("affine", [False, True])
def test_a_frozen_batch_norm_in_16_bits(affine):
    norm, x = nn.BatchNorm2d(5, affine=affine).eval(), torch.randn(2, 5, 3, 7).bfloat16()
    for values in (*norm.parameters(), norm.running_mean, norm.running_var):
        values.data += torch.rand(5)
    with torch.no_grad():
        expected = copy.deepcopy(norm.bfloat16()).double()(x.double())
        torch.testing.assert_close(compiled(norm)(x).double(), expected, rtol=2**-8, atol=1e-6)


def test_attention_saves_no_mask_and_no_slices():
    def attend(x, lengths):
        query, key, value = (x * 2).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mask = (torch.arange(9) < lengths[:, None, None, None]) & (torch.arange(9) <= torch.arange(9)[:, None])
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.5)

    saved = saved_by(attend, torch.randn(3, 9, 24, requires_grad=True), torch.tensor([9, 4, 1]))
    assert not [x.shape for x in saved if x.dtype == torch.bool and x.numel() > 3 * 9]
    assert all(x.numel() == x.untyped_storage().nbytes() // x.element_size() for x in saved)


def test_a_grouped_matmul_and_its_gradients():
    ends = torch.tensor([8, 8, 24, 32], dtype=torch.int32)
    x, weights = torch.randn(32, 16).bfloat16(), torch.randn(4, 16, 24).bfloat16()
    ours, exact = ([y.to(dtype).clone().requires_grad_() for y in (x, weights)] for dtype in (x.dtype, torch.float64))
    found = compiled(lambda x, w: torch._grouped_mm(x, w, ends))(*ours)
    expected = torch.cat([part @ w for part, w in zip(exact[0].tensor_split(ends[:-1].long()), exact[1], strict=True)])
    cotangent = torch.randn(32, 24).bfloat16()
    found.backward(cotangent)
    expected.backward(cotangent.double())
    for a, b in zip([found, *(y.grad for y in ours)], [expected, *(y.grad for y in exact)], strict=True):
        torch.testing.assert_close(a.double(), b, rtol=2**-8, atol=1e-6)
