"""/tokenize and /detokenize, in the forms of both llama-server and vLLM."""

from array import array
from typing import Annotated, ClassVar

from pydantic import Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.prompts import check_text
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.protocols.bodies import Question
from pinfer_tune.system.json_objects import FieldError


class Tokenize(Question):
    labels = frozenset({"model"})
    neutral_values: ClassVar[dict[str, list[object]]] = {"parse_special": [True]}

    content: str | None = None  # llama-server's, with the next two
    add_special: bool = False
    with_pieces: bool = False
    prompt: str | None = None  # vLLM's, with the next
    add_special_tokens: bool = True

    def answer(self, planner: Planner) -> Json:
        tokenizer, limits = planner.tokenizer, planner.limits
        text = self.prompt if self.content is None else self.content
        if text is None:
            raise FieldError("content, or else prompt, is required", "content")
        if text:
            check_text(text)
            limits.counted.check_size(text, len)
        special = self.add_special_tokens if self.content is None else self.add_special
        ids = array("i", tokenizer.encode(text, special=special))

        def with_piece(token: int) -> Json:
            spelling = tokenizer.token_bytes(token)
            try:
                return {"id": token, "piece": spelling.decode()}
            except UnicodeDecodeError:
                return {"id": token, "piece": list(spelling)}

        tokens = map(with_piece, ids) if self.with_pieces else iter(ids)
        return {"tokens": tokens, "count": len(ids), "max_model_len": limits.context}


class Detokenize(Question):
    labels = frozenset({"model"})

    tokens: Annotated[list[int], Field(fail_fast=True)]

    def answer(self, planner: Planner) -> Json:
        tokenizer, most = planner.tokenizer, planner.limits.prompt.max_bytes
        planner.check_ids(self.tokens, "tokens")
        if sum(len(tokenizer.token_bytes(token)) for token in self.tokens) > most:
            raise FieldError(f"tokens spell over {most} bytes, the limit for a prompt", "tokens")
        text = tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}
