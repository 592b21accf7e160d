"""Each plan against one device: outputs, gradients and a loss curve, with a dynamic batch."""

import json

import numpy as np
import pytest

import tandem as td
from tandem.compiler.sharding.grid import PLANS
from tests.backends.mesh.training import STEPS, Net, Training, alone, assert_as_alone, batch, mpiexec
from tests.support import assert_close

full = pytest.mark.full


@pytest.mark.parametrize(
    ("device", "count"),
    [
        ("numpy", 3),
        *(pytest.param(*x, marks=full) for x in [("sim", 2), ("sim", 4), *(("opencl", n) for n in (2, 3, 4))]),
    ],
)
@pytest.mark.parametrize("plan", PLANS)
def test_a_plan_trains_as_one_device_does(plan, device, count):
    layers = 2 if plan == "pipeline" else 1
    training = Training(device, td.Mesh(**{plan: count}), layers)
    assert_as_alone(training.results(), layers, 2e-3 if device == "sim" else 1e-4)
    assert (training.step.stats.compiles, len(training.step.stats.shards)) == (1, count)
    assert all(shard.sent_bytes for shard in training.step.stats.shards)


@pytest.mark.parametrize(
    "axes",
    [
        {"data": 2, "tensor": 2},
        pytest.param({"tensor": 2, "pipeline": 2, "micro_batches": 3}, marks=full),
        pytest.param({"pipeline": 2, "data": 3, "tensor": 2}, marks=full),
        pytest.param({"micro_batches": 4}, marks=full),
    ],
    ids=str,
)
def test_plans_combine(axes):
    assert_as_alone(Training("numpy", td.Mesh(**axes), 1).results(), 1)


@full
@pytest.mark.parametrize("plan", PLANS)
def test_copies_stay_together_in_bf16(plan):
    training = Training("sim", td.Mesh(**{plan: 2}), 1, dtype="bf16")
    assert_close(training.results()[0], alone(1)[0], 0.05)
    for array in (x.realize() for x in training.model.parameters()):
        if not isinstance(array.tiling, int) and array.tiling.split is None:
            assert_close(*array.pieces, 1e-5)


@pytest.mark.parametrize(("device", "count"), [("numpy", 2), ("numpy", 4), pytest.param("opencl", 2, marks=full)])
def test_processes_train_as_one_device_does(device, count, tmp_path):
    meshes = [{plan: count} for plan in PLANS] + [{"data": 2, "tensor": 2}] * (device == "opencl")
    job = mpiexec(count, tmp_path, device, "compare", *map(json.dumps, meshes))
    assert job.returncode == 0, job.stderr
    assert len(list(tmp_path.iterdir())) == len(meshes) * count
    for path in tmp_path.iterdir():
        assert_as_alone(np.load(path).values(), 1)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("kill", ""),
        ("exit", "process 1 of the job has exited"),
        *(
            pytest.param(*x, marks=full)
            for x in [("fail", "out of range"), ("save", "together"), ("differ", "same whole")]
        ),
    ],
)
def test_a_process_that_dies_ends_the_job_and_leaves_the_checkpoint(end, message, tmp_path):
    job = mpiexec(2, tmp_path, "numpy", end)
    assert job.returncode != 0 and message in job.stderr
    resumed = Training("numpy", layers=1)
    done = td.load_checkpoint(tmp_path / "last.safetensors", **resumed.parts)["steps"]
    assert done == 3
    assert_close(resumed.step(*batch(done))[0], alone(1)[0][done], 1e-4)


@pytest.mark.parametrize("difference", ["own constant", "own tensor"])
def test_processes_that_differ_in_a_constant_or_in_a_tensor_on_a_device_are_refused(difference, tmp_path):
    job = mpiexec(2, tmp_path, "numpy", difference)
    assert job.returncode != 0 and "same whole" in job.stderr


def test_a_checkpoint_loads_on_another_mesh(tmp_path):
    losses = []
    for mesh in (td.Mesh(tensor=3), td.Mesh(pipeline=2), None, td.Mesh(tensor=2)):
        training = Training("numpy", mesh, 1)
        if losses:
            td.load_checkpoint(tmp_path / "c.safetensors", **training.parts)
        losses += [float(training.step(*batch(len(losses) + i))[0]) for i in range(STEPS // 4)]
        td.save_checkpoint(tmp_path / "c.safetensors", **training.parts)
    assert_close(losses, alone(1)[0], 1e-4)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("plan", ["tensor", "pipeline"])
def test_weights_are_shared_out(plan, count):
    model = td.nn.Sequential(*(td.nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)))
    whole, x = sum(4 * p.size for p in model.parameters()), np.ones((1, 3, 128), np.float32)
    shared = td.jit(lambda x: model(x), device="numpy", mesh=td.Mesh(**{plan: count}))
    assert_close(shared(x), td.jit(lambda x: model(x), device="numpy")(x), 1e-4)
    assert whole / count <= shared.stats.weight_bytes <= 1.02 * whole / count


def test_state_stays_in_pieces_between_calls(monkeypatch):
    training = Training("numpy", td.Mesh(tensor=2), 1)
    training.step(*batch(0))
    monkeypatch.setattr(type(training.model.head.weight.realize()), "numpy", None)
    training.step(*batch(1))
    assert [x.shape for x in training.model.head.weight.realize().pieces] == [(106, 21), (105, 21)]


@pytest.mark.parametrize("plan", PLANS)
def test_tied_weights_dropout_and_clipping(plan):
    def curve(mesh):
        td.random.seed(0)
        model = Net()
        model.head.weight, model.blocks[0] = (
            model.words.weight,
            td.nn.TransformerEncoderLayer(21, 3, 50, batch_first=True),
        )
        optimizer = td.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

        @td.jit(device="numpy", mesh=mesh)
        def step(text):
            loss, gradients = td.value_and_grad(lambda model: td.mean(td.square(model(text))))(model)
            td.nn.utils.clip_grad_norm_(gradients, 0.1)
            optimizer.step(gradients)
            return loss

        return [float(step(batch(0)[0])) for _ in range(3)]

    assert_close(curve(td.Mesh(**{plan: 2})), curve(None), 1e-4)
