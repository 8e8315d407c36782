"""`pinfer-tune generate`"""

import sys
import time
from typing import Any

import click

from pinfer_tune.api import DEFAULT_MAX_TOKENS, Model
from pinfer_tune.cli import output
from pinfer_tune.cli.options import NUMBER, json_option, setup_options
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.model.prompts import Prompt
from pinfer_tune.model.sampling import GREEDY, SETTINGS
from pinfer_tune.system.progress import Reporter

# A model's text must not steer the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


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
    help="Sample as the model's files advise. The next four options overrule them.",
)
@click.option("--temperature", type=NUMBER, help="0, the default, takes the likeliest token.")
@click.option(
    "--top-k",
    type=click.IntRange(0),
    metavar="N",
    help="Sample from this many of the likeliest tokens. 0, the default, keeps all.",
)
@click.option(
    "--top-p",
    type=NUMBER,
    help="Sample from the likeliest tokens that add up to this. The default is 1.",
)
@click.option(
    "--min-p",
    type=NUMBER,
    help="Leave out tokens below this share of the best one's probability. The default is 0.",
)
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeat.")
@click.option(
    "--chat", is_flag=True, help="Send PROMPT as a user's turn, in the model's chat template."
)
@json_option
def generate(target: str, prompt: str, setup: Setup, as_json: bool, **options: Any) -> None:
    """Continue PROMPT, with a tuned config or a model's default."""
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
            sys.stdout.write(token.text.translate(_CONTROLS) if sys.stdout.isatty() else token.text)
            sys.stdout.flush()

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
