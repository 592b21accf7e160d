"""Each test starts with no compiled graphs, and with the same seed."""

import pytest
import torch


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
