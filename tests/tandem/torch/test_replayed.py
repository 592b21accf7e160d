"""Calls of `torch.compile` on a GPU, which replay CUDA graphs on PyTorch's stream and in its memory."""

import copy

import pytest
import torch
from torch.nn import functional

import tandem as td

pytestmark = pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)


@pytest.fixture(autouse=True)
def afresh():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")


def compiled(function, **settings):
    return torch.compile(function, backend="tandem", fullgraph=True, **settings)


def test_every_call_has_other_addresses(device):
    def layers(x, w):
        return (torch.tanh(x @ w) @ w.T).softmax(-1)

    function, w = compiled(layers), torch.randn(256, 256, device=device, dtype=torch.bfloat16) / 16
    inputs = [torch.randn(300, 256, device=device, dtype=torch.bfloat16) for _ in range(12)]
    for x, found in [(x, function(x, w)) for x in inputs * 2]:
        torch.testing.assert_close(found, layers(x, w), rtol=5e-2, atol=1e-4)


def test_inputs_with_gaps_or_out_of_alignment(device):
    function, x = compiled(lambda a, b: a * 2 + b.sum(0)), torch.randn(2, 64, 65, device=device)
    for offset in (0, 1, 2, 0, 3, 1):
        a, b = x[0, :, :64], x.flatten()[offset:][: 64 * 64].view(64, 64)
        torch.testing.assert_close(function(a, b), a * 2 + b.sum(0), rtol=1e-5, atol=1e-5)


def test_an_index_error_is_raised_by_its_own_call(device):
    function, table = compiled(lambda x, i: functional.embedding(i, x).exp().sum(1)), torch.zeros(9, 4, device=device)
    for index in (1, 2, 9, 3, 4, 70, 5):
        indices = torch.tensor([0, index], device=device)
        if index < 9:
            assert function(table, indices).tolist() == [4, 4]
        else:
            with pytest.raises(td.TandemError, match=str(index)):
                function(table, indices)


def test_dropout_follows_the_seed_and_its_gradient_has_its_mask(device):
    function, x = compiled(lambda x: functional.dropout(x, 0.5)), torch.ones(4096, device=device, requires_grad=True)
    results = []
    for seed in (1, 2, 1, 1):
        torch.manual_seed(seed)
        results.append(function(x))
        assert torch.equal(*torch.autograd.grad(results[-1].sum(), x), results[-1])
    assert [torch.equal(y, results[0]) for y in results] == [True, False, True, True]


def test_graphs_on_two_streams_keep_their_intermediates_apart(device):
    def layers(x):
        return ((x @ x).tanh() @ x).sum(0)

    function, inputs, found = compiled(layers), torch.randn(8, 512, 512, device=device) / 16, []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for i, x in enumerate(inputs):
        with torch.cuda.stream(streams[i % 2]):
            found.append(function(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, list(map(layers, inputs)), rtol=1e-3, atol=1e-3)


def test_a_training_step_shares_allocations_but_not_with_what_the_user_keeps(device):
    layers = torch.nn.Linear(40, 72), torch.nn.BatchNorm1d(72), torch.nn.GELU(), torch.nn.Linear(72, 9)
    ours, inputs = torch.nn.Sequential(*layers).to(device), torch.randn(8, 33, 40, device=device)
    theirs, held = copy.deepcopy(ours), []

    def loss(model, x, labels):
        return functional.cross_entropy(model(x), labels)

    function = compiled(loss)
    for x in inputs:
        held.append(labels := torch.randint(9, (33,), device=device))  # So each step has other addresses.
        copies = x.clone().requires_grad_(), x.clone().requires_grad_()
        for call, model, given in zip((function, loss), (ours, theirs), copies, strict=True):
            model.zero_grad()
            call(model, given, labels).backward()
        torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (ours, theirs)))
        torch.testing.assert_close(copies[0].grad, copies[1].grad)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len({x.grad.untyped_storage().data_ptr() for x in ours.parameters()}) == 1
    assert copies[0].grad.untyped_storage().nbytes() == copies[0].nbytes
    with pytest.raises(td.TandemError, match="label"):
        function(ours, copies[0], labels + 9)
