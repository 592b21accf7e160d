"""Modules as objects: their parameters, their state, and their changes between compiled calls."""

import copy

import numpy as np
import pytest
import torch

import tandem as td
from tandem import nn
from tandem.errors import InputError, ProgramError, RunError
from tests.support import assert_close

X = np.float32([[1, 2, 3], [-1, 0, 2]])


class Tied(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(3, 3, bias=False), {"last": nn.Linear(3, 3, bias=False)}]
        self.layers[1]["last"].weight = self.layers[0].weight
        self.register_buffer("calls", np.int32(0))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.layers[1]["last"](self.layers[0](x)).sum()


def test_a_shared_parameter_is_listed_once_and_gets_every_gradient():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["layers.0.weight"]
    assert list(model.state_dict()) == ["calls", "layers.0.weight", "layers.1.last.weight"]
    ((weight, gradient),) = td.jit(td.grad(lambda m: m(X)), device="numpy")(model).items()
    assert_close(gradient, td.grad(lambda w: (X @ w.T @ w.T).sum())(weight.numpy()), 1e-6)
    assert model.calls.item() == 1


def test_a_compiled_function_follows_the_module():
    model = nn.Sequential(nn.Linear(3, 50), nn.Dropout(0.9))
    f = td.jit(model, device="numpy")
    assert (f(X).numpy() == 0).any()
    model.eval()
    assert (f(X).numpy() != 0).all()
    nn.init.zeros_(model[0].weight)
    model[0].bias = np.ones(50)
    assert (f(X).numpy() == 1).all()
    model.train()
    assert ((f(X).numpy() == 0).any(), f.stats.compiles) == (True, 2)


def test_freezing_takes_effect_in_a_compiled_step():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    gradients = td.jit(td.grad(lambda m: m(X).sum()), device="numpy")
    assert len(gradients(model)) == 4
    model[0].requires_grad_(False)
    assert set(gradients(model)) == set(model[1].parameters())


def test_copies_and_state_dicts_stay_as_they_were():
    model = nn.Linear(3, 2)
    twin, state, before = copy.deepcopy(model), model.state_dict(), model.weight.tolist()
    model.weight *= 2
    assert twin.weight.tolist() == state["weight"].tolist() == before != model.weight.tolist()


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(3, 2)
    before = model.weight.tolist()
    with pytest.raises(InputError, match=r"there is no 'gain'; 'bias' has shape \[3\], not \[2\]"):
        model.load_state_dict({"weight": X, "bias": X[0], "gain": 1})
    assert model.weight.tolist() == before
    model.load_state_dict({"weight": X.astype(np.float64).T.copy().T}, strict=False)
    assert (model.weight.tolist(), model.weight.dtype) == (X.tolist(), td.float32)


def test_float64_data_leaves_a_network_in_float32():
    assert nn.Linear(3, 2)(X.astype(np.float64)).dtype == td.float32


def test_a_batch_of_one_leaves_running_statistics_finite():
    norm = nn.BatchNorm1d(3)
    td.jit(norm, device="numpy", dims={"args": {0: td.Dim("n", max=4)}})(X[:1])
    assert norm.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("target", [-1, 3])
def test_a_target_that_is_no_class_is_an_error(device, target):
    with pytest.raises(RunError, match="not one of the 3 classes"):
        td.jit(nn.CrossEntropyLoss(), device=device)(X, np.array([0, target]))


def test_reading_what_a_function_changes_is_refused():
    count = td.asarray(np.zeros(1))
    with pytest.raises(ProgramError, match="each call would be compiled anew"):
        td.jit(lambda: count.assign(count + 1) if count.item() < 5 else count, device="numpy")()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(4, 2)(X), r"weight float32\[2, 4\] cannot take float32\[2, 3\]"),
        (lambda: nn.Linear(4.0, 2), "sizes must be integers"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups must divide"),
        (lambda: nn.Conv1d(2, 4, 5)(X), "does not fit an axis of 3"),
        (lambda: nn.MSELoss()(X[:, :1], X[:, 0]), "of one shape"),
        (lambda: nn.CrossEntropyLoss()(X, X[:, 0]), "its target is integers of shape"),
        (lambda: td.jit(lambda: nn.Linear(3, 3), device="numpy")(), "outside the compiled function"),
    ],
)
def test_mistakes_name_their_cause_and_their_line(mistake, message):
    with pytest.raises(ProgramError, match=rf"{message}.*test_module.py, line \d+\)$"):
        mistake()


class TwoHeads(nn.Module):
    def __init__(self):
        self.heads, self.gains, self.seen = [nn.Linear(3, 1), nn.Linear(3, 1)], {"first": 0.0}, td.zeros(())

    def first(self, x):
        return (self.gains["first"] + self.training) * self.heads[0](x).sum()

    def count(self, x):
        self.seen = self.seen + x.sum()


def test_any_method_follows_the_module():
    model = TwoHeads()
    f = td.jit(model.first, device="numpy")
    value = f(X).item()
    model.gains["first"] = 1.0
    assert (f(X).item(), model.eval() and f(X).item()) == (2 * value, value)


def test_a_parameter_that_is_not_used_has_no_gradient():
    model = TwoHeads()
    assert set(td.grad(TwoHeads.first)(model, X)) == set(model.heads[0].parameters())


def test_initializers_and_buffers():
    weight = nn.Linear(400, 300).weight
    for fill in (nn.init.kaiming_normal_, nn.init.kaiming_uniform_):
        assert fill(weight).numpy().std() == pytest.approx((2 / 400) ** 0.5, rel=0.02)
    assert nn.init.ones_(weight).numpy().min() == 1
    assert [name for name, _ in Tied().named_buffers()] == ["calls"]


def test_habits_from_pytorch_work_or_say_what_to_do():
    model = TwoHeads()
    with pytest.raises(ProgramError, match=r"make it an nn\.Buffer"):
        td.jit(model.count, device="numpy")(X)
    with pytest.raises(AttributeError, match=r"x\.assign"):
        model.heads[0].weight.data = X[:1]
    model.heads[0].load_state_dict({"weight": torch.ones(1, 3, requires_grad=True), "bias": torch.ones(1).bfloat16()})
    assert np.sum(model.heads[0](X)).item() == 9
