"""What a report opens with: the speeds that a user will feel, and what would raise them."""

from collections.abc import Iterator
from dataclasses import dataclass

from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.measure.speed import RequestSplit
from pinfer_tune.results.tuned import AnyTuned, Tuned
from pinfer_tune.system.units import MIB, format_figure, format_size, round_up
from pinfer_tune.targets.engine.packing_gain import interleaving_share
from pinfer_tune.targets.engine.seeds import missed_bytes

_FOUR_BITS, _WORTH_CONVERTING_BITS = 4.5, 6  # for a weight
_WORTH_A_CHANGE = 1.1
_NOTABLE_SHARE = 0.25


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    terms: str


def _first_token_and_speed(tuned: AnyTuned) -> Iterator[Figure]:
    measured, workload = tuned.measured, tuned.search.workload
    first_s, speed, after, at = measured.time_to_first_token_s, measured.tokens_per_s, "", ""
    if workload:
        shared = f", {workload.shared_tokens} of them read before" * bool(workload.shared_tokens)
        after = f"after {workload.prompt_tokens} tokens{shared}"
        at = f"at a context of {workload.prompt_tokens}"
        at += f", for each of {workload.concurrency} clients" * (workload.concurrency > 1)
    elif isinstance(tuned, Tuned) and (long := tuned.long_prompt):
        first_s, after = long.time_to_first_token_s, f"after {long.tokens} tokens, in one run"
        at = f"on a short context, and {format_figure(long.tokens_per_s)} at {long.tokens} tokens"
    if first_s:
        yield Figure(
            "First token", f"{format_figure(first_s)} s", after or "after the timed prompt"
        )
    yield Figure("Speed", f"{format_figure(speed)} tokens/s", at or "on a short context")


def _loss(tuned: Tuned) -> Iterator[Figure]:
    measured = tuned.measured
    skipping = f"; skipping adds {measured.loss:.2g}" if tuned.params.lossy else ""
    if measured.source_kl:
        same = f"{measured.source_top1_agreement or 0:.0%} of likeliest tokens are the same"
        yield Figure("Loss against your file", f"KL {measured.source_kl:.2g}", same + skipping)
    elif measured.source_kl == 0 and tuned.params.lossy:
        yield Figure("Loss against your file", f"KL {measured.loss:.2g}", "all of it from skipping")
    elif measured.source_kl == 0:
        yield Figure("Loss against your file", "None", "its weights are unchanged")


def figures(tuned: AnyTuned) -> list[Figure]:
    found, measured, workload = (
        [*_first_token_and_speed(tuned)],
        tuned.measured,
        tuned.search.workload,
    )
    if workload and measured.request_latency_s:
        answer = f"with an answer of {workload.answer_tokens} tokens"
        found.append(
            Figure("Whole request", f"{format_figure(measured.request_latency_s)} s", answer)
        )
    if workload and workload.concurrency > 1 and measured.total_tokens_per_s:
        total = f"{format_figure(measured.total_tokens_per_s)} tokens/s"
        found.append(Figure("All clients together", total, "counting the time for prompts"))
    return found + ([*_loss(tuned)] if isinstance(tuned, Tuned) else [])


@dataclass(frozen=True)
class Diagnosis:
    """Where the time goes, in shares that the confirming runs measured."""

    tuned: Tuned
    prepared: Prepared
    requests: RequestSplit
    # These are of a token's time.
    waiting: float
    interleaving: float
    reading: float  # both of those, and issuing the reads

    @classmethod
    def of(cls, tuned: Tuned, prepared: Prepared) -> "Diagnosis | None":
        measured, packing = tuned.measured, prepared.store.packing
        if not (split := measured.time_split):
            return None
        streams = tuned.params.hot_neuron_threshold < 1
        in_place = streams and packing.in_place
        interleaving = interleaving_share(packing, tuned.params, measured) if in_place else 0
        issuing = max((split.overhead or 0) - (split.python or 0), 0) * streams
        reading = min(split.storage_wait + issuing + interleaving, 0.95)
        requests = measured.request_split or RequestSplit(1, 0, 0)
        return cls(tuned, prepared, requests, split.storage_wait, interleaving, reading)

    @property
    def bottleneck(self) -> str:
        requests, workload = self.requests, self.tuned.search.workload
        if not workload or requests.clients == workload.concurrency:
            return self._slowest_part()
        running = f"Only {requests.clients} of the {workload.concurrency} clients run at once"
        return f"{self._slowest_part()} {running}, and the others wait."

    def _slowest_part(self) -> str:
        if (requests := self.requests).prompts > 0.5:
            disk = f", and waits for the disk for {requests.prompt_storage_wait:.0%} of that"
            disk *= requests.prompt_storage_wait >= _NOTABLE_SHARE
            return f"Reading the prompt: it takes {requests.prompts:.0%} of the time{disk}."
        if self.tuned.params.hot_neuron_threshold == 1:
            return "The processor and its memory: the whole model fits, so no token waits for disk."
        size = format_size(self.tuned.measured.read_bytes_per_token)
        reads = f"each token reads {size} from disk, which takes {self.reading:.0%} of its time"
        if self.reading < _NOTABLE_SHARE:
            return f"The processor and its memory: {reads}."
        return f"Memory that is too small for the model: {reads}."

    def _saving(self, of_a_token: float, of_a_prompts_wait: float) -> float:
        """The share of the whole time, given the shares that a change saves of its parts."""
        prompts, waiting = self.requests.prompts, self.requests.prompt_storage_wait
        return (1 - prompts) * of_a_token + prompts * waiting * of_a_prompts_wait

    def _more_memory(self) -> tuple[float, str]:
        params, fitter = self.tuned.params, self.prepared.fitter()
        whole = params.model_copy(update={"hot_neuron_threshold": 1, "cache_size": 0})
        twice = fitter.within(2 * self.tuned.budget.memory_bytes)
        if twice.fits(whole):
            size = round_up(fitter.plan(whole).total_bytes, MIB) // MIB
            change = f"Tune it with --memory {size}MiB, which holds the whole model"
            return self._saving(self.reading, 1), change
        larger = params.model_copy(update={"cache_size": twice.largest_cache(params)})
        trace = self.prepared.trace_for(params.selector)
        before, after = (missed_bytes(fitter, trace, one) for one in (params, larger))
        saving = self._saving(self.reading * (1 - after / max(before, 1)), 0)
        return saving, "Give it twice the memory"

    def _savings(self) -> Iterator[tuple[float, str]]:
        """Each change, with the share of the time that it would save."""
        packing = self.prepared.store.packing
        if self.tuned.params.hot_neuron_threshold < 1:
            yield self._more_memory()
            yield self._saving(self.waiting / 2, 1 / 2), "Put the model on a disk twice as fast"
            yield self._saving(self.interleaving, 0), "Pack the model, with --set layout=packed"
        may_convert = packing.model.transformer and not self.tuned.precisions[1:]
        if may_convert and packing.bits > _WORTH_CONVERTING_BITS:
            how = "a file such as Q4_K_M beside this" if packing.quant == "own" else "--quant auto"
            fewer = 1 - _FOUR_BITS / packing.bits
            yield self._saving(fewer, fewer), f"Try four bits, by tuning with {how}"

    @property
    def change(self) -> str:
        saving, change = max(self._savings(), default=(0, ""))
        what = "a request" if self.requests.prompts else "decoding"
        if (gain := 1 / (1 - saving)) >= _WORTH_A_CHANGE:
            return f"{change}: {what} would be about {gain:.1f}x as fast (modelled)."
        if self.requests.prompts > 0.5:
            return (
                "Use more cores, which prompts are bound by, or begin prompts with the text that "
                "they share, which the server then reads only once."
            )
        return "A faster processor or faster memory. More memory or a faster disk gains little."
