"""A command line, an environment file and a server preset, in the dialect of the user's binary."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pinfer_tune.plugins.gguf import GgufReader
from pinfer_tune.plugins.gguf.header import read_parts
from pinfer_tune.plugins.llama_cpp import NAME
from pinfer_tune.plugins.llama_cpp.dialect import KNOBS, SERVER, Dialect, Options, arguments
from pinfer_tune.plugins.llama_cpp.fidelity import check_checkpoint, check_gguf

from pinfer_tune.deploy.source import has_weights
from pinfer_tune.plugin import Export, ExportJob
from pinfer_tune.results.tuned import RuntimeTuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.quoting import shell_line, system_bytes
from pinfer_tune.targets.external.knobs import Value

_ENVIRONMENT, _PRESET = "llama.env", "preset.ini"
_PAGED = "the kernel pages llama.cpp's mapped file, and it has no cache of its own"


def _unfit_for_preset(value: str) -> str | None:
    if mark := re.search(r"[#;\r\n]", value):
        return repr(mark[0])
    if value != value.strip(" \t"):
        return "a space at its end"
    return None if value.encode(errors="replace").decode() == value else "bytes that are not UTF-8"


def _preset(options: Options) -> str:
    name = re.sub(r"[^\w.-]+", "-", Path(str(options["model"])).stem).strip("-") or "model"
    values = (str(v).lower() if isinstance(v, bool) else v for v in options.values())
    return f"[{name}]\n" + "".join(f"{f} = {v}\n" for f, v in zip(options, values, strict=True))


def _environment(dialect: Dialect, options: Options) -> Iterator[str]:
    for flag, value in options.items():
        if variable := dialect.variables[flag]:
            text = str(int(value) if isinstance(value, bool) else value)
            yield f"export {variable}={shlex.quote(text)}\n"


def _export(
    dialect: Dialect,
    options: Options,
    out: Path,
    carried: Sequence[str],
    dropped: Mapping[str, str],
    notes: list[str],
) -> Export:
    files = {_ENVIRONMENT: system_bytes("".join(_environment(dialect, options)))}
    flags = {flag: value for flag, value in options.items() if not dialect.variables[flag]}
    sourced = shell_line([dialect.program, *arguments(flags)])
    notes.append(f"With the environment file: . {shell_line([str(out / _ENVIRONMENT)])}; {sourced}")
    if "models-preset" not in dialect.variables:
        notes.append(f"No preset was written, since this {SERVER} has no --models-preset.")
    elif unfit := _unfit_for_preset(str(options["model"])):
        notes.append(f"No preset was written, since one cannot hold a path with {unfit}.")
    else:
        files[_PRESET] = _preset(options).encode()
        command = shell_line([dialect.program, "--models-preset", str(out / _PRESET)])
        notes.append(f"With the preset: {command}")
    if _PRESET not in files and (out / _PRESET).exists():
        notes.append(f"Warning: {_PRESET} is left from before, and does not hold these values.")
    return Export(files, [dialect.program, *arguments(options)], carried, dropped, notes)


def of_runtime(tuned: RuntimeTuned, out: Path, folder: Path | None) -> Export:
    if tuned.backend != NAME or not tuned.params.root.keys() <= KNOBS.keys():
        raise InputError(f"this config was tuned for {tuned.backend}, whose knobs are not {NAME}'s")
    if GgufReader().local_files(tuned.model):
        check_gguf(read_parts(Path(tuned.model)), tuned.budget.context)
    measured_on = Path(tuned.runtime.program)
    dialect = Dialect.of(folder or (measured_on if measured_on.is_file() else None))
    values = {k: value for k, value in tuned.params.root.items() if dialect.takes(k, value)}
    dropped = {knob: f"this {SERVER} lacks it" for knob in tuned.params.root if knob not in values}
    where = "this llama-server" if Path(dialect.program) == measured_on else measured_on
    budget, launch = tuned.budget, tuned.runtime.launch.command
    first_part = launch[launch.index("--model") + 1] if "--model" in launch else tuned.model
    clients = tuned.search.workload.concurrency if tuned.search.workload else 1
    options = dialect.options(
        first_part, budget.context, values, bounded=bool(budget.memory_bytes), clients=clients
    )
    notes = [f"These values were measured on {where}. A knob at its default needs no flag."]
    return _export(dialect, options, out, list(values), dropped, notes)


def of_engine(job: ExportJob) -> Export:
    tuned, reader = job.tuned, GgufReader()
    model, params = tuned.model, tuned.params
    if "FFN-only" in (tuned.label or ""):
        raise InputError(f"{model} is a replay of FFN layers, and {NAME} needs a whole model")
    # A GGUF that is not here may be where the export is going.
    if reader.accepts(model) and (path := reader.local_path(model)):
        model = str(path)
    if is_gguf_here := reader.accepts(model) and Path(model).is_file():
        check_gguf(read_parts(Path(model)), tuned.budget.context)
    else:
        check_checkpoint(tuned, job.store_dir)
    notes = [
        f"These values were measured on pinfer-tune's engine, and are not proven on {NAME}. "
        f"`run MODEL.gguf --runtime {NAME}` measures its own."
    ]
    if not reader.accepts(model) or not reader.local_path(model):
        model = str(job.out / "model.gguf")
        notes.append(f"{NAME} needs a GGUF file of {tuned.model}: put one at {model}.")
    elif is_gguf_here and not has_weights(model, tuned.store.weights):
        raise InputError(f"{model} holds other weights than the tuned ones; tune it again")
    model = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-00001\1", model)
    dialect = Dialect.of(job.runtime_path)
    values: dict[str, Value] = {"threads": params.threads}
    carried = ["threads"]
    if params.prefill_threads:
        values["threads_batch"] = params.prefill_threads
        carried.append("prefill_threads")
    if params.hot_neuron_threshold < 1 and dialect.takes("repack", "off"):
        values["repack"] = "off"
        notes.append("Repacking is off, since its copy of the weights could not be paged out.")
    notes.append(f"{NAME} has no memory budget; a container or a control group can set one.")
    dropped = dict.fromkeys(("cluster_size", "cache_size", "hot_neuron_threshold"), _PAGED)
    dropped["prefetch_depth"] = "it does not look ahead"
    options = dialect.options(model, tuned.budget.context, values, bounded=True)
    return _export(dialect, options, job.out, carried, dropped, notes)
