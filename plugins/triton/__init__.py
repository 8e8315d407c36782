"""Exports to Triton Inference Server, whose Python backend then runs our engine.

`repository` writes the files. In Triton, `backend` reads each `request`, and sends its `answer`.
"""

from pinfer_tune.plugin import Export, ExportJob, hookimpl


class TritonExporter:
    """Imports its parts when it is used, since every process loads every plugin."""

    name = "triton"

    def export(self, job: ExportJob) -> Export:
        from pinfer_tune.plugins.triton.repository import export

        return export(job)


@hookimpl
def pinfer_tune_exporters() -> list[TritonExporter]:
    return [TritonExporter()]
