"""Meshes on one NVIDIA GPU: parts that copy to each other, and processes that talk through NCCL."""

import json

import numpy as np
import pytest

import tandem as td
from tandem.backends import get_backend
from tandem.compiler.sharding.grid import PLANS
from tests.backends.mesh.training import Training, assert_as_alone, mpiexec

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)
APART = {"NCCL_HOSTID": "host", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO"}
"""NCCL takes one process on each GPU, so each says that it has a machine to itself."""


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("plan", PLANS)
def test_parts_on_one_card_never_send_through_the_host(device, plan, count, monkeypatch):
    monkeypatch.setattr("tandem.backends.cuda.p2p.PeerBuffer.numpy", None)
    training = Training("cuda:0", td.Mesh(**{plan: count}), 1)
    assert_as_alone(training.results(), 1)
    assert all(shard.sent_bytes for shard in training.step.stats.shards)


def test_beside_devices_of_other_kinds(device):
    assert_as_alone(Training("cuda,numpy,opencl", td.Mesh(tensor=3), 1).results(), 1)


def test_nccl_with_one_rank(device, rng):
    from tandem.backends.cuda import nccl

    gpu, data = get_backend(device), rng.integers(256, size=1_000_003, dtype=np.uint8)
    connection = nccl.Connection(gpu, nccl.new_id(), 0, ends=1)
    payload = gpu.pack(gpu.place(data).buffer, 3, len(data) - 3)
    with gpu.current():
        nccl.call("ncclGroupStart")
        connection.send(payload)
        received, _ = connection.receive(len(data) - 3)
        nccl.call("ncclGroupEnd")
        nccl.driver.cuCtxSynchronize()
    np.testing.assert_array_equal(received.numpy(), data[3:])
    nccl.abort([connection])


@pytest.mark.parametrize(("count", "variables"), [(2, APART), (3, APART), (2, {})], ids=["nccl2", "nccl3", "mpi"])
def test_processes_train_as_one_device_does(device, count, variables, tmp_path):
    job = mpiexec(count, tmp_path, "cuda:0", "compare", *(json.dumps({x: count}) for x in PLANS), **variables)
    assert job.returncode == 0, job.stderr
    assert ("ncclCommInitRank" in job.stdout) == bool(variables)
    assert len(list(tmp_path.iterdir())) == len(PLANS) * count
    for path in tmp_path.iterdir():
        assert_as_alone(np.load(path).values(), 1)


@pytest.mark.parametrize(("end", "message"), [("kill", ""), ("exit", "has exited"), ("fail", "out of range")])
def test_a_process_that_dies_ends_the_job(device, end, message, tmp_path):
    job = mpiexec(2, tmp_path, "cuda:0", end, **APART)
    assert job.returncode != 0 and message in job.stderr
    assert td.load_checkpoint(tmp_path / "last.safetensors", **Training("numpy", layers=1).parts)["steps"] == 3
