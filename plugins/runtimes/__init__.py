"""The runtimes that are described in TOML."""

from dataclasses import dataclass, replace
from pathlib import Path

from pinfer_tune.plugin import InputError, hookimpl
from pinfer_tune.targets.external.program import Job, Program


@dataclass(frozen=True)
class Shipped:
    name: str
    needs_gguf: bool = False

    def _gguf_file(self, job: Job) -> str:
        """Ollama would take any other word for a model to download."""
        from pinfer_tune.plugins.gguf import GgufReader

        reader, model = GgufReader(), job.model
        if model and not reader.accepts(model):
            model = reader.resolve(model, job.reporter)
        if model and reader.local_files(model):
            return str(reader.local_path(model))
        wrong = f"there is no whole file {job.model} here" if job.model else "no MODEL was given"
        raise InputError(f"{self.name} runs a GGUF file, and {wrong}")

    def open(self, job: Job) -> Program:
        from pinfer_tune.targets.external.described_server import open_described

        if self.needs_gguf:
            job = replace(job, model=self._gguf_file(job))
        return open_described(Path(__file__).with_name(f"{self.name}.toml"), job)


@hookimpl
def pinfer_tune_runtimes() -> list[Shipped]:
    return [
        *(Shipped(name) for name in ("powerinfer", "sglang", "trtllm-serve", "vllm")),
        *(Shipped(name, needs_gguf=True) for name in ("ik_llama.cpp", "ollama")),
    ]
