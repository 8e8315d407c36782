"""Reads the folder that `pinfer_tune.capture` writes."""

import os
from functools import cached_property
from pathlib import Path

from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.model.checkpoint import REPLAY_FILE, Description
from pinfer_tune.model.places import Place, layer_shapes, match
from pinfer_tune.model.replay import INPUTS_FILE, SCHEMA_VERSION, ReplayInfo, layer_file
from pinfer_tune.model.spec import ModelSpec, identifying
from pinfer_tune.model.tensor_files import StoredTensor
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.files import check_version, read_json, user_path, validate
from pinfer_tune.system.memo import digest, file_digest


class ReplayWeights:
    thread_safe = True

    def __init__(self, folder: Path, model: ModelSpec) -> None:
        from pinfer_tune.plugins.huggingface.safetensors_file import read_header

        inputs = Place("inputs", "inputs", (model.replay_tokens, len(model.layers) * model.hidden))
        files = {folder / INPUTS_FILE: [inputs]}
        for layer in range(len(model.layers)):
            matrices, others = model.expert_matrices(layer), layer_shapes(model, layer)
            files[folder / layer_file(layer)] = [
                *(Place(f"{layer}.0.{part}", part, s) for part, s in matrices.items()),
                *(Place(f"{layer}.{part}", part, s) for part, s in others.items()),
            ]
        self._paths, self._model = list(files), model
        self._tensors: dict[str, tuple[StoredTensor, Place]] = {}
        self._states: list[FileState] = []
        for path, places in files.items():
            if not path.is_file():
                raise InputError(f"{folder} has no {path.name}")
            self._states.append(FileState.of(path))
            self._tensors |= match(str(path), REPLAY_FILE, places, read_header(path), "")

    @cached_property
    def identity(self) -> str:
        return digest([file_digest(path) for path in self._paths], identifying(self._model))

    def file_states(self) -> list[FileState]:
        return list(self._states)

    def read(self, name: str, rows: range, cols: range) -> Floats:
        return self._tensors[name][0].read(rows, cols)


class ReplayReader:
    name = "replay"

    def accepts(self, model: str) -> bool:
        return os.path.isfile(user_path(model) / REPLAY_FILE)  # noqa: PTH113 (for long names)

    def local_files(self, model: str) -> list[Path]:
        folder = user_path(model).resolve()
        tensors = sorted(folder.glob("*.safetensors"))
        return [folder / REPLAY_FILE, *tensors] if self.accepts(model) and tensors else []

    def describe(self, model: str) -> Description:
        folder = user_path(model).resolve()
        content = read_json(path := folder / REPLAY_FILE)
        check_version(content.get("schema_version"), SCHEMA_VERSION, path)
        return Description(str(folder), validate(ReplayInfo, content, path).architecture())

    def weights(self, description: Description) -> ReplayWeights:
        return ReplayWeights(Path(description.name), description.architecture)


@hookimpl
def pinfer_tune_readers() -> list[ReplayReader]:
    return [ReplayReader()]
