"""Random operands that both sides read, and the device's own time for a call."""

import statistics
from functools import cache

import numpy as np
import torch

import tandem as td
from tandem.backends import get_backend

_HEAD_START = 8_000_000
"""Cycles for which the GPU is held up, so that no call waits for Python."""


@cache
def share_stream():
    torch.cuda.set_stream(torch.cuda.ExternalStream(get_backend("cuda").stream.handle))
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)


def operands(dtype, *shapes, device="cuda"):
    """For Tandem and for PyTorch."""
    share_stream()
    theirs = [torch.randn(shape, device="cuda").to(getattr(torch, dtype.name)) for shape in shapes]
    return [td.asarray(x.view(torch.uint8).cpu().numpy().view(dtype), device=device) for x in theirs], theirs


def error(ours, expected):
    array = np.asarray(ours)
    ours = torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name)).float()
    return ((ours - expected.float()).norm() / expected.float().norm()).item()


def microseconds(*functions, calls=8, rounds=5):
    """Of one call of each. They take turns."""
    times = [[] for _ in functions]
    for _ in range(1 + rounds):
        for function, taken in zip(functions, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            for _ in range(calls):
                function()
            end.record()
            end.synchronize()
            taken.append(start.elapsed_time(end) * 1e3 / calls)
    return [statistics.median(taken[1:]) for taken in times]
