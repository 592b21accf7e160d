"""Runs external tools, and reports their failures."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from tandem.errors import DeviceError

_QUOTED_LINES = 12


def run_tool(command: Sequence[str], folder: Path | None = None, *, name: str | None = None) -> str:
    """Runs a command, and returns what it printed."""
    name = name or command[0]
    try:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    except OSError as error:
        raise DeviceError(f"cannot run {name} ({error.strerror}); install it, or put it on the PATH") from error
    if done.returncode:
        raise DeviceError("\n".join([f"{name} failed:", *done.stdout.splitlines()[-_QUOTED_LINES:]]))
    return done.stdout
