"""The main program, which calls the kernels, follows branches and loops, and makes requests of the host."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from tandem.backends.chip.codegen.banks import BankAddress
from tandem.backends.chip.codegen.emit import Emitter
from tandem.backends.chip.codegen.ir import Let, Op, Scalar, SramTile, Statement, Use, Variable
from tandem.backends.chip.codegen.transfers import LOAD_FENCE, UNORDERED, slot_address
from tandem.backends.chip.link.backward_slice import backward_slice, steers
from tandem.backends.chip.link.cascades import LinkedCascades
from tandem.backends.chip.link.interface import size_text
from tandem.backends.chip.link.overlays import Code, Jump, Label, Part, Subroutine
from tandem.compiler.ir.kernel import Kernel, MatmulKernel
from tandem.compiler.ir.steps import (
    BufferSlice,
    CascadeCall,
    Fail,
    HostTransfer,
    KernelCall,
    Message,
    Step,
    Switch,
    Wait,
    While,
)
from tandem.compiler.ir.symbolic import Size, vmax, vmin
from tandem.compiler.pipeline import Program
from tandem.isa.binary import CASCADE, Section
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Condition, Format, Lane, Opcode

_WORD = Use(SramTile(Format.W32, 4))
"""A word passes through this tile between memory and a register. No kernel leaves anything in the scratchpad."""


def parameters(kernel: Kernel) -> list[Size]:
    """Lists a subroutine's arguments, which are in the registers after those that the whole program shares."""
    arguments: list[Size] = [*map(slot_address, range(len(kernel.slots))), *kernel.unbacked]
    if isinstance(kernel, MatmulKernel):
        arguments.append(UNORDERED)
    return arguments


class MainProgram:
    def __init__(
        self,
        program: Program,
        config: ChipConfig,
        registers: Mapping[Size, int],
        address: Callable[[BufferSlice], Size],
        mailbox: Size,
        subroutine: Callable[[Kernel], Subroutine],
        cascades: LinkedCascades,
    ) -> None:
        self.subroutine, self.cascades = subroutine, cascades
        self.dims, self.backward_slice = program.signature.dims, backward_slice(program.steps)
        self.config, self.registers, self.address, self.mailbox = config, registers, address, mailbox
        self.first_free = max(registers.values()) + 1
        self.requests: dict[HostTransfer | Fail, int] = {}
        """This maps each request that the program may make of the host to its number."""
        self._dirty: set[Hashable] | None = None
        """These buffers have been stored to since loads last waited for stores. None means that this is unknown."""

    def parts(self, steps: Sequence[Step]) -> Iterator[Part]:
        word, self._dirty = self.first_free, None
        for step in steps:
            end = Label()
            match step:
                case KernelCall():
                    yield self._call(step)
                case CascadeCall():
                    yield from self._cascade(step)
                case While((counter,), (body,)):
                    yield from (top := Label(), self._read(self.address(counter)), Jump(end, (Condition.GE, word, 1)))
                    yield from (*self.parts(body), Jump(top), end)
                case Switch((index,), arms):
                    yield self._read(self.address(index))
                    for number, arm in enumerate(arms[:-1]):
                        yield from (Jump(later := Label(), (Condition.EQ, word, number)), *self.parts(arm))
                        yield from (Jump(end), later)
                    yield from (*self.parts(arms[-1]), end)
                case Fail((flag,)):
                    yield from (self._read(self.address(flag)), Jump(end, (Condition.NE, word, 0)))
                    yield from (*self._request(step), end)
                case HostTransfer():
                    yield from self._request(step)
                case Message((place,), sends, link, _, layer):
                    fields = {"address": self.address(place), "length": place.nbytes, "port": link}
                    yield self._link_op(Op(Opcode.SEND if sends else Opcode.RECV, fields), layer, place.nbytes)
                case Wait(_, sends, receives, layer):
                    yield self._link_op(Op(Opcode.SYNC, {"sends": sends, "receives": receives}), layer)
            if not isinstance(step, KernelCall | Message | Wait):
                self._dirty = None

    def _emitter(self, taken: Sequence[Size] = ()) -> Emitter:
        registers = {**self.registers, **{size: self.first_free + i for i, size in enumerate(taken)}}
        return Emitter(self.config, registers, {_WORD.tile: BankAddress(0, 0)})

    def _link_op(self, op: Op, layer: str, *shape: Size) -> Code:
        (emitter := self._emitter()).block([op])
        section = Section(0, op.opcode.name.lower(), tuple(size_text(size, self.dims) for size in shape), steers=False)
        return Code(emitter.words(), None, layer, section)

    def _call(self, call: KernelCall) -> Code:
        emitter = self._emitter(parameters(call.kernel))
        for i, place in enumerate(call.places):
            if i < len(call.kernel.slots):
                emitter.compute(self.address(place), self.first_free + i)
            else:
                emitter.block(_peek(self.address(place), self.first_free + i))
        emitter.block(self._fences(call))
        shape = tuple(size_text(axis.extent, self.dims) for axis in call.kernel.all_axes)
        section = Section(0, call.kernel.family, shape, steers(call, self.backward_slice))
        return Code(emitter.words(), self.subroutine(call.kernel), call.layers[-1] if call.layers else "", section)

    def _cascade(self, call: CascadeCall) -> list[Part]:
        """Calls a cascade for each image, from the last to the first."""
        batch, image = call.cascade.batch, Variable("image", max=vmax(call.cascade.batch))
        section = Section(0, CASCADE, (size_text(batch, self.dims),), steers(call, self.backward_slice))
        slots, registers = list(map(self.address, call.places)), self._emitter([image]).registers
        callee = self.cascades.subroutine(call.cascade, slots, 0 if batch == 1 else image, registers, section.steers)
        if batch == 1:
            return [Code([], callee, "", section)]
        (first := self._emitter([image])).block([Let(image, batch)])
        (again := self._emitter([image])).block([Let(image, image - 1)])
        top, end = Label(), Label()
        loop = Jump(end, (Condition.GE, self.first_free, 1)), Code(again.words(), callee, "", section), Jump(top)
        return [Code(first.words()), top, *loop, end]

    def _fences(self, call: KernelCall) -> list[Statement]:
        """Orders a kernel's loads after earlier stores, if it reads them. A matmul may prefetch its rhs meanwhile."""
        kernel, dirty = call.kernel, self._dirty
        stale = {
            x.slot for x in (*kernel.loads, *kernel.matrices) if dirty is None or call.places[x.slot].buffer in dirty
        }
        self._dirty = {place.buffer for place in call.written} | (set() if stale else dirty or set())
        if dirty is None:
            stale.add(0)
        if not isinstance(kernel, MatmulKernel):
            return [LOAD_FENCE] if stale else []
        early = dirty is not None and kernel.rhs.slot not in stale and all(vmin(x.extent) > 0 for x in kernel.all_axes)
        if stale and not early:
            return [LOAD_FENCE, Let(UNORDERED, 0)]
        return [Let(UNORDERED, int(bool(stale)))]

    def _read(self, address: Size) -> Code:
        (emitter := self._emitter([slot_address(0)])).block(_peek(address, self.first_free))
        return Code(emitter.words())

    def _request(self, step: HostTransfer | Fail) -> list[Part]:
        """Writes the request's number in the mailbox, after every earlier transfer, and waits for it to be cleared."""
        number = self.requests.setdefault(step, len(self.requests) + 1)
        doorbell = Op(Opcode.VECTOR, {"function": Lane.MOVE, "to": _WORD, "a": Scalar(number), "rows": 1, "columns": 1})
        (emitter := self._emitter()).block([doorbell, _transfer(Opcode.STORE, self.mailbox)])
        poll = Label()
        return [Code(emitter.words()), poll, self._read(self.mailbox), Jump(poll, (Condition.EQ, self.first_free, 0))]


def _transfer(opcode: Opcode, address: Size) -> Op:
    return Op(opcode, {"tile": _WORD, "address": address, "planes": 1, "rows": 1, "columns": 1, "wait": 1})


def _peek(address: Size, register: int) -> list[Op]:
    return [_transfer(Opcode.LOAD, address), Op(Opcode.PEEK, {"to": register, "word": _WORD})]
