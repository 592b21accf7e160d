"""Compiles CUDA source to machine code. NVRTC needs neither a GPU nor a driver."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from tandem.backends.cstyle.module import Manifest
from tandem.errors import CompileError, DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status != 0:
        raise DeviceError(f"cuda failed: {status.name}")
    return values[0] if values else None


def version() -> str:
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def compile_manifest(manifest: Manifest, architecture: int) -> tuple[bytes, ...]:
    """A cubin for each variant, compiled side by side."""
    sources = [f"{manifest.prelude}\n{variant.source}" for variant in manifest.variants]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return tuple(pool.map(lambda source: compile_source(source, architecture), sources))


def compile_source(source: str, architecture: int, *, ptx: bool = False) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tandem.cu", 0, [], []))
    try:
        name = f"sm_{architecture}{'a' * (architecture == 90)}"  # Only that variant has warpgroup products.
        options = [f"--gpu-architecture={name}".encode(), b"--std=c++17", b"--disable-warnings"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise CompileError(f"NVRTC {version()} cannot compile for sm_{architecture}:\n{log[:-1].decode()}")
        if ptx:
            text = bytes(checked(nvrtc.nvrtcGetPTXSize(program)))
            checked(nvrtc.nvrtcGetPTX(program, text))
            return text[:-1]
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
