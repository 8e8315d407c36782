"""What one precision of a model loses against a better one. The engine runs both.

As in llama.cpp's perplexity tool, a text is cut into passages of 512 tokens, and only the second
half of each is scored. So these figures can stand beside the ones that are published for GGUFs.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.workspace import HEAD_TOKENS
from pinfer_tune.measure.quality import SourceLoss, kl_divergence
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Store
from pinfer_tune.system import native
from pinfer_tune.system.memo import recall, remember
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import round_up

PASSAGE_TOKENS, _MOST_PASSAGES = 512, 4


def scored_text() -> str:
    texts = builtin_texts()
    return texts.calibration + texts.evaluation


def _passages(store: Store) -> list[list[int]]:
    """Each begins as the model expects a document to."""
    shape, tokenizer = store.architecture.transformer, store.load_tokenizer()
    assert shape
    ids, plain = (tokenizer.encode(scored_text(), special=flag) for flag in (True, False))
    length = min(PASSAGE_TOKENS, len(ids), shape.trained_context, shape.context_limit or len(ids))
    opening = ids[: ids[0] != plain[0]]
    starts = range(0, len(ids) - length + 1, length)[:_MOST_PASSAGES]
    return [opening + ids[start + len(opening) : start + length] for start in starts]


def _scored_logits(prepared: Prepared, passages: Sequence[list[int]]) -> Iterator[Floats]:
    short = replace(prepared, context=len(passages[0]), profile=None, offloads={})
    engine = open_engine(short.reference(short.fitter().nearest({})))
    shape = prepared.store.architecture.transformer
    assert shape
    buffer = native.allocate(np.float32, HEAD_TOKENS, round_up(shape.vocab, PANEL))
    for passage in passages:
        engine.sequence.reset()
        while rest := passage[(start := engine.sequence.position) : -1]:
            engine.prefill(rest[: engine.step_size(len(rest), engine.sequence)])
            yield from engine.all_logits(buffer, max(len(passage) // 2 - start, 0))


def _write_expected(best: Prepared, path: Path) -> list[list[int]]:
    passages = _passages(best.store)
    with path.open("wb") as file:
        file.writelines(logits.tobytes() for logits in _scored_logits(best, passages))
    return passages


def _loss(prepared: Prepared, passages: Sequence[list[int]], path: Path) -> list[float]:
    divergences, agreed = [], []
    with path.open("rb") as file:
        for found in _scored_logits(prepared, passages):
            expected = np.frombuffer(file.read(found.nbytes), np.float32)
            divergences.append(kl_divergence(expected, found))
            agreed.append(expected.argmax() == found.argmax())
    return [float(np.mean(divergences)), float(np.mean(agreed))]


def losses_against(
    best: Prepared, others: Sequence[Prepared], reporter: Reporter
) -> list[SourceLoss]:
    """Each is measured once, in a worker of its own."""
    names = best.store.folder.name, scored_text(), PASSAGE_TOKENS
    keys = [("loss against", *names, one.store.folder.name) for one in others]
    found = [recall(key) for key in keys]
    if not all(found):
        with NamedTemporaryFile() as file, reporter.task("Comparing the precisions") as update:
            passages = call_worker(partial(_write_expected, best, path := Path(file.name)))
            for index, one in enumerate(others):
                update((index + 1) / (len(others) + 1))
                if not found[index]:
                    loss = call_worker(partial(_loss, one, passages, path))
                    found[index] = remember(keys[index], json.dumps(loss))
    return [SourceLoss(*json.loads(text)) for text in found if text]
