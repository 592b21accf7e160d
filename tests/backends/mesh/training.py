"""A small language model with odd sizes, and its training. As a script it trains under mpiexec."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

import tandem as td
from tandem import nn
from tests.support import assert_close

WORDS, STEPS = 211, 20
DIMS = {name: {0: td.Dim("batch", min=1, max=8)} for name in ("text", "following")}


class Net(nn.Module):
    def __init__(self, layers=2):
        self.words, self.positions = nn.Embedding(WORDS, 21), nn.Embedding(9, 21)
        self.blocks = [nn.TransformerEncoderLayer(21, 3, 50, 0.0, "gelu", batch_first=True) for _ in range(layers)]
        self.head = nn.Linear(21, WORDS)

    def forward(self, text):
        x = self.words(text) + self.positions.weight
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(x)


def batch(step):
    """Some have fewer texts than there are devices."""
    text = np.random.default_rng(step % 5).integers(WORDS, size=((7, 1, 8, 3, 5)[step % 5], 9))
    return text, (text + 1) % WORDS


class Training:
    def __init__(self, device, mesh=None, layers=2, **options):
        td.random.seed(0)
        self.model = Net(layers)
        self.optimizer = td.optim.SGD(self.model.parameters(), 0.2, momentum=0.9)
        self.step = td.jit(self._step, device=device, mesh=mesh, dims=DIMS, **options)

    def _step(self, text, following):
        def loss_of(model):
            logits = model(text)
            return nn.functional.cross_entropy(logits.reshape(-1, WORDS), following.reshape(-1)), logits

        (loss, logits), gradients = td.value_and_grad(loss_of, has_aux=True)(self.model)
        self.optimizer.step(gradients)
        return loss, logits, list(gradients.values())

    def results(self):
        """The first step's outputs and gradients, and every loss."""
        loss, logits, gradients = self.step(*batch(0))
        losses = [float(loss), *(float(self.step(*batch(i))[0]) for i in range(1, STEPS))]
        return [np.asarray(x) for x in (losses, logits, *gradients)]

    @property
    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer}


@cache
def alone(layers):
    results = Training("numpy", layers=layers).results()
    assert results[0][-5:].mean() < 0.5 * results[0][:5].mean()
    return results


def assert_as_alone(results, layers, tolerance=1e-4):
    for actual, expected in zip(results, alone(layers), strict=True):
        assert_close(actual, expected, tolerance)


def mpiexec(count, *arguments, **variables):
    """Runs this file. The `mpich` wheel puts its launcher beside Python."""
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    variables["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    command = [launcher, "-n", str(count), sys.executable, __file__, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=800, env=os.environ | variables)


def main(folder, device, task, *details):
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    if "NCCL_HOSTID" in os.environ:
        os.environ["NCCL_HOSTID"] += str(rank)
    if task == "compare":
        for axes in details:
            mesh = td.Mesh(**json.loads(axes), comm=MPI.COMM_WORLD)
            np.savez(Path(folder, f"{details.index(axes)}.{rank}.npz"), *Training(device, mesh, 1).results())
        return
    if task in ("own constant", "own tensor"):
        mesh, x = td.Mesh(data=size, comm=MPI.COMM_WORLD), np.ones((4, 3), np.float32)
        if task == "own tensor":
            x = td.jit(lambda x, rank: x + rank, device="opencl")(x, np.float32(rank))
        td.jit(lambda x: x * (2 + rank * (task == "own constant")), device=device, mesh=mesh)(x)
        return
    training = Training(device, td.Mesh(tensor=size, comm=MPI.COMM_WORLD), 1)
    for step in range(STEPS):
        text, following = batch(step)
        if (rank, step) == (size - 1, 3):
            if task == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if task == "exit":
                return
            if task == "save":
                td.save_checkpoint(Path(folder, "last.safetensors"), **training.parts)
            text = text[::-1] if task == "differ" else text
        if (task, step) == ("fail", 3):
            text = text + WORDS
        training.step(text, following)
        td.save_checkpoint(Path(folder, "last.safetensors"), **training.parts, steps=step + 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
