"""A suite for `gate git:` on real weights. It uses public names only, so it runs on any release.

docs/gating.md has the command.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import pinfer_tune

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BUDGETS = {"in memory": 4 << 30, "512 MiB": 512 << 20}
ROUNDS, DECODED_TOKENS = 6, 16
PROMPT = (
    "The harbour town grew up around a single stone pier, which its fishermen built after a "
    "winter storm sank half of their boats. Within twenty years it had a customs house, two "
    "shipyards and a weekly market for wool and salt. The railway arrived in 1868, and brought "
    "visitors who wanted sea air more than herring. Hotels replaced the net lofts along the front, "
    "while the yards turned to pleasure steamers. Historians still disagree about why the port "
    "declined so quickly after that, but most of them point to three causes. The first"
)


@pytest.fixture(params=BUDGETS)
def model(request: pytest.FixtureRequest) -> pinfer_tune.Model:
    stores = Path(sys.prefix, "stores")  # each revision has its own environment
    setup = pinfer_tune.Setup(
        quant="q4_0", context=512, memory_bytes=BUDGETS[request.param], store_dir=stores
    )
    return pinfer_tune.load(MODEL, setup)


def test_decode(benchmark: BenchmarkFixture, model: pinfer_tune.Model) -> None:
    def read_a_short_prompt() -> tuple[tuple[Iterator[pinfer_tune.Token]], dict[str, object]]:
        tokens = model.generate(PROMPT[:42], max_tokens=1 + DECODED_TOKENS)
        next(tokens)
        return (tokens,), {}

    decoded = benchmark.pedantic(list, setup=read_a_short_prompt, rounds=ROUNDS, warmup_rounds=1)
    assert len(decoded) == DECODED_TOKENS


def test_prefill(benchmark: BenchmarkFixture, model: pinfer_tune.Model) -> None:
    def first_token() -> list[pinfer_tune.Token]:
        return list(model.generate(PROMPT, max_tokens=1))

    assert len(benchmark.pedantic(first_token, rounds=ROUNDS, warmup_rounds=1)) == 1
