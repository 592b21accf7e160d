"""The errors a user can cause. Each message names the cause and, where there is one, the cure."""

import sys
from types import FrameType

_NOT_PYTHON = ("tandem.onnx", "tandem.model", "tandem.cli")
"""Under these, a graph comes from a file."""


def user_line() -> str:
    """Where the user's own code called Tandem, as the end of a message."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in ("tandem", "functools"):
        frame = None if module.startswith(_NOT_PYTHON) else frame.f_back
    return f" ({frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""


class TandemError(Exception):
    """The base of every error that is not a bug in Tandem."""


class ProgramError(TandemError):
    """An operation was given shapes, types or arguments that it cannot take."""

    def __init__(self, message: str) -> None:
        super().__init__(message + user_line())


class InputError(TandemError):
    """The values handed to a compiled program do not fit it."""


class FileError(TandemError):
    """A file cannot be read or written, or does not hold what it should."""


class ModelError(TandemError):
    """A model is malformed, or uses something Tandem does not have."""


class CompileError(TandemError):
    """A valid program cannot be compiled for this device."""


class DeviceError(TandemError):
    """A device is absent, or failed."""


class ConfigError(TandemError):
    """A chip configuration or a compiler option is impossible."""


class AssemblyError(TandemError):
    """Assembly text or an instruction's fields are invalid."""


class RunError(TandemError):
    """A running program met a case that it cannot go on from."""


class IndexRangeError(InputError):
    """A tensor was indexed past its end while a program ran."""

    def __init__(self, index: int, limit: int) -> None:
        self.limit = limit
        super().__init__(f"index {index} is out of range for an axis of size {limit}")
