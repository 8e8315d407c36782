"""Writes grammars in llguidance's form of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.system.errors import InputError

# White space is bounded, or a model that wants to say something else could write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"


def any_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Grammar:
    """Each method returns an expression, to be used in a rule."""

    def __init__(self, control_tokens: Mapping[str, int], most_bytes: int) -> None:
        self._control, self._left_bytes = control_tokens, most_bytes
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        self._left_bytes -= len(body) * ((options, body) not in self._names)
        if self._left_bytes < 0:
            raise InputError("the schemas are too large together; send fewer, or raise --context")
        return self._names.setdefault((options, body), f"{prefix}{len(self._names)}")

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((one for one in self._control if one in text), key=len, reverse=True)
        pattern = f"({'|'.join(map(re.escape, tokens)) or '(?!)'})"
        return [piece for piece in re.split(pattern, text) if piece]

    def text(self, text: str) -> str:
        """Exactly this, without control tokens."""
        return json.dumps(text, ensure_ascii=False)

    def marker(self, text: str) -> str:
        """Exactly this, with the control tokens that it spells."""
        return " ".join(
            f"<[{self._control[piece]}]>" if piece in self._control else self.text(piece)
            for piece in self._pieces(text)
        )

    def text_without(self, *markers: str) -> str:
        spelt = " | ".join(map(self.text, markers))
        return self.rule(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({spelt}) {_ANY_TEXT})", prefix="T")

    def text_until(self, marker: str, *forbidden: str) -> str:
        """Any text, and then the marker."""
        first, *rest = self._pieces(marker)
        if first in self._control:
            return f"{self.text_without(first, *forbidden)} {self.marker(marker)}"
        before = self.text_without(*forbidden) if forbidden else _ANY_TEXT
        lazy = self.rule(f"{before} {self.text(first)}", "[lazy]")
        return f"{lazy} {self.marker(''.join(rest))}"

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def starting_with(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules])
