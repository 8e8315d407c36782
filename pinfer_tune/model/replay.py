"""The folder that `capture` writes: FFN weights, and the inputs that each layer saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.model.checkpoint import REPLAY_FILE, Size
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import Activation, LayerSpec, ModelSpec
from pinfer_tune.system.atomic import atomic_folder
from pinfer_tune.system.errors import InputError

SCHEMA_VERSION: Literal[1] = 1
INPUTS_FILE = "inputs.safetensors"
MIN_TOKENS = 96  # a third calibrates, a third guides the search, and a third confirms it


def layer_file(layer: int) -> str:
    return f"layer-{layer}.safetensors"


class ReplayInfo(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    schema_version: Literal[1] = SCHEMA_VERSION
    model: str
    layers: list[str] = Field(min_length=1, max_length=4096)  # each one's name in the model
    hidden: Size
    neurons: Size
    activation: Activation
    gated: bool
    biased: bool
    tokens: Annotated[int, Field(ge=MIN_TOKENS, le=1 << 21)]
    synthetic: bool = False

    def architecture(self) -> ModelSpec:
        return ModelSpec(
            "replay",
            (LayerSpec(None, Ffn(self.neurons)),) * len(self.layers),
            self.hidden,
            self.activation,
            gated=self.gated,
            replay_tokens=self.tokens,
            synthetic=self.synthetic,
            biased=self.biased,
        )


def check_unused(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists; remove it, or name a new folder")


@contextmanager
def new_replay(out: Path, info: ReplayInfo) -> Iterator[Path]:
    """Yields a folder for the tensors, which becomes `out` when the block ends."""
    with atomic_folder(out) as folder:
        yield folder
        (folder / REPLAY_FILE).write_text(info.model_dump_json(indent=2) + "\n", "utf-8")
