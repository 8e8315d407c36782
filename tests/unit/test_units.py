import pytest

from pinfer_tune import InputError
from pinfer_tune.system.units import GIB, MIB, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512M", 512 * MIB),
        ("512 MiB", 512 * MIB),
        ("512\u00a0mib ", 512 * MIB),
        ("0.5GB", 500_000_000),
        ("0,5 gb", 500_000_000),
        (".5Gi", GIB // 2),
        ("4096", 4096),
        ("0", 0),
    ],
)
def test_sizes_parse_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "lots", "-1G", "1e999", "5 parsecs", "1.2.3M", "nan", "9" * 400]
)
def test_other_sizes_are_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


def test_a_comma_that_could_separate_thousands_is_not_guessed():
    with pytest.raises(InputError, match=r"write 1024 or 1\.024"):
        parse_size("1,024 MB")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("5m", 300), ("1,5 min", 90), ("1h30m", 5400)]
)
def test_durations_parse(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5m", "5 days", "1:30"])
def test_other_durations_are_refused(text):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(text)


def test_sizes_print_without_idle_zeros():
    sizes = [0, 100 * 1024, 510 * MIB, 1.25 * GIB]
    assert [format_size(size) for size in sizes] == ["0 B", "100 KiB", "510 MiB", "1.25 GiB"]
