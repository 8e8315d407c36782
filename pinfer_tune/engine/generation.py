"""Generating one text, token after token."""

from array import array
from collections.abc import Container, Generator, Sequence

from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.sampler import Sampler


def continuation(
    engine: Engine,
    prompt: Sequence[int],
    sample: Sampler,
    max_tokens: int,
    stop: Container[int] = (),
    *,
    reuse: bool = False,
) -> Generator[int, None, None]:
    """New tokens after a prompt, up to and including a stop token, or until the context is full.

    With `reuse`, the start of the prompt that the engine's sequence holds is not read again.
    """
    if max_tokens < 1:
        return
    # The prompt's last token is always computed, since its logits are not kept.
    kept = engine.sequence.keep_prefix_of(prompt[:-1] if reuse else [])
    engine.prefill(prompt[kept:])
    text = array("i", prompt)
    for count in range(1, max_tokens + 1):
        text.append(token := sample(engine.output(), text))
        yield token
        if token in stop or count == max_tokens or engine.sequence.position == engine.context:
            return
        engine.decode(token)
