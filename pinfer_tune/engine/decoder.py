"""An engine: it cuts texts into steps, and finds each step its memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from threading import Event

from pinfer_tune.engine.embeddings import Embedding
from pinfer_tune.engine.knobs import Params, can_retune
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.residency import Counters
from pinfer_tune.engine.sequence import Phase, Sequence, Step
from pinfer_tune.engine.workspace import Workspace
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Store
from pinfer_tune.system import native
from pinfer_tune.system.errors import InputError


class AbandonedError(Exception):
    """The caller no longer wants the prompt."""


def _stop_if(abandoned: Event | None) -> None:
    if abandoned and abandoned.is_set():
        raise AbandonedError


class Engine:
    """Takes tokens, and gives an output for each.

    The memory plan has room for one sequence, `self.sequence`, which every method uses unless it
    is given another. It also has room for a workspace of `chunk_size` tokens. A longer one, which
    `new_workspace` makes, is in memory that the cache lends.
    """

    def __init__(
        self,
        store: Store,
        lending: Lending,
        embedding: Embedding | None,
        own: Workspace,
        new_workspace: Callable[[int], Workspace],
    ) -> None:
        self.store, self.context = store, lending.memory.context
        self.ffn, self.chunk_size = own.ffn, own.max_tokens
        self._lending, self._embedding, self._new_workspace = lending, embedding, new_workspace
        self._own = self._workspace = own
        self._threads = own.ffn.params.threads
        self._last_step_tokens = self._returned_table_bytes = 0
        self._room = (0, 0)  # the sequence's positions, and the tokens of a borrowed workspace
        self.sequence = self.new_sequence()
        self.make_room(0)

    def can_retune(self, params: Params) -> bool:
        """A plugin's own threads are out of the engine's reach."""
        opened_with = self.ffn.params
        is_native = all(hasattr(layer.compute, "drain_natively") for layer in self.ffn.layers)
        same_threads = params.threads == opened_with.threads
        return can_retune(opened_with, params) and (is_native or same_threads)

    def retune(self, params: Params) -> None:
        """Changes the live knobs. The cache keeps its contents."""
        if not self.can_retune(params):
            raise ValueError("these knobs need a new engine")
        self.ffn.retune(params)
        self.chunk_size, self._threads = min(params.chunk_size, self.context), params.threads

    def new_sequence(self) -> Sequence:
        model = self._lending.memory.model_for(self.ffn.params)
        return Sequence(self._own.new_states(), model, self.context)

    def make_room(self, tokens: int, chunk: int = 0) -> None:
        """Shares the memory out for `self.sequence` at this length, and for a step of `chunk`.

        Whoever gives memory up does so first, so the total never passes the plan's.
        """
        lending, residency, states = self._lending, self.ffn.residency, self.sequence.states
        room = lending.positions(tokens), chunk if chunk > self._own.max_tokens else 0
        if room == self._room:
            return
        self._room = (0, 0)  # until it is done, since it may be interrupted
        if self._workspace is not self._own:
            self._returned_table_bytes += self._workspace.table_bytes
            self._workspace, self._last_step_tokens = self._own, 0
            native.lib.pt_os_trim()  # its temporaries
        slots = lending.slots(*room)
        residency.resize(min(slots, residency.slot_count))
        if lending.cold_clusters:  # or nothing has a use for it
            states.release(room[0])
        states.commit(room[0])
        residency.resize(slots)
        if room[1]:
            self._workspace = self._new_workspace(room[1])
        self._room = room

    def prefill(
        self,
        tokens: Iterable[int],
        sequence: Sequence | None = None,
        abandoned: Event | None = None,
    ) -> None:
        """Appends tokens of a prompt. Each chunk goes through a layer before the next layer starts.

        Once `abandoned` is set, it raises AbandonedError: after a layer, or else after a chunk.
        """
        tokens, sequence = list(tokens), sequence or self.sequence
        self._check_room(sequence, len(tokens))
        size = self.chunk_size
        if len(tokens) > size and not self.ffn.after_layer:  # which watches its own workspace
            end = max(sequence.position + len(tokens), self.sequence.position)
            if (longest := self._lending.longest_chunk(end)) > size:
                size = math.ceil(len(tokens) / math.ceil(len(tokens) / longest))
        for start in range(0, len(tokens), size):
            self._run(Step(sequence, tokens[start : start + size], "prefill"), abandoned)

    def decode(self, token: int, sequence: Sequence | None = None) -> None:
        """Appends one generated token."""
        sequence = sequence or self.sequence
        self._check_room(sequence, 1)
        self._run(Step(sequence, [token], "decode"))

    def read(self, tokens: Iterable[int], phase: Phase = "prefill") -> Iterator[int]:
        """Goes through a new text, yielding the size of each step. A full context starts afresh."""
        tokens, done = list(tokens), 0
        size = self.chunk_size if phase == "prefill" else 1
        while done < len(tokens):
            if done % self.context == 0:
                self.sequence.reset()
            chunk = tokens[done : done + min(size, self.context - self.sequence.position)]
            self._run(Step(self.sequence, chunk, phase))
            done += len(chunk)
            yield len(chunk)

    def _check_room(self, sequence: Sequence, tokens: int) -> None:
        if (total := sequence.position + tokens) > self.context:
            raise InputError(f"{total} tokens do not fit the context of {self.context}")

    def _run(self, step: Step, abandoned: Event | None = None) -> None:
        count = len(step.tokens)
        _stop_if(abandoned)
        if step.sequence.tokens_at_stake > count:  # finishing costs less than reading them again
            abandoned = None
        self.make_room(self.sequence.position + count * (step.sequence is self.sequence), count)
        try:
            with self._working_threads():
                checkpoint = step.sequence.begin_step(count)
                self._workspace.forward(step, checkpoint, partial(_stop_if, abandoned))
            self.ffn.residency.check_source()  # before anyone sees what the step computed
        except BaseException:
            step.sequence.abandon_step()
            raise
        step.sequence.finish_step(step.tokens)
        self._last_step_tokens = count

    def output(self, index: int = -1) -> Floats:
        """For a token of the last step: the logits, or a replay's [layers, hidden] FFN outputs.

        The next call may overwrite it.
        """
        with self._working_threads():
            return self._workspace.output(range(self._last_step_tokens)[index])

    def _working_threads(self) -> AbstractContextManager[None]:
        return native.fewer_threads(self.ffn.params.threads, self._threads)

    def counters(self) -> Counters:
        counters = self.ffn.residency.counters()
        row_bytes = sum(one.table_bytes for one in {self._own, self._workspace})
        row_bytes += self._returned_table_bytes
        row_bytes += self._embedding.file.read_bytes if self._embedding else 0
        return replace(counters, read_bytes=counters.read_bytes + row_bytes)
