"""The sliding window of a depthwise convolution, in which a column is a channel and its multipliers are the taps."""

from amaranth.hdl import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.rtl.gateware.array import Aligner, run_signature
from tandem.rtl.gateware.block import Cell
from tandem.rtl.gateware.pipeline import delay


class TapAligner(Aligner):
    """The aligner of a window. It has its own name because it may have fewer lanes than the array's."""


class SlidingWindow(Cell):
    """A shift register that takes a channel's word each cycle, and gives the latest `taps` of them as a run.

    The newest word is in lane 0. The run comes `latency` cycles after it, to match the array's own aligners.
    """

    def __init__(self, taps: int, latency: int) -> None:
        self.latency = latency
        ports = {"en": In(1), "integers": In(1), "mask": In(taps), "word": In(32)}
        super().__init__(ports | {"run": Out(run_signature(taps))})

    def build(self, m: Module) -> None:
        aligner = TapAligner(len(self.mask))
        inputs = [self.en, self.integers, self.mask, self.word]
        en, integers, mask, *words = delay(m, inputs, self.latency - aligner.latency)
        while len(words) < len(mask):
            words.append(delay(m, words[-1], enable=en, name="tap"))
        aligner.drive(m, integers=integers, infinities=1, mask=mask, words=words)
        wiring.connect(m, aligner.run, wiring.flipped(self.run))
