"""Inputs that a compiled function changes, against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn

from tests.tandem.torch.test_decompositions import compiled


def test_running_statistics_are_copied_once_for_each_type(monkeypatch):
    ours = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.BatchNorm1d(7))
    theirs, function = copy.deepcopy(ours), compiled(ours)
    counts, copy_all = [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda own, new: counts.append(len(own)) or copy_all(own, new))
    for x in torch.randn(3, 11, 5):
        function(x).exp().sum().backward()
        theirs(x).exp().sum().backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours[0].weight.grad, theirs[0].weight.grad, rtol=1e-3, atol=1e-4)
    assert sorted(counts) == [2, 2, 2, 4, 4, 4]


def test_two_inputs_can_trade_values():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    a, b = torch.arange(3.0), torch.full((3,), 7.0)
    compiled(swap)(a, b)
    assert (a.tolist(), b.tolist()) == ([7, 7, 7], [0, 1, 2])


def test_autograd_still_sees_that_a_saved_tensor_has_changed():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
