"""State changes commit as one, under signal handlers and under threads."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tandem as td
from tandem import nn
from tandem.data import DataLoader, TensorDataset
from tandem.errors import ProgramError
from tandem.frontend.streams import Prefetcher
from tandem.frontend.tensor import is_tracing

DONATED = 1 << 19
"""A float32 tensor of this size is updated in place on a GPU."""


class Run:
    """After n steps each weight is n, and so is each count."""

    def __init__(self, device, size=3, loader=False):
        self.model = nn.Module()
        self.model.weights = [nn.Parameter(np.zeros(n, np.float32)) for n in (size, 2, size + 1)]
        self.optimizer = td.optim.SGD(self.model.parameters(), lr=1.0)
        self.schedule = td.optim.lr_scheduler.ExponentialLR(self.optimizer, 1.0)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        if loader:
            self.parts["loader"] = DataLoader(TensorDataset(np.arange(5)), repeat=True)
        self.step = td.jit(self.update, device=device)
        td.random.seed(0)

    def update(self):
        if "loader" in self.parts:
            self.parts["loader"]()
        td.random.uniform()
        self.optimizer.step([-td.ones(x.shape) for x in self.model.weights])
        self.schedule.step()

    def steps(self):
        """Returns how many steps the state has seen, on which all of it must agree."""
        counts = [x.numpy()[-1] for x in self.model.weights]
        counts += [self.optimizer.param_groups[0].step, self.schedule.last_epoch, td.random.state_dict()["draws"]]
        counts += [self.parts["loader"].state_dict()["served"]] if "loader" in self.parts else []
        assert len(set(map(int, counts))) == 1, counts
        return int(counts[0])


def with_handler_at(point, handler, action):
    """Runs a handler at one of the points where Python could: as a function starts, or as one in C returns."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            sys.setprofile(None)
            handler()

    sys.setprofile(profile)
    try:
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


def everywhere(handler, action, most=250):
    """Yields after each of many runs of an action, each with the handler at another point and densest at the end."""
    action(), action()
    points = []
    sys.setprofile(lambda frame, event, argument: event in ("call", "c_return") and points.append(1))
    action()
    sys.setprofile(None)
    length = len(points)
    for point in sorted({*range(0, length, -(-length // most)), *range(max(length - most, 0), length)}):
        with_handler_at(point, handler, action)
        yield point


quietly = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@quietly
@pytest.mark.parametrize(
    ("device", "size"),
    [("numpy", 3), ("sim", 3), ("opencl", 3), ("opencl_graph", DONATED), ("cuda", 3), ("cuda_graph", DONATED)],
    indirect=["device"],
)
def test_an_interrupt_at_any_point_leaves_a_whole_step(device, size):
    run = Run(device, size)
    run.step(), run.step()
    counts = [run.steps() for _ in everywhere(interrupt, run.step, 100)]
    assert set(np.diff(counts)) == {0, 1}
    run.step()
    assert run.steps() == counts[-1] + 1


@quietly
@pytest.mark.parametrize("how", ["raise", "read"])
def test_a_loader_keeps_in_step_with_the_weights(how):
    run = Run("numpy", loader=True)
    run.step()
    counts = []
    for _ in everywhere(interrupt if how == "raise" else run.steps, run.step, 100):
        counts.append(run.steps())
        run.step()
    assert set(np.diff(counts)) == ({1, 2} if how == "raise" else {2})


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetching_goes_on_after_an_interrupt_at_any_point(depth):
    prefetcher = Prefetcher(itertools.count(), depth, object())
    taken = []
    for point in range(60):
        with_handler_at(point % 12, interrupt, prefetcher.next)
        with ThreadPoolExecutor(1) as pool:
            taken.append(int(pool.submit(prefetcher.next).result(60)))
    assert set(np.diff(taken)) == {1, 2}


@quietly
def test_an_interrupt_outside_jit_leaves_a_whole_step():
    run = Run("numpy")
    weights = [x.assign(td.asarray(x, device="numpy")) for x in run.model.weights]
    for _ in everywhere(interrupt, lambda: run.optimizer.step([-np.ones(x.shape, "f4") for x in weights]), 40):
        assert not is_tracing()
        assert len({x.numpy()[0] for x in weights} | {run.optimizer.param_groups[0].step.item()}) == 1


@quietly
def test_loading_is_interrupted_whole(tmp_path):
    run = Run("numpy")
    td.save_checkpoint(tmp_path / "c", **run.parts)
    seen = set()
    for _ in everywhere(interrupt, lambda: td.load_checkpoint(tmp_path / "c", **run.parts), 60):
        seen.add(run.steps() > 0)
        run.step()
    assert seen == {False, True}
    zeros = {name: np.zeros(x.shape, np.float32) for name, x in run.model.state_dict().items()}
    for _ in everywhere(interrupt, lambda: run.model.load_state_dict(zeros), 60):
        assert len({x.numpy()[0] for x in run.model.weights}) == 1
        run.step()


@quietly
@pytest.mark.parametrize(("device", "size"), [("opencl_graph", DONATED), ("cuda_graph", DONATED)], indirect=["device"])
def test_a_real_signal_whose_handler_exits(device, size, rng):
    run = Run(device, size)
    run.step()
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        for delay in rng.uniform(0.002, 0.006, 40):
            timer = threading.Timer(delay, signal.raise_signal, [signal.SIGTERM])
            with suppress(SystemExit):
                timer.start()
                for _ in range(5000):  # Python drops an exception that is raised in a finalizer.
                    run.step()
                timer.join()
            timer.join()
            run.steps()
    finally:
        signal.signal(signal.SIGTERM, usual)


def test_a_handler_cannot_write_what_the_interrupted_call_will_replace():
    count, refused = td.zeros(()), []
    step = td.jit(lambda: count.assign(count + 1), device="numpy")

    def add():
        try:
            count.assign(count.numpy() + 1000)
        except ProgramError:
            refused.append(True)

    step()
    points = list(everywhere(add, step))
    assert refused
    assert count.item() // 1000 == len(points) - len(refused)


@pytest.fixture
def busy_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield lambda *works: [x.result(60) for x in [pool.submit(lambda f=f: [f() for _ in range(25)]) for f in works]]
    sys.setswitchinterval(usual)


@pytest.mark.parametrize(
    ("device", "size"),
    [("numpy", 3), ("sim", 3), ("opencl_graph", DONATED), ("cuda", 3), ("cuda_graph", DONATED)],
    indirect=["device"],
)
def test_threads_lose_no_step_and_see_none_in_part(device, size, busy_threads):
    run = Run(device, size)
    other = td.jit(lambda: run.update(), device=device)
    spread = td.jit(lambda: run.model.weights[0][0] - run.model.weights[2][0], device=device)

    def copied():
        state = run.model.state_dict()
        return len({x.numpy()[0] for x in state.values()})

    *_, spreads, copies = busy_threads(run.step, other, lambda: spread().item(), copied)
    assert (run.steps(), set(spreads), set(copies)) == (50, {0}, {1})


def test_threads_lose_no_update_of_an_argument_or_outside_jit(busy_threads):
    w = nn.Parameter(td.asarray(np.zeros(2, np.float32), device="numpy"))
    count, add = w.copy(), td.jit(lambda x: x.assign(x + 1), device="numpy")
    optimizer = td.optim.SGD([w], lr=1.0)
    busy_threads(lambda: add(count), lambda: add(count), lambda: add(count))
    busy_threads(lambda: add(w), lambda: w.__iadd__(1), lambda: optimizer.step([-td.ones(2)]))
    assert (count.tolist(), w.tolist()) == ([75, 75], [75, 75])


def test_threads_repeat_no_random_number(busy_threads, monkeypatch):
    monkeypatch.setenv("TANDEM_DEVICE", "numpy")
    td.random.seed(1)
    expected = sorted(td.random.uniform().item() for _ in range(100))
    td.random.seed(1)
    draws = [td.random.uniform, td.jit(td.random.uniform)] * 2
    assert sorted(x.item() for xs in busy_threads(*draws) for x in xs) == expected


def test_a_checkpoint_from_another_thread_is_of_one_step(busy_threads, tmp_path):
    run = Run("numpy")

    def reloaded():
        td.save_checkpoint(tmp_path / "c", **run.parts)
        td.load_checkpoint(tmp_path / "c", **run.parts)

    busy_threads(run.step, run.step, reloaded)
    assert run.steps() <= 50


def test_a_waiting_call_holds_up_no_unrelated_one():
    release, waiting, (one, other) = threading.Event(), threading.Event(), (td.zeros(()), td.zeros(()))
    receiver = td.Receiver(lambda: (waiting.set(), release.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(td.jit(lambda: (one.assign(one + 1), receiver()), device="numpy"))
        waiting.wait(60)
        td.jit(lambda: other.assign(other + 1), device="numpy")()
        assert (one.item(), other.item(), slow.done()) == (0, 1, False)
        release.set()
    assert one.item() == 1
