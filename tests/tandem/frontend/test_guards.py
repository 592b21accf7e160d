"""A compiled function follows the Python values that it reads, and only those."""

import argparse
import collections
import dataclasses
import functools
import gc
import logging
import os
import random
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import tandem as td
from tandem import nn
from tandem.errors import ProgramError
from tandem.support.variants import LIMIT, WARN_AT

X = np.array([1, 2, 3], np.float32)
jit = functools.partial(td.jit, device="numpy")


class Plain:
    pass


class Slotted:
    __slots__ = ("v",)


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.v


# Each holder has the source that makes it from `{}`, the source that reads it back, and the source that replaces it.
HOLDERS = [
    ("make(Plain(), {})", "{}.v", "{}.v = {}"),
    ("make(Slotted(), {})", "{}.v", "{}.v = {}"),
    ("make(Scaled(), {})", "{}.v", "{}.v = {}"),
    ("make(type('K', (), dict()), ({},))", "{}.v[0]", "{}.v = ({},)"),
    ("make(type('K', (), dict()), ({},))()", "{}.v[0]", "type({}).v = ({},)"),
    ("make(types.ModuleType('m'), {})", "{}.v", "{}.v = {}"),
    ("make(threading.local(), {})", "{}.v", "{}.v = {}"),
    ("types.SimpleNamespace(v={})", "getattr({}, 'v')", "{}.v = {}"),
    ("argparse.Namespace(v={})", "vars({})['v']", "{}.v = {}"),
    ("make(Plain(), {})", "getattr({}, ''.join('v'))", "{}.v = {}"),
    ("Record({})", "{}.through_property", "{}.v = {}"),
    ("Record({})", "{}.through_method()", "{}.v = {}"),
    ("Child({})", "{}.through_method()", "{}.v = {}"),
    ("Record({})", "{}()", "{}.v = {}"),
    ("Record({})", "helper({})", "{}.v = {}"),
    ("Record({}).through_method", "{}()", "{}.__self__.v = {}"),
    ("functools.partial(helper, Record({}))", "{}()", "{}.args[0].v = {}"),
    ("Dotted(v={})", "{}.v", "{}['v'] = {}"),
    ("[0, {}]", "{}[1]", "{}[1] = {}"),
    ("[{}]", "{}[-1]", "{}.append({})"),
    ("[{}]", "[*{}].pop()", "{}[0] = {}"),
    ("dict(k={})", "{}['k']", "{}['k'] = {}"),
    ("dict(k={})", "{}.get('k')", "{}.update(k={})"),
    ("collections.UserDict(k={})", "{}['k']", "{}['k'] = {}"),
    ("collections.deque([{}], 1)", "{}[0]", "{}.append({})"),
    ("(lambda d: (types.MappingProxyType(d), d))(dict(k={}))", "{}[0]['k']", "{}[1]['k'] = {}"),
    ("(lambda d: (d.values(), d))(dict(k={}))", "list({}[0])[0]", "{}[1]['k'] = {}"),
    ("functools.cache(lambda: Record({}))", "{}().v", "{}().v = {}"),
    ("functools.lru_cache(lambda: [{}])", "{}()[0]", "{}()[0] = {}"),
    ("closure({})", "{}()", "{}.__closure__[0].cell_contents = {}"),
    ("(lambda v={}: v)", "{}()", "{}.__defaults__ = ({},)"),
]
PRELUDE = """
def make(holder, value):
    holder.v = value
    return holder
def helper(anything): return anything.v
def closure(value): return lambda: value
class Record:
    def __init__(self, v): self.v = v
    def through_method(self): return self.v
    def __call__(self): return self.through_property
    through_property = property(lambda self: self.v)
class Child(Record):
    def through_method(self): return super().through_method()
class Dotted(dict):
    def __getattr__(self, name): return self[name]
"""
LEAVES = ["{}.5", "{}", "np.float32({})", "np.full(3, {}, 'f4')", "td.asarray(np.full(3, {}, 'f4'))", "[{}.0, 1, 2]"]
USES = [
    "def f(x): return x * td.asarray({})",
    "def g(): return td.asarray({})\ndef f(x): return x * g()",
    "def f(x): return td.cond(x[0] > 0, lambda: x * td.asarray({}), lambda: x)",
    "f = td.function(lambda x: x * td.asarray({}))",
    "f = td.grad(lambda x: td.sum(x * x * td.asarray({})) / 2)",
    "inner = td.jit(lambda x: x * td.asarray({}))\ndef f(x): return inner(x)",
    "class M(nn.Module):\n def forward(self, x): return x * td.asarray({})\nf = nn.Sequential(M())",
]


@pytest.mark.filterwarnings("ignore::tandem.RecompileWarning")
@pytest.mark.parametrize("batch", [*range(4), *(pytest.param(i, marks=pytest.mark.full) for i in range(4, 30))])
def test_any_change_along_a_random_access_path_is_seen(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        r = random.Random(seed)
        chain, leaf = r.choices(HOLDERS, k=r.randint(0, 3)), r.choice(LEAVES)

        def built(depth, number, chain=chain, leaf=leaf):
            return functools.reduce(
                lambda inner, holder: holder[0].format(inner), chain[depth:][::-1], leaf.format(number)
            )

        def read(depth, chain=chain):
            return functools.reduce(lambda outer, holder: holder[1].format(outer), chain[:depth], "root")

        names = {name: globals()[name] for name in ("Plain", "Slotted", "Scaled", "np", "td", "nn")}
        names |= {x.__name__: x for x in (argparse, collections, functools, threading, types)}
        source = f"root = {built(0, 1)}\n{r.choice(USES).format(read(len(chain)))}"
        exec(PRELUDE + source, names := {"__name__": "program", **names})
        f = jit(names["f"])
        for number in range(2, 6):
            expected = X * np.asarray(eval(read(len(chain)), names))
            np.testing.assert_array_equal(f(X), expected, f"seed {seed}:\n{source}")
            traces = f._variants.compiles
            f(X)
            assert f._variants.compiles == traces, f"seed {seed}:\n{source}"
            depth = r.randint(0, len(chain) + leaf.startswith(("np.full", "td", "[")))
            if depth > len(chain):
                change = f"{read(len(chain))}[{r.randrange(3)}] = {number}"
            elif depth:
                change = chain[depth - 1][2].format(read(depth - 1), built(depth, number))
            else:
                change = f"root = {built(0, number)}"
            exec(change, names)
            source += f"\n{change}"


def test_attributes_of_self_and_of_arguments():
    @dataclasses.dataclass(eq=False)
    class Policy:
        gain: float

        @jit
        def act(self, x, other):
            return x * self.gain + sum(dataclasses.asdict(other[0]).values())

    one, two = Policy(1.0), Policy(0.0)
    for one.gain, two.gain in [(1.0, 0.0), (2.0, 0.0), (2.0, 5.0), (1.0, 0.0)]:
        assert one.act(X, [two]).tolist() == (X * one.gain + two.gain).tolist()


@pytest.mark.parametrize("size", [5, 1_000_003])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[::-2], lambda w: np.broadcast_to(w, (2, len(w)))])
def test_one_element_changed_through_another_view(size, view):
    seen = view(memory := np.zeros(size, np.float32))
    f = jit(lambda x: x + td.max(seen))
    for value in (0, 7, 3):
        memory.reshape(1, -1)[0, size - 3] = value
        assert f(1.0).item() == 1 + value


def test_a_read_only_array_is_followed():
    w, buffer = np.ones(3, np.float32), bytearray(X.tobytes())
    earlier, borrowed = w[:], np.frombuffer(memoryview(buffer).toreadonly(), np.float32)
    w.flags.writeable = False
    f = jit(lambda x: x * w + borrowed)
    f(X)
    earlier[0] = 4
    assert f(X).tolist() == [5, 4, 6]
    w.flags.writeable = True
    w[1] = 4
    w.flags.writeable = False
    assert f(X).tolist() == [5, 10, 6]
    buffer[:] = bytes(12)
    assert f(X).tolist() == [4, 8, 3]


@pytest.mark.parametrize(
    "read", [lambda: os.getenv("GAIN"), lambda: os.environ.get("GAIN"), lambda: os.path.expandvars("$GAIN")]
)
def test_an_environment_variable_is_followed(read, monkeypatch):
    f = jit(lambda x: x * float(read()))
    for gain in (2, 3):
        monkeypatch.setenv("GAIN", str(gain))
        assert f(1.0).item() == gain


@pytest.mark.parametrize("read", ["D[:2]", "D[-2:]", "D[1:6:2]", "D[::-40]", "D[:9][1:3]", "D[i:4:2]", "D[:3].copy()"])
def test_only_the_items_of_a_constant_slice_are_compared(read):
    names = {"D": (data := [[1.0] for _ in range(99)]), "i": 0, "traces": []}
    exec(f"def f(x):\n traces.append(1)\n return x * sum(item[0] for item in {read})", names)
    f = jit(names["f"])
    f(1.0)
    data[50] = [7.0]
    f(1.0)
    assert len(names["traces"]) == (2 if "i" in read else 1)
    for change in (f"{read}[1][0] = 3.0", "D.insert(0, [5.0]); D.append([4.0])"):
        exec(change, names)
        assert f(1.0).item() == names["f"](1.0)


@pytest.mark.parametrize(
    "body",
    [
        "td.Receiver(scale)(x); return scale(x)",
        "y = scale(x); td.Receiver(scale)(x); return y",
        "g = scale; td.Receiver(g)(x); return g(x)",
        "g = lambda v: v * box.v; td.Receiver(g)(x); return g(x)",
        "g = lambda v: v * box.v; td.Receiver(g)(x); return td.cond(x > 0, lambda: g(x), lambda: x)",
        "return both(lambda v: v * box.v, x)",
        "td.Receiver(box.forward)(x); return box(x)",
        "return td.for_each(td.Feeder(data), lambda i, s: s, x) * len(data)",
        "return td.for_each(td.Feeder(data), lambda i, s: s, x) * sum(data)",
        "return td.for_each(td.Feeder(data), lambda i, s: s, x) * data[-1] * box.v",
    ],
)
def test_a_callback_or_an_iterable_that_the_trace_also_uses_is_followed(body):
    names = {"td": td, "box": (box := Scaled()), "data": (data := [])}
    exec(f"scale = lambda v: v * box.v\ndef both(g, x): td.Receiver(g)(x); return g(x)\ndef f(x): {body}", names)
    f = jit(names["f"])
    for box.v in (1, 2, 3):
        data.append(1.0)
        assert f(1.0).item() == box.v


def test_a_callback_or_an_iterable_that_is_only_passed_on_may_change():
    traces, heard, data = [], [], [1.0]

    class Listener(nn.Module):
        def hear(self, x):
            heard.append(len(heard))

        def forward(self, x):
            def note(x):
                heard.append(len(heard))

            traces.append(1)
            td.Receiver(self.hear)(x), td.Receiver(lambda x: heard.append(len(heard)))(x)
            return td.for_each(td.Feeder(data), lambda item, total: td.Receiver(note)(item) or total + item, x)

    f = jit(Listener())
    for n in (1, 2, 3):
        assert f(0.0).item() == n
        data.append(1.0)
    assert (len(traces), len(heard)) == (1, 12)


def test_a_pytorch_tensor_changed_in_place():
    import torch

    layer = torch.nn.Linear(3, 1, bias=False)
    f = jit(lambda x: x * td.asarray(layer.weight)[0])
    f(X)
    layer.weight.data.fill_(2)
    assert f(X).tolist() == (2 * X).tolist()


def test_a_value_that_keeps_changing_becomes_an_input(device):
    scale, mask = 1.0, np.ones(3, np.float32)
    f = td.jit(lambda x: x * scale * mask, device=device)
    for i in range(6):
        scale, mask[i % 3] = 2.0**-i, i + 2
        np.testing.assert_array_equal(f(X), X * scale * mask)
    assert f.stats.compiles == 2


def test_a_rebound_tensor_needs_no_compilation():
    w = td.asarray(X)
    f = jit(lambda x: x * w)
    for i in range(4):
        assert (f(2.0).tolist(), f.stats.compiles) == ((2 * (X + i)).tolist(), 1)
        w += 1


def test_settings_of_optimizers_and_schedules():
    w = nn.Parameter(np.zeros(1, np.float32))
    optimizer, factor = td.optim.SGD([w], lr=1.0), 1.0
    schedule = td.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor + 0.0 * step)
    step = jit(lambda: (schedule.step(), optimizer.step([td.ones(1)])))
    step()
    factor = 4.0
    step()
    optimizer.param_groups[0]["maximize"], schedule.base_lrs[0] = True, 2.0
    step()
    assert w.item() == -1 - 4 + 8


def test_a_layer_that_is_added_or_replaced():
    model = nn.Sequential(nn.Identity())
    f = jit(model)
    f(-X)
    model.append(nn.ReLU())
    assert f(-X).tolist() == [0, 0, 0]
    setattr(model, "1", nn.Flatten(0))
    assert f(-X).tolist() == (-X).tolist()


def test_a_function_inside_a_trace_follows_its_closure():
    scale, traces = None, []
    scaled = td.function(lambda x: traces.append(scale) or x * scale)

    def total(x):
        nonlocal scale
        for scale in (2, 2, 5):  # noqa: B007
            x = scaled(x)
        return x

    assert (jit(total)(1.0).item(), traces) == (20, [2, 5])


def test_counting_and_logging_in_a_trace_happen_once():
    count, log, tally, counter, box = 0, [], {}, collections.Counter(), Plain()
    box.n = 0

    def noted(x):
        nonlocal count
        count, box.n, tally["n"] = count + 1, box.n + 1, tally.get("n", 0) + 1
        counter[x.ndim > 9] += 1
        log.append((len(log), x))
        logging.getLogger(__name__).debug("trace %d", count)
        return x + 1

    functions = jit(noted), jit(lambda x: noted(x) * 2)
    for _ in range(20):
        for f in functions:
            f(X), f(X[:2])
    assert count == len(log) == box.n <= 5  # The first trace made two of the items, which then changed.


STATE = """
import logging, types, numpy as np, tandem as td
class Box(td.nn.Module):
    def forward(self, x): return x * self.n
    def write(self, n): total.assign(n)
c, m, d, log, acc, n = types.SimpleNamespace(n=0, on=True), Box(), {{"n": 0}}, [], np.zeros(()), 0
m.n, m.log, total, traces = 0, [], td.zeros(()), []
def f(x):
    global n
    traces.append(1)
    {}
"""


@pytest.mark.filterwarnings("ignore::tandem.RecompileWarning")
@pytest.mark.parametrize(
    "body",
    [
        "c.n += 1; return x * c.n",
        "y = x * c.n; c.n = c.n + 1; return y",
        "c.n += 1; return x if c.n < 4 else -x",
        "c.on = not c.on; return x * c.on",
        "y = x * c.on; c.on = False; return y",
        "n += 1; return x * n",
        "return x * (n := n + 1)",
        "d['n'] += 1; return x * d['n']",
        "d['n'] = d.get('n', 0) + 1; return x * sum(d.values())",
        "d['m'] = d['n'] // 3; d['n'] += 1; return x * d['m']",
        "d[len(d)] = 1; return x * len(d)",
        "m.n += 1; return m(x)",
        "m.log.append(2); return x * sum(m.log)",
        "c.n += 1; log.append(c.n); return x * log[-1]",
        "acc[...] += 1; return x * acc",
        "np.add(acc, 1, out=acc); return x * acc",
        "c.n += 1; print(total.assign(c.n)); return x * total",
        "c.n += 1; m.write(c.n); return x * total",
    ],
)
def test_state_that_the_trace_changes_and_uses_is_as_in_python(body):
    exec(STATE.format(body), compiled := {"__name__": "program"})
    exec(STATE.format(body), plain := {"__name__": "program"})
    f, x = jit(compiled["f"]), td.asarray(1.0, device="numpy")
    assert [f(x).item() for _ in range(5)] == [plain["f"](x).item() for _ in range(5)]


@pytest.mark.parametrize(
    "body",
    [
        "n += 1; print(n)",
        "c.n += 1; print(f'call {c.n}', x.sum(), c.n, flush=True)",
        "c.n = c.n + 1; log.append((c.n, x))",
        "m.n += 1; m.log.append(m.n); print(len(m.log))",
        "d['n'] += 1; logging.getLogger('a').debug('%d', d['n'])",
        "acc[...] += 1; print('{}'.format(acc))",
    ],
)
def test_a_function_that_only_counts_or_logs_is_traced_once(body):
    exec(STATE.format(f"{body}; return x + 1"), names := {"__name__": "program"})
    f = jit(names["f"])
    assert ([f(1.0).item() for _ in range(4)], len(names["traces"])) == ([2] * 4, 1)


def test_a_list_of_objects_that_the_first_trace_builds_is_kept():
    stages = []

    def build_and_run(x):
        while len(stages) < 2:
            stages.append(td.negative)
        return stages[0](x)

    f = jit(build_and_run)
    assert ([f(1.0).item() for _ in range(3)], len(f._variants._entries)) == ([-1] * 3, 1)
    stages[0] = td.abs
    assert f(1.0).item() == 1


@pytest.mark.parametrize("body", ["c.n = np.ones(()); y = c.n", "c.n = [1]; y = c.n[0]", "y = d.setdefault('k', 1)"])
def test_a_value_that_each_trace_leaves_the_same_is_traced_at_most_twice(body):
    exec(STATE.format(f"{body}; return x + y"), names := {"__name__": "program"})
    f = jit(names["f"])
    assert ([f(1.0).item() for _ in range(4)], len(names["traces"]), f.stats.compiles) == ([2] * 4, 2, 1)


def test_an_attribute_that_a_match_statement_reads():
    def scaled(x):
        match box:
            case types.SimpleNamespace(gain=gain):
                return x * gain

    f, box = jit(scaled), types.SimpleNamespace()
    assert [f(1.0).item() for box.gain in (2.0, 3.0)] == [2, 3]


def test_what_a_function_does_not_read_may_change():
    traces = []

    class Trainer:
        def __init__(self):
            self.model, self.step, self.state = nn.Linear(3, 1), 0, {"gain": 2.0, "step": 0}
            self.optimizer, self.data = td.optim.SGD(self.model.parameters()), np.zeros((4, 3))
            self.model.history, self.heard = [], 0

        def hear(self, loss):
            self.heard += 1

        def loss(self, model, x):
            return model(x).sum() * self.state["gain"] / len(self.data) / self.data.shape[1]

        @jit
        def update(self, x):
            traces.append(hasattr(self, "model"))
            loss, gradients = td.value_and_grad(self.loss)(self.model, x)
            self.optimizer.step(gradients)
            td.Receiver(self.hear)(loss)

    trainer = Trainer()
    for trainer.step in range(20):
        trainer.update(X)
        trainer.state["step"] = trainer.data[0, 0] = trainer.step
        trainer.model.history.append(trainer.step)
    assert (len(traces), trainer.heard) == (1, 20)


def test_a_module_that_is_made_in_the_trace_is_not_guarded():
    traces = []

    class Sum(nn.Module):
        def __init__(self):
            self.total = 0.0

        def forward(self, x):
            self.total = self.total + x
            return self.total

    f = jit(lambda x: traces.append(1) or Sum()(x))
    assert ([f(x).item() for x in (1.0, 2.0, 3.0)], len(traces)) == ([1, 2, 3], 1)


def test_a_change_by_another_thread_during_the_trace_is_seen():
    box = Plain()
    box.v = 1.0
    thread = threading.Thread(target=setattr, args=(box, "v", 2.0))
    actions = iter([lambda: (thread.start(), thread.join()), lambda: None])
    f = jit(lambda x: (x * box.v, next(actions)())[0])
    assert [f(1.0).item(), f(1.0).item()] == [1, 2]


@pytest.mark.parametrize("first", [0.0, np.zeros(3, np.float32), td.zeros(3)])
@pytest.mark.parametrize("store", ["box.v = box.v + x", "items[0] = items[0] + x", "for k in d: d[k] = d[k] + x"])
def test_state_that_is_rebound_in_the_trace_is_refused(first, store):
    names = {"box": types.SimpleNamespace(v=first), "items": [first], "d": {"k": first}}
    exec(f"def f(x):\n {store}", names)
    f = jit(names["f"])
    with pytest.raises(ProgramError, match="`assign`"):
        f(X), f(X)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, box, i: f(X, i), "argument 'n' changed"),
        (lambda f, box, i: f(np.ones(i, np.float32), 0), r"argument 'x' went from float32\[8\] to float32\[9\]"),
        (lambda f, box, i: (setattr(box, "v", i), f(X, 0)), "box.v changed"),
        (lambda f, box, i: (td.asarray(X, device="numpy") * (i + 0.123)).numpy(), "a Python number in it changed"),
    ],
)
def test_repeated_recompilation_warns_once_and_names_its_cause(call, cause):
    box = types.SimpleNamespace(v=0)
    f = jit(lambda x, n: x * n + box.v)
    with pytest.warns(td.RecompileWarning, match=cause) as said:
        warnings.simplefilter("always")
        for i in range(2 * WARN_AT + 1):
            call(f, box, i)
    assert len(said) == 1


@pytest.mark.filterwarnings("ignore::tandem.RecompileWarning")
def test_old_variants_are_freed():
    f, alive = jit(lambda x, key: x + 1), weakref.WeakSet()
    for _ in range(LIMIT + 9):
        alive.add(key := Plain())
        f(X, key)
    gc.collect()
    assert len(alive) == LIMIT
