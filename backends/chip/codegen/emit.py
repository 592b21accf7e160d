"""Encodes the IR as machine code: sizes become scalar instructions, variables registers, and loops hardware loops."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tandem.backends.chip.codegen.banks import BankAddress
from tandem.backends.chip.codegen.ir import (
    Coroutine,
    ForLoop,
    Invoke,
    Let,
    Op,
    Scalar,
    SramTile,
    Statement,
    TooLarge,
    Use,
    Variable,
    When,
    Yield,
)
from tandem.compiler.ir.symbolic import Atom, PositivePart, Quotient, Size, Symbol, Term, from_terms, symbols, terms
from tandem.isa import encoding
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import LAYOUTS, Alu, Condition, Mode, Opcode, Sticky, encode, limits, signed32

KERNEL_LINK, ROUTINE_LINK = encoding.REGISTERS - 1, encoding.REGISTERS - 2
"""These registers hold return addresses. Variables take registers from r1 up, and temporaries from below these down."""
_RESUME_AT = Variable("paused", max=2**16)
"""This variable holds the address just before the one at which the coroutine resumes."""


def _value(register: int = 0, immediate: int = 0) -> dict[str, int]:
    return {"register": register, "immediate": signed32(immediate)}


@lru_cache(maxsize=1 << 12)
def _nesting(term: Term) -> int:
    """Returns how deeply quotients and positive parts are nested in a term."""
    parts: list[Size] = [atom.value for atom in term[0] if isinstance(atom, PositivePart)]
    parts += (x for atom in term[0] if isinstance(atom, Quotient) for x in (atom.numerator, atom.denominator))
    return max((1 + _nesting(inner) for part in parts for inner in terms(part)), default=0)


class Emitter:
    """Collects the instructions of one subroutine, and allocates its scalar registers."""

    def __init__(
        self, config: ChipConfig, registers: Mapping[Size, int], addresses: Mapping[SramTile, BankAddress]
    ) -> None:
        self.config, self.addresses = config, addresses
        self.registers = dict(registers)
        """This maps each variable, and any other size that is kept in a register, to its register."""
        self.code: list[tuple[Opcode, dict[str, Any]]] = []
        self._temporary = self._lowest_temporary = ROUTINE_LINK
        self._sticky: dict[Sticky, Size] = {}
        self._calls: list[tuple[int, Invoke]] = []
        self._entries: dict[Invoke, int] = {}

    def words(self) -> list[int]:
        if max(self.registers.values(), default=0) >= self._lowest_temporary:
            raise TooLarge("registers")
        for index, call in self._calls:
            self.code[index][1]["target"] = self._entries[call] - index
        return [encode(opcode, **fields) for opcode, fields in self.code]

    def emit(self, opcode: Opcode, **fields: Any) -> None:
        self.code.append((opcode, fields))

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            with self._temporaries():
                self._statement(statement)
            if isinstance(statement, Let):
                self._sticky = {name: x for name, x in self._sticky.items() if statement.variable not in symbols(x)}
            elif not isinstance(statement, Op):
                self._sticky = {}

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Op():
                self._op(statement)
            case Let(variable, value):
                self.compute(value, self.register_of(variable))
            case ForLoop(loop, body):
                fields = {
                    "index": self.register_of(loop.index),
                    "tail": 0 if loop.tail is None else self.register_of(loop.tail),
                }
                fields |= {"total": self.value(loop.total), "step": self.value(loop.step)}  # type: ignore[dict-item]
                with self._skipping(Opcode.LOOP, **fields):
                    top = len(self.code)
                    self.block(body)
                    self.emit(Opcode.NEXT, **fields, target=top - len(self.code))
            case When(positive, body, repeats):
                top = len(self.code)
                with self._skipping(Opcode.BRANCH, function=Condition.LT, a=self.value(positive), b=_value(0, 1)):
                    self.block(body)
                    if repeats:
                        self.emit(Opcode.CALL, target=top - len(self.code))
            case Invoke():
                self._calls.append((len(self.code), statement))
                self.emit(Opcode.CALL, link=ROUTINE_LINK)
            case Yield():
                self.emit(Opcode.CALL, link=self.register_of(_RESUME_AT), target=1)
                self.emit(Opcode.RETURN, a=_value(ROUTINE_LINK))
            case Coroutine(body):
                self._temporary = self._lowest_temporary  # Its temporaries must not clobber those of its callers.
                with self._skipping(Opcode.CALL, link=0):
                    self._entries[Invoke(statement)] = len(self.code)
                    self.block(body)
                    self.emit(Opcode.RETURN, a=_value(ROUTINE_LINK))
                    if _RESUME_AT in self.registers:
                        self._entries[Invoke(statement, resumes=True)] = len(self.code)
                        self.emit(Opcode.RETURN, a=_value(self.registers[_RESUME_AT], 1))

    @contextmanager
    def _skipping(self, opcode: Opcode, **fields: Any) -> Iterator[None]:
        """Emits a forward jump over whatever is emitted inside the `with` block."""
        start, self._sticky = len(self.code), {}
        self.emit(opcode, **fields)
        yield
        self.code[start][1]["target"] = len(self.code) - start

    def _op(self, op: Op) -> None:
        for name, size in op.sticky.items():
            if self._sticky.get(name) != size:
                with self._temporaries():
                    self.emit(Opcode.SET, function=name, a=self.value(size))
                self._sticky[name] = size
        layout = LAYOUTS[op.opcode]
        self.emit(op.opcode, **{name: self._field(layout[name].shape, value) for name, value in op.fields.items()})

    def _field(self, shape: Any, value: Any) -> Any:
        if isinstance(value, Scalar):
            return {"mode": Mode.SCALAR, "base": self.register(value.word)}
        if isinstance(value, Use):
            address = self.addresses[value.tile]
            if shape is encoding.BANK:
                return {"bank": address.bank}
            offset = address.offset + value.offset
            known = offset if isinstance(offset, int) else address.offset
            line = min(known // self.config.line_bytes, limits(shape["line"].shape).stop - 1)
            base = self.register(offset - line * self.config.line_bytes)
            format = value.tile.format if value.format is None else value.format
            fields = {"bank": address.bank, "line": line, "base": base, "format": format, "mode": value.mode}
            return {name: fields.get(name, 1) for name in shape.members}
        if shape is encoding.COUNT:
            small = isinstance(value, int) and value in limits(shape["number"].shape)
            return {"number": value} if small else {"in_register": 1, "number": self.register(value)}
        if isinstance(value, Variable) and shape == encoding.REGISTER:
            return self.register_of(value)
        return self.value(value) if shape is encoding.VALUE else value

    def register_of(self, variable: Size) -> int:
        return self.registers.setdefault(variable, max(self.registers.values(), default=0) + 1)

    @contextmanager
    def _temporaries(self) -> Iterator[None]:
        before = self._temporary
        yield
        self._temporary = before

    def _new_temporary(self) -> int:
        self._temporary -= 1
        self._lowest_temporary = min(self._lowest_temporary, self._temporary)
        return self._temporary

    def value(self, size: Size) -> dict[str, int]:
        """Returns an operand that holds the size as a register plus an immediate."""
        if size in self.registers:
            return _value(self.registers[size])
        constant = dict(terms(size)).get((), 0)
        return _value(self.register(size - constant), constant)

    def register(self, size: Size) -> int:
        if size == 0 or size in self.registers:
            return self.registers.get(size, 0)
        assert not isinstance(size, Symbol), f"{size} is used before it is set"
        self.compute(size, self._temporary - 1)  # Reserved only afterwards, so that subexpressions may use it.
        return self._new_temporary()

    def compute(self, size: Size, to: int) -> None:
        """Computes a size into register `to`.

        Only the last instruction writes it, so the size may depend on its old value.
        """
        with self._temporaries():
            constant = dict(terms(size)).get((), 0)
            if size == constant or self.registers.get(size - constant, to) != to or isinstance(size - constant, Symbol):
                self.emit(Opcode.ALU, function=Alu.ADD, to=to, a=self.value(size))
            elif isinstance(size, Atom):
                self._atom(size, to)
            else:
                self._sum(size, constant, to)

    def _atom(self, atom: Atom, to: int) -> None:
        match atom:
            case PositivePart(value):
                self.emit(Opcode.ALU, function=Alu.MAX, to=to, a=self.value(value))
            case Quotient(numerator, int(divisor)) if divisor.bit_count() == 1:
                shift = _value(0, divisor.bit_length() - 1)
                self.emit(Opcode.ALU, function=Alu.SAR, to=to, a=self.value(numerator), b=shift)
            case Quotient(numerator, denominator):
                self.emit(Opcode.ALU, function=Alu.DIV, to=to, a=self.value(numerator), b=self.value(denominator))

    def _sum(self, size: Size, constant: int, to: int) -> None:
        """Emits a multiply-add for each term. A term that is a plain register is free, as the first addend.

        The most deeply nested term goes first, while no temporary is live, as in Sethi-Ullman ordering.
        """
        summands = sorted(
            terms(size - constant), key=lambda term: (from_terms([term]) not in self.registers, -_nesting(term))
        )
        total = _value(0, constant)
        if len(summands) > 1 and (first := from_terms(summands[:1])) in self.registers:
            total, summands = _value(self.registers[first], constant), summands[1:]
        running = self._temporary - 1
        for left, (monomial, factor) in zip(reversed(range(len(summands))), summands, strict=True):
            with self._temporaries():
                a, b = from_terms([(monomial, 1)]), factor
                if factor == 1 and len(monomial) > 1:
                    a, b = from_terms([(monomial[:-1], 1)]), monomial[-1]  # type: ignore[assignment]
                self.emit(Opcode.MAD, to=running if left else to, a=self.value(a), b=self.value(b), c=total)
            if left and self._temporary > running:
                self._new_temporary()
            total = _value(running)
