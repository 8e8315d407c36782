"""What a plugin imports to offer a backend, a selector or an exporter."""

from pinfer_tune.hooks.backend import (
    SLOTS,
    Accelerator,
    Backend,
    Capabilities,
    ClusterCompute,
    Clusters,
    Processor,
    Task,
)
from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.hooks.selector import Predictor, Stage, Threshold
from pinfer_tune.model.records import Layout
from pinfer_tune.results.exporting import Export, Exporter, ExportJob
from pinfer_tune.system.errors import InputError

__all__ = [
    "SLOTS",
    "Accelerator",
    "Backend",
    "Capabilities",
    "ClusterCompute",
    "Clusters",
    "Export",
    "ExportJob",
    "Exporter",
    "InputError",
    "Layout",
    "Predictor",
    "Processor",
    "Stage",
    "Task",
    "Threshold",
    "hookimpl",
]
