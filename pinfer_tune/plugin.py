"""What a plugin imports to offer a backend, a model family, a selector or an exporter."""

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
from pinfer_tune.hooks.family import Family, GgufFormat, Settings, common_defaults
from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.hooks.selector import Predictor, Stage, Threshold
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.checkpoint import Count, Size
from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.indexer import Indexer
from pinfer_tune.model.latent_attention import LatentAttention
from pinfer_tune.model.ngrams import Ngrams
from pinfer_tune.model.records import Layout
from pinfer_tune.model.rope import Rope
from pinfer_tune.model.spec import LayerSpec, ModelSpec
from pinfer_tune.model.streams import Streams
from pinfer_tune.results.exporting import Export, Exporter, ExportJob
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate

__all__ = [
    "SLOTS",
    "Accelerator",
    "Attention",
    "Backend",
    "Capabilities",
    "ClusterCompute",
    "Clusters",
    "Count",
    "DeltaNet",
    "Export",
    "ExportJob",
    "Exporter",
    "Family",
    "Ffn",
    "GgufFormat",
    "Indexer",
    "InputError",
    "LatentAttention",
    "LayerSpec",
    "Layout",
    "ModelSpec",
    "Ngrams",
    "Predictor",
    "Processor",
    "Rope",
    "Settings",
    "Size",
    "Stage",
    "Streams",
    "Task",
    "Threshold",
    "common_defaults",
    "hookimpl",
    "validate",
]
