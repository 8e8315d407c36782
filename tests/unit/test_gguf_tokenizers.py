"""A GGUF's tokenizer keys. The expected values follow llama.cpp's src/llama-vocab.cpp."""

import gguf
import pytest
from gguf_files import convert, with_keys
from pinfer_tune.plugins.gguf.text import read_text_parts
from support import make_checkpoint
from tokenizer_files import LINES, PIECES, read, trained_sentence_piece
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from pinfer_tune.model.chat.conversation import Conversation
from pinfer_tune.model.chat.template import ChatTemplate
from pinfer_tune.model.prompts import PromptLimits
from pinfer_tune.system.errors import InputError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
BYTES = sorted(ByteLevel.alphabet())
MERGES = ["1 2", "12 3", "123 4", "Ġ 1", "o W", "' s"]
WORDS = [*BYTES, *(merge.replace(" ", "") for merge in MERGES), "Ġunmerged", "<b>", "<e>"]
BOS, EOS, MORE = range(len(WORDS) - 2, len(WORDS) + 1)


@pytest.fixture
def read_keys(tmp_path):
    """Reads a file whose tokenizer has just these keys under tokenizer.ggml, and the `others`."""

    def read_file(keys, others=None):
        def replace_tokenizer(writer):
            header = writer.kv_data[0]
            given = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
            for key in [key for key in header if key.startswith("tokenizer.") or key in given]:
                del header[key]
            for key, value in given.items():
                if value is not None:
                    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

        model = make_checkpoint(tmp_path, vocab_size=len(keys["tokens"]), num_hidden_layers=1)
        return read(convert(model, edit=replace_tokenizer))

    return read_file


def byte_level(*more, kind=CONTROL, **keys):
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*WORDS, *more],
        "token_type": [NORMAL] * BOS + [CONTROL] * 2 + [kind] * len(more),
        "merges": MERGES,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    } | keys


def sentence_piece(*more, kind=CONTROL, **keys):
    theirs = trained_sentence_piece()
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (PIECES - 259)
    return {
        "model": "llama",
        "tokens": [*map(theirs.id_to_piece, range(PIECES)), *more],
        "scores": [*map(theirs.get_score, range(PIECES)), *[0.0] * len(more)],
        "token_type": kinds + [kind] * len(more),
    } | keys


@pytest.mark.parametrize("scores", [[-1000.0] * PIECES, [0.0] * PIECES, None], ids=["-", "0", "no"])
def test_without_real_scores_tokens_are_ranked_by_id(read_keys, scores):
    ours, theirs = read_keys(sentence_piece(scores=scores))[0], trained_sentence_piece()
    assert [ours.encode(line).ids for line in LINES] == theirs.encode(LINES, add_bos=True)


def test_without_real_scores_llamas_runs_of_spaces_are_joined_last(read_keys):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁a", "▁" * 16, "▁", "a"]
    keys = {"model": "llama", "tokens": tokens, "scores": [-1000.0] * len(tokens)}
    assert read_keys(keys)[0].encode("a   a").tokens == ["<s>", "▁a", "▁▁", "▁a"]


# How each family cuts "1234 1oW unmerged", and whether it begins with BOS.
UNMERGED = " ".join("Ġunmerged")
FAMILIES = {
    "falcon3 falcon-h1 midm-2.0 lfm2": "<b> 123 4 Ġ 1 oW Ġunmerged",
    "glm4 glm5": "123 4 Ġ 1 oW Ġunmerged",
    "dbrx smaug-bpe chatglm-bpe": f"123 4 Ġ 1 oW {UNMERGED}",
    "megrez kormo stablelm2 hunyuan solar-open grok-2 qwen35": f"1 2 3 4 Ġ 1 oW {UNMERGED}",
    "pixtral": "<b> 1 2 3 4 Ġ 1 o W Ġunmerged",
    "phi-2 mpt jais trillion granite-docling gigachat mellum": f"1234 Ġ1 oW {UNMERGED}",
    "refact command-r codeshell exaone minerva-7b deepseek-coder": f"1 2 3 4 Ġ 1 oW {UNMERGED}",
    "deepseek-llm": f"1234 Ġ 1 oW {UNMERGED}",
}


@pytest.mark.parametrize("names", FAMILIES)
def test_each_name_of_a_pre_tokenizer_runs(read_keys, names):
    for name in names.split():
        ours = read_keys(byte_level(pre=name))[0]
        assert ours.encode("1234 1oW unmerged").tokens == FAMILIES[names].split(), name


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED])
def test_a_turn_ends_at_each_token_that_llama_cpp_knows_by_name(read_keys, kind):
    ends = ["<|end|>", "<end_of_turn>", "</s>", "<EOT>", "<|im_end|>", "<fim_pad>", "<|file_sep|>"]
    ours, text = read_keys(byte_level(*ends, "<other>", kind=kind))
    assert text.stop_tokens == (EOS, *range(MORE, MORE + len(ends)))
    assert (ours.encode("<|end|>").ids, ours.decode([MORE])) == ([MORE], "")


@pytest.mark.parametrize("role", ["eom", "fim_pad", "fim_rep", "fim_sep"])
def test_a_turn_ends_at_each_token_that_a_key_names(read_keys, role):
    keys = byte_level("<other>", **{f"{role}_token_id": MORE})
    assert read_keys(keys)[1].stop_tokens == (EOS, MORE)


def test_a_turn_of_several_messages_goes_on_past_the_end_of_one(read_keys):
    ours, text = read_keys(byte_level("<|end|>", "<|channel|>", "<|return|>", "<|call|>"))
    assert text.stop_tokens == (EOS, MORE + 2, MORE + 3)
    assert ours.decode([MORE, MORE + 1]) == "<|end|><|channel|>"


def test_sentence_piece_has_its_usual_ids_where_the_file_gives_none(read_keys):
    ours, text = read_keys(sentence_piece(eos_token_id=10**6, add_eos_token=True))
    assert (ours.encode("").ids, text.stop_tokens) == ([1, 2], (2,))
    assert text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_phi_3s_markers_swallow_the_spaces_after_them(read_keys):
    keys = sentence_piece("<|user|>", add_bos_token=False)
    ours = read_keys(keys, {"general.name": "Phi-3 mini as a Llama"})[0]
    assert ours.encode("<|user|>\n the").ids == [PIECES, ours.token_to_id("▁the")]


def test_text_is_composed_where_the_file_says_so(read_keys):
    ours = read_keys(byte_level(**{"normalizer.nfc": True}))[0]
    assert ours.encode("e\N{COMBINING ACUTE ACCENT}").tokens == ["Ã", "©"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("suppress_tokens", [5]),
        ("normalizer.lowercase", True),
        ("metaspace.prepend_scheme", "first"),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused_by_name(read_keys, key, value):
    with pytest.raises(InputError, match=f"tokenizer.ggml.{key} is not supported"):
        read_keys(byte_level(**{key: value}))


SAY = "  {% if true %}{{ messages[0].content }}{% endif %}"


@pytest.mark.parametrize(
    ("adds_bos", "key", "template", "expected"),
    [
        (False, "chat_template", SAY, "Hi"),
        (True, "chat_template", SAY, "<b>Hi"),
        (True, "chat_template", "{{ bos_token + messages[0].content }}", "<b>Hi"),
        (False, "chat_template.tool_use", SAY, "Hi"),
        (
            False,
            "chat_template",
            "chatml",
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_chat_begins_as_it_does_in_llama_cpp(read_keys, adds_bos, key, template, expected):
    text = read_keys(byte_level(add_bos_token=adds_bos), {f"tokenizer.{key}": template})[1]
    limits = PromptLimits.generous(64, 0)
    messages = Conversation([{"role": "user", "content": "Hi"}])
    assert ChatTemplate(text, limits.memory_bytes).render(messages, limits) == expected


@pytest.mark.parametrize(
    ("architecture", "tokens"),
    [("granite", "Ġ1 Ġ 2"), ("granitemoe", "Ġ1 Ġ 2"), ("llama", "Ġ 1 Ġ 2")],
)
def test_granite_splits_words_as_its_checkpoint_does(tmp_path, architecture, tokens):
    keys = {f"tokenizer.ggml.{key}": value for key, value in byte_level(pre="refact").items()}
    model = make_checkpoint(tmp_path, vocab_size=len(WORDS), num_hidden_layers=1)
    ours = read(convert(model, edit=with_keys(keys), architecture=architecture))[0]
    assert ours.encode(" 1 2").tokens == tokens.split()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("gpt-4o minimax-m2", "It's| Mac|Book|Pro| |123|4|.\n/|x| a世界|,ok"),
        ("kimi-k2", "It's| Mac|Book|Pro| |123|4|.\n|/x| a|世界|,ok"),
        ("deepseek-v3", "It|'s| MacBookPro| |123|4|.\n|/x| a|世界|,ok"),
    ],
)
def test_each_family_cuts_words_in_its_own_places(read_keys, names, words):
    text = words.replace("|", "")
    for name in names.split():
        cut = read_keys(byte_level(pre=name))[0].pre_tokenizer.pre_tokenize_str(text)
        assert "|".join(text[start:end] for _, (start, end) in cut) == words


def test_kimis_tokens_are_joined_by_their_ids_where_it_lists_no_merges(read_keys):
    ours = read_keys(byte_level(pre="kimi-k2", merges=None))[0]
    assert ours.encode("124").tokens == ["12", "4"]


def test_ollamas_gpt_oss_is_split_as_the_original_is():
    keys = byte_level(pre="default", eos_token_ids=[BOS, 10**6])
    header = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    _, path, text = read_text_parts(header | {"general.architecture": "gpt-oss"})
    assert Tokenizer.from_file(str(path)).encode("1234oW").tokens == ["123", "4", "o", "W"]
    assert text.stop_tokens == (BOS, EOS)


def test_glm_stops_where_it_opens_another_turn(read_keys):
    markers = ["<|user|>", "<|observation|>", "<|assistant|>"]
    assert read_keys(byte_level(*markers, "[gMASK]"))[1].stop_tokens == (EOS, MORE, MORE + 1)
    assert read_keys(byte_level(*markers))[1].stop_tokens == (EOS,)


def gemma_4(**keys):
    controls = ["<eos>", "<bos>", "<turn|>", "<|tool_response>"]
    words = ["</s>", "a", "b", "▁", "\n", "ab", "▁a", "\n\n"]
    return {
        "model": "gemma4",
        "tokens": [*controls, "<0xC3>", "<0xA9>", *words],
        "token_type": [CONTROL] * 4 + [BYTE] * 2 + [NORMAL] * len(words),
        "merges": ["▁ a", "a b", "\n \n"],  # not in the order of their ids
        "bos_token_id": 1,
        "eos_token_id": 0,
        "add_bos_token": False,
    } | keys


@pytest.mark.parametrize("names", [{}, {"model": "llama", "pre": "gemma4"}], ids=["own", "Ollama"])
def test_gemma_4_joins_characters_by_its_merges_and_always_begins_with_bos(read_keys, names):
    ours, text = read_keys(gemma_4(**names))
    found = ours.encode("ab ab\n\né<turn|>a")
    assert " ".join(found.tokens) == "<bos> ab ▁a b \n\n <0xC3> <0xA9> <turn|> a"
    assert ours.decode(found.ids[2:]) == " ab\n\néa"
    assert text.stop_tokens == (0, 2, 3)


def test_gemma_4_without_merges_is_refused(read_keys):
    with pytest.raises(InputError, match=r"lacks tokenizer\.ggml\.merges"):
        read_keys(gemma_4(merges=None))
