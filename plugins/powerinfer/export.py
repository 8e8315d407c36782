"""Puts an export together, and says what it does and does not hold."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.powerinfer import gpu_index
from pinfer_tune.plugins.powerinfer.calibrate import (
    Calibrated,
    CalibrationGoal,
    PredictorFile,
    calibrate,
)
from pinfer_tune.plugins.powerinfer.container import file_pieces
from pinfer_tune.plugins.powerinfer.describe import check_ffn, describe, padded_neurons, refusal
from pinfer_tune.plugins.powerinfer.tensors import FfnTypes, ModelTensors, dense_vram_bytes
from pinfer_tune.plugins.powerinfer.torch_file import saved_vector
from pinfer_tune.plugins.powerinfer.vocabulary import vocabulary

from pinfer_tune.deploy.load import tuned_store
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiler import MAX_CALIBRATION_TOKENS
from pinfer_tune.deploy.profiles import with_profile
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.engine.profile import Profile
from pinfer_tune.plugin import Export, ExportJob, InputError
from pinfer_tune.store.store import Store
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import GIB, format_size

MODEL_FILE = "model.powerinfer.gguf"
INDEX_FILE = f"{MODEL_FILE}.generated.gpuidx"

_EVALUATION_TOKENS = 512
_FEWEST_TOKENS = 128  # to fit on, and to measure on
_ROUNDING_KL = 1e-6  # the KL that rounding to f16 alone causes
_SORTED_LAYERS = 10  # with more layers, the solver's file names sort out of order
_DROPPED = {
    **dict.fromkeys(("cluster_size", "cache_size", "prefetch_depth"), "PowerInfer does not stream"),
    "hot_neuron_threshold": "PowerInfer pins as many neurons as --vram holds",
    **dict.fromkeys(("selector", "sparsity"), "PowerInfer has predictors of its own form"),
}


@dataclass
class _Draft:
    files: dict[str, bytes | Iterator[bytes]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    measured: dict[str, float] = field(default_factory=dict)


def _profile(job: ExportJob, store: Store, reporter: Reporter) -> Profile:
    """A model that fitted its budget was tuned without counts, so they are made now."""
    tuned, own = job.tuned, Profile(job.folder / job.tuned.profile)
    if own.has_counts():
        return own
    sizes = tuned.budget.context, tuned.budget.memory_bytes, tuned.memory.process_bytes
    prepared = Prepared(tuned.model, store, "native", *sizes)
    path = with_profile(prepared, read_texts(job.text), None, reporter).profile
    assert path
    return Profile(path)


def _counts(job: ExportJob, store: Store, reporter: Reporter) -> NDArray[np.int64]:
    """[layers, neurons]: how often each neuron fired, by its original id."""
    stored, order = _profile(job, store, reporter).counts(store), store.neuron_order()
    counts = np.zeros((len(stored), store.architecture.main_ffn.neurons), np.int64)
    for layer, (row,) in enumerate(stored):
        counts[layer, order.originals(layer)[: len(row)]] = row
    return counts


def _goal(job: ExportJob, store: Store) -> CalibrationGoal:
    tuned, texts, tokenizer = job.tuned, read_texts(job.text), store.load_tokenizer()
    calibration = tokenizer.encode(texts.calibration)[:MAX_CALIBRATION_TOKENS]
    if job.text:
        evaluation = tokenizer.encode(texts.evaluation)
    else:
        evaluation = Profile(job.folder / tuned.profile).evaluation()
    if min(len(calibration), len(evaluation)) < _FEWEST_TOKENS:
        raise InputError(
            f"the text is too short: it has {len(calibration)} tokens to fit on and "
            f"{len(evaluation)} to measure on, and each needs {_FEWEST_TOKENS}"
        )
    ffn = FfnTypes.of(store)
    return CalibrationGoal(
        calibration,
        evaluation[:_EVALUATION_TOKENS],
        tuned.budget.context,
        tuned.budget.max_kl,
        tuned.params.exempt(len(store.architecture.layers)),
        ffn.predictor,
        ffn.neuron_bytes - ffn.row_bytes("down"),  # down skips a silent neuron by itself
    )


def _quality_notes(goal: CalibrationGoal, found: Calibrated) -> Iterator[str]:
    yield (
        f"As exported, the model has a KL of {found.kl:.2g} on {len(goal.evaluation)} held-out "
        f"tokens, for a budget of {goal.max_kl:g}. It was computed here, not by PowerInfer."
    )
    if goal.precision != "f16":
        yield "PowerInfer also rounds activations to 8 bits, which that figure leaves out."
    if predicting := sum(cut is not None for cut in found.cuts):
        yield (
            f"Its predictors skip {found.skipped:.0%} of the neurons, "
            f"in {predicting} of {len(found.cuts)} layers."
        )
    else:
        yield "It skips no neuron, since no predictor would pay for itself within that budget."
    if found.kl > goal.max_kl + _ROUNDING_KL:
        yield "Warning: that is over the budget, as PowerInfer's OPT has no epsilon in its norms."


def _closing(file: BinaryIO, content: Iterator[bytes]) -> Iterator[bytes]:
    with file:
        yield from content


def _add_model(job: ExportJob, store: Store, reporter: Reporter, draft: _Draft) -> int:
    """Returns the bytes of VRAM that PowerInfer fills before it places any neuron."""
    model, context = store.architecture, job.tuned.budget.context
    values, text = describe(model, context), vocabulary(store)
    goal = _goal(job, store)
    try:
        file = TemporaryFile(dir=store.folder)  # noqa: SIM115 (the model's writing closes it)
        predictors = PredictorFile(file)
        with reporter.task("Fitting predictors") as update:
            found = calibrate(store, goal, predictors, update)
    except OSError as error:
        raise InputError(f"cannot fit predictors in {store.folder}: {error.strerror}") from error
    if model.relu_threshold and found.kl > goal.max_kl + _ROUNDING_KL:
        raise refusal(
            f"it has no FATReLU, and a plain ReLU costs a KL of {found.kl:.2g}, "
            f"over the config's budget of {goal.max_kl:g}"
        )
    tensors = list(ModelTensors(store, predictors, found))
    draft.files[MODEL_FILE] = _closing(file, file_pieces(values | text.values, tensors))
    draft.measured |= {"kl": found.kl, "skipped": found.skipped}
    draft.notes += _quality_notes(goal, found)
    if text.opening:
        draft.notes.append(f"Begin a prompt with {text.opening!r}: PowerInfer's main omits it.")
    kv_bytes = 2 * 2 * context * sum(mixer.qkv_rows["key"] for mixer in model.attentions)
    return dense_vram_bytes(tensors) + kv_bytes


def _add_index(
    job: ExportJob, store: Store, counts: NDArray[np.int64], free_bytes: int, draft: _Draft
) -> None:
    neuron_bytes = FfnTypes.of(store).neuron_bytes
    chosen = gpu_index.choose(counts, max(free_bytes, 0) // neuron_bytes)
    total, hot = int(chosen.sum()), job.hot_set()[:, 0]
    draft.files[INDEX_FILE] = gpu_index.index_file(chosen, total * neuron_bytes)
    covered = float(counts[chosen].sum() / max(counts.sum(), 1))
    draft.measured |= {"gpu_neurons": total, "gpu_activations": covered}
    if total:
        draft.notes.append(
            f"The GPU index holds the {total:,} busiest neurons "
            f"({format_size(total * neuron_bytes)}), with {covered:.0%} of the profile's "
            f"activations. It is not the tuned hot set, but has "
            f"{(hot & chosen[:, : hot.shape[1]]).sum():,} of its {hot.sum():,} neurons."
        )
    else:
        lacking = format_size(gpu_index.GROUP * neuron_bytes - free_bytes)
        draft.notes.append(f"Warning: no neuron fits on the GPU; the first need {lacking} more.")


def _solver_notes(job: ExportJob, layers: int) -> Iterator[str]:
    """A GPU build runs its own solver when the index is missing, or too large for what is free."""
    if not job.vram_bytes:
        yield "No GPU index is written without --vram; lacking one, a GPU build runs its solver."
        if (job.out / INDEX_FILE).exists():
            yield f"Warning: {INDEX_FILE} is left from before; delete it, or a GPU build loads it."
        if layers > _SORTED_LAYERS:
            yield f"That solver mixes up the layers of a model with more than {_SORTED_LAYERS}."
    if shlex.quote(ascii_only := str(job.out).encode("ascii", "ignore").decode()) != ascii_only:
        yield (
            "Warning: to run its solver, a GPU build passes this folder's path to a shell, "
            "unquoted. Use a plainer one, unless the index will fit."
        )


def _command(job: ExportJob) -> list[str]:
    params, vram_bytes = job.tuned.params, job.vram_bytes
    threads = max(params.threads, 2) if vram_bytes else params.threads  # a GPU build asserts it
    flags = {"-m": job.out / MODEL_FILE, "-t": threads, "-b": params.chunk_size}
    if params.prefill_threads:
        flags["-tb"] = params.prefill_threads
    flags["-c"] = job.tuned.budget.context
    if vram_bytes:
        # It is read as a float32, and a byte less than we counted on could void the index.
        gib = np.float32(vram_bytes / GIB)
        is_enough = float(gib) * GIB >= vram_bytes
        flags["--vram-budget"] = gib if is_enough else np.nextafter(gib, 2 * gib)
    return ["./main", *(str(part) for pair in flags.items() for part in pair)]


def export(job: ExportJob) -> Export:
    reporter, draft = Reporter(enabled=True), _Draft()
    store = tuned_store(job.tuned, job.store_dir, reporter)
    model = store.architecture
    check_ffn(model)
    counts, dense_bytes = _counts(job, store, reporter), 0
    if model.transformer:
        dense_bytes = _add_model(job, store, reporter, draft)
        counts = np.pad(counts, ((0, 0), (0, padded_neurons(model) - model.main_ffn.neurons)))
    elif job.text:
        raise InputError("a replay has its own inputs, so --text does not apply")
    elif model.main_ffn.neurons % gpu_index.GROUP:
        raise InputError(
            f"PowerInfer places neurons in groups of {gpu_index.GROUP}, "
            f"and a layer of this replay has {model.main_ffn.neurons}"
        )
    else:
        draft.notes.append(
            f"A replay ({model.label}) is no whole model, so none is written, and all of --vram "
            "goes to neurons. Put the files beside your own, and name the index after it."
        )
    if job.vram_bytes:
        _add_index(job, store, counts, job.vram_bytes - dense_bytes, draft)
    for layer, row in enumerate(counts):
        draft.files[f"activation/activation_{layer}.pt"] = saved_vector(row)
    draft.notes += _solver_notes(job, len(model.layers))
    if not model.transformer:
        return Export(draft.files, (), (), _DROPPED, draft.notes, draft.measured)

    carried, dropped = ["threads", "chunk_size", "force_full_precision_layers"], dict(_DROPPED)
    carried += ["prefill_threads"] * bool(job.tuned.params.prefill_threads)
    if job.vram_bytes and job.tuned.params.threads == 1:
        dropped[carried.pop(0)] = "beside a GPU, PowerInfer needs at least 2"
    draft.notes.append("No speed was measured on PowerInfer: the knobs were tuned on our engine.")
    command = _command(job)
    return Export(draft.files, command, carried, dropped, draft.notes, draft.measured)
