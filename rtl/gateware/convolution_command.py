"""The dispatcher's part in a convolution: what its command has beyond a matmul's."""

from collections.abc import Mapping
from itertools import repeat

from amaranth.hdl import Cat, Const, Module, Mux
from amaranth.lib import data

from tandem.isa.encoding import HEADER_LINES, WINDOW, Filter, Format, Opcode, Sticky
from tandem.rtl.gateware.commands import Layouts
from tandem.rtl.gateware.decoder import Fields
from tandem.rtl.gateware.header import has_header
from tandem.rtl.gateware.logic import Value, among, choose, least, record, wire


def convolution_settings(m: Module, layouts: Layouts, fields: Fields, sticky: Mapping[Sticky, Value]) -> Value:
    """Copies a conv's fields and sticky registers, with pitches still in chunks. They count only if `enabled`."""
    enabled = fields.is_(Opcode.CONV)
    function, format = fields["function"][:2], fields["a", "format"]
    across = data.View(WINDOW, sticky[Sticky.WINDOW_X][: WINDOW.size])
    slides = among(function, Filter.DEPTHWISE, Filter.SUM) & (across.gap == 0)

    def axis(start: Sticky, size: Sticky, window: Sticky) -> Value:
        return record(m, layouts.axis, start=sticky[start], size=sticky[size], window=sticky[window])

    def zero_point(name: Sticky) -> Value:
        code = sticky[name][:8]
        return choose(m, format, {Format.I8: Cat(code, code[-1]), Format.U8: code})

    return record(
        m,
        layouts.convolution,
        enabled=enabled,
        function=function,
        partial=fields["partial"],
        last_sliding_tap=Mux(slides, least(m, across.last_tap, Const(layouts.taps - 1)), 0),
        split_row=sticky[Sticky.SPLIT_ROW],
        sums=fields["sums", "bank"],
        rest=fields["rest", "bank"],
        to_row=sticky[Sticky.TO_ROW][layouts.lane :],
        a_row=sticky[Sticky.A_ROW][layouts.lane :],
        last_pixel=sticky[Sticky.WIDTH] - 1,
        down=axis(Sticky.TOP, Sticky.IMAGE_ROWS, Sticky.WINDOW_Y),
        across=axis(Sticky.LEFT, Sticky.IMAGE_COLUMNS, Sticky.WINDOW_X),
        a_zero=zero_point(Sticky.A_ZERO),
        b_zero=zero_point(Sticky.B_ZERO),
    )


def convolution_command(m: Module, layouts: Layouts, settings: Value, matmul: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the fields that complete a matmul's command. In a conv, b then means the weights after the headers."""
    to, a, b = (matmul[name].first for name in ("to", "a", "b"))
    headed = has_header(layouts.config, a.format, continues=matmul["accumulate"], partial=settings.partial)
    headers = wire(m, Mux(headed, matmul["last_column"][layouts.lane :] + 1, 0))
    start = b.address + sum(repeat(headers, HEADER_LINES - 1), headers).shift_left(2)  # A product would take a DSP.
    weights = record(m, layouts.location, bank=b.bank, address=start, format=a.format, scale=a.scale)
    resolved = {"header": b.address, "to_row": settings.to_row << to.scale, "a_row": settings.a_row << a.scale}
    copied = {name: settings[name] for name in layouts.convolution.members}
    return {
        "b": record(m, layouts.operand, first=Mux(settings.enabled, weights, b), pitch=matmul["b"].pitch),
        "last_depth": Mux(settings.enabled & (settings.function != Filter.DENSE), 0, matmul["last_depth"]),
        "convolution": record(m, layouts.convolution, **copied | resolved),
    }
