"""What the kernel says about a process."""

import re
from pathlib import Path

from pinfer_tune.system.cores import read_system_file
from pinfer_tune.system.units import KIB


def _read(file: str, process: int | str) -> str:
    return read_system_file(Path("/proc", str(process), file))


def _field(file: str, name: str, process: int | str = "self") -> int | None:
    match = re.search(rf"^{name}:\s*(\d+)", _read(file, process), re.MULTILINE)
    return int(match[1]) if match else None


def peak_rss_bytes() -> int:
    # On Linux, getrusage would include the peak of the process that started this one.
    if (peak_kib := _field("status", "VmHWM")) is not None:
        return peak_kib * KIB
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def rss_bytes() -> int:
    now_kib = _field("status", "VmRSS")
    return peak_rss_bytes() if now_kib is None else now_kib * KIB


def resident_bytes_of(process: int) -> int:
    """Another process's resident size, or 0 if the kernel does not report it."""
    return (_field("status", "VmRSS", process) or 0) * KIB


def peak_bytes_of(process: int) -> int:
    """Another process's peak resident size, or 0 if the kernel does not report it."""
    return (_field("status", "VmHWM", process) or 0) * KIB


def is_stopped(process: int) -> bool:
    """Whether a signal, such as that of Ctrl-Z, has stopped it."""
    return "\nState:\tT" in _read("status", process)


def storage_read_bytes(process: int | str = "self") -> int | None:
    """Bytes fetched from storage so far, where the kernel counts them."""
    return _field("io", "read_bytes", process)
