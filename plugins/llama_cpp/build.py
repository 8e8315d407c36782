"""How a llama-server's CPU backend was built, which decides whether some knobs do anything."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfer_tune.plugins.llama_cpp.dialect import VARIABLES, Dialect

from pinfer_tune.results.launch import Launch
from pinfer_tune.system import worker
from pinfer_tune.system.errors import RunError
from pinfer_tune.targets.external.server import private_socket
from pinfer_tune.targets.external.watching import Bounds, watched

_ASKING_S, _POLL_S = 60, 0.02
_SYSTEM_INFO = re.compile(r"system.info:.*\n")
_OWN_PACKING = {"AMX_INT8", "KLEIDIAI"}  # --repack governs these too, and they take floats


@dataclass(frozen=True)
class Build:
    """Where the build does not list its features, every knob is taken to matter."""

    features: frozenset[str]

    @property
    def polls(self) -> bool:
        """With OpenMP, its threads wait in OpenMP's way, and nothing reads --poll."""
        return "OPENMP" not in self.features

    def repacks(self, *, quantised: bool) -> bool:
        """Whether it may rearrange any weight of a model."""
        if not self.features or self.features & _OWN_PACKING:
            return True
        old_x86 = "SSE3" in self.features and "AVX2" not in self.features
        built_in = any(feature.endswith("REPACK") for feature in self.features)
        return built_in and quantised and not old_x86


def _system_info(program: str, flags: tuple[str, ...]) -> str:
    """A server lists its features as it starts, before it finds that its model is missing."""
    with private_socket() as address:
        missing = str(Path(address).with_name("missing.gguf"))
        launch = Launch((program, "--model", missing, "--host", address, *flags))
        with watched(launch, Bounds(_ASKING_S, hidden=VARIABLES)) as child:
            while True:
                ended = child.process.poll() is not None
                if (line := _SYSTEM_INFO.search("".join(child.outputs()))) or ended:
                    return line[0] if line else ""
                time.sleep(_POLL_S)


def build_of(dialect: Dialect) -> Build:
    flags = ("--verbose",) if "verbose" in dialect.variables else ()  # newer builds need it
    line = ""
    with suppress(RunError):
        line = worker.call(partial(_system_info, dialect.program, flags))
    return Build(frozenset(re.findall(r"\b([A-Z][A-Z0-9_]+) = 1\b", line)))
