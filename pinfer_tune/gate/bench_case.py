"""A config of our engine with the fixed tokens that it decodes, and its untimed results."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from pinfer_tune.deploy.load import Deployment
from pinfer_tune.deploy.options import Setup, max_loss
from pinfer_tune.deploy.source import whole_identity
from pinfer_tune.deploy.source_loss import source_loss
from pinfer_tune.gate.measurements import BudgetUse, Facts
from pinfer_tune.gate.precision_checks import weight_precision
from pinfer_tune.measure.quality import Quality, SourceLoss, allowed_loss, measure_quality
from pinfer_tune.measure.speed import DEFAULT_TOKENS, LEAST_TOKENS, Measured, Passage
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter


@dataclass(frozen=True)
class BenchCase:
    deployed: Deployment
    setup: Setup
    passage: Passage
    quality_tokens: Sequence[int]

    @classmethod
    def of(
        cls, deployed: Deployment, setup: Setup, tokens: int | None = None, prompt_tokens: int = 0
    ) -> "BenchCase":
        tuned = deployed.tuned
        tokens = tokens or (max(tuned.measured.tokens, LEAST_TOKENS) if tuned else DEFAULT_TOKENS)
        confirming, choosing = deployed.prepared.evaluation()
        passage = Passage.of(confirming + choosing, tokens, prompt_tokens)
        needed, context = prompt_tokens + len(passage.tokens), deployed.prepared.context
        if prompt_tokens and needed > context:
            raise InputError(
                f"a prompt of {prompt_tokens} tokens and the {len(passage.tokens)} decoded "
                f"after it do not fit the context of {context}; add --context {needed}"
            )
        text = confirming + choosing if len(passage.tokens) > len(confirming) else confirming
        return cls(deployed, setup, passage, text)

    def quality(self) -> Quality:
        spec = self.deployed.spec
        reference = self.deployed.prepared.reference(spec.params)
        return measure_quality(spec, reference, self.quality_tokens, len(self.passage.tokens))

    def source_loss(self, reporter: Reporter) -> SourceLoss:
        """If the model's file is gone, this falls back on the loss that tuning recorded."""
        loss, tuned = source_loss(self.deployed.prepared, reporter), self.deployed.tuned
        if tuned and loss == SourceLoss():
            return SourceLoss(**tuned.measured.model_dump(include=set(asdict(loss))))
        return loss

    def counter_facts(self, read_bytes_per_token: float, hit_rate: float) -> Facts:
        prepared = self.deployed.prepared
        manifest = prepared.store.manifest
        loss = self.source_loss(Reporter())
        counters = {"source_kl": loss.source_kl, "source_error": loss.source_error}
        counters |= {"read_bytes_per_token": read_bytes_per_token, "hit_rate": hit_rate}
        prompt = [self.passage.prompt] if self.passage.prompt else []
        return Facts(
            counters={name: value for name, value in counters.items() if value is not None},
            work=digest(whole_identity(prepared.store), self.passage.tokens, *prompt),
            packed=weight_precision(manifest.quant, manifest.conversion),
            label=prepared.label(self.deployed.spec.params),
        )

    def _max_loss(self) -> float:
        """The quality budget that the user gave, or else the one that the config was tuned for."""
        model, tuned = self.deployed.prepared.store.architecture, self.deployed.tuned
        name = "max_kl" if model.transformer else "max_error"
        if tuned and getattr(self.setup, name) is None:
            return float(getattr(tuned.budget, name))
        return max_loss(self.setup, model)

    def budgets(self, peak_rss_bytes: int, quality: Quality) -> dict[str, BudgetUse]:
        allowed = allowed_loss(quality, self._max_loss(), lossy=self.deployed.spec.params.lossy)
        memory_bytes = self.deployed.prepared.memory_bytes
        return {
            "peak_rss_bytes": BudgetUse(value=peak_rss_bytes, budget=memory_bytes),
            "error" if quality.kl is None else "kl": BudgetUse(value=quality.loss, budget=allowed),
        }

    def facts(self, measured: Measured, quality: Quality) -> Facts:
        facts = self.counter_facts(measured.read_bytes_per_token, measured.hit_rate)
        budgets = self.budgets(measured.peak_rss_bytes, quality)
        return facts.model_copy(update={"budgets": budgets})
