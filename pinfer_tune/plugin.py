"""What a plugin imports to offer a backend, a selector or an exporter."""

from pinfer_tune.engine.compute import (
    SLOTS,
    Accelerator,
    Backend,
    Capabilities,
    ClusterCompute,
    Clusters,
    Processor,
    Task,
)
from pinfer_tune.engine.lossy import Predictor, Stage, Threshold
from pinfer_tune.errors import InputError
from pinfer_tune.exporting import Export, Exporter, ExportJob
from pinfer_tune.model.records import Layout
from pinfer_tune.registry import hookimpl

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
