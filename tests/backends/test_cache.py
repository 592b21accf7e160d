import subprocess
import sys

import numpy as np
import pytest

import tandem as td
from tandem.backends import cache
from tandem.isa.binary import Binary
from tests.support import run

X = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    return tmp_path


def test_an_entry_is_built_once_and_again_if_damaged(folder):
    built = []

    def get():
        return cache.cached(Binary, "key", lambda: built.append(1) or Binary(td.ChipConfig(), (1,), b"weights"))

    assert get() == get()
    assert len(built) == 1
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert get().weights == get().weights == b"weights"
    assert len(built) == 2


@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_programs_that_differ_in_one_constant_do_not_share_an_entry(device, folder):
    for last in (4, 5, 4):
        assert run(device, lambda x, last=last: x * np.float32([1, 1, last]), X).tolist() == [1, 2, 3 * last]
    assert len(list(folder.iterdir())) == 2


def test_a_dimension_named_like_an_expression_is_not_that_expression():
    dims = {"x": {0: td.Dim("n", max=9)}, "y": {0: td.Dim("n + 1", max=9)}}
    assert len(run("sim", lambda x, y: td.arange(x.shape[0] + 1), X, np.ones(7), dims=dims)) == 4
    assert len(run("sim", lambda x, y: td.arange(y.shape[0]), X, np.ones(7), dims=dims)) == 7


def test_processes_share_the_cache(folder):
    script = """
import tandem as td
for device in ("sim", "opencl"):
    for n in range(4):
        assert td.jit(lambda x: x.sum() + n, device=device)([1.0, 2.0]).item() == 3 + n
"""
    processes = [subprocess.Popen([sys.executable, "-W", "error::UserWarning", "-c", script]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert [path.suffix for path in folder.iterdir()] == [".entry"] * 8


def test_old_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 25_000)
    for key in range(5):
        cache.cached(Binary, key, lambda: Binary(td.ChipConfig(), (1,), bytes(10_000)))
    assert len(list(folder.iterdir())) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TANDEM_CACHE", str(folder / "file"))
    with pytest.warns(UserWarning, match="TANDEM_CACHE"):
        assert run("sim", td.negative, X).tolist() == [-1, -2, -3]
