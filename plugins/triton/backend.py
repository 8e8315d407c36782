"""The class that Triton's Python backend calls. It can be imported only inside Triton."""

import gc
import json
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from pinfer_tune.plugins.triton.answer import CancelledError, responses
from pinfer_tune.plugins.triton.loading import ready_model, stub_setup
from pinfer_tune.plugins.triton.repository import TUNED_FOLDER
from pinfer_tune.plugins.triton.request import Request

from pinfer_tune.api import Model
from pinfer_tune.plugin import InputError
from pinfer_tune.results.tuned import FILE_NAME
from pinfer_tune.system.errors import RunError


def _check_numpy() -> None:
    """A stub that predates NumPy 2 garbles every tensor, and would die at the first request."""
    values = np.arange(4, dtype=np.uint8)
    copy = triton.Tensor.from_dlpack("copy", triton.Tensor("original", values))
    if not np.array_equal(copy.as_numpy(), values):
        raise InputError(
            f"this Triton's Python backend misreads the arrays of NumPy {np.__version__}; "
            "use a later Triton, or install NumPy 1.26 in this one's Python"
        )


def _send_error(sender: Any, code: Any, message: str) -> None:
    text = message.encode(errors="backslashreplace").decode()  # it may quote half a character
    response = triton.InferenceResponse(error=triton.TritonError(text, code))
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    """Answers one request at a time. The others wait in Triton's queue, outside the budget."""

    def initialize(self, args: Mapping[str, str]) -> None:
        _check_numpy()
        parameters = json.loads(args["model_config"])["parameters"]
        self._setup = stub_setup({name: one["string_value"] for name, one in parameters.items()})
        self._tuned = Path(args["model_repository"], args["model_version"], TUNED_FOLDER, FILE_NAME)
        self._model: Model | None = ready_model(self._tuned, self._setup)

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._answer(request, sender)
            except CancelledError:
                _send_error(sender, triton.TritonError.CANCELLED, "the request was cancelled")
            except Exception as error:
                self._report(error, sender)

    def _answer(self, given: Any, sender: Any) -> None:
        inputs = {tensor.name(): tensor.as_numpy().item() for tensor in given.inputs()}
        request = Request.of(inputs, given.parameters())
        for response in responses(self._loaded(), request, sender.is_cancelled):
            tensors = [triton.Tensor(name, values) for name, values in response.tensors.items()]
            flags = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL if response.is_last else 0
            sender.send(triton.InferenceResponse(tensors), flags=flags)

    def _loaded(self) -> Model:
        if not self._model:
            gc.collect()  # the budget has no room for the failed engine too
            try:
                self._model = ready_model(self._tuned, self._setup)
            except InputError as error:  # no fault of this request's
                raise RunError(f"the model cannot be loaded again: {error}") from error
        return self._model

    def _report(self, error: Exception, sender: Any) -> None:
        if isinstance(error, InputError) and not isinstance(error, RunError):
            _send_error(sender, triton.TritonError.INVALID_ARG, str(error))
            return
        # The engine may have stopped halfway through a step. The next request loads it again.
        self._model = None
        # The cause may name the server's files, so the client does not get it.
        triton.Logger.log_error(traceback.format_exc().encode(errors="backslashreplace").decode())
        _send_error(sender, triton.TritonError.INTERNAL, "the model failed; see the server's log")
