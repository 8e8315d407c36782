"""What one llama-server calls each knob, as its own --help says."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.results.launch import Launch, find_program
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.targets.external.knobs import Value, Values
from pinfer_tune.targets.external.watching import Bounds, run_to_end

SERVER = "llama-server"
VARIABLES = ("LLAMA_ARG_", "LLAMA_API_KEY")  # the user's would change what is measured

# Each knob's flag and llama.cpp's own default, for which no flag is given.
KNOBS: dict[str, tuple[str, Value]] = {
    "threads": ("threads", "auto"),
    "threads_batch": ("threads-batch", "auto"),
    "batch_size": ("batch-size", 2048),
    "ubatch_size": ("ubatch-size", 512),
    "parallel": ("parallel", "auto"),
    "flash_attn": ("flash-attn", "auto"),
    "load_mode": ("load-mode", "auto"),
    "repack": ("repack", "on"),
    "poll": ("poll", 50),
    "gpu_layers": ("n-gpu-layers", "auto"),
    "cpu_moe_layers": ("n-cpu-moe", 0),
    "moe_cache_mib": ("moe-cache-mib", 0),
    "cache_type_k": ("cache-type-k", "f16"),
    "cache_type_v": ("cache-type-v", "f16"),
}
_OLDER_LOADING: dict[Value, dict[str, bool]] = {
    "none": {"mmap": False},
    "mmap+mlock": {"mmap": True, "mlock": True},
    "dio": {"direct-io": True},
}
_ASKING_S = 60

Options = dict[str, Value | bool]  # by flag, without its dashes


def _ask(program: str, flag: str) -> str:
    try:
        ended = run_to_end(Launch((program, flag)), Bounds(_ASKING_S, hidden=VARIABLES))
    except RunError as error:
        raise InputError(f"cannot ask {program} for its {flag}: {error}") from error
    return ended.stdout + ended.stderr


def _flags(text: str) -> Iterator[tuple[str, str | None]]:
    """An entry starts with its flags, and its other lines are indented."""
    for entry in re.split(r"^(?=-)", text, flags=re.MULTILINE):
        names = re.match(r"(?:-[\w.-]+,?[ \t]*)+", entry)
        variable = re.search(r"\(env: (\w+)\)", entry)
        if "--flash-attn" in entry.partition("\n")[0] and "on|off" not in entry:
            continue  # a switch, in builds from before it took a value
        for name in re.findall(r"--([\w.-]+)", names[0] if names else ""):
            yield name, variable[1] if variable else None


@dataclass(frozen=True)
class Dialect:
    program: str
    variables: Mapping[str, str | None]  # for each of its flags

    @classmethod
    def of(cls, folder: Path | None) -> "Dialect":
        program = find_program(SERVER, folder)
        variables = dict(_flags(_ask(program, "--help")))
        if not {"model", "ctx-size", "threads"} <= variables.keys():
            raise InputError(f"{program} is not llama.cpp's server: its --help lacks the flags")
        return cls(program, variables)

    def version(self) -> str:
        return " ".join(re.findall(r"^(?:version|built).*", _ask(self.program, "--version"), re.M))

    def gpus(self) -> list[str]:
        """BLAS and the like are listed too, with no memory."""
        listed = _ask(self.program, "--list-devices") if "list-devices" in self.variables else ""
        return re.findall(r"^ +(\S+: .*) \([1-9]\d* MiB, \d+ MiB free\)", listed, re.MULTILINE)

    def _options(self, knob: str, value: Value) -> Options:
        flag, default = KNOBS[knob]
        if value == default:
            return {}
        if knob == "load_mode" and flag not in self.variables:
            return dict(_OLDER_LOADING.get(value, {flag: value}))
        return {flag: value == "on" if knob == "repack" else value}

    def takes(self, knob: str, value: Value) -> bool:
        return self._options(knob, value).keys() <= self.variables.keys()

    def options(
        self, model: str, context: int, values: Values, *, bounded: bool, clients: int = 1
    ) -> Options:
        """With `bounded` memory, the server keeps no copies of earlier prompts' KV caches."""
        slots = values.get("parallel")  # they divide the server's context between them
        total = context * (slots if isinstance(slots, int) else clients)
        options: Options = {"model": model, "ctx-size": total}
        for knob, value in values.items():
            options |= self._options(knob, value)
        if bounded and "cache-ram" in self.variables:
            options["cache-ram"] = 0
        return options


def arguments(options: Options) -> Iterator[str]:
    for flag, value in options.items():
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", str(value))
