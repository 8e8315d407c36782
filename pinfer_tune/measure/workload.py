"""A workload: how long the user's requests are, and how many come at once. It holds no text."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """The lengths are in tokens, and are means over the requests."""

    name: str  # a preset's, or "file"
    prompt_tokens: int
    shared_tokens: int  # the start of the prompt, which an earlier request has already read
    answer_tokens: int
    longest_tokens: int  # of a prompt and its answer together
    concurrency: int = 1  # clients, each of which sends a request as soon as it has an answer

    @property
    def new_tokens(self) -> int:
        return self.prompt_tokens - self.shared_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.answer_tokens

    def scaled_to(self, context: int) -> "Workload":
        """In the same proportions, for a context that is too short for it."""
        share = min(context / self.total_tokens, 1)
        answer = max(int(share * self.answer_tokens), 1)
        prompt = max(min(int(share * self.prompt_tokens), context - answer), 1)
        return replace(
            self,
            prompt_tokens=prompt,
            shared_tokens=min(int(share * self.shared_tokens), prompt - 1),
            answer_tokens=answer,
            longest_tokens=min(self.longest_tokens, context),
        )

    def __str__(self) -> str:
        shared = f" ({self.shared_tokens} already read)" if self.shared_tokens else ""
        clients = f", from {self.concurrency} clients at once" if self.concurrency > 1 else ""
        return (
            f"prompts of {self.prompt_tokens} tokens{shared} "
            f"and answers of {self.answer_tokens}{clients}"
        )


PRESETS = {
    workload.name: workload
    for workload in (
        Workload("chat", 1024, shared_tokens=896, answer_tokens=256, longest_tokens=2048),
        Workload("rag", 2000, shared_tokens=0, answer_tokens=128, longest_tokens=2304),
        Workload("agent", 6144, 5632, answer_tokens=128, longest_tokens=8192, concurrency=2),
    )
}
