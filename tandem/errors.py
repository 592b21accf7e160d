"""The errors that a user can cause. Each message names the cause and, where there is one, the fix."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import PurePath
from types import FrameType
from typing import TypeVar

Cause = TypeVar("Cause", bound=BaseException)

_NO_LINE = (
    "tandem.onnx",
    "tandem.tflite",
    "tandem.torch",
    "tandem.model",
    "tandem.tools.cli",
    "threading",
    "concurrent",
)
"""The modules under which no line of the user's is to blame: the graph is from a file, or the thread is Tandem's."""


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] == "tandem"


def _is_library(frame: FrameType) -> bool:
    """Whether a frame is of NumPy or the standard library, whose code acts for whoever called it."""
    return (package := _module(frame).partition(".")[0]) == "numpy" or package in sys.stdlib_module_names


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _user_frame() -> FrameType | None:
    frames = takewhile(lambda frame: not _module(frame).startswith(_NO_LINE), _outward(sys._getframe()))
    return next((frame for frame in frames if not _is_ours(frame) and not _is_library(frame)), None)


def user_line() -> str:
    """Returns the file and line at which the user's code called Tandem, formatted as the end of a message."""
    return f" ({frame.f_code.co_filename}, line {frame.f_lineno})" if (frame := _user_frame()) else ""


def user_place() -> str:
    """Returns the file, line and function at which the user's code called Tandem, as a layer's name in a profile."""
    if not (frame := _user_frame()):
        return ""
    return f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno} {frame.f_code.co_name}"


def printable(text: str) -> str:
    """Escapes control characters, so that a model's names cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cause_of(error: BaseException | None, kind: type[Cause]) -> Cause | None:
    """Returns the first exception of a type among an error and those that it was raised from."""
    while error is not None and not isinstance(error, kind):
        error = error.__cause__
    return error


class TandemError(Exception):
    """The base of every error that is not a bug in Tandem."""


class _LocatedError(TandemError):
    """An error whose message ends with the user's line."""

    def __init__(self, message: str) -> None:
        super().__init__(message.removesuffix(line := user_line()) + line)


class ProgramError(_LocatedError):
    """An operation was given shapes, types or arguments that it cannot take."""


class InputError(_LocatedError):
    """The values handed to a compiled program do not fit it."""


class FileError(TandemError):
    """A file cannot be read or written, or does not hold what it should."""


class ModelError(TandemError):
    """A model is malformed, or uses something Tandem does not have."""


class CompileError(TandemError):
    """A valid program cannot be compiled for this device."""


class DeviceError(TandemError):
    """A device is absent, or failed."""


class UnsupportedDeviceError(DeviceError):
    """A device is present, but Tandem cannot compile for it or for its driver."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device, or the host, has too little memory for a program."""

    def __init__(self, device: str, reason: object) -> None:
        super().__init__(device, str(reason))

    def __str__(self) -> str:
        device, reason = self.args
        return f"{device} is out of memory ({reason}); use smaller sizes or a narrower dtype, or free other tensors"


@contextmanager
def host_memory() -> Iterator[None]:
    """Turns Python's and NumPy's MemoryError into Tandem's."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError("the host", str(error) or "an allocation failed") from error


class ConfigError(TandemError):
    """A chip configuration or a compiler option is impossible."""


class AssemblyError(TandemError):
    """Assembly text or an instruction's fields are invalid."""


class RunError(TandemError):
    """A running program met a case that it cannot go on from."""


class IndexRangeError(InputError):
    """A tensor was indexed past its end while a program ran."""

    def __init__(self, index: int, limit: int) -> None:
        self.index, self.limit = index, limit
        TandemError.__init__(self, f"index {index} is out of range for an axis of size {limit}")
