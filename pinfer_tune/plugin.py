"""What a plugin imports to offer a backend or a selector."""

from pinfer_tune.engine.compute import SLOTS, Backend, Capabilities, ClusterCompute, Clusters, Task
from pinfer_tune.engine.lossy import Predictor, Stage, Threshold
from pinfer_tune.model.records import Layout
from pinfer_tune.registry import hookimpl

__all__ = [
    "SLOTS",
    "Backend",
    "Capabilities",
    "ClusterCompute",
    "Clusters",
    "Layout",
    "Predictor",
    "Stage",
    "Task",
    "Threshold",
    "hookimpl",
]
