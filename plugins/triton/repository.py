"""The model repository that Triton loads.

Triton names a model after its folder, and the weights are named in tuned.json. So config.pbtxt and
model.py are the same for every model, and hold nothing of the user's that could be read as code.
"""

import re
import shlex
from pathlib import Path, PurePath

from pinfer_tune.plugin import Export, ExportJob, InputError
from pinfer_tune.results.tuned import FILE_NAME
from pinfer_tune.system.units import format_size

TUNED_FOLDER = "tuned"  # beside model.py
_MAX_NAME_LENGTH = 100

_MODEL_PY = b'''\
"""Runs the tuned config beside this file. Triton's Python must have pinfer-tune installed."""

from pinfer_tune.plugins.triton.backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''

_CONFIG_PBTXT = b"""\
backend: "python"
max_batch_size: 0
model_transaction_policy { decoupled: true }

# Each instance takes a whole memory budget. The tuned config chooses any accelerator.
instance_group [{ count: 1, kind: KIND_CPU }]

input [
  { name: "text_input", data_type: TYPE_STRING, dims: [1] },
  { name: "stream", data_type: TYPE_BOOL, dims: [1], optional: true },
  { name: "sampling_parameters", data_type: TYPE_STRING, dims: [1], optional: true },
  { name: "exclude_input_in_output", data_type: TYPE_BOOL, dims: [1], optional: true },
  { name: "return_finish_reason", data_type: TYPE_BOOL, dims: [1], optional: true },
  { name: "return_num_input_tokens", data_type: TYPE_BOOL, dims: [1], optional: true },
  { name: "return_num_output_tokens", data_type: TYPE_BOOL, dims: [1], optional: true }
]
output [
  { name: "text_output", data_type: TYPE_STRING, dims: [-1] },
  { name: "finish_reason", data_type: TYPE_STRING, dims: [-1] },
  { name: "num_input_tokens", data_type: TYPE_UINT32, dims: [1] },
  { name: "num_output_tokens", data_type: TYPE_UINT32, dims: [-1] }
]

# As --memory, --context and --store-dir. An empty value keeps the tuned one.
parameters { key: "memory", value { string_value: "" } }
parameters { key: "context", value { string_value: "" } }
parameters { key: "store_dir", value { string_value: "" } }
"""


def model_name(model: str) -> str:
    """The last part of a model's name, made fit for a folder and for a URL."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PurePath(model).name, flags=re.IGNORECASE)
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name)[:_MAX_NAME_LENGTH].strip("._-") or "model"


def _tuned_files(job: ExportJob) -> dict[str, bytes]:
    tuned = job.tuned
    if job.store_dir:
        store = tuned.store.model_copy(update={"folder": str(job.store_dir.absolute())})
        tuned = tuned.model_copy(update={"store": store})
    files = {FILE_NAME: f"{tuned.model_dump_json(indent=2)}\n".encode()}
    for name in filter(None, (tuned.profile, tuned.calibration)):
        if not (path := job.folder / name).is_file():
            raise InputError(f"{path} is missing; tune the model again")
        files[name] = path.read_bytes()
    return files


def _command(out: Path) -> list[str]:
    # Triton asks for no key, and by default it listens on every address.
    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    if shlex.quote(str(out)) == str(out):
        return ["tritonserver", f"--model-repository={out}", *addresses]
    # The Python backend starts its stub through a shell, and does not quote the model's path.
    return ["env", f"--chdir={out}", "tritonserver", "--model-repository=.", *addresses]


def export(job: ExportJob) -> Export:
    tuned, name = job.tuned, model_name(job.tuned.model)
    if tuned.is_replay:
        raise InputError("a replay has FFN layers only, so Triton would have no text to serve")
    # Files take their places from the last to the first, and a Triton may be watching the folder.
    files = {"config.pbtxt": _CONFIG_PBTXT, "1/model.py": _MODEL_PY}
    files |= {f"1/{TUNED_FOLDER}/{file}": data for file, data in _tuned_files(job).items()}
    dropped = {"parallel": "in Triton the model answers one request at a time"}
    return Export(
        files={f"{name}/{file}": data for file, data in files.items()},
        command=_command(job.out),
        carried=list(tuned.params.model_dump(exclude=set(dropped))),
        dropped=dropped,
        notes=[
            f"The model answers at /v2/models/{name}/generate and generate_stream, and over gRPC.",
            "Triton's Python needs pinfer-tune installed. The weights stay where they are.",
            f"The budget of {format_size(tuned.budget.memory_bytes)} covers the model's process, "
            "and not tritonserver itself.",
        ],
    )
