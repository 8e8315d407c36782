"""The hooks. Every pinfer-tune process imports this module, so it loads nothing heavy."""

from pinfer_tune.plugin import Backend, Exporter, hookimpl
from pinfer_tune_example.backend import ExampleBackend
from pinfer_tune_example.exporter import IniExporter


@hookimpl
def pinfer_tune_backends() -> list[Backend]:
    return [ExampleBackend()]


@hookimpl
def pinfer_tune_exporters() -> list[Exporter]:
    return [IniExporter()]
