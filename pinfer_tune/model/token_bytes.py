"""The bytes of each token, which need not be whole characters."""

import re

import tokenizers

# A byte-level vocabulary spells each byte that has no visible Latin-1 character as a later one.
_INVISIBLE = (*range(33), *range(127, 161), 173)
BYTE_SPELLINGS = {byte: 256 + place for place, byte in enumerate(_INVISIBLE)}
_SPELT_BYTES = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}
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
            return piece.translate(_SPELT_BYTES).encode("latin-1", errors="replace")
        if single := _SINGLE_BYTE.fullmatch(piece):
            return bytes.fromhex(single[1])
        return piece.replace("\u2581", " ").encode()
