"""An engine: it cuts texts into steps, and finds each step its memory."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from threading import Event
from weakref import WeakKeyDictionary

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

# A slice of a prompt reads most experts once, so a long one is faster. But all others wait for it.
_SLICE_ALONE, _SLICE_AMONG_OTHERS = 2048, 256


class AbandonedError(Exception):
    """The caller no longer wants the prompt."""


def _stop_if(abandoned: Event | None) -> None:
    if abandoned and abandoned.is_set():
        raise AbandonedError


class Engine:
    """Takes tokens, and gives an output for each.

    The memory plan has room for one full sequence, and for a workspace of `chunk_size` tokens.
    Every method uses `self.sequence` unless it is given another. The cache lends the memory for
    other sequences, and for a longer workspace, which `new_workspace` makes. Whoever makes more
    sequences must see that the cache has enough to lend.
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
        self.lending, self._embedding, self._new_workspace = lending, embedding, new_workspace
        self._own = self._workspace = own
        self._params = own.ffn.params  # with the live knobs as they are now
        self._last_step_tokens = self._returned_table_bytes = 0
        self._positions = WeakKeyDictionary[Sequence, int]()  # that have memory
        self._set_aside_bytes, self._is_shared = 0, False
        self._borrowed: int | None = None  # tokens of a borrowed workspace; None while unsettled
        self.sequence = self._add_sequence()

    def can_retune(self, params: Params) -> bool:
        """A plugin's own threads are out of the engine's reach."""
        opened_with = self.ffn.params
        is_native = all(hasattr(layer.compute, "drain_natively") for layer in self.ffn.layers)
        same_threads = params.threads == params.most_threads == opened_with.most_threads
        return can_retune(opened_with, params) and (is_native or same_threads)

    def retune(self, params: Params) -> None:
        """Changes the live knobs. The cache keeps its contents."""
        if not self.can_retune(params):
            raise ValueError("these knobs need a new engine")
        self.ffn.retune(params)
        self.chunk_size, self._params = min(params.chunk_size, self.context), params

    def new_sequence(self) -> Sequence:
        self._is_shared = True
        self._share_memory({}, more_sequences=1)
        return self._add_sequence()

    def _add_sequence(self) -> Sequence:
        model = self.lending.memory.model_for(self.ffn.params)
        sequence = Sequence(self._own.new_states(), model, self.context)
        self.make_room(0, sequence)
        return sequence

    def drop(self, sequence: Sequence) -> None:
        """The cache gets its memory at the next step."""
        sequence.states.close()
        del self._positions[sequence]
        self._borrowed = None

    def set_aside(self, size_bytes: int) -> None:
        """Frees so much for the caller, in all. Less than 0 is memory that the plan has spare."""
        if size_bytes != self._set_aside_bytes:
            self._set_aside_bytes, self._borrowed = size_bytes, None
            self._share_memory({})

    def make_room(self, tokens: int, sequence: Sequence | None = None) -> None:
        """Gives a sequence the memory for this length, and for no more."""
        self._share_memory({sequence or self.sequence: tokens})

    def _bytes_beside(self, sequences: Container[Sequence]) -> int:
        others = (held for one, held in self._positions.items() if one not in sequences)
        return sum(map(self.lending.state_bytes, others)) + self._set_aside_bytes

    def _share_memory(
        self, lengths: Mapping[Sequence, int], chunk: int = 0, more_sequences: int = 0
    ) -> None:
        """For sequences of these lengths, and a step of `chunk` tokens.

        Whoever gives memory up does so first, so the total never passes the plan's.
        """
        lending, residency = self.lending, self.ffn.residency
        wanted = {sequence: lending.positions(tokens) for sequence, tokens in lengths.items()}
        chunk = chunk if chunk > self._own.max_tokens else 0
        is_settled = all(self._positions.get(one) == count for one, count in wanted.items())
        if is_settled and chunk == self._borrowed and not more_sequences:
            return
        self._borrowed = None  # until it is done, since it may be interrupted
        if self._workspace is not self._own:
            self._returned_table_bytes += self._workspace.table_bytes
            self._workspace, self._last_step_tokens = self._own, 0
            native.lib.pt_os_trim()  # its temporaries
        total = self._bytes_beside(wanted) + sum(map(lending.state_bytes, wanted.values()))
        slots = lending.slots(0, chunk, total + (more_sequences - 1) * lending.state_bytes(0))
        residency.resize(min(slots, residency.slot_count))
        held = [*(dict(self._positions) | wanted).values(), *[0] * more_sequences]
        for sequence in wanted.keys() & self._positions.keys():  # all that is sure, meanwhile
            self._positions[sequence] = min(self._positions[sequence], wanted[sequence])
        with self._own.lending_device_memory(sum(map(lending.device_state_bytes, held))):
            if lending.cold_clusters or lending.device or self._is_shared:  # or it is of no use
                for sequence, positions in wanted.items():
                    self._own.resize_states(partial(sequence.states.release, positions))
            for sequence, positions in wanted.items():
                self._own.resize_states(partial(sequence.states.commit, positions))
        self._positions.update(wanted)
        residency.resize(slots)
        if chunk:
            self._workspace = self._new_workspace(chunk)
        self._borrowed = chunk

    def step_size(self, tokens: int, sequence: Sequence) -> int:
        """Of so many tokens of a prompt, those that go through the layers together."""
        if tokens <= self.chunk_size or self.ffn.after_layer:  # which watches its own workspace
            return self.chunk_size
        other_bytes = self._bytes_beside([sequence])
        longest = self.lending.longest_chunk(sequence.position + tokens, other_bytes)
        if longest <= self.chunk_size:
            return self.chunk_size
        return math.ceil(tokens / math.ceil(tokens / longest))

    def slice_size(self, tokens: int, sequence: Sequence, *, alone: bool) -> int:
        """As `step_size`, where other requests may be waiting for the step to end."""
        most = _SLICE_ALONE if alone else _SLICE_AMONG_OTHERS
        even = math.ceil(tokens / math.ceil(tokens / most))
        return min(even, self.step_size(even, sequence))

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
        size = self.step_size(len(tokens), sequence)
        for start in range(0, len(tokens), size):
            self._run(Step({sequence: tokens[start : start + size]}, "prefill"), abandoned)

    def decode(self, token: int, sequence: Sequence | None = None) -> None:
        """Appends one generated token."""
        self.decode_together({sequence or self.sequence: token})

    def decode_together(self, tokens: Mapping[Sequence, int]) -> None:
        """Appends a token to each of up to `chunk_size` sequences. No weight is read twice."""
        if len(tokens) > self._own.max_tokens:
            raise ValueError("there are more sequences than a step holds")
        for sequence in tokens:
            self._check_room(sequence, 1)
        self._run(Step({sequence: [token] for sequence, token in tokens.items()}, "decode"))

    def read(self, tokens: Iterable[int], phase: Phase = "prefill") -> Iterator[int]:
        """Goes through a new text, yielding the size of each step. A full context starts afresh."""
        tokens, done = list(tokens), 0
        size = self.chunk_size if phase == "prefill" else 1
        while done < len(tokens):
            if done % self.context == 0:
                self.sequence.reset()
            chunk = tokens[done : done + min(size, self.context - self.sequence.position)]
            self._run(Step({self.sequence: chunk}, phase))
            done += len(chunk)
            yield len(chunk)

    def _check_room(self, sequence: Sequence, tokens: int) -> None:
        if (total := sequence.position + tokens) > self.context:
            raise InputError(f"{total} tokens do not fit the context of {self.context}")

    def _run(self, step: Step, abandoned: Event | None = None) -> None:
        count = len(step.tokens)
        _stop_if(abandoned)
        if any(sequence.tokens_at_stake > count for sequence in step.parts):
            abandoned = None  # finishing costs less than reading them again
        self._share_memory({one: one.position + len(new) for one, new in step.parts.items()}, count)
        try:
            for sequence, tokens in step.parts.items():
                sequence.begin_step(len(tokens))
            with self._working_threads(step.phase):
                self._workspace.forward(step, partial(_stop_if, abandoned))
            self.ffn.residency.check_source()  # before anyone sees what the step computed
        except BaseException:
            for sequence in step.parts:
                sequence.abandon_step()
            raise
        for sequence, tokens in step.parts.items():
            sequence.finish_step(tokens)
        self._last_step_tokens = count

    def output(self, index: int = -1) -> Floats:
        """For a token of the last step: the logits, or a replay's [layers, hidden] FFN outputs.

        The next call may overwrite it.
        """
        with self._working_threads():
            return self._workspace.output(range(self._last_step_tokens)[index])

    def all_logits(self, buffer: Floats, first: int = 0) -> Iterator[Floats]:
        """For each token of the last step, from `first` on. The next may overwrite it.

        The head is read once for as many as `buffer` holds: [up to 8, vocab padded to 8].
        """
        assert self.store.architecture.transformer
        tokens, vocab = range(self._last_step_tokens), self.store.architecture.transformer.vocab
        for start in tokens[first :: len(buffer)]:
            rows = tokens[start : start + len(buffer)]
            with self._working_threads():
                self._workspace.logits(rows, buffer[: len(rows)])
            yield from buffer[: len(rows), :vocab]

    def _working_threads(self, phase: Phase = "decode") -> AbstractContextManager[None]:
        threads = (phase == "prefill" and self._params.prefill_threads) or self._params.threads
        return native.fewer_threads(self.ffn.params.most_threads, threads)

    def counters(self) -> Counters:
        counters = self.ffn.counters()
        row_bytes = sum(one.table_bytes for one in {self._own, self._workspace})
        row_bytes += self._returned_table_bytes
        row_bytes += self._embedding.file.read_bytes if self._embedding else 0
        return replace(counters, read_bytes=counters.read_bytes + row_bytes)
