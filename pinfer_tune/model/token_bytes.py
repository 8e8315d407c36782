"""The bytes of each token, which need not be whole characters."""

import re

import tokenizers

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary writes a visible byte as itself, and the others as U+0100 and onwards.
_HIDDEN = {0x100 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_SINGLE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer, decoder = tokenizer, tokenizer.decoder
        self._added = frozenset(tokenizer.get_added_tokens_decoder())
        self._is_byte_level = bool(decoder) and decoder.decode(["a", "\u0120b"]) == "a b"

    def __call__(self, token: int) -> bytes:
        """Empty for an id that the tokenizer does not have."""
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            if token in self._added:
                return piece.encode()
            return piece.translate(_HIDDEN).encode("latin-1", errors="replace")
        if single := _SINGLE_BYTE.fullmatch(piece):
            return bytes.fromhex(single[1])
        return piece.replace("\u2581", " ").encode()
