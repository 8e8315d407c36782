"""How each family writes tool calls. A model's chat template says which format it has.

The architecture cannot say, since a model is often trained further with another family's template.
"""

from pinfer_tune.model.chat.formats.base import Format
from pinfer_tune.model.chat.formats.deepseek import DeepSeek, FencedDeepSeek
from pinfer_tune.model.chat.formats.gemma import Gemma
from pinfer_tune.model.chat.formats.glm import Glm, GlmOnOneLine
from pinfer_tune.model.chat.formats.granite import Granite
from pinfer_tune.model.chat.formats.harmony import Harmony
from pinfer_tune.model.chat.formats.hermes import Hermes, Untrained
from pinfer_tune.model.chat.formats.kimi import Kimi
from pinfer_tune.model.chat.formats.llama import Llama
from pinfer_tune.model.chat.formats.minimax import MiniMax
from pinfer_tune.model.chat.formats.mistral import Mistral, MistralList
from pinfer_tune.model.chat.formats.qwen import Qwen

# The first whose signs the template has is used.
FORMATS: tuple[type[Format], ...] = (
    Harmony, Gemma, MiniMax, GlmOnOneLine, Glm, Qwen, Kimi, FencedDeepSeek, DeepSeek, Mistral,
    MistralList, Granite, Hermes, Llama, Untrained,
)  # fmt: skip


def format_of(template: str) -> Format:
    return next(kind for kind in FORMATS if all(sign in template for sign in kind.signs))(template)
