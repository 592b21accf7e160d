"""Packs a layer's constants in the order in which the instructions read them."""

from collections.abc import Callable, Hashable

import numpy as np

from tandem.backends.chip.cascades.tiles import ConstantTile
from tandem.backends.chip.codegen.ir import Use
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.cascade import WindowKind, WindowLayer
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.primitives import Constant
from tandem.compiler.ir.symbolic import round_up
from tandem.isa.encoding import MULTIPLIER, REQUANTIZATION, Format, pack_words


class ConstantPool:
    """Gathers the blocks of constants of one layer into tiles of up to `capacity` bytes, in the order of first use."""

    def __init__(self, capacity: int, alignment: int) -> None:
        self.capacity, self._alignment = capacity, alignment
        self._uses: dict[Hashable, Use] = {}
        self._last: ConstantTile | None = None

    def block(self, key: Hashable, size: int, pack: Callable[[], bytes]) -> Use:
        if key not in self._uses:
            size += -size % self._alignment
            if self._last is None or self._last.bytes + size > self.capacity:
                self._last = ConstantTile(Format.W32, 0)
            self._uses[key] = Use(self._last, offset=self._last.bytes)
            self._last.bytes += size
            self._last.parts.append(lambda: pack().ljust(size, b"\0"))
        return self._uses[key]


def in_chunks(rows: Array, chunk: int) -> bytes:
    """Lays [rows, channels] out as [chunks, rows, channels of a chunk]."""
    padded = np.zeros((len(rows), round_up(rows.shape[1], chunk)), rows.dtype)
    padded[:, : rows.shape[1]] = rows
    return padded.reshape(len(rows), -1, chunk).swapaxes(0, 1).tobytes()


def header(layer: WindowLayer, channels: range, *, integers: bool) -> Array:
    """Returns the three words of a header for each channel."""

    def part(constant: Constant | None, default: float = 0) -> Array:
        array = np.array(default) if constant is None else constant.array
        return array[channels.start : channels.stop] if array.ndim else np.full(len(channels), array)

    if not integers:
        assert layer.kind is not WindowKind.MAX or layer.bias is None
        start = part(layer.bias, -np.inf if layer.kind is WindowKind.MAX else 0)
        return np.array([start, part(layer.low, -np.inf), part(layer.high, np.inf)], dtypes.float32)
    words = [part(layer.bias), part(None), part(None)]
    if x := layer.requantization:
        multiplier, shift, low, high = (
            part(y).astype(np.int64) for y in (x.multiplier, x.shift, layer.low, layer.high)
        )
        words[1] = pack_words(MULTIPLIER, multiplier=multiplier, double_rounding=int(x.double_rounding))
        words[2] = pack_words(REQUANTIZATION, shift=shift, low=low - x.zero, high=high - x.zero, zero=x.zero)
    return np.array(words, np.int64).astype(np.uint32)


def weight_rows(layer: WindowLayer, taps: range, inputs: range | None, outputs: range, dtype: DType) -> Array:
    """Returns [tap rows × tap columns × inputs, outputs]. Without `inputs` the layer is depthwise.

    A grouped convolution's weights become block-diagonal, and a gather's indices one-hot.
    """
    assert layer.weights
    if layer.kind is WindowKind.GATHER:
        assert inputs
        return np.asarray(np.equal.outer(inputs, layer.weights.array[outputs.start : outputs.stop]), dtype)
    weights = layer.weights.array[taps.start : taps.stop, :, :, outputs.start : outputs.stop]
    if inputs is not None and layer.groups == 1:
        weights = weights[:, :, inputs.start : inputs.stop]
    elif inputs is not None:
        depth, width = layer.weights.array.shape[2], layer.weights.array.shape[3] // layer.groups
        within = np.subtract.outer(inputs, np.array(outputs) // width * depth)
        own = weights[:, :, within.clip(0, depth - 1), np.arange(len(outputs))]
        weights = np.where((within >= 0) & (within < depth), own, np.array(layer.weight_zero, weights.dtype))
    return dtypes.convert(weights.reshape(-1, len(outputs)), dtype)


def lookup_table(table: Array, least: int, channels: range, chunk: int) -> bytes:
    """Orders a table that starts at the code `least` by stored byte. Those of channels lie side by side, in words."""
    table = np.roll(table, least, 0)
    if table.ndim == 1:
        return table.tobytes()
    return in_chunks(np.ascontiguousarray(table[:, channels.start : channels.stop].T).view(np.uint32).T, chunk)
