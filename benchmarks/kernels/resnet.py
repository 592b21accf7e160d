"""ResNet-50 in bf16, with seeded weights and statistics, against PyTorch with the channels last.

It measures inference on 64 images, and a step of AdamW on 32 through `torch.compile`.
"""

import copy
from functools import partial

import torch
import transformers

import tandem as td
from benchmarks.common import median_seconds, repeated
from benchmarks.kernels.common import error, microseconds, share_stream
from benchmarks.models import Positional

BATCH, TRAINING_BATCH = 64, 32


def network():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data += torch.randn_like(values) / 10
    return Positional(model, ["pixel_values"])


@torch.no_grad()
def inference(results):
    model, images = network(), torch.randn(BATCH, 3, 224, 224)
    ours = td.load(torch.export.export(model, (images,)), device="cuda", dtype="bf16")
    given, expected = td.asarray(images.numpy(), device="cuda"), model.cuda()(images := images.cuda())
    model, images = (x.to(dtype=torch.bfloat16, memory_format=torch.channels_last) for x in (model, images))
    peer = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        (logits,), _ = ours(given).values(), peer(images)
    taken, theirs = microseconds(lambda: ours(given), lambda: peer(images))
    detail = f"{taken:.0f} against {theirs:.0f} µs"
    results.add("ResNet-50, time over torch.compile's", taken / theirs, ".2f", at_most=1.5, detail=detail)
    results.add("ResNet-50, relative error", error(logits, expected), ".1e", at_most=2e-2)


class Trainer:
    """A copy of a model with its optimizer. `backend` is that of `torch.compile`, or None for eager PyTorch."""

    def __init__(self, model, backend=None, autocast=True):
        self.model, self.autocast = copy.deepcopy(model), autocast
        self.forward = torch.compile(self.model, backend=backend, fullgraph=True) if backend else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)

    def backward(self, images, labels):
        self.optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.autocast):
            loss = torch.nn.functional.cross_entropy(self.forward(images), labels)
        loss.backward()

    def gradients(self, *batch):
        self.backward(*batch)
        return [x.grad for x in self.model.parameters()]

    def step(self, *batch):
        self.backward(*batch)
        self.optimizer.step()


def training_problem(batch=TRAINING_BATCH, side=224, device="cuda"):
    """Each residual branch starts small, as is usual. Otherwise rounding alone would decide the gradients."""
    model = network().train()
    for name, norm in model.named_modules():
        if name.endswith("layer.2.normalization"):
            norm.weight.data /= 10
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,), device=device)
    model, images = (x.to(device, memory_format=torch.channels_last) for x in (model, images))
    return model, (images, labels)


def step_milliseconds(trainers, batch):
    """The wall-clock time of each trainer's step, which includes the host's share."""
    steps = (repeated(partial(x.step, *batch), torch.cuda.synchronize) for x in trainers)
    return [1e3 * seconds for seconds in median_seconds(*steps, rounds=5, calls=10)]


def training(results):
    model, batch = training_problem()
    ours, eager = Trainer(model, "tandem"), Trainer(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = Trainer(model, autocast=False).gradients(*batch)
    mine, theirs = (
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(x.gradients(*batch), exact, strict=True)])
        for x in (ours, eager)
    )
    detail = f"of any parameter; the median errors from float32 are {mine.median():.3f} and {theirs.median():.3f}"
    results.add("ResNet-50, gradient error over eager's", (mine / theirs).max().item(), ".2f", at_most=2, detail=detail)
    times = step_milliseconds([ours, eager, Trainer(model, "inductor")], batch)
    detail = f"eager PyTorch takes {times[1]:.1f}, and Inductor {times[2]:.1f}"
    results.add("ResNet-50, ms for a training step", times[0], ".1f", at_most=30, detail=detail)


def run(results):
    share_stream()
    inference(results)
    training(results)
