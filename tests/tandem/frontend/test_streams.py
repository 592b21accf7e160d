"""Feeders, receivers and the DataLoader."""

import gc
import itertools
import threading

import numpy as np
import pytest

import tandem as td
from tandem.data import DataLoader, TensorDataset
from tandem.errors import InputError, ProgramError, RunError
from tandem.frontend.streams import END

pytestmark = pytest.mark.modes(quick={"emulated_cluster": 1})

BATCH = td.Dim("batch", max=5)


def test_items_pass_through_a_loop_in_order(device):
    items = [{"x": np.full((n, 3), i, np.float32), "tag": i} for i, n in enumerate([2, 5, 0, 1] * 5)]
    seen = []
    feeder, report = td.Feeder(items, dims={"x": {0: BATCH}}), td.Receiver(lambda x, tag: seen.append((x, tag)))

    def body(item, total):
        report(item["x"] * 2, tag=item["tag"])
        return total + item["x"].sum()

    f = td.jit(lambda: td.for_each(feeder, body, 0.0), device=device)
    assert [f().item(), f().item()] == [sum(item["x"].sum() for item in items)] * 2
    assert [(x.tolist(), tag) for x, tag in seen] == [((i["x"] * 2).tolist(), i["tag"]) for i in items] * 2
    assert f.stats.compiles == 1


def test_a_feeder_goes_on_where_the_last_call_stopped(device):
    feeder = td.Feeder(iter(range(7)))
    f = td.jit(lambda: td.for_loop(3, lambda i, total: total * 10 + feeder(), 0), device=device)
    assert [f().item(), f().item()] == [12, 345]
    with pytest.raises(RunError, match="run dry"):
        f()


def test_neither_side_holds_up_the_loop(device):
    """The receiver's first call waits for the feeder's last item, which is read only if the loop has gone on."""
    finished, seen = threading.Event(), []

    def items():
        yield from range(12)
        finished.set()

    feeder, report = td.Feeder(items()), td.Receiver(lambda x: seen.append((int(x), finished.wait(60))))
    td.jit(lambda: td.for_each(feeder, lambda x, _: report(x)), device=device)()
    assert seen == [(i, True) for i in range(12)]


@pytest.mark.parametrize("side", ["feeder", "receiver"])
def test_an_exception_ends_the_run_and_reaches_the_caller(device, side):
    armed, seen, total = [True], [], td.asarray(np.zeros(1, np.float32))

    def trip(where, i):
        if where == side and i == 3 and armed:
            raise KeyError(armed.pop())
        return i

    class Items:
        def __iter__(self):
            return (trip("feeder", i) for i in (itertools.count() if armed else range(5)))

    feeder, report = td.Feeder(Items()), td.Receiver(lambda i: seen.append(trip("receiver", int(i))))
    f = td.jit(lambda: td.for_each(feeder, lambda i, _: report(i, *[total.assign(total + 1)][1:])), device=device)
    with pytest.raises(KeyError):
        f()
    assert (seen, total.item()) == ([0, 1, 2], 0)
    if side == "feeder":
        f()
        assert total.item() == 5


def test_a_receiver_may_use_the_device(device):
    seen = []
    report = td.Receiver(lambda x: seen.append((td.asarray(x, device=device) + 1).item()))
    td.jit(lambda: td.for_loop(3, lambda i, _: report(i), None), device=device)()
    assert seen == [1, 2, 3]


@pytest.mark.parametrize(
    ("second", "message"),
    [(np.ones(9), "batch"), (np.ones((2, 2)), "axes|shape"), ((1, 2.0), "nested"), ("a", "nested")],
)
def test_an_item_that_does_not_fit_is_an_error(second, message):
    feeder = td.Feeder([np.ones(2), second], dims={0: BATCH})
    with pytest.raises(InputError, match=message):
        td.jit(lambda: td.for_each(feeder, lambda x, _: None), device="numpy")()


def test_an_iterator_may_fill_one_buffer_again_and_again():
    def items(buffer):
        for buffer[:] in range(9):
            yield buffer

    feeder = td.Feeder(items(np.zeros(2)), prefetch=4)
    assert [feeder()[0].item() for _ in range(9)] == list(range(9))


def test_a_short_last_batch_needs_no_compilation(device):
    x = np.arange(23, dtype=np.float32)
    seen = []
    loader, report = DataLoader(TensorDataset(x, -x), 5, shuffle=True, seed=1), td.Receiver(seen.append)
    epoch = td.jit(lambda: td.for_each(loader, lambda batch, _: report(batch[0] - batch[1])), device=device)
    epoch(), epoch()
    assert [len(batch) for batch in seen] == [5, 5, 5, 5, 3] * 2
    first, second = np.concatenate(seen).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == (2 * x).tolist() != first != second
    assert (epoch.stats.compiles, loader.epoch) == (1, 2)


def test_a_loader_in_python():
    samples = [{"x": np.full(2, i), "y": i / 2} for i in range(7)]
    loader = DataLoader(samples, 3, drop_last=True)
    assert next(iter(loader))["x"].shape == (3, 2)
    assert [batch["y"].tolist() for batch in loader] == [[0, 0.5, 1], [1.5, 2, 2.5]]
    assert (len(loader), list(DataLoader([], 3, repeat=True))) == (2, [])
    with pytest.raises(InputError, match="pad them in a collate_fn"):
        list(DataLoader([np.ones(2), np.ones(3)], 2))
    with pytest.raises(ProgramError, match="one length"):
        TensorDataset(np.ones(2), np.ones(3))


@pytest.mark.parametrize("served", [0, 2, 3, 7])
def test_a_loader_resumes_where_it_was(served):
    def loader(seed):
        return DataLoader(TensorDataset(np.arange(8)), 3, shuffle=True, repeat=True, seed=seed)

    first, second = loader(1), loader(2)
    batches = iter(first)
    list(itertools.islice(batches, served))
    second.load_state_dict(first.state_dict())
    pairs = itertools.islice(zip(batches, second, strict=True), 7)
    assert [a.tolist() == b.tolist() for (a,), (b,) in pairs] == [True] * 7


def test_a_dropped_loader_leaves_no_thread():
    before = set(threading.enumerate())
    next(iter(DataLoader(TensorDataset(np.arange(8)), repeat=True)))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before


def test_iterations_of_one_loader_do_not_disturb_each_other():
    loader = DataLoader(TensorDataset(np.arange(6)), 2)
    assert [(x.tolist(), len(list(loader))) for (x,) in loader] == [([0, 1], 3), ([2, 3], 3), ([4, 5], 3)]
    next(iter(loader))
    assert td.jit(lambda: td.for_each(loader, lambda batch, total: total + batch[0].sum(), 0), device="numpy")() == 15


def test_a_loader_that_has_just_served_its_last_batch_resumes_so():
    first, second = (DataLoader(TensorDataset(np.arange(4)), 2) for _ in range(2))
    first(), first()
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        count = td.jit(lambda loader=loader: td.for_each(loader, lambda batch, n: n + 1, 0), device="numpy")
        assert [count().item(), count().item()] == [0, 2]


def test_a_feeder_may_read_another():
    def total(feeder):
        return td.for_each(feeder, lambda x, total: total + x, 0).item()

    assert total(td.Feeder(total(td.Feeder(range(n))) for n in (3, 4, 5))) == 3 + 6 + 10


def test_an_empty_array_beside_a_number(device):
    feeder = td.Feeder([(np.zeros((0, 3), np.float32), np.int32(i)) for i in (1, 2, 3)])
    assert td.jit(lambda: td.for_each(feeder, lambda x, total: total + x[1] + x[0].sum(), 0.0), device=device)() == 6


def test_a_subclass_may_change_the_items(device):
    class Doubling(td.Feeder):
        def take(self):
            return item if (item := super().take()) is END else item * 2

    feeder = Doubling(range(4))
    assert td.jit(lambda: td.for_each(feeder, lambda x, total: total + x, 0), device=device)() == 12
