import pytest

from pinfer_tune import InputError
from pinfer_tune.deploy.texts import builtin_texts, read_texts
from pinfer_tune.system.files import MAX_TEXT_BYTES, read_text

TEXT = "Grüße, 世界 and a few more plain words\nsecond line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(("data", "cause"), [(b"caf\xe9 au lait", "byte 3"), (bytes(64), "binary")])
def test_what_is_not_text_is_refused(tmp_path, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "text")


def test_text_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_text(tmp_path / "text")


def shared_runs(texts, length=60):
    runs = (texts.evaluation[i : i + length] for i in range(len(texts.evaluation) - length))
    return [run for run in runs if run in texts.calibration]


def test_the_built_in_texts_share_nothing():
    assert shared_runs(builtin_texts(), length=30) == []


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(
            f"Line {i} says that {i * i} is a square, and {i**3} a cube." for i in range(900)
        ),
        "The same long sentence comes again, and again, and again.\n" * 200,
        "no line breaks at all " * 500,
        "x",
    ],
    ids=["varied", "repeated", "one line", "one letter"],
)
def test_calibration_and_evaluation_never_share_a_users_text(tmp_path, text):
    (tmp_path / "text").write_text(text)
    texts = read_texts(tmp_path / "text")
    assert text.startswith(texts.calibration[:50])
    assert texts.calibration
    assert len(texts.evaluation) > 1000
    assert shared_runs(texts) == []
