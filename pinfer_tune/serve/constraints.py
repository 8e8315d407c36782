"""Keeps an answer to a grammar, with llguidance. Its memory is borrowed when it is first needed."""

from array import array
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import lib
from pinfer_tune.system.units import KIB, MIB, format_size

_LIBRARY_BYTES, _BYTES_PER_TOKEN = 8 * MIB, 200  # the second is the peak, while its trie is built
_COMPILING_BYTES = 16 * MIB  # for a moment; the library refuses a schema that grows larger
_LEAST_MATCHER_BYTES, _MOST_MATCHER_BYTES = 8 * MIB, 64 * MIB
_MATCHERS_PART = 4  # all the running ones take one such part of the room
# The library's limits, for each matcher, are its memory over these.
_BYTES_PER_STATE, _BYTES_PER_SYMBOL, _BYTES_PER_FUEL = 1536, KIB, 16
_CONTROL = b"\xff"  # begins a token that no text matches
_MAX_CAUSE_CHARACTERS = 300


class Constraint:
    def __init__(self, new_matcher: Callable[[], Any]) -> None:
        self._new_matcher, self._matcher, self._tokens = new_matcher, new_matcher(), array("i")
        self._check("the schema cannot be used")

    def _check(self, complaint: str = "the schema is too complex for the server's memory") -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0][:_MAX_CAUSE_CHARACTERS]
            raise InputError(f"{complaint}: {cause}")

    def restrict(self, logits: Floats) -> None:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # It keeps the states of all the tokens that it has weighed. A new one needs far fewer.
            del self._matcher
            self._matcher = self._new_matcher()
            self._matcher.consume_tokens(self._tokens.tolist())
            mask = self._matcher.compute_bitmask()
        self._check()
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf

    def advance(self, token: int) -> bool:
        """Returns whether nothing more may follow."""
        self._matcher.consume_token(token)
        self._tokens.append(token)
        self._check()
        return bool(self._matcher.is_stopped())


class Constraints:
    """Only the engine's thread may use it. `room_bytes` is the most that it may borrow."""

    def __init__(self, tokenizer: Tokenizer, room_bytes: int, parallel: int) -> None:
        self._tokenizer = tokenizer
        self._shared_bytes = _LIBRARY_BYTES + _BYTES_PER_TOKEN * tokenizer.vocab
        self._left_bytes = room_bytes - self._shared_bytes - _COMPILING_BYTES
        share = self._left_bytes // (_MATCHERS_PART * parallel)
        self._matcher_bytes = min(max(share, _LEAST_MATCHER_BYTES), _MOST_MATCHER_BYTES)
        self.most = max(self._left_bytes // self._matcher_bytes, 0)  # at once

    def check_available(self) -> None:
        if not self.most:
            short = format_size(2 * (self._matcher_bytes - self._left_bytes))
            raise InputError(f"a schema or a forced tool needs up to {short} more --memory")

    def size_bytes(self, count: int) -> int:
        """With so many constraints."""
        is_loaded = count or "_vocabulary" in vars(self)
        running = count and count * self._matcher_bytes + _COMPILING_BYTES
        return self._shared_bytes + running if is_loaded else 0

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = self._tokenizer
        control = {*tokenizer.control_tokens.values(), *tokenizer.config.stop_tokens}
        spellings = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab)]
        spellings.append(b"")  # stands in for a stop token, if the model has none
        for token in range(len(spellings)):
            if token in control or not spellings[token]:
                spellings[token] = b"%s<[%d]>" % (_CONTROL, token)
        stops = [token for token in tokenizer.config.stop_tokens if token < tokenizer.vocab]
        stops = stops or [tokenizer.vocab]
        wrapper = TokenizerWrapper(_Spelt(tokenizer, spellings, stops[0]))
        vocabulary = LLTokenizer(wrapper, eos_token=stops, slices=[])  # they would triple its size
        spellings.clear()
        lib.pt_os_trim()
        return vocabulary

    def compile(self, grammar: str) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        size = self._matcher_bytes
        limits = LLParserLimits(
            max_lexer_states=size // _BYTES_PER_STATE,
            max_grammar_size=size // _BYTES_PER_SYMBOL,
            initial_lexer_fuel=size // _BYTES_PER_FUEL,
            verbose_errors=False,
        )
        return Constraint(partial(LLMatcher, self._vocabulary, grammar, log_level=0, limits=limits))


class _Spelt:
    """A tokenizer, as llguidance takes one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], stop_token: int) -> None:
        self._tokenizer, self.tokens, self.eos_token_id = tokenizer, tokens, stop_token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), special=False)
