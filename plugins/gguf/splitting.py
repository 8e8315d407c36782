"""The ways of splitting words that a GGUF names in `tokenizer.ggml.pre`, and does not describe."""

from dataclasses import replace

from pinfer_tune.model.vocabulary import GPT_2, KIMI, Splitting

_LEAD, _ENDINGS = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _SYMBOLS, _SPACES = r"\p{N}", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT_4 = Splitting((rf"{_WORDS}|{_DIGIT}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",))
_QWEN = Splitting((rf"{_WORDS}|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}",))
_TEKKEN = Splitting((rf"{_CASED_WORDS}|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}",), whole_words=True)
_GPT_4O = Splitting(
    (rf"(?:{_CASED_WORDS}){_ENDINGS}?|{_DIGIT}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)
)

_MARKED_WORDS = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN_35 = Splitting((rf"{_MARKED_WORDS}|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",))

_NEWLINE, _ASIAN = r"[\r\n]", r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = Splitting((_NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT))
# DeepSeek LLM takes the letters that have a case, except for those in these ranges.
_UNCOUNTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{16e7f}\x{1d400}-\x{1df2a}"
)
_DEEPSEEK_LLM = Splitting(
    (
        _NEWLINE,
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNCOUNTED}]]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _ASIAN,
        rf"{_DIGIT}+",
    )
)
_DEEPSEEK_V3 = Splitting(
    (
        rf"{_DIGIT}{{1,3}}",
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and Japanese kana
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    )
)

_LLAMA_3_NAMES = (
    "llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2",
)  # fmt: skip
_TEKKEN_NAMES = ("tekken", "pixtral")
_NAMES = {
    replace(_GPT_4, whole_words=True): (*_LLAMA_3_NAMES, "glm4", "glm5"),
    _GPT_4: ("dbrx", "smaug-bpe", "chatglm-bpe"),
    replace(_QWEN, composed=True): ("qwen2", "deepseek-r1-qwen"),
    _QWEN: (
        "kormo", "f2llmv2", "domyn-edge", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2",
        "bailingmoe", "bailingmoe2", "llada-moe",
    ),
    _QWEN_35: ("qwen35",),
    _TEKKEN: _TEKKEN_NAMES,
    _GPT_4O: ("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"),
    KIMI: ("kimi-k2",),
    Splitting((GPT_2,)): (
        "gpt-2", "phi-2", "mpt", "jais", "trillion", "granite-docling", "gigachat", "a.x-4.0",
        "mellum", "exaone4", "modern-bert", "roberta-bpe", "jina-es", "jina-de", "jina-v1-en",
        "jina-v2-es", "jina-v2-de", "jina-v2-code",
    ),
    Splitting((GPT_2,), composed=True): ("olmo",),
    Splitting((_DIGIT, GPT_2)): (
        "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
        "mellum2",
    ),
    _DEEPSEEK_CODER: ("deepseek-coder",),
    _DEEPSEEK_LLM: ("deepseek-llm",),
    _DEEPSEEK_V3: ("deepseek-v3", "hunyuan-dense", "joyai-llm"),
}  # fmt: skip

SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names}
# With these, a document begins with the BOS token unless the file says otherwise.
ADDING_BOS = (*_LLAMA_3_NAMES, *_TEKKEN_NAMES)


def splitting_of(name: str, architecture: str) -> Splitting:
    """Granite 3 has Refact's vocabulary, and so its name, but does not split off digits first."""
    if name == "refact" and architecture in ("granite", "granitemoe"):
        return SPLITTINGS["gpt-2"]
    return SPLITTINGS[name]
