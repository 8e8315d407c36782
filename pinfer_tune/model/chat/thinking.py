"""The markers between which a model thinks."""

from collections.abc import Container
from typing import NamedTuple


class Thinking(NamedTuple):
    opener: str
    closer: str


_KNOWN = (
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("◁think▷", "◁/think▷"),
    Thinking("<think>", "</think>"),
)


def thinking_of(template: str, tokens: Container[str]) -> Thinking | None:
    in_template = (one for one in _KNOWN if one.closer in template)
    return next(in_template, None) or next((one for one in _KNOWN if one.closer in tokens), None)
