import random

import onnx
import pytest

import tandem as td
from tandem.errors import AssemblyError
from tandem.isa.assembler import assemble, disassemble
from tandem.isa.binary import Binary
from tandem.isa.encoding import LAYOUTS, WORD_BYTES, Opcode, decode
from tandem.isa.syntax import parse_instruction, show_instruction
from tests.support import small_encoder


def random_words(opcode):
    rng = random.Random(opcode)
    return [rng.getrandbits(LAYOUTS[opcode].size) & -32 | opcode for _ in range(400)]


@pytest.mark.parametrize("opcode", Opcode)
def test_every_instruction_fits_a_word_and_reads_back_as_it_was_written(opcode):
    assert LAYOUTS[opcode].size <= 8 * WORD_BYTES
    words = tuple(random_words(opcode))
    assert assemble(disassemble(Binary(td.ChipConfig(), words))).words == words


def test_an_instruction_spelled_out():
    text = "vector.fma         bf16[b3+2+r7], f16[b1].row, r9, [b2].column, r4, 100"
    x = decode(parse_instruction(text, int))
    assert (x.to.bank, x.to.line, x.to.base, x.b.base, x.rows.in_register, x.columns.number) == (3, 2, 7, 9, 1, 100)
    assert show_instruction(x) == text


def test_a_convolution_spelled_out():
    text = "conv.depthwise     u8[b3+2+r7], i8[b1], [b2+5], b9, b4, r4, 100, 1, partial"
    x = decode(parse_instruction(text, int))
    assert (x.function.name, x.b.line, x.sums.bank, x.rest.bank, x.continues, x.partial) == ("DEPTHWISE", 5, 9, 4, 0, 1)
    assert show_instruction(x) == text


@pytest.mark.parametrize("inline", [False, True])
def test_a_compiled_model_reads_back_whole(tmp_path, inline):
    model = small_encoder()
    model.graph.node[0].name = 'a "name"; with\nhalt, and ünïcode\u2028'
    onnx.save(model, tmp_path / "m.onnx")
    binary = td.load(tmp_path / "m.onnx", device="sim").save(tmp_path / "m.tdm")
    assert Binary.load(tmp_path / "m.tdm") == binary
    assert assemble(disassemble(binary, None if inline else tmp_path / "m.tdm")) == binary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("halt\njump 3", "line 2: there is no instruction 'jump'"),
        ("vector.cos [b0], [b1], 1, 1", "there is no instruction 'vector.cos'"),
        ("alu.add r64, 0, 0", "alu.to must be from 0 to 63"),
        ("alu.add r1, 0", "takes to, a, b"),
        ("vector.move [b0], [b1], 1, 2000", "must be from 0 to 1023"),
        ("load [x0], r3, 1, 1, 1", "not valid as tile"),
        ("conv.sum [b0], [b1], [b2], [b3], b1, 1, 1, 1", "not valid as sums"),
        ("conv.sum [b0], [b1], [b2], b3, b32, 1, 1, 1", "conv.rest.bank must be from 0 to 31"),
        ("call r1, nowhere", "no label 'nowhere'"),
        ("a: halt\na: halt", "defined twice"),
        (".chip array=3\nhalt", "impossible chip"),
        ('.input "x" float32', "expected .input"),
        ("; nothing", "no instructions"),
    ],
)
def test_errors_name_the_line_and_the_cause(text, message):
    with pytest.raises(AssemblyError, match=message):
        assemble(text)
