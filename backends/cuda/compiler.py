"""Compiles a kernel file with NVRTC, which needs no GPU, and keeps the result on disk."""

import hashlib
from contextlib import suppress
from typing import Any

from cuda.bindings import nvrtc

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.memo import cache_folder, digest

_CHECKSUM_BYTES = 32


def _value(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RunError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def architectures() -> list[int]:
    """Those that this NVRTC compiles for, such as 86."""
    return list(_value(nvrtc.nvrtcGetSupportedArchs()))


def compile_source(source: str, architecture: int) -> bytes:
    """Machine code. For a GPU that NVRTC does not know, it is PTX, which the driver finishes."""
    nearest = max(one for one in architectures() if one <= architecture)
    is_known = nearest == architecture
    target = f"sm_{architecture}" if is_known else f"compute_{nearest}"
    options = [f"--gpu-architecture={target}".encode(), b"--prec-div=false", b"--prec-sqrt=false"]
    program = _value(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_value(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RunError(f"NVRTC cannot compile a kernel for {target}: {log[:-1].decode()}")
        form = "CUBIN" if is_known else "PTX"
        code = bytearray(_value(getattr(nvrtc, f"nvrtcGet{form}Size")(program)))
        _value(getattr(nvrtc, f"nvrtcGet{form}")(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compiled(source: str, architecture: int) -> bytes:
    """From the cache. The driver trusts what it loads, so each file starts with a checksum."""
    key = digest(source, architecture, nvrtc.nvrtcVersion()[1:])
    path = cache_folder() / "kernels" / f"{key}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    code = compile_source(source, architecture)
    with suppress(InputError), atomic_file(path) as file:
        file.write(hashlib.sha256(code).digest() + code)
    return code
