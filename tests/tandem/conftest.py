import sys

import numpy as np
import onnx
import pytest

from tandem.tools.cli import main
from tests.support import ENCODER_INPUTS, small_encoder


@pytest.fixture
def tandem(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds m.onnx and in.npz. Returns what it printed, or its message if it fails."""
    monkeypatch.chdir(tmp_path)
    onnx.save(small_encoder(), "m.onnx")
    np.savez("in.npz", **ENCODER_INPUTS)

    def run(command, *, fails=False):
        monkeypatch.setattr(sys, "argv", ["tandem", *command.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        assert bool(caught.value.code) == fails, caught.value.code
        printed = capsys.readouterr().out
        return caught.value.code if fails else printed

    return run
