"""Checkpoints: a resumed run, the file itself, and files that do not fit."""

import itertools

import numpy as np
import pytest
import safetensors.numpy

import tandem as td
from tandem import nn
from tandem.data import DataLoader, TensorDataset
from tandem.errors import FileError, InputError, ProgramError


def training(seed, width=9):
    td.random.seed(seed)
    x = np.random.default_rng(0).standard_normal((23, 5), np.float32)
    model = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2))
    optimizer = td.optim.AdamW(model.parameters(), lr=0.05)
    loader = DataLoader(TensorDataset(x, x.argmax(1) % 2), 5, shuffle=True, repeat=True)
    return {"model": model, "optimizer": optimizer, "lr": td.optim.lr_scheduler.StepLR(optimizer, 4), "data": loader}


def stepper(run, device):
    @td.jit(device=device)
    def step():
        x, y = run["data"]()
        loss, gradients = td.value_and_grad(lambda model: nn.functional.cross_entropy(model(x), y))(run["model"])
        run["optimizer"].step(gradients)
        run["lr"].step()
        return loss

    return (step().item() for _ in itertools.count())


def weights(run):
    return {name: x.tolist() for name, x in run["model"].state_dict().items()}


def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path):
    losses = stepper(unbroken := training(1), device)
    list(itertools.islice(losses, 7))
    td.save_checkpoint(tmp_path / "c.safetensors", **unbroken, step=7)
    expected = list(itertools.islice(losses, 6))
    assert td.load_checkpoint(tmp_path / "c.safetensors", **(resumed := training(2))) == {"step": 7}
    assert list(itertools.islice(stepper(resumed, device), 6)) == expected
    assert weights(resumed) == weights(unbroken)


def test_the_file_is_plain_safetensors_and_keeps_any_values(tmp_path):
    extra = {1: (np.arange(6).reshape(2, 3).T, None), "1": [2.5, "é", np.ones((), td.bfloat16), np.zeros((0, 2), bool)]}
    td.save_checkpoint(path := tmp_path / "c", **(run := training(1)), extra=extra, checksum=np.int8(3))
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["model.0.weight"], run["model"][0].weight)
    saved = td.load_checkpoint(path)
    assert (repr(saved["extra"]), saved["checksum"]) == (repr(extra), 3)


def test_nothing_is_loaded_unless_all_fits(tmp_path):
    td.save_checkpoint(path := tmp_path / "c", **training(1))
    run, other = training(2), training(3, width=8)
    before = weights(run)
    with pytest.raises(InputError, match=r"'state.0.exp_avg' has shape \[9, 5\], not \[8, 5\]"):
        td.load_checkpoint(path, model=run["model"], optimizer=other["optimizer"])
    with pytest.raises(InputError, match="has no 'network'"):
        td.load_checkpoint(path, model=run["model"], network=run["model"])
    assert weights(run) == before


def test_a_failed_save_keeps_the_old_file_and_damage_is_found(tmp_path):
    td.save_checkpoint(path := tmp_path / "c", **training(1))
    good = path.read_bytes()
    with pytest.raises(ProgramError, match="cannot hold note, which is a set"):
        td.save_checkpoint(path, note={1})
    assert path.read_bytes() == good
    for damaged in (good[:-9], good[:-99] + bytes([good[-99] ^ 1]) + good[-98:], b""):
        path.write_bytes(damaged)
        with pytest.raises(FileError, match="corrupt"):
            td.load_checkpoint(path)
