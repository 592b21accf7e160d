"""A write takes effect or is an error."""

import functools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import tandem as td
from tandem import nn
from tandem.errors import FileError, ProgramError, RunError
from tandem.frontend.scope import MAX_DEPTH
from tandem.support import files

X = np.arange(6, dtype=np.float32).reshape(2, 3)
jit = functools.partial(td.jit, device="numpy")

VIEWS = ["x[0]", "x[:, 1:]", "x[...]", "x[None][0]", "x[td.asarray(1)]", "x.T", "x.mT", "x.reshape(-1)", "x.flatten()"]
VIEWS += ["x.transpose()", "x.swapaxes(0, 1)", "x[None].squeeze()", "x.detach()", "next(iter(x))", "td.flip(x)"]
VIEWS += ["td.reshape(x, 6)", "td.split(x, 3, 1)[1]", "td.unstack(x)[0]", "td.narrow(x, 1, 0, 2)", "td.transpose(x)"]
WRITES = ["{}[0] = 9", "{}[0] += 1", "{}.assign(9)", "nn.init.zeros_({})", "v = {}; v[...] = 9"]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_view_is_refused(write):
    for view in VIEWS:
        names = {"td": td, "nn": nn}
        exec(f"def f(x): {write.format(view)}", names)
        f, x = names["f"], td.asarray(X)
        for call in (f, jit(f), lambda x, f=f: jit(lambda: f(x))(), jit(lambda x, f=f: (f(y := x + 1), y))):
            with pytest.raises(ProgramError, match=r"view.*does not reach"):
                call(x)
        assert x.tolist() == X.tolist()


@pytest.mark.parametrize("run", [lambda f: f(td.asarray(X)), lambda f: jit(f)(td.asarray(X))])
def test_writes_that_nobody_can_miss_work(run):
    def f(x):
        fresh, copied, picked = (x + 1).reshape(-1)[::2], x[0].copy(), x[[1, 0]]
        fresh[0] = copied[0] = picked[0] = 9
        return fresh, copied, picked, x

    assert [y.tolist() for y in run(f)] == [[9, 3, 5], [9, 1, 2], [[9, 9, 9], [0, 1, 2]], X.tolist()]


def test_a_trace_may_write_to_a_view_whose_base_it_then_leaves_or_updates():
    def left(x):
        x = x.reshape(-1)
        x[0] = 9
        return x[:2]

    def put_back(x):
        row = x[1]
        row[0] = 9
        x[1] = row

    jit(put_back)(x := td.asarray(X))
    assert (jit(left)(X).tolist(), x[1].tolist()) == ([9, 1], [9, 4, 5])
    assert (jit(left)(x).tolist(), x[0].tolist()) == ([9, 1], [0, 1, 2])


def test_a_write_to_the_copy_of_an_argument_is_refused():
    def fill(x):
        x[0] = 1

    def update(state):
        state["w"] = state["w"] - 1

    with pytest.raises(ProgramError, match="writes to argument 'x'"):
        jit(fill)(X)
    with pytest.raises(ProgramError, match=r"stores a tensor as 'state\.w'"):
        jit(update)({"w": td.asarray(X)})
    assert jit(lambda state: update(state) or state)({"w": X})["w"].tolist() == (X - 1).tolist()
    with pytest.raises(ProgramError, match="copy=False"):
        np.asarray(td.asarray(X), copy=False)


def test_every_augmented_assignment_changes_a_parameter():
    alias = w = nn.Parameter(np.full((1, 1), 3, np.float32))
    alias **= 3
    alias //= 2
    alias %= 5
    alias @= w
    assert w.item() == 9


@pytest.mark.parametrize("run", [lambda f: f(), lambda f: jit(f)()])
def test_an_augmented_assignment_to_a_view_of_a_parameter_is_not_lost(run):
    p = nn.Parameter(X)

    def rows():
        for row in p:
            row -= 1

    def transposed():
        view = p.T
        view *= 2
        return view

    def items():
        p[0] += 1
        p[:, 1:] *= 2
        p[1:] -= 1

    for refused in (rows, transposed):
        with pytest.raises(ProgramError, match=r"view.*does not reach"):
            run(refused)
    run(items)
    assert p.tolist() == [[1, 4, 6], [2, 7, 9]]


@pytest.mark.parametrize("run", [lambda f, *xs: f(*xs), lambda f, *xs: jit(f)(*xs)])
def test_an_augmented_assignment_that_a_loop_discards_is_refused(run):
    def lost(*tensors):
        for i, p in enumerate(tensors):
            p -= p * i
        return [x.sum() for x in tensors]

    def kept(*tensors):
        total = unused = tensors[0]
        for p in tensors:
            p -= 1
            total += p
            unused *= 2
        for q in tensors:
            q += 1
        return total + q

    a, b = td.asarray(X), td.asarray(X)
    with pytest.raises(ProgramError, match="nothing reads this one"):
        run(lost, a, b)
    assert (run(kept, a, b).tolist(), a.tolist()) == ((4 * X - 1).tolist(), X.tolist())


@pytest.mark.parametrize(
    "use",
    [
        lambda model, path: model.weight.item(),
        lambda model, path: model(X[:1, :1]).item(),
        lambda model, path: jit(model)(X[:1, :1]),
        lambda model, path: model.weight.assign(0),
        lambda model, path: td.save_checkpoint(path, model=model),
    ],
)
def test_a_receiver_cannot_use_what_its_call_changes(use, tmp_path):
    model = nn.Linear(1, 1)
    before, receiver = model.weight.item(), td.Receiver(lambda: use(model, tmp_path / "c"))
    with pytest.raises(ProgramError, match="pass the receiver what it needs"):
        jit(lambda: (model.weight.assign(model.weight + 1), receiver()))()
    assert (model.weight.item(), names_in(tmp_path)) == (before, [])


def test_a_receiver_saves_the_state_that_it_is_given(device, tmp_path):
    model, path, calls = nn.Linear(1, 1), tmp_path / "c", td.zeros(())

    def save(weights, random):
        td.save_checkpoint(path, model=weights, **{"td.random": random})
        calls.assign(calls + 1)

    def step(i, _):
        model.weight += td.random.uniform()
        td.Receiver(save)(model.state_dict(), td.random.state_dict())

    td.jit(lambda: td.for_loop(3, step, None), device=device)()
    expected = model.weight.item(), td.random.uniform().item(), 3
    td.load_checkpoint(path, model=(other := nn.Linear(1, 1)))
    assert (other.weight.item(), td.random.uniform().item(), calls.item()) == expected
    with pytest.raises(ProgramError, match="only once, in the trace"):
        jit(lambda: td.save_checkpoint(path, model=model))()


def test_a_feeder_cannot_repeat_the_random_numbers_of_its_call():
    feeder = td.Feeder((td.random.uniform().item() for _ in range(9)), prefetch=1)
    with pytest.raises(ProgramError, match="NumPy generator"):
        jit(lambda: td.for_each(feeder, lambda x, total: total + x * td.random.uniform(), 0.0))()


class Delegating:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize(
    "spent", [iter, lambda x: (i for i in x), lambda x: map(int, x), lambda x: Delegating(iter(x))]
)
def test_a_second_pass_over_a_spent_iterator_is_refused(spent):
    for items in (spent(range(4)), Delegating(range(4))):
        feeder = td.Feeder(items)
        epoch = jit(lambda feeder=feeder: td.for_each(feeder, lambda x, total: total + x, 0))
        assert epoch().item() == 6
        if getattr(items, "items", None) == range(4):
            assert epoch().item() == 6
        else:
            with pytest.raises(RunError, match="is spent"):
                epoch()


def nested(depth, x):
    return td.cond(x > depth, functools.partial(nested, depth - 1), lambda x: -x, x * 2) if depth else x


def test_nesting_has_a_stated_limit(device):
    assert td.jit(functools.partial(nested, MAX_DEPTH), device=device)(99.0).item() == 99 * 2.0**MAX_DEPTH
    recursive = td.function(lambda x: recursive(x))
    for deep in (functools.partial(nested, 300), recursive):
        with pytest.raises(ProgramError, match=f"nest at most {MAX_DEPTH} deep"):
            td.jit(deep, device=device)(99.0)


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def unnamed(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE")
    return request.param == "unnamed drafts"


def test_a_killed_save_leaves_no_draft(unnamed, tmp_path):
    (path := tmp_path / "c").write_bytes(b"old")
    script = f"""
import os, pathlib
from tandem.support.files import drafting
if not {unnamed}: del os.O_TMPFILE
with drafting(pathlib.Path({str(path)!r})) as draft:
    draft.write_bytes(b"half")
    print(flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        files.write_atomically(tmp_path / "other", b"")
        child.kill()
    assert (child.returncode, len(names_in(tmp_path))) == (-signal.SIGKILL, 2 if unnamed else 3)
    td.save_checkpoint(tmp_path / "other", step=1)
    assert (names_in(tmp_path), path.read_bytes()) == (["c", "other"], b"old")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_save_keeps_the_mode_of_the_file(unnamed, mode, tmp_path):
    (usual := tmp_path / "usual").touch()
    td.save_checkpoint(path := tmp_path / "c", step=1)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    td.save_checkpoint(link, step=2)
    assert (path.stat().st_mode & 0o777, td.load_checkpoint(path)) == (mode, {"step": 2})
    with pytest.raises(FileError, match="No space"), files.drafting(path):
        raise OSError(28, "No space left on device")
    assert names_in(tmp_path) == ["c", "link", "usual"]


def test_the_library_reads_every_type_that_we_write(tmp_path, rng):
    kinds = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", td.bfloat16]
    arrays = {f"é{i}": rng.integers(0, 99, (i % 4, 3)[: i % 3]).astype(kind) for i, kind in enumerate(kinds)}
    files.write_container(tmp_path / "c", {}, arrays)
    loaded = safetensors.numpy.load_file(tmp_path / "c")
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
