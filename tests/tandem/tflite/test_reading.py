"""Truncated, corrupt and hostile TFLite files."""

import subprocess
import sys
from pathlib import Path

import flatbuffers
import pytest
import tflite

import tandem as td
from tandem.errors import FileError
from tests.tandem.tflite.cases import CASES
from tests.tandem.tflite.files import Random, as_bytes, as_model


@pytest.fixture
def model():
    return as_model(*CASES["prelu-int8"].graphs(Random("int8")))


def refused(folder, content, message):
    (path := folder / "m.tflite").write_bytes(content)
    with pytest.raises(FileError, match=rf"m\.tflite is truncated, corrupt or not a TFLite model .*{message}"):
        td.load(path, device="numpy")


def test_a_missing_file(tmp_path):
    with pytest.raises(FileError, match=r"cannot read .*m\.tflite"):
        td.load(tmp_path / "m.tflite", device="numpy")


def test_a_file_of_another_kind(tmp_path):
    refused(tmp_path, b"version https://git-lfs.github.com/spec/v1\n", "lacks the identifier")


def test_every_truncation(tmp_path, model):
    content = as_bytes(model)
    for length in range(len(content) - 4):  # The last bytes may be padding.
        refused(tmp_path, content[:length], "")


def test_an_index_out_of_range(tmp_path, model):
    model.subgraphs[0].operators[0].inputs[0] = -2
    refused(tmp_path, as_bytes(model), "refers to tensor -2, and has 3")


def test_a_small_file_that_describes_a_vast_model(tmp_path):
    """It has one subgraph 3,000 times, and in that one tensor 3,000 times."""
    builder = flatbuffers.Builder()

    def repeated(table):
        builder.StartVector(4, 3000, 4)
        for _ in range(3000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    tflite.TensorStart(builder)
    tensors = repeated(tflite.TensorEnd(builder))
    tflite.SubGraphStart(builder)
    tflite.SubGraphAddTensors(builder, tensors)
    subgraphs = repeated(tflite.SubGraphEnd(builder))
    tflite.ModelStart(builder)
    tflite.ModelAddVersion(builder, 3)
    tflite.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(tflite.ModelEnd(builder), b"TFL3")
    refused(tmp_path, builder.Output(), "describes more than its size can hold")


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space as Linux does")
@pytest.mark.parametrize(("first", "count"), [(0, 300), pytest.param(300, 30_000, marks=pytest.mark.full)])
def test_mutated_files_open_or_get_an_error(tmp_path, first, count):
    command = [sys.executable, "-m", "tests.tandem.tflite.fuzzing", tmp_path, str(first), str(count)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert all(outcome in done.stdout for outcome in ("opened", "FileError", "ModelError"))
