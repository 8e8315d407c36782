"""Exports to PowerInfer: a model with predictors, its GPU index, and its activation counts."""

from pinfer_tune.plugin import Export, ExportJob, hookimpl


class PowerInferExporter:
    """Imports its parts when it is used, since every process loads every plugin."""

    name = "powerinfer"

    def export(self, job: ExportJob) -> Export:
        from pinfer_tune.plugins.powerinfer.export import export

        return export(job)


@hookimpl
def pinfer_tune_exporters() -> list[PowerInferExporter]:
    return [PowerInferExporter()]
