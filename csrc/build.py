"""Describes the native module to cffi. Paths are relative to the project's root."""

from pathlib import Path

from cffi import FFI

SOURCES = Path("csrc")
header = (SOURCES / "pinfer.h").read_text(encoding="utf-8")

builder = FFI()
builder.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
builder.set_source(
    "pinfer_tune.system._native",
    '#include "pinfer.h"',
    sources=sorted(map(str, SOURCES.rglob("*.c"))),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    include_dirs=[str(SOURCES)],
    libraries=["m"],
    define_macros=[("_GNU_SOURCE", "1"), ("_FILE_OFFSET_BITS", "64")],
    # Without -ffp-contract=off, the compiler could round one formula differently in two loops.
    extra_compile_args=["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-pthread"],
    extra_link_args=["-pthread"],
)
