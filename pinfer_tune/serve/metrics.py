"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pinfer_tune.system.process import peak_rss_bytes

_WAITS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, budget_bytes: int) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter(
            "requests", "Completion requests, by how they ended", "status"
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts that were begun")
        self.cached_tokens = self._counter("cached_tokens", "Of those, the ones in the KV cache")
        self.generated_tokens = self._counter("generated_tokens", "New tokens")
        self.read_bytes = self._counter("read_bytes", "Weights read from the store")
        self.active = self._gauge("requests_active", "Requests that run or wait")
        self.running = self._gauge("answers_running", "Answers that the engine is working on")
        self.steps = self._counter("decode_steps", "Steps, each with a token for all that run")
        self.preemptions = self._counter("preemptions", "Answers that had to wait for memory")
        self._gauge("memory_budget_bytes", "The memory budget").set(budget_bytes)
        self._gauge("peak_rss_bytes", "The peak resident size").set_function(peak_rss_bytes)
        self.first_text = Histogram(
            "pinfer_tune_first_text_seconds",
            "From joining the queue to the first text",
            buckets=_WAITS_S,
            registry=self.registry,
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"pinfer_tune_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"pinfer_tune_{name}", meaning, registry=self.registry)
