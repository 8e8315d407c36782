"""`pinfer-tune generate`"""

import time
from typing import Any

import click

from pinfer_tune.api import DEFAULT_MAX_TOKENS, Model
from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, sampling_options, setup_options
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.model.prompts import Prompt
from pinfer_tune.model.sampling import GREEDY, SETTINGS
from pinfer_tune.system.progress import Reporter


@click.command()
@click.argument("target", metavar="MODEL|TUNED")
@click.argument("prompt")
@setup_options
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    metavar="N",
    default=DEFAULT_MAX_TOKENS,
    show_default=True,
    help="The most new tokens.",
)
@click.option(
    "--recommended-sampling",
    is_flag=True,
    help="Sample as the model's files advise. The next five options overrule them.",
)
@sampling_options
@click.option(
    "--chat", is_flag=True, help="Send PROMPT as a user's turn, in the model's chat template."
)
@json_option
def generate(target: str, prompt: str, setup: Setup, as_json: bool, **options: Any) -> None:
    """Continue PROMPT, with a tuned config or a model's default. By default it is greedy."""
    GREEDY.changed(**{name: options[name] for name in SETTINGS})  # refused before packing
    reporter = Reporter(enabled=True)
    deployed = deployment(target, setup, reporter, prompt=Prompt(prompt, options["chat"]))
    stream = Model(deployed).generate(prompt, **options)
    ids, pieces, times = [], [], [time.perf_counter()]
    for token in stream:
        times.append(time.perf_counter())
        ids.append(token.id)
        pieces.append(token.text)
        if not as_json:
            output.print_piece(token.text)

    # The first token's time is the prompt's, so it counts only where there is no other.
    decoding = times[1:] if len(ids) > 1 else times
    tokens_per_s = (len(decoding) - 1) / (decoding[-1] - decoding[0])
    if as_json:
        answer = {"text": "".join(pieces), "tokens": ids, "finish_reason": token.finish_reason}
        output.print_json(answer | {"tokens_per_s": tokens_per_s})
    else:
        click.echo()
        reporter.note(f"{len(ids)} tokens, {tokens_per_s:.1f} tokens/s")
    if token.finish_reason == "context":
        reporter.note(
            f"The text was cut off, because the context of {deployed.spec.context} tokens is full. "
            "Raise --context for more."
        )
