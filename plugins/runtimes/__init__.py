"""The runtimes that are described in TOML."""

from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.plugin import hookimpl
from pinfer_tune.targets.external.program import Job, Program


@dataclass(frozen=True)
class Shipped:
    name: str

    def open(self, job: Job) -> Program:
        from pinfer_tune.targets.external.described import DescribedProgram

        return DescribedProgram(Path(__file__).with_name(f"{self.name}.toml"), job)


@hookimpl
def pinfer_tune_runtimes() -> list[Shipped]:
    return [Shipped("powerinfer")]
