"""What a cascade's schedule saves, in exact counts of cycles and bytes, and how it appears in the tools."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.chip.runtime.replay import find_layer, snapshot_of
from tandem.isa.assembler import assemble, disassemble
from tandem.isa.config import PRESETS
from tandem.model import Model
from tandem.runtime.runner import fitted, make_options
from tandem.sim.machine import Machine
from tests.networks import Tandem
from tests.support import relative_l2

F = td.nn.functional


def filters(rng, *shape):
    return np.float32(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))


def nhwc(function):
    """Wraps a function of NCHW tensors so that its operand and its result need no copy."""
    return lambda x: td.astype(td.permute_dims(function(td.permute_dims(x, (0, 3, 1, 2))), (0, 2, 3, 1)), x.dtype)


def measured(function, shape, rng, chip="base"):
    x = rng.standard_normal(shape).astype(td.bfloat16)
    graph = td.jit(nhwc(lambda x: function(td.astype(x, td.float32)))).graph(x)
    model = Model(get_backend("sim").compile(graph, make_options("bf16", chip), profile=True), "sim")
    (y,) = model(x).values()
    return model, x, y.numpy()


def kinds(f):
    return [layer.kind for layer in f.stats.profile.layers if layer.kind not in ("control", "cascade")]


def inverted_residual(rng, narrow, wide):
    weights = filters(rng, wide, narrow, 1, 1), filters(rng, wide, 1, 3, 3), filters(rng, narrow, wide, 1, 1)

    def block(x, F=F, convert=lambda x: x):
        expand, depthwise, project = map(convert, weights)
        hidden = F.relu(F.conv2d(F.relu(F.conv2d(x, expand)), depthwise, padding=1, groups=wide))
        return x + F.conv2d(hidden, project)

    return block


def test_a_constant_that_is_added_to_a_maximum_is_not_taken_for_its_start(rng):
    weights, bias = filters(rng, 16, 16, 3, 3), np.float32(rng.standard_normal((16, 1, 1)))
    f, x, y = measured(lambda x: F.max_pool2d(F.conv2d(x, weights), 2) + bias, (1, 10, 10, 16), rng)
    pooled = torch.max_pool2d(torch.conv2d(torch.tensor(np.float32(x)).permute(0, 3, 1, 2), torch.tensor(weights)), 2)
    assert kinds(f)[0] == "conv"
    assert relative_l2(y, (pooled.numpy() + bias).transpose(0, 2, 3, 1)) < 1e-2


def test_maps_that_fit_are_never_stored(rng):
    first, second = inverted_residual(rng, 32, 96), inverted_residual(rng, 32, 128)
    f, x, y = measured(lambda x: second(first(x)), (1, 14, 14, 32), rng)
    assert kinds(f) == ["conv", "depthwise", "conv", "pointwise"] * 2
    assert f.stats.dram_write_bytes == y.nbytes
    assert f.stats.dram_read_bytes < x.nbytes + len(f.binary.weights) + len(f.binary.program) + 1024


def test_maps_larger_than_the_scratchpad_pass_through_in_stripes(rng):
    block = inverted_residual(rng, 16, 64)
    f, x, y = measured(block, (1, 200, 48, 16), rng)
    assert 4 * x.nbytes > 2 * f.binary.config.scratchpad_bytes
    assert f.stats.dram_write_bytes == y.nbytes
    expected = block(
        torch.tensor(np.float64(x)).permute(0, 3, 1, 2), torch.nn.functional, lambda w: torch.tensor(w).double()
    )
    assert relative_l2(y, expected.permute(0, 2, 3, 1)) < 1e-2


def test_concatenation_and_upsampling_copy_nothing(rng):
    down, side, merge = filters(rng, 24, 16, 2, 2), filters(rng, 20, 16, 1, 1), filters(rng, 16, 44, 3, 3)

    def network(x):
        coarse = Tandem.upsample(F.conv2d(x, down, stride=2), 2)
        return F.conv2d(td.concat([coarse, F.conv2d(x, side)], axis=1), merge, padding=1)

    f, _, y = measured(network, (1, 16, 16, 16), rng)
    assert kinds(f) == ["conv"] * 3 and f.stats.dram_write_bytes == y.nbytes and f.stats.busy_cycles["vector"] == 0


def test_weights_arrive_while_earlier_layers_run(rng):
    layers = [filters(rng, 96, 96, 1, 1) for _ in range(12)]

    def network(x):
        for weights in layers:
            x = F.relu(F.conv2d(x, weights))
        return x

    stats = measured(network, (1, 8, 8, 96), rng)[0].stats
    assert stats.busy_cycles["load"] > 0.45 * stats.cycles and stats.utilization > 0.85


@pytest.mark.parametrize(("size", "dilation", "rate"), [(3, 1, 40.9), (7, 1, 90), (5, 2, 55)])
def test_a_depthwise_convolution_reads_a_chunk_each_cycle(size, dilation, rate, rng):
    weights, padding = filters(rng, 32, 1, size, size), size // 2 * dilation
    stats = measured(lambda x: F.conv2d(x, weights, None, 1, padding, dilation, 32), (1, 12, 36, 32), rng)[0].stats
    assert stats.macs / stats.busy_cycles["matrix"] > rate


def test_few_sums_pass_through_a_narrow_port(rng):
    """The weights fill several banks. Parts of K would cost the narrow chip a third more, and parts of N do not."""
    weights = filters(rng, 160, 640, 1, 1)
    wide, narrow = (
        measured(lambda x: F.conv2d(x, weights), (1, 7, 7, 640), rng, chip)[0].stats.busy_cycles["matrix"]
        for chip in ("base", replace(PRESETS["base"], columns_per_lane=2))
    )
    assert narrow < 1.07 * wide


def test_a_long_cascade_fetches_itself_a_page_at_a_time(rng):
    block, roomy = inverted_residual(rng, 8, 24), PRESETS["tiny"]
    chips = replace(roomy, instruction_words=256), replace(roomy, instruction_words=8192)
    (f, _, ours), (_, _, theirs) = (measured(block, (1, 60, 30, 8), np.random.default_rng(0), chip=x) for x in chips)
    assert len(f.binary.words) > 2 * 256
    np.testing.assert_array_equal(ours, theirs)


def test_a_cascade_disassembles_and_replays_as_a_whole(rng):
    f, x, _ = measured(inverted_residual(rng, 4, 8), (1, 40, 30, 4), rng, chip="tiny")
    assert assemble(disassemble(f.binary)) == f.binary
    layers = f.stats.profile.layers
    assert sum(layer.macs for layer in layers) == f.stats.macs and {layer.runs for layer in layers[:-1]} == {1}
    number, _, section = find_layer(f.binary, 2)
    assert (number, section.kind) == (0, "cascade")
    program = f.executable
    replayed = snapshot_of(program, *fitted(program.signature, [x]), section).on(Machine(f.binary.config))
    assert replayed.counters["matrix_busy"] == f.stats.busy_cycles["matrix"]
