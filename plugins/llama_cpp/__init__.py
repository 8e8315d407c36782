"""llama.cpp, as a runtime to tune and as one to export to. Its parts load when they are used."""

from typing import TYPE_CHECKING

from pinfer_tune.plugin import Export, ExportJob, hookimpl
from pinfer_tune.targets.external.program import Job, Program

if TYPE_CHECKING:
    from pathlib import Path

    from pinfer_tune.results.tuned import RuntimeTuned

NAME = "llama.cpp"


class LlamaCpp:
    name = NAME

    def open(self, job: Job) -> Program:
        from pinfer_tune.plugins.llama_cpp.program import open_server

        return open_server(job)

    def export(self, job: ExportJob) -> Export:
        from pinfer_tune.plugins.llama_cpp.exporting import of_engine

        return of_engine(job)

    def export_runtime(self, tuned: "RuntimeTuned", out: "Path", folder: "Path | None") -> Export:
        from pinfer_tune.plugins.llama_cpp.exporting import of_runtime

        return of_runtime(tuned, out, folder)


@hookimpl
def pinfer_tune_runtimes() -> list[LlamaCpp]:
    return [LlamaCpp()]


@hookimpl
def pinfer_tune_exporters() -> list[LlamaCpp]:
    return [LlamaCpp()]
