"""From a request to the output tensors of its responses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.triton.request import Request

from pinfer_tune.api import Model
from pinfer_tune.serve.stops import StopScanner

_FINISH_REASONS = {"stop": "stop", "length": "length", "context": "length"}
_UNFINISHED = "None"  # as the vLLM backend spells it


class CancelledError(Exception):
    """The client no longer wants the answer."""


@dataclass(frozen=True)
class Response:
    tensors: dict[str, NDArray[Any]]
    is_last: bool


def responses(
    model: Model, request: Request, is_cancelled: Callable[[], bool]
) -> Iterator[Response]:
    """One for each piece of text if the request streams, and otherwise one in all."""
    if is_cancelled():  # while it waited
        raise CancelledError
    prompt, parameters = request.prompt, request.parameters
    counts_input = "num_input_tokens" in request.outputs
    input_tokens = len(model.tokenize(prompt, chat=parameters.chat)) if counts_input else 0
    stops = StopScanner(parameters.stop)
    unsent_text, unsent_tokens = prompt if request.repeats_prompt else "", 0
    for token in model.generate(prompt, **parameters.model_dump(exclude={"stop"})):
        if is_cancelled():
            raise CancelledError
        unsent_text += stops.feed(token.text)
        unsent_tokens += 1
        reason = "stop" if stops.found else token.finish_reason
        if reason:
            unsent_text += stops.flush()
        elif not (request.stream and unsent_text):
            continue
        finish = _FINISH_REASONS[reason] if reason else _UNFINISHED
        tensors: dict[str, NDArray[Any]] = {
            "text_output": np.array([unsent_text.encode()], object),
            "finish_reason": np.array([finish.encode()], object),
            "num_input_tokens": np.array([input_tokens], np.uint32),
            "num_output_tokens": np.array([unsent_tokens], np.uint32),
        }
        yield Response({name: tensors[name] for name in request.outputs}, is_last=bool(reason))
        if reason:
            return
        unsent_text, unsent_tokens = "", 0
