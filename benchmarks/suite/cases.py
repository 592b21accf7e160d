"""One model at one batch size, in inference or in training: its contenders, their checks and their times."""

import copy
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import tandem as td
from benchmarks.common import median_seconds, repeated
from benchmarks.suite.architectures import ARCHITECTURES

PEERS = ("eager", "inductor")
OURS = ("torch.compile", "td.load")
_COMPILERS = {
    "eager": lambda module: module,
    "inductor": partial(torch.compile, mode="reduce-overhead"),
    "torch.compile": partial(torch.compile, backend="tandem"),
}
_WARM_UP_CALLS = 4
_DROPOUT = 1e-6


class Case(NamedTuple):
    name: str
    batch: int
    trains: bool

    def __str__(self):
        return f"{self.name}, batch {self.batch}, {'training' if self.trains else 'inference'}"


@dataclass
class Measurement:
    error: float
    """This is the relative L2 error of the logits, or of all gradients, against eager PyTorch in float32."""
    compile_seconds: float
    peak_bytes: int
    seconds: float = 0.0
    kernels: list[tuple[str, int, float]] | None = None
    """A profile has each kernel's name, launches and microseconds in one call."""


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, labels, *inputs):
        return nn.functional.cross_entropy(self.model(*inputs).flatten(0, -2), labels)


def _expose_errors(model):
    """Changes what would hide a wrong result: weights of zero, and dropout, whose work is the same at any rate."""
    for name, values in model.named_parameters():
        if values.abs().max() < 1e-4 and not name.endswith("bias"):
            values.data += 0.1 if values.ndim == 1 else 0.02 * torch.randn_like(values)
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "dropout" in name or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float) and value:
                setattr(module, name, _DROPOUT)


class Contest:
    """Prepares a case's contenders, which is mostly compiling, and then times them in turns."""

    def __init__(self, case: Case, clock: Callable[[], float]):
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False
        torch._dynamo.config.allow_rnn = True
        architecture = ARCHITECTURES[case.name]
        self.case, self.clock, self.calls, self.found = case, clock, {}, {}
        self.model, self.inputs = architecture.build().train(case.trains), architecture.inputs(case.batch)
        _expose_errors(self.model)
        with torch.no_grad():
            self.expected = self._on_gpu(copy.deepcopy(self.model))(*map(self._on_gpu, self.inputs))
        if case.trains:
            *rows, classes = self.expected.shape
            self.labels = torch.randint(classes, rows, device="cuda").flatten()
            self.expected = self._trainer("eager", autocast=False)[1]()

    @staticmethod
    def _on_gpu(x, dtype=torch.float32):
        if isinstance(x, nn.Module):
            return x.to("cuda", dtype, memory_format=torch.channels_last)
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return x.to("cuda", dtype if x.is_floating_point() else x.dtype, memory_format=layout)

    def _predictor(self, contender):
        """Returns a function that makes one call, and one that gives the result of a call."""
        if contender == "td.load":
            model = td.load(torch.export.export(self.model, self.inputs), device="cuda", dtype="bf16")
            call = partial(model, *(td.asarray(x.numpy(), device="cuda") for x in self.inputs))
            return call, lambda: torch.from_numpy(np.asarray(*call().values()).astype(np.float32)).cuda()
        model = _COMPILERS[contender](self._on_gpu(copy.deepcopy(self.model), torch.bfloat16))
        call = torch.no_grad()(partial(model, *(self._on_gpu(x, torch.bfloat16) for x in self.inputs)))
        return call, call

    def _trainer(self, contender, autocast=True):
        """Returns a function that takes a step of AdamW, and one that gives the gradients."""
        model = Loss(self._on_gpu(copy.deepcopy(self.model)))
        forward, inputs = _COMPILERS[contender](model), list(map(self._on_gpu, self.inputs))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()  # Its state must exist when a CUDA graph is captured, or that graph's peak would leave it out.

        def backward():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = forward(self.labels, *inputs)
            loss.backward()

        def step():
            backward()
            optimizer.step()

        def gradients():
            backward()
            return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

        return step, gradients

    def prepare(self, contender):
        before, start = torch.cuda.memory_allocated(), self.clock()
        call, result = (self._trainer if self.case.trains else self._predictor)(contender)
        found = result()
        seconds = self.clock() - start
        error = ((found.float() - self.expected).norm() / self.expected.norm()).item()
        del found
        torch.cuda.reset_peak_memory_stats()
        repeated(call, torch.cuda.synchronize)(_WARM_UP_CALLS)
        self.calls[contender] = call
        self.found[contender] = Measurement(error, seconds, torch.cuda.max_memory_allocated() - before)
        torch.cuda.empty_cache()  # Other cases share the GPU.

    def measure(self, *, profiles=False):
        for contender, seconds in time_in_turns(self.calls).items():
            self.found[contender].seconds = seconds
            if profiles and contender != "eager":
                self.found[contender].kernels = profile(self.calls[contender])
        return self.found


def time_in_turns(calls, round_seconds=0.04):
    """Returns the wall-clock time of each call. Two rounds warm up, which is when CUDA graphs are captured."""
    start, runs = time.perf_counter(), [repeated(x, torch.cuda.synchronize) for x in calls.values()]
    for run in runs:
        run(1)
    count = max(4, round(round_seconds * len(runs) / (time.perf_counter() - start)))
    return dict(zip(calls, median_seconds(*runs, rounds=3, calls=count), strict=True))


def profile(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        repeated(call, torch.cuda.synchronize)(1)
    kernels = [x for x in recording.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    launches, microseconds, end = Counter(x.name for x in kernels), Counter(), 0.0
    for x in sorted(kernels, key=lambda x: x.time_range.start):  # A kernel may start early, and wait for the last.
        microseconds[x.name] += max(x.time_range.end - max(x.time_range.start, end), 0)
        end = max(end, x.time_range.end)
    return [(name, launches[name], taken) for name, taken in microseconds.most_common()]
