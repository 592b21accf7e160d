"""Optimizers, schedules and clipping, step by step beside PyTorch's."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.errors import InputError, ProgramError
from tests.pytorch import assert_near, to_torch, tolerance, twins
from tests.support import assert_close

OPTIMIZERS = {
    "SGD": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    "nesterov": ("SGD", {"lr": 0.003, "momentum": 0.8, "nesterov": True, "maximize": True}),
    "Adam": ("Adam", {}),
    "amsgrad": ("Adam", {"lr": 0.03, "betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}),
    "AdamW": ("AdamW", {"lr": 0.02}),
    "RMSprop": ("RMSprop", {}),
    "centered": ("RMSprop", {"lr": 0.003, "alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
}
SCHEDULES = {
    "StepLR": lambda s, o: s.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda s, o: s.MultiStepLR(o, [2, 5, 5]),
    "ExponentialLR": lambda s, o: s.ExponentialLR(o, 0.9),
    "LambdaLR": lambda s, o: s.LambdaLR(o, lambda step: 1 / (1 + step)),
    "warm-up": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 9, 0.01)], [4]
    ),
}


def network(nn):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


class Pair:
    """One training run in each library."""

    def __init__(self, name, device):
        kind, options = OPTIMIZERS[name]
        self.models, self.rng, self.bound = twins(network), np.random.default_rng(0), tolerance(device)
        self.ours, self.theirs = (
            getattr(xp.optim, kind)(
                [{"params": m[0].parameters()}, {"params": m[2].parameters(), "lr": 0.01}], **options
            )
            for xp, m in zip((td, torch), self.models, strict=True)
        )
        self.clip = lambda utils, gradients: None
        self.step = td.jit(self._step, device=device)

    def _step(self, x):
        gradients = td.grad(lambda model: td.mean((model(x) - x[:, :3]) ** 2))(self.models[0])
        self.clip(td.nn.utils, gradients)
        self.ours.step(gradients)

    def follow(self, steps):
        for i in range(steps):
            self.step(x := self.rng.standard_normal((11, 5), np.float32))
            self.theirs.zero_grad()
            (self.models[1](to_torch(x)) - to_torch(x)[:, :3]).square().mean().backward()
            self.clip(torch.nn.utils, self.models[1].parameters())
            self.theirs.step()
            for ours, theirs in zip(*(model.parameters() for model in self.models), strict=True):
                assert_near(ours, theirs, self.bound, f"step {i}")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps(device, name):
    (pair := Pair(name, device)).follow(20)
    assert pair.step.stats.compiles == 1
    ours, theirs = pair.ours.state_dict()["state"], pair.theirs.state_dict()["state"]
    for number, state in theirs.items():
        assert ours[number].keys() == {"step", *state}
        for key, expected in state.items():
            assert_near(ours[number][key], expected, 10 * pair.bound, key)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_continues_from_pytorchs_state(name):
    (first := Pair(name, "numpy")).follow(3)
    second = Pair(name, "numpy")
    for model in second.models:
        model.load_state_dict(first.models[1].state_dict())
    for optimizer in (second.ours, second.theirs):
        optimizer.load_state_dict(first.theirs.state_dict())
    second.follow(3)


def test_a_new_rate_is_free_and_another_setting_compiles_again():
    pair = Pair("SGD", "numpy")
    for name, value, compiles in [("lr", 0.2, 1), ("lr", 0.05, 1), ("momentum", 0.5, 2)]:
        pair.ours.param_groups[0][name] = pair.theirs.param_groups[0][name] = value
        pair.follow(2)
        assert pair.step.stats.compiles == compiles


@pytest.mark.parametrize(
    "clip",
    [
        lambda utils, x: utils.clip_grad_norm_(x, 0.7),
        lambda utils, x: utils.clip_grad_norm_(x, 0.1, float("inf")),
        lambda utils, x: utils.clip_grad_value_(x, 0.1),
    ],
)
def test_clipping(device, clip):
    pair = Pair("SGD", device)
    pair.clip = clip
    pair.follow(5)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_step_inside_a_loop(device, name):
    pair = Pair("SGD", device)
    ours, theirs = (
        SCHEDULES[name](td.optim.lr_scheduler, pair.ours),
        SCHEDULES[name](torch.optim.lr_scheduler, pair.theirs),
    )

    def rates(_, __):
        now = td.stack([group["lr"] for group in pair.ours.param_groups])
        return ours.step(), now

    expected = [(theirs.get_last_lr(), theirs.step())[0] for _ in range(12)]
    actual = td.jit(lambda: td.scan(rates, None, None, length=12)[1], device=device)()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr(), rel=1e-5)


def test_training_works_outside_jit():
    pair = Pair("AdamW", "opencl")
    pair.step = pair._step
    pair.follow(3)


def test_gradients_in_the_order_of_the_parameters():
    weights = [td.nn.Parameter(np.float32([1, 2])), td.nn.Parameter(3.0)]
    optimizer = td.optim.SGD(weights, lr=0.5)
    td.jit(lambda: optimizer.step(td.grad(lambda w: (w[0] * w[1]).sum())(weights)), device="numpy")()
    assert (weights[0].tolist(), weights[1].item()) == ([-0.5, 0.5], 1.5)


def test_mistakes():
    model = network(td.nn)
    for wrong, message in [
        (lambda: td.optim.Adam(model.parameters(), lr=-1), "lr must not be negative"),
        (lambda: td.optim.Adam(model.parameters(), betas=(1, 0.9)), "must be in"),
        (lambda: td.optim.SGD([np.ones(3)]), "nn.Parameter"),
        (lambda: td.optim.SGD(model.parameters()).step([np.ones(3)]), "4 parameters, and was given 1"),
        (lambda: td.nn.utils.clip_grad_norm_(model.parameters(), 1), "not the parameters"),
    ]:
        with pytest.raises(ProgramError, match=message):
            wrong()
    with pytest.raises(InputError, match="another kind of optimizer"):
        td.optim.Adam(model.parameters()).load_state_dict(td.optim.SGD(model.parameters()).state_dict())


def test_a_rate_that_was_read_stays_as_it_was():
    (group,) = td.optim.SGD(network(td.nn).parameters(), lr=0.1).param_groups
    before = group["lr"]
    group["lr"] *= 3
    assert (before, group["lr"]) == (0.1, 0.3)


@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_loss_scaling_saves_gradients_that_fp16_would_lose(device, rng):
    x, start = rng.standard_normal((9, 12), np.float32), rng.standard_normal((12, 12), np.float32) / 4

    def moved(scaler, steps, **options):
        optimizer = td.optim.SGD([w := td.nn.Parameter(start)], 1e6)
        gradient = td.grad(lambda w: scaler.scale(td.sum(td.tanh(x @ w) @ w) * 1e-9))
        step = td.jit(lambda: scaler.step(optimizer, [gradient(w)]), **options)
        return [step().item() for _ in range(steps)], w.numpy() - start

    _, expected = moved(td.optim.GradScaler(1), 2, device="numpy")
    assert not moved(td.optim.GradScaler(1), 2, device=device, dtype="fp16")[1].any()
    scaler = td.optim.GradScaler(2.0**60, backoff_factor=2.0**-15, growth_interval=2)
    taken, actual = moved(scaler, 4, device=device, dtype="fp16")
    assert (taken, scaler.get_scale().item()) == ([False, False, True, True], 2.0**31)
    assert_close(actual * 100, expected * 100, 5e-3)
    (other := td.optim.GradScaler()).load_state_dict(scaler.state_dict())
    assert other.get_scale().item() == 2.0**31
