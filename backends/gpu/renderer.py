"""The C renderer, which CUDA and OpenCL share: it turns a tile program into the function that one thread runs.

A tile becomes an array over its register dimensions, and each of its other dimensions a digit of `thread`. Elementwise
operations that follow each other share one loop nest, so only the tiles that outlive it are arrays at all.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from types import MappingProxyType
from typing import TypeAlias

from tandem.backends.gpu.expressions import TYPE_NAMES, applied, converted, literal, sized
from tandem.backends.gpu.tensor_maps import TensorMap
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.symbolic import Quotient, Size, Symbol, Term, from_terms, symbols, terms, total
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.ir import (
    Address,
    Block,
    Dimension,
    Layout,
    Less,
    Mask,
    Memory,
    Op,
    Program,
    Tile,
    Unroll,
    Variable,
    Vector,
    capacity,
    dimensions_of,
    in_registers,
    without,
)

Indices: TypeAlias = Mapping[str, str]
"""C for some dimensions' indices, by their names, in place of their loop variables."""
Argument: TypeAlias = tuple[str, str]
"""C for some parameters of an entry point, and for what it then passes to its tile function."""
LOOPED: Indices = MappingProxyType({})
_UNROLL = {Unroll.NONE: "UNROLL_NONE", Unroll.PARTLY: "UNROLL_SOME", Unroll.FULLY: "UNROLL"}
_ELEMENTWISE = (ir.Index, ir.Map, ir.Cast, ir.Where, ir.Assign, ir.CheckIndex, ir.Extract, ir.Prefetch, ir.Atomic)
_LONG_RUN = 64
"""From this length on, a CPU reduces a run in several vector accumulators."""


@dataclass(frozen=True)
class TileFunction:
    """`NAME_tile(tile, thread, shared, parameters...)`, which assumes nothing about the launch that calls it."""

    source: str
    index_type: str
    parameters: dict[str, str]
    """The type of each, by name: the tensor maps, the buffers, the unbacked sizes, any fault record, and the dims."""
    shared_bytes: int
    maps: tuple[TensorMap, ...] = ()


def size_names(kernel: Kernel) -> dict[Symbol, str]:
    dims: dict[Symbol, str] = {dim: f"n{i}" for i, dim in enumerate(kernel.dims)}
    return dims | {size: f"m{i}" for i, size in enumerate(kernel.unbacked)}


class Renderer(ABC):
    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.kernel, self.program, self.index = kernel, program, TYPE_NAMES[program.index_type]
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}
        """Functions that its lines call, by name."""
        self.maps: dict[TensorMap, str] = {}
        self._is_serial, self._sizes, self._indent = program.threads == 1, size_names(kernel), 1
        self._scalars: dict[str, str] = {ir.TILE: ir.TILE}
        """C for the tiles in scope that are not arrays."""
        self._declared: set[str] = set()
        self._loop_depth, self._depths = 0, defaultdict[str, int](int)
        self._thread_digits: dict[str, Dimension] = {}
        self._counters: list[tuple[str, Layout]] = []

    def function(self, name: str, tiles: Size | None = None) -> TileFunction:
        """Renders the program as a tile function.

        With `tiles`, blocks beyond that count do nothing, as when a launch is sized for upper bounds.
        """
        if tiles is not None:
            self.line(f"if (tile >= {self.size(tiles)}) return;")
        self.prologue()
        with self.thread_scope():
            self.render(self.program.body)
        if tiles is not None and self.shared_bytes:
            # Without this barrier, PoCL takes every branch between the last one and the return for uniform.
            self.line("BARRIER();")
        parameters = self._parameters()
        declared = ", ".join(f"{kind} {name}" for name, kind in parameters.items())
        heading = f"INLINE void {name}_tile({self.index} tile, int thread, SHARED char* shared,\n    {declared}) {{"
        helpers = (f"#ifndef HAS_{key}\n#define HAS_{key}\n{text}\n#endif\n" for key, text in self.helpers.items())
        source = "\n".join([*helpers, heading, *self.lines, "}\n"])
        return TileFunction(source, self.index, parameters, self.shared_bytes, tuple(self.maps))

    def entry_point(self, name: str, schedule: Schedule, function: TileFunction, calls: int) -> str:
        """Returns the kernel that a launch starts, which makes so many calls of a tile function, a tile to a block."""
        kernel = self.kernel
        pointers = [function.parameters[ir.argument(i)].removesuffix(" RESTRICT") for i in range(len(kernel.slots))]
        arguments = self.tensor_arguments(pointers, calls)
        scalars = (self.buffer_argument("GLOBAL const i32*", self._sizes[size]) for size in kernel.unbacked)
        arguments += [(declared, f"*{pointer}") for declared, pointer in scalars]
        if kernel.indirect_indices:
            arguments.append(self.buffer_argument("GLOBAL i64*", "fault"))
        arguments += [(f"i64 {self._sizes[dim]}", self._sizes[dim]) for dim in kernel.dims]
        declared, passed = (", ".join(column) for column in zip(*arguments, strict=True))
        return self.kernel_definition(name, schedule, declared, passed)

    def tensor_arguments(self, pointers: Sequence[str], calls: int) -> list[Argument]:
        """Returns how an entry point receives the kernel's slots, whose pointers have these types."""
        assert calls == 1, "this language has no horizontally fused launches"
        return [self.buffer_argument(pointer, ir.argument(slot)) for slot, pointer in enumerate(pointers)]

    @abstractmethod
    def buffer_argument(self, pointer: str, name: str) -> Argument:
        """Returns how an entry point receives one buffer, as a pointer of this type."""

    @abstractmethod
    def kernel_definition(self, name: str, schedule: Schedule, parameters: str, arguments: str) -> str:
        """Returns an entry point with these parameters that calls `name_tile(tile, thread, shared, arguments)`."""

    @property
    def shared_bytes(self) -> int:
        return self.program.shared_bytes

    def _parameters(self) -> dict[str, str]:
        kernel, parameters = self.kernel, dict.fromkeys(self.maps.values(), "const TensorMap&")
        restrict = "" if kernel.extras else " RESTRICT"  # A further output may lie over an input that it does not need.
        for slot in range(len(kernel.slots)):
            buffer = self.program.buffers[name := ir.argument(slot)]
            const = "const " if slot >= len(kernel.stores) else ""
            parameters[name] = f"{buffer.memory.name} {const}{TYPE_NAMES[buffer.dtype]}*{restrict}"
        parameters |= {self._sizes[size]: self.index for size in kernel.unbacked}
        if kernel.indirect_indices:
            parameters["fault"] = "GLOBAL i64*"
        return parameters | {self._sizes[dim]: self.index for dim in kernel.dims}

    def prologue(self) -> None:
        for name, buffer in self.program.buffers.items():
            kind, ring = TYPE_NAMES[buffer.dtype], f"{name}_ring" if buffer.stages > 1 else name
            if buffer.memory is Memory.PRIVATE:
                self.line(f"{kind} {ring}[{buffer.stages * buffer.stage_size}] ALIGNED;")
            elif buffer.shape:
                self.line(f"SHARED {kind}* const {ring} = (SHARED {kind}*)(shared + {buffer.start});")

    # Lines and scopes.

    def line(self, text: str) -> None:
        self.lines.append("  " * self._indent + text)

    @contextmanager
    def scope(self, opening: str = "") -> Iterator[None]:
        declared = set(self._declared)
        self.line(f"{opening} {{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}")
        self._declared = declared

    @contextmanager
    def thread_scope(self) -> Iterator[None]:
        """Defines, before what is rendered inside, the digits of `thread` that it uses."""
        start, outer, self._thread_digits = len(self.lines), self._thread_digits, {}
        yield
        digits = (
            f"const {self.index} {name} = {self.thread_digit(x)};" for name, x in sorted(self._thread_digits.items())
        )
        self.lines[start:start] = ("  " * self._indent + line for line in digits)
        self._thread_digits = outer

    def thread_digit(self, x: Dimension) -> str:
        return f"(u32)thread{f' / {x.stride}' if x.stride > 1 else ''} % {x.capacity}"

    @contextmanager
    def each(self, dimensions: Layout) -> Iterator[None]:
        """Loops over the register dimensions among these. A GPU unrolls them as one, and a CPU vectorises the last."""
        if not (registers := in_registers(dimensions)):
            yield
        elif self._is_serial:
            heads = [
                f"for ({self.index} {x.name} = 0; {x.name} < {self.size(x.extent)}; ++{x.name})" for x in registers
            ]
            with self.scope(" ".join([*heads[:-1], "VECTORIZE", heads[-1]])):
                yield
        else:
            counter = f"r{len(self._counters)}"
            self._counters.append((counter, registers))
            with self.scope(f"UNROLL for ({self.index} {counter} = 0; {counter} < {capacity(registers)}; ++{counter})"):
                yield
            self._counters.pop()

    def _position(self, registers: Layout, at: Indices) -> str:
        """Returns C for the row-major position among some register dimensions. Each is a digit of a loop's counter."""
        parts, done = [], 0
        while done < len(registers):
            name, count = registers[done].name, 1
            text = at.get(name, name)
            for counter, looped in self._counters:
                if name not in at and name in (names := [x.name for x in looped]):
                    first = names.index(name)
                    pairs = zip(registers[done:], names[first:], strict=False)
                    count = len(list(takewhile(lambda pair: pair[0].name == pair[1] not in at, pairs)))
                    below, span = capacity(looped[first + count :]), capacity(looped[first : first + count])
                    text = counter + (f" / {below}" if below > 1 else "") + (f" % {span}" if first else "")
            done += count
            if text != "0":
                parts.append(text if done == len(registers) else f"{_operand(text)} * {capacity(registers[done:])}")
        return " + ".join(parts) or "0"

    # Expressions.

    def size(self, size: Size, at: Indices = LOOPED) -> str:
        """Divisions are grouped by the loop that they depend on, so that the C compiler can hoist each group."""
        if isinstance(size, int):
            return str(size) if size >= 0 else f"({size})"
        if at:
            kept = (
                term
                for term in terms(size)
                if not any(isinstance(x, Dimension) and at.get(x.name) == "0" for x in term[0])
            )
            size = from_terms(kept)
        names = {symbol: self._symbol(symbol, at) for symbol in symbols(size)}
        if not any(isinstance(atom, Quotient) for monomial, _ in terms(size) for atom in monomial):
            return sized(size, names, self.index)
        groups: dict[int, list[Term]] = defaultdict(list)
        for term in terms(size):
            groups[max((self._depths[x.name] for x in symbols(*term[0]) if isinstance(x, Variable)), default=0)].append(
                term
            )
        parts = [sized(from_terms(groups[depth]), names, self.index) for depth in sorted(groups)]
        return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"

    def _symbol(self, symbol: Symbol, at: Indices) -> str:
        if isinstance(symbol, Variable):
            return self.element(symbol.tile, at)
        if not isinstance(symbol, Dimension):
            return self._sizes[symbol]
        if symbol.stride and symbol.name not in at:
            self._thread_digits[symbol.name] = symbol
        return _operand(self._position((symbol,), at))

    def element(self, tile: Tile, at: Indices = LOOPED) -> str:
        if tile.name in self._scalars:
            return self._scalars[tile.name]
        registers = in_registers(tile.dimensions)
        return f"{tile.name}[{self._position(registers, at)}]" if registers else tile.name

    def condition(self, mask: Sequence[Less], at: Indices = LOOPED) -> str:
        tests = [
            f"{self.size(x.limit, at)} >= 0"
            if x.position == -1
            else f"{self.size(x.position, at)} < {self.size(x.limit, at)}"
            for x in mask
        ]
        return tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)

    def guarded(self, mask: Sequence[Less], value: str, otherwise: str = "0", at: Indices = LOOPED) -> str:
        return f"{self.condition(mask, at)} ? {value} : {otherwise}" if mask else value

    def flat(self, address: Address) -> Size:
        buffer = self.program.buffers[address.buffer]
        strides = [1]
        for i, extent in enumerate(reversed(buffer.shape[1:])):
            strides.insert(0, strides[0] * (extent + (0 if i else buffer.padding)))
        return total(index * stride for index, stride in zip(address.index, strides, strict=True))

    def offset(self, address: Address, at: Indices = LOOPED) -> str:
        return self.size(self.flat(address), at)

    def count(self, mask: Mask, vector: Vector, at: Indices) -> str:
        """Returns C for how many of a vector's leading elements the mask lets through."""
        count = str(capacity(vector.layout))
        for less in (x for x in mask if x in vector.partial):
            count = f"min_{self.index}({self.size(less.limit - less.position, at)}, {count})"
        return self.guarded([less for less in mask if less not in vector.partial], count, at=at)

    # Operations.

    def declare(self, tile: Tile) -> None:
        extents = f"[{capacity(registers)}]" if (registers := in_registers(tile.dimensions)) else ""
        self.line(f"{TYPE_NAMES[tile.dtype]} {tile.name}{extents}{' ALIGNED' if extents and self._is_serial else ''};")
        self._declared.add(tile.name)
        self._scalars.pop(tile.name, None)  # A pipeline renders its producer twice.

    def render(self, block: Block) -> None:
        groups, read_later = self._groups(block), [set[str]()]
        for group in reversed(groups[1:]):
            read_later.insert(0, read_later[0].union(*(op.reads for op in group)))
        for group, live in zip(groups, read_later, strict=False):
            if _is_elementwise(group[0]):
                self._loop_nest(group, live)
            else:
                self.render_op(group[0])

    def _groups(self, block: Block) -> list[list[Op]]:
        """Groups the operations that share a loop nest. On a GPU stores have their own, so that no load waits."""
        groups: list[list[Op]] = []
        last: object = None
        for op in block:
            if isinstance(op, ir.Constant):
                self._scalars[op.result.name] = literal(op.value.value)
                continue
            key = None
            if _is_elementwise(op):
                key = [x.number for x in in_registers(_span(op))], isinstance(op, ir.Store) and not self._is_serial
            if key is None or key != last:
                groups.append([])
            groups[-1].append(op)
            last = key
        return groups

    def _loop_nest(self, ops: Sequence[Op], live: set[str]) -> None:
        registers = in_registers(_span(ops[0]))
        for op in ops:
            if isinstance(op, ir.Assign):
                if op.result.name not in self._declared:
                    self.declare(op.result)
            elif isinstance(op, ir.Definition):
                self._depths[op.result.name] = self._loop_depth
                if registers and op.result.name in live:
                    self.declare(op.result)
                else:
                    self._scalars[op.result.name] = op.result.name
        with self.each(registers):
            for op in ops:
                self.line(self.statement(op))

    def statement(self, op: Op) -> str:
        match op:
            case ir.Store(address, value, mask):
                store = f"{address.buffer}[{self.offset(address)}] = {self.element(value)};"
                return f"if ({self.condition(mask)}) {store}" if mask else store
            case ir.Atomic(fn, address, value, mask):
                function = f"atomic_{fn.name.lower()}_{TYPE_NAMES[value.dtype]}"
                call = f"{function}({address.buffer} + {self.offset(address)}, {self.element(value)});"
                return f"if ({self.condition(mask)}) {call}" if mask else call
            case ir.Definition(result) if result.name in self._scalars:
                return f"const {TYPE_NAMES[result.dtype]} {result.name} = {self._value(op)};"
            case ir.Definition(result):
                return f"{self.element(result)} = {self._value(op)};"
        raise AssertionError(f"this dialect has no {type(op).__name__}")

    def _value(self, op: ir.Definition) -> str:
        match op:
            case ir.Index(_, value):
                return self.size(value)
            case ir.Map(_, fn, operands):
                return applied(fn, operands[-1].dtype, list(map(self.element, operands)))
            case ir.Cast(result, operand):
                return converted(self.element(operand), operand.dtype, result.dtype)
            case ir.Where(_, mask, then, otherwise):
                return self.guarded(mask, self.element(then), self.element(otherwise))
            case ir.Assign(_, operand):
                return self.element(operand)
            case ir.CheckIndex(_, operand, limit, valid):
                return self.guarded(valid, f"checked_index({self.element(operand)}, {self.size(limit)}, fault)", "-1")
            case ir.Extract(_, operand, dimensions, indices):
                return self.element(operand, {x.name: self.size(i) for x, i in zip(dimensions, indices, strict=True)})
            case ir.Load(_, address, mask, valid):
                return self.guarded((*mask, *valid), f"{address.buffer}[{self.offset(address)}]")
        raise AssertionError(f"{op} is not elementwise")

    def render_op(self, op: Op) -> None:
        match op:
            case ir.Load(vector=Vector() as vector):
                self._load_vectors(op, vector)
            case ir.Store(vector=Vector() as vector):
                self._store_vectors(op, vector)
            case ir.Reduce():
                self.reduce(op)
            case ir.Scan() if not op.along.stride:
                self._scan(op)
            case ir.Dot(result, Tile() as lhs, Tile() as rhs, instruction=None):
                with self.each((*op.k, *result.dimensions)):
                    operands = ", ".join(map(self.element, (lhs, rhs, result)))
                    self.line(f"{self.element(result)} = mad_{TYPE_NAMES[result.dtype]}({operands});")
            case ir.Loop():
                self._loop(op)
            case ir.When(condition, body, otherwise):
                with self.scope(f"if ({self.condition(condition)})" if condition else ""):
                    self.render(body)
                if otherwise:
                    with self.scope("else"):
                        self.render(otherwise)
            case ir.UseStage(names, stage):
                for name in (x for x in names if self.program.buffers[x].stages > 1):
                    buffer = self.program.buffers[name]
                    kind = f"{'SHARED ' if buffer.memory is Memory.SHARED else ''}{TYPE_NAMES[buffer.dtype]}"
                    self.line(f"{kind}* const {name} = {name}_ring + {self.size(stage)} * {buffer.stage_size};")
            case ir.Barrier():
                self.line("BARRIER();")
            case ir.Verbatim(text):
                for line in text.strip("\n").splitlines():
                    self.line(line)
            case _:
                raise AssertionError(f"this dialect cannot render {op}")

    def _loop(self, op: ir.Loop) -> None:
        name, (start, stop, step) = op.result.name, map(self.size, (op.start, op.stop, op.step))
        self._loop_depth += 1
        self._depths[name] = self._loop_depth
        with self.scope(f"{_UNROLL[op.unroll]} for ({self.index} {name} = {start}; {name} < {stop}; {name} += {step})"):
            self.render(op.body)
        self._loop_depth -= 1

    def _load_vectors(self, op: ir.Load, vector: Vector) -> None:
        first, is_cut = zeros(vector.layout), any(less in vector.partial for less in op.mask)
        self.declare(op.result)
        with self.each(without(op.result.dimensions, vector.layout)):
            count = self.count((*op.mask, *op.valid), vector, first)
            load = f"LOAD({capacity(vector.layout)}, {str(vector.aligned).lower()}"
            source = f"{op.address.buffer} + {self.offset(op.address, first)}"
            if _holds_as_vector(op.result, vector) and not is_cut:
                self.line(f"{load}, &{self.element(op.result, first)}, {source}, {count});")
                return
            with self.scope():
                self.line(f"{TYPE_NAMES[op.result.dtype]} vector[{capacity(vector.layout)}];")
                self.line(f"{load}, vector, {source}, {count});")
                with self.each(vector.layout[::-1]):
                    position = self._position(vector.layout[::-1], LOOPED)
                    value = f"{position} < ({count}) ? vector[{position}] : 0" if is_cut else f"vector[{position}]"
                    self.line(f"{self.element(op.result)} = {value};")

    def _store_vectors(self, op: ir.Store, vector: Vector) -> None:
        first = zeros(vector.layout)
        with self.each(without(_span(op), vector.layout)):
            count, target = (
                self.count(op.mask, vector, first),
                f"{op.address.buffer} + {self.offset(op.address, first)}",
            )
            store = f"STORE({capacity(vector.layout)}, {str(vector.aligned).lower()}, {target}"
            if _holds_as_vector(op.value, vector):
                self.line(f"{store}, &{self.element(op.value, first)}, {count});")
                return
            with self.scope():
                self.line(f"{TYPE_NAMES[op.value.dtype]} vector[{capacity(vector.layout)}];")
                with self.each(vector.layout[::-1]):
                    self.line(f"vector[{self._position(vector.layout[::-1], LOOPED)}] = {self.element(op.value)};")
                self.line(f"{store}, vector, {count});")

    def reduce(self, op: ir.Reduce) -> None:
        """Reduces over the register dimensions."""
        dtype, held = op.result.dtype, in_registers(op.operand.dimensions)
        self.declare(op.result)
        with self.each(op.result.dimensions):
            self.line(f"{self.element(op.result)} = {literal(identity(op.fn, dtype))};")
        if self._is_serial and held and op.over == held[-1:] and held[-1].capacity >= _LONG_RUN:
            with self.each(op.result.dimensions):
                kind, run = TYPE_NAMES[dtype], f"&{self.element(op.operand, zeros(op.over))}"
                operands = f"{self.element(op.result)}, {run}, {self.size(held[-1].extent)}"
                self.line(f"REDUCE_RUN({kind}, {op.fn.name.lower()}_{kind}, {operands})")
        else:
            with self.each(dimensions_of(op.operand, op.over)):
                self.combine(op.fn, op.result, self.element(op.operand))

    def combine(self, fn: Fn, result: Tile, operand: str) -> None:
        self.line(f"{self.element(result)} = {applied(fn, result.dtype, [self.element(result), operand])};")

    def _scan(self, op: ir.Scan) -> None:
        self.declare(op.result)
        with self.scope(), self.each(without(op.result.dimensions, (op.along,))):
            self.line(f"{TYPE_NAMES[op.result.dtype]} running = {literal(identity(op.fn, op.result.dtype))};")
            name, hint = op.along.name, "" if self._is_serial else "UNROLL "
            with self.scope(f"{hint}for ({self.index} {name} = 0; {name} < {self.size(op.along.extent)}; ++{name})"):
                self.line(f"{self.element(op.result)} = running;")
                self.line(f"running = {applied(op.fn, op.result.dtype, ['running', self.element(op.operand)])};")


def zeros(layout: Layout) -> dict[str, str]:
    return dict.fromkeys((x.name for x in layout), "0")


def _operand(text: str) -> str:
    return f"({text})" if " " in text else text


def _holds_as_vector(tile: Tile, vector: Vector) -> bool:
    """Whether a vector's elements are neighbours in a tile's array, in their order."""
    return in_registers(tile.dimensions)[::-1][: len(vector.layout)] == vector.layout


def _is_elementwise(op: Op) -> bool:
    return isinstance(op, _ELEMENTWISE) or (isinstance(op, ir.Load | ir.Store) and op.vector is None)


def _span(op: Op) -> Layout:
    """Returns the dimensions along which an elementwise operation runs."""
    return op.result.dimensions if isinstance(op, ir.Definition) else dimensions_of(tuple(op.parts))
