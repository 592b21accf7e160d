"""Random programs that keep the ISA's rules, with a memory image to run them in.

A program is a chain of scenes, each fetched by the one before. A scene sets the sticky registers and then runs random
instructions in a loop. Operands fall in random banks, so every kind of hazard comes up by chance. Many operands are
freshly loaded and many results stored, and the last scene stores the whole scratchpad. In a `parallel` scene the units
take turns and mostly keep to banks of their own, so that all four work at once.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, pairwise

import ml_dtypes
import numpy as np

from tandem.isa.arithmetic import INTEGERS, has_header
from tandem.isa.encoding import (
    FLOAT_FUNCTIONS,
    FUSED_STEPS,
    HEADER_LINES,
    TABLE_BYTES,
    UNITS,
    WORD_BYTES,
    Alu,
    Condition,
    Filter,
    Format,
    Lane,
    Mode,
    Opcode,
    Reduction,
    Sticky,
    Unit,
    encode,
)
from tandem.isa.host import Launch
from tests.rtl import convolutions
from tests.rtl.numbers import EDGES, hard_words

POOL = 1 << 16
"""Each region of memory has this many bytes. The regions come first, then the results, then the program."""
REGIONS = ("words", "bf16", "f16", "hard", "spiked", "tiny", "scalings", "clamps", "indices", "shared", "sink")
LIMIT = 5
"""Indices stay within this limit."""
COUNTS, BASES, SPARE, SCRATCH = range(10, 18), range(20, 24), range(24, 30), range(40, 56)
INDEX, TAIL, RESULTS, LINK = 30, 31, 32, 63
TRIPS = 3


def value(immediate=0, register=0):
    return {"register": register, "immediate": (immediate + 2**31) % 2**32 - 2**31}


@dataclass
class Spot:
    bank: int
    start: int
    bytes: int
    format: Format

    def meets(self, other):
        return (
            self.bank == other.bank and self.start < other.start + other.bytes and other.start < self.start + self.bytes
        )


class Generator:
    def __init__(self, config, seed, *, convolving=False):
        """With `convolving`, scenes are short, so that there are many geometries, and mostly convolutions."""
        self.convolving = convolving
        self.config, self.random, self.rng = config, random.Random(seed), np.random.default_rng(seed)
        self.result_bytes, self.code, self.unit, self.spare = 0, [], Unit.LOAD, cycle(SPARE)
        self.most, self.turns = 2 * config.array + 3, cycle(range(7))

    def program(self, scenes, *, dump=True):
        """Returns the memory image and the launch."""
        parts = [self.scene() for _ in range(scenes)] + [self.ending() if dump else [encode(Opcode.HALT)]]
        address, words = len(REGIONS) * POOL + self.result_bytes + -self.result_bytes % 128, []
        for part, following in pairwise(parts):
            words += part
            length = len(following) + (following is not parts[-1])
            first = self.random.randint(0, self.config.instruction_words - length)
            source = value((len(words) + 1) * WORD_BYTES, 1)
            words.append(encode(Opcode.FETCH, address=source, length=value(length), first=first, resume=first))
        words += parts[-1]
        program = b"".join(word.to_bytes(WORD_BYTES, "little") for word in words)
        image = self.regions().ljust(address, b"\xa5") + program + bytes(-len(program) % 128)
        return image, Launch(address, len(parts[0]) + 1, {1: address}, cycle_limit=10**7)

    def regions(self):
        rng, count = self.rng, POOL // 4
        words = rng.standard_normal(count, np.float32)
        regions = {
            "words": words,
            "bf16": rng.standard_normal(2 * count).astype(ml_dtypes.bfloat16),
            "f16": (rng.standard_normal(2 * count) * 10.0 ** rng.integers(-7, 3, 2 * count)).astype(np.float16),
            "hard": hard_words(rng, count),
            "spiked": np.where(rng.random(count) < 0.01, rng.choice(EDGES, count), words.view(np.uint32)),
            "tiny": words * np.float32(2.0) ** rng.choice([-63, -125], count // 256).repeat(256).astype(np.float32),
            "scalings": convolutions.integer_headers(rng, count, self.config.array),
            "clamps": convolutions.float_headers(rng, count, self.config.array),
            "indices": rng.integers(-LIMIT, LIMIT, count, np.int32),
            "shared": hard_words(rng, count),
            "sink": words,
        }
        return b"".join(regions[name].tobytes() for name in REGIONS)

    def chance(self, probability):
        return self.random.random() < probability

    def emit(self, opcode, **fields):
        self.code.append((opcode, fields))

    def assign(self, register, number):
        self.emit(Opcode.ALU, function=Alu.ADD, to=register, a=value(number))

    def words(self):
        code, self.code = self.code, []
        return [encode(opcode, **fields) for opcode, fields in code]

    def scene(self):
        r, lanes, line = self.random, self.config.array, self.config.line_bytes
        row, self.parallel = r.randint(1, 3 * lanes), self.chance(0.75) and not self.convolving
        self.sticky = {
            Sticky.TO_PITCH: lanes * r.randint(1, 3),
            **{x: lanes * r.choice([0, 1, 2, 3, 3]) for x in (Sticky.A_PITCH, Sticky.B_PITCH, Sticky.C_PITCH)},
            Sticky.TILE_ROW: row,
            Sticky.TILE_PLANE: r.randint(1, 6) * row + r.randint(0, 5),
            **{x: r.choice([0, 128, r.randint(-300, 300)]) for x in (Sticky.DRAM_ROW, Sticky.DRAM_PLANE)},
            Sticky.INDEX_STRIDE: r.randint(-200, 200),
            Sticky.INDEX_LIMIT: LIMIT,
            Sticky.INDEX_PLANE: r.randint(0, 7),
            **{x: r.randint(-1, 1) for x in (Sticky.FIRST_PLANE, Sticky.FIRST_ROW)},
            **{x: r.choice([1, 2, 3, 2**30]) for x in (Sticky.END_PLANE, Sticky.END_ROW)},
            Sticky.FIRST_COLUMN: r.randint(-2, row // 2),
            Sticky.END_COLUMN: r.choice([r.randint(-1, row), 2**30]),
        }
        if self.chance(0.4):  # So that rows often follow each other in memory.
            self.sticky[Sticky.DRAM_ROW] = r.choice([1, 2, 4]) * r.randint(1, row)
        self.sticky |= convolutions.geometry(r, self.sticky, lanes)
        self.counts = {
            register: r.randint(1, self.most) if self.chance(0.9) else r.randint(-2, 0) for register in COUNTS
        }
        self.bases = {
            register: line * r.randint(-3, 3) + r.choice([0, 0, 0, lanes, 2 * lanes, 4, 1]) for register in BASES
        }
        if (beyond_reach := self.config.bank_bytes - 512 * line) > 0:  # A place's field counts only 512 lines.
            self.bases[BASES[-1]] = beyond_reach
        for name, number in self.sticky.items():
            self.emit(Opcode.SET, function=name, a=value(number))
        for register, number in (self.counts | self.bases).items():
            self.assign(register, number)
        step = self.counts[TAIL] = r.randint(1, lanes + 1)
        total = r.randint(1, TRIPS * step) if self.chance(0.95) else r.randint(-1, 0)
        self.assign(RESULTS, len(REGIONS) * POOL + (before := self.result_bytes))
        loop = {"index": INDEX, "tail": TAIL, "total": value(total), "step": value(step)}
        self.emit(Opcode.LOOP, **loop)
        top, self.before = len(self.code), before
        while len(self.code) < min(self.config.instruction_words - 40, 80 if self.convolving else 160 + 5 * lanes):
            self.statement()
        self.emit(Opcode.ALU, function=Alu.ADD, to=RESULTS, a=value(self.result_bytes - before, RESULTS))
        self.result_bytes += (TRIPS - 1) * (self.result_bytes - before)
        self.emit(Opcode.NEXT, **loop, target=top - len(self.code))
        self.code[top - 1][1]["target"] = len(self.code) - top + 1
        return self.words()

    def ending(self):
        config = self.config
        self.assign(COUNTS[0], config.bank_bytes // 4)
        for bank in range(config.banks):
            counts = {
                "planes": {"number": 1},
                "rows": {"number": 1},
                "columns": {"in_register": 1, "number": COUNTS[0]},
            }
            address = len(REGIONS) * POOL + self.result_bytes + bank * config.bank_bytes
            self.emit(Opcode.STORE, tile={"bank": bank}, address=value(address), **counts)
        self.result_bytes += config.scratchpad_bytes
        self.emit(Opcode.HALT)
        return self.words()

    def statement(self):
        kinds = {
            self.vector: 9,
            self.matmul: 5,
            self.reduce: 3,
            self.transpose: 1.5,
            self.convolution: 200 if self.convolving else 6,
            self.lookup: 10 if self.convolving else 4,
            self.transfer: 7,
            self.long_row: 0.2,
        }
        if not self.config.convolution:
            del kinds[self.convolution], kinds[self.lookup]
        kinds |= {self.scalar: 8, self.branch: 1.2, self.call: 0.4, self.peek: 0.3}
        if self.parallel and self.chance(0.98):
            load, store = (partial(self.transfer, opcode) for opcode in (Opcode.LOAD, Opcode.STORE))
            vector = {kind: kinds[kind] for kind in (self.vector, self.reduce, self.transpose)}
            kinds = [{self.matmul: 1}, *[{load: 1}, {store: 1}, vector] * 2][next(self.turns)]
        start = len(self.code)
        try:
            self.random.choices(list(kinds), kinds.values())[0]()
        except DoesNotFit:
            del self.code[start:]

    def operand(self):
        r = self.random
        if self.chance(0.25):  # So that operands are often equal, or divide each other.
            return value(r.randint(-4, 4))
        immediate = r.choice([0, 0, r.randint(-40, 40), r.getrandbits(32), int(r.choice(EDGES)), 2**31])
        return value(immediate, r.choice([0, INDEX, *SCRATCH[:4], r.choice(SCRATCH)]))

    def scalar(self):
        r = self.random
        to = r.choice([0, *SCRATCH[:4], r.choice(SCRATCH)])
        if self.chance(0.15):
            self.emit(Opcode.MAD, to=to, a=self.operand(), b=self.operand(), c=self.operand())
        elif self.chance(0.08):
            fields = {"index": r.choice(SCRATCH), "tail": to, "total": self.operand(), "step": self.operand()}
            self.emit(r.choice([Opcode.LOOP, Opcode.NEXT]), **fields, target=1)
        elif self.chance(0.05):  # A quotient that is exact, or nearly, which chance would seldom give.
            divisor = r.randint(-999, 999)
            numerator = divisor * r.randint(-999, 999) + r.choice([-1, 0, 0, 1])
            self.emit(Opcode.ALU, function=Alu.DIV, to=to, a=value(numerator), b=value(divisor))
        else:
            self.emit(Opcode.ALU, function=r.choice(list(Alu)), to=to, a=self.operand(), b=self.operand())
        if self.chance(0.3):  # So that a wrong value shows even if it is soon overwritten.
            self.emit(Opcode.MAD, to=SCRATCH.stop, a=value(0, SCRATCH.stop), b=value(33), c=value(0, to))

    def branch(self):
        start, a = len(self.code), self.operand()
        self.emit(
            Opcode.BRANCH, function=self.random.choice(list(Condition)), a=a, b=self.random.choice([a, self.operand()])
        )
        self.random.choice([self.vector, self.transfer, self.scalar])()
        self.code[start][1]["target"] = len(self.code) - start

    def call(self):
        self.emit(Opcode.CALL, link=LINK, target=2)
        self.emit(Opcode.CALL, link=0)
        start = len(self.code) - 1
        self.vector()
        self.emit(Opcode.RETURN, a=value(0, LINK))
        self.code[start][1]["target"] = len(self.code) - start

    def peek(self):
        self.emit(Opcode.PEEK, to=self.random.choice(SCRATCH), word=self.place(self.spot(Format.W32, 1, 1), words=True))

    def count(self, most):
        """Returns a field, and the greatest value that it can have."""
        if self.chance(0.3) and (registers := [x for x, number in self.counts.items() if number <= most]):
            register = self.random.choice(registers)
            return {"in_register": 1, "number": register}, max(self.counts[register], 1)
        number = self.random.randint(1, most) if self.chance(0.98) else 0
        return {"number": number}, max(number, 1)

    def spot(self, format, rows, columns, pitch=0, *, apart=(), near=(), unit=None, within=None):
        """Picks a place near one end of a bank, which is often that of another operand."""
        r, config, size = self.random, self.config, ((rows - 1) * pitch + columns) * format.size
        unit = (unit or config.array) * format.size
        for _ in range(8 if size <= config.bank_bytes else 0):
            bank = r.choice(near).bank if near and self.chance(0.3) else r.randrange(config.banks)
            if self.parallel and self.chance(0.995):
                bank += self.unit - bank % len(Unit)
            bank = bank if within is None else within
            last = (config.bank_bytes - size) // unit
            offset = r.randint(0, min(last, 12 * config.array**2 // unit)) * self.chance(0.8)
            spot = Spot(bank, unit * r.choice([offset, offset, last - offset]), size, format)
            if not any(map(spot.meets, apart)):
                return spot
        raise DoesNotFit

    def place(self, spot, *, words=False):
        line, options = self.config.line_bytes, [(0, 0), *self.bases.items()]
        self.random.shuffle(options)
        fields = {"bank": spot.bank} | ({} if words else {"format": spot.format})
        for register, number in options:
            if (spot.start - number) % line == 0 and 0 <= (spot.start - number) // line < 512:
                return fields | {"line": (spot.start - number) // line, "base": register}
        self.assign(register := next(self.spare), spot.start)
        return fields | {"base": register}

    def whole(self, opcode, spot, address):
        """Moves all that a spot spans, as one row."""
        elements = {"number": spot.bytes // spot.format.size}
        if elements["number"] > 1023:
            self.assign(COUNTS.stop, elements["number"])
            elements = {"in_register": 1, "number": COUNTS.stop}
        one = {"number": 1}
        self.emit(opcode, tile=self.place(spot), address=address, planes=one, rows=one, columns=elements)

    def fill(self, spot, region=None):
        if region or self.chance(0.01 if self.parallel else 0.45):
            kinds = {Format.BF16: ["bf16", "bf16", "spiked"], Format.F16: ["f16", "f16", "hard"]}
            region = region or self.random.choice(kinds.get(spot.format, ["words", "words", "spiked", "hard", "tiny"]))
            if spot.bytes > POOL // 2:
                raise DoesNotFit
            step = HEADER_LINES * self.config.line_bytes if region in ("scalings", "clamps") else 4
            offset = self.random.randrange(0, POOL // 2, step)
            self.whole(Opcode.LOAD, spot, value(REGIONS.index(region) * POOL + offset))

    def show(self, spot):
        if self.convolving or self.chance(0.02 if self.parallel else 0.6):
            self.whole(Opcode.STORE, spot, value(self.result_bytes - self.before, RESULTS))
            self.result_bytes += spot.bytes

    def format(self):
        return self.random.choice([Format.W32] * 4 + list(self.config.formats))

    def function(self, functions):
        lacking = () if self.config.fused_steps else FUSED_STEPS
        lacking = lacking if self.config.floats else FLOAT_FUNCTIONS
        return self.random.choice([x for x in functions if x not in lacking])

    def vector(self):
        self.unit = Unit.VECTOR
        function, sticky = self.function(Lane), self.sticky
        (rows, down), (columns, across) = self.count(self.most), self.count(sticky[Sticky.TO_PITCH])
        to, sources, fields = self.spot(self.format(), down, across, sticky[Sticky.TO_PITCH]), [], {}
        for name, pitch in list(zip("abc", (Sticky.A_PITCH, Sticky.B_PITCH, Sticky.C_PITCH), strict=True))[
            : function.arity
        ]:
            mode, format = self.random.choice([Mode.TILE, *Mode]), Format.W32 if name == "c" else self.format()
            if mode is Mode.SCALAR:
                fields[name] = {"mode": mode, "base": self.random.choice(SCRATCH)}
                continue
            shape = {Mode.TILE: (down, across), Mode.ROW: (1, across), Mode.COLUMN: (1, down)}[mode]
            in_place = mode is Mode.TILE and (sticky[pitch], format) == (sticky[Sticky.TO_PITCH], to.format)
            spot = to if in_place else self.spot(format, *shape, sticky[pitch], apart=[to], near=[to, *sources])
            self.fill(spot)
            sources.append(spot)
            fields[name] = (spot, mode)
        places = {
            k: v if isinstance(v, dict) else self.place(v[0], words=k == "c") | {"mode": v[1]}
            for k, v in fields.items()
        }
        self.emit(Opcode.VECTOR, function=function, to=self.place(to), **places, rows=rows, columns=columns)
        self.show(to)

    def matmul(self):
        self.unit = Unit.MATRIX
        r, sticky = self.random, self.sticky
        (rows, m), (columns, n), (depth, k) = map(self.count, (self.most, sticky[Sticky.TO_PITCH], self.most))
        floats = [x for x in self.config.formats if x not in INTEGERS]
        formats = r.choices(floats if self.config.floats and self.chance(0.8) else list(INTEGERS), k=2)
        if self.chance(0.15):
            formats[1] = Format.I8
        flags = {"a_transposed": self.config.transposed_a and self.chance(0.4), "b_transposed": self.chance(0.5)}
        flags["infinities"] = self.chance(0.7)
        to = self.spot(Format.W32, m, n, sticky[Sticky.TO_PITCH])
        a_shape, b_shape = (k, m) if flags["a_transposed"] else (m, k), (n, k) if flags["b_transposed"] else (k, n)
        a = self.spot(formats[0], *a_shape, sticky[Sticky.A_PITCH], apart=[to], near=[to])
        b = self.spot(formats[1], *b_shape, sticky[Sticky.B_PITCH], apart=[to], near=[to, a])
        for spot in (to, a, b):
            self.fill(spot)
        places = {"to": self.place(to, words=True), "a": self.place(a), "b": self.place(b)}
        accumulate = r.choice([{"number": 0}, {"number": 1}, {"in_register": 1, "number": INDEX}])
        self.emit(Opcode.MATMUL, **places, rows=rows, columns=columns, depth=depth, accumulate=accumulate, **flags)
        self.show(to)

    def convolution(self):
        r, sticky, config, lanes = self.random, self.sticky, self.config, self.config.array
        function, formats = r.choice([Filter.DENSE, Filter.DEPTHWISE, *Filter]), config.formats
        format = r.choice([*INTEGERS * 2, *formats] if config.floats else INTEGERS)
        targets = [*INTEGERS * 3, *formats] if format in INTEGERS else [x for x in formats if x not in INTEGERS]
        continues, is_partial = self.chance(0.25), self.chance(0.25)
        (rows, down), (columns, n), (depth, k) = map(self.count, (4, sticky[Sticky.TO_PITCH], self.most))
        width, chunks = max(sticky[Sticky.WIDTH], 1), -(-n // lanes)
        taps, stored_rows, stored_columns = convolutions.extent(sticky)
        terms = {Filter.DENSE: k, Filter.DEPTHWISE: 1}.get(function, 0) * taps
        header_words = HEADER_LINES * chunks * lanes * has_header(format, continues=continues, partial=is_partial)

        to_bank, a_bank, b_bank, sums_bank, rest_bank = r.sample(range(config.banks), 5)
        rest_bank = r.choice([a_bank, rest_bank, rest_bank])
        span = (width - 1) * sticky[Sticky.TO_PITCH] + n
        to = self.spot(r.choice(targets), down, span, sticky[Sticky.TO_ROW], within=to_bank)
        span = (stored_columns - 1) * sticky[Sticky.A_PITCH] + (k if function is Filter.DENSE else n)
        a = self.spot(format, stored_rows, span, sticky[Sticky.A_ROW], within=a_bank)
        b = self.spot(Format.W32, 1, max(header_words + chunks * terms * lanes * format.size // 4, 1), within=b_bank)
        sums = Spot(sums_bank, 0, (chunks if continues or is_partial else 1) * down * width * 4 * lanes, Format.W32)
        if sums.bytes > config.bank_bytes:
            raise DoesNotFit
        for spot in (a, replace(a, bank=rest_bank), replace(b, format=format)):
            self.fill(spot)
        if continues:
            self.fill(sums)
        if header_words and self.chance(0.9):
            self.fill(replace(b, bytes=4 * header_words), "scalings" if format in INTEGERS else "clamps")
        places = {"to": self.place(to), "a": self.place(a), "b": self.place(b, words=True)}
        places |= {"sums": {"bank": sums_bank}, "rest": {"bank": rest_bank}}
        counts = {"rows": rows, "columns": columns, "depth": depth}
        self.emit(Opcode.CONV, function=function, **places, **counts, continues=continues, partial=is_partial)
        if not is_partial:
            self.fill(sums, "words")  # What the accumulators now hold is unspecified.
        self.show(sums if is_partial else to)

    def lookup(self):
        self.unit = Unit.VECTOR
        to_pitch, a_pitch = self.sticky[Sticky.TO_PITCH], self.sticky[Sticky.A_PITCH]
        (rows, down), (columns, across) = self.count(self.most), self.count(to_pitch)
        to = a = self.spot(self.format(), down, across, to_pitch)
        if to_pitch != a_pitch or self.chance(0.5):
            a = self.spot(self.format(), down, across, a_pitch, apart=[to], near=[to])
        tables = self.random.choice([1, 1, self.config.array])
        table = self.spot(Format.W32, 1, tables * TABLE_BYTES // 4, apart=[to], near=[to, a])
        self.fill(a)
        self.fill(table)
        places = {"to": self.place(to), "a": self.place(a), "b": self.place(table, words=True)}
        self.emit(Opcode.LOOKUP, **places, rows=rows, columns=columns, per_lane=tables > 1)
        self.show(to)

    def reduce(self):
        self.unit = Unit.VECTOR
        opcode = self.random.choice([Opcode.REDUCE_ROWS, Opcode.REDUCE_COLUMNS])
        long = self.chance(0.1) * 15 * self.config.array
        (rows, down), (columns, across) = self.count(3 if long else max(self.most, 18)), self.count(long + self.most)
        to = self.spot(Format.W32, 1, down if opcode is Opcode.REDUCE_ROWS else across)
        a = self.spot(self.format(), down, across, self.sticky[Sticky.A_PITCH], apart=[to], near=[to])
        self.fill(to)
        self.fill(a)
        places = {"to": self.place(to, words=True), "a": self.place(a)}
        self.emit(opcode, function=self.function(Reduction), **places, rows=rows, columns=columns)
        self.show(to)

    def transpose(self):
        self.unit = Unit.VECTOR
        (rows, down), (columns, across) = self.count(self.sticky[Sticky.TO_PITCH]), self.count(self.most)
        to = self.spot(self.format(), across, down, self.sticky[Sticky.TO_PITCH])
        a = self.spot(self.format(), down, across, self.sticky[Sticky.A_PITCH], apart=[to], near=[to])
        self.fill(a)
        self.emit(Opcode.TRANSPOSE, to=self.place(to), a=self.place(a), rows=rows, columns=columns)
        self.show(to)

    def transfer(self, opcode=None):
        """Loads and stores that share a region of memory wait for each other."""
        r, sticky, opcode = self.random, self.sticky, opcode or self.random.choice([Opcode.LOAD, Opcode.STORE])
        self.unit = UNITS[opcode]
        row, plane = sticky[Sticky.TILE_ROW], sticky[Sticky.TILE_PLANE]
        (planes, deep), (rows, down), (columns, across) = self.count(3), self.count(plane // row), self.count(row)
        format = self.format()
        if 0 < (adjacent := sticky[Sticky.DRAM_ROW] // format.size) <= row + 1 and self.chance(0.6):
            across = min(adjacent, row) if opcode is Opcode.LOAD else adjacent  # The rows of a store may overlap.
            columns = {"number": across}
        tile, fields = self.spot(format, deep, (down - 1) * row + across, plane, unit=1), {}
        if self.chance(0.3):
            indices = self.spot(Format.W32, deep, down, sticky[Sticky.INDEX_PLANE], apart=[tile], near=[tile], unit=1)
            self.fill(indices, "indices")
            fields["indices"] = self.place(indices, words=True) | {"enabled": 1}
        if opcode is Opcode.LOAD:
            fields["window"] = self.config.windows and self.chance(0.4)
        region = "sink" if opcode is Opcode.STORE else r.choice(REGIONS[:6])
        region = "shared" if self.chance(0.02 if self.parallel else 0.6) else region
        address = value(REGIONS.index(region) * POOL + POOL // 2 + r.randint(-9000, 9000), r.choice([0, INDEX]))
        counts = {"planes": planes, "rows": rows, "columns": columns}
        self.emit(opcode, tile=self.place(tile), address=address, **counts, **fields, wait=region == "shared")
        if opcode is Opcode.LOAD:
            self.show(tile)

    def long_row(self):
        """Emits a transfer that is long enough for several bursts."""
        spot = self.spot(Format.U8, 1, self.random.randint(1, min(self.config.bank_bytes, 9000)), unit=1)
        self.fill(spot, "hard")
        self.show(spot)


class DoesNotFit(Exception):
    pass
