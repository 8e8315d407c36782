"""The two kinds of body that a route can take."""

from abc import ABC, abstractmethod

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.replies import Reply
from pinfer_tune.serve.request import Options, Request
from pinfer_tune.system.json_objects import JsonObject


class Generation(Options, ABC):
    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def reply(self, model: str, tokenizer: Tokenizer) -> Reply:
        """It must not keep this body, which can be large."""


class Question(JsonObject, ABC):
    """It needs no engine."""

    @abstractmethod
    def answer(self, planner: Planner) -> Json: ...
