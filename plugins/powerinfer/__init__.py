"""Exports to PowerInfer: a model with predictors, its GPU index, and its activation counts."""

from typing import TYPE_CHECKING

from pinfer_tune.plugin import Export, ExportJob, hookimpl

if TYPE_CHECKING:
    from pinfer_tune.results.tuned import Tuned


class PowerInferExporter:
    """Imports its parts when it is used, since every process loads every plugin."""

    name = "powerinfer"

    def export(self, job: ExportJob) -> Export:
        from pinfer_tune.plugins.powerinfer.export import export

        return export(job)

    def slow_files(self, tuned: "Tuned") -> list[str]:
        """A replay has no model to write, and so no predictors to fit."""
        from pinfer_tune.plugins.powerinfer.export import MODEL_FILE

        return [] if tuned.measured.kl is None else [MODEL_FILE]


@hookimpl
def pinfer_tune_exporters() -> list[PowerInferExporter]:
    return [PowerInferExporter()]
