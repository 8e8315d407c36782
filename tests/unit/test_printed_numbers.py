"""Numbers that a program prints in the way of some locale."""

import pytest

from pinfer_tune.measure.reading import Reading
from pinfer_tune.system.errors import RunError

SPEED = r"([0-9.]+) tok/s"


@pytest.mark.parametrize(
    ("pattern", "printed", "number"),
    [
        (SPEED, "20.10 tok/s", 20.1),
        (SPEED, "20,10 tok/s", 20.1),
        (SPEED, "0,125 tok/s", 0.125),
        (SPEED, "1,234.5 tok/s", 1234.5),
        (SPEED, "1.234,5 tok/s", 1234.5),
        (SPEED, "1,234,567 tok/s", 1234567),
        (SPEED, "12,34,567.5 tok/s", 1234567.5),
        (SPEED, "1'234.5 tok/s", 1234.5),
        (SPEED, "1\u202f234,5 tok/s", 1234.5),
        (SPEED, "1.5e+03 tok/s", 1500),
        (SPEED, "(20,10 tok/s)", 20.1),
        (r"speed: ([0-9.]+)", "speed: 20,10", 20.1),
        (r"speed: ([0-9.]+)", "speed: 1,234.5, and more", 1234.5),
        (r"speed: ([^,]+)", "speed: 20,10 tok/s", 20.1),
        (r"tokens, .*?\b([0-9.]+) tok/s", "9 tokens, at 20,10 tok/s", 20.1),
        (r"([0-9.,]+) tok/s", "20,10 tok/s", 20.1),
        (r"([0-9, ]+) tok/s", "1 234,5 tok/s", 1234.5),
        (r"([0-9.]+), and", "speed: 20,10, and more", 20.1),
        (r"(\d+)\.$", "The speed is 20,10.", 20.1),
        (r"^tg,(\d+)", "tg,34.5,128", 34.5),
        (r"(\d+) ms", "took 41.7 ms", 41.7),
        (r"(\d+) s", "took .5 s", 0.5),
        (r"([0-9.]+) dB", "gain -3.5 dB", -3.5),
    ],
)
def test_a_number_is_read_whole_whatever_part_the_pattern_captures(pattern, printed, number):
    assert Reading(pattern=pattern).read(f"7 runs\n{printed}\n", "") == number


@pytest.mark.parametrize(
    ("pattern", "printed", "number"),
    [
        (SPEED, "run 1 234.5 tok/s", 234.5),
        (SPEED, "run-20.5 tok/s", 20.5),
        (r"(\d+) tok/s", "waiting...20 tok/s", 20),
        (r"took ([0-9.]+)", "It took 41.", 41),
        (r"took ([0-9.]+)", "took 41, 42 and 43", 41),
        (r"^tg,\d+,([0-9.]+)", "tg,128,34", 34),
        (r"^tg,([^,]+)", "tg,128,34", 128),
        (r"^(\d+),", "128,34", 128),
        (r"([0-9.]+)$", "tg,128,34.5", 34.5),
        (r"^(\d+)", "12.5,34.5,6", 12.5),
    ],
)
def test_a_column_or_a_field_is_not_joined_to_its_neighbour(pattern, printed, number):
    assert Reading(pattern=pattern).read(printed, "") == number


@pytest.mark.parametrize(
    ("pattern", "printed", "words"),
    [
        (SPEED, "1,234 tok/s", "could be 1234 or 1.234"),
        (SPEED, "1 234,5 tok/s", "one number or several"),
        (r"([0-9.]+)", "20,10", "one number or several"),
        (r"([0-9.]+)$", "tg,128,34", "one number or several"),
        (r"(\d+) tok/s", "1.2.3 tok/s", "'1.2.3' where a number should be"),
        (r"(\d+)?tok/s", "5 tok/s", "'' where a number should be"),
    ],
)
def test_what_could_be_two_numbers_is_refused(pattern, printed, words):
    with pytest.raises(RunError, match=words):
        Reading(pattern=pattern).read(printed, "")


def test_a_number_that_json_holds_as_text_is_read_alike():
    assert Reading(key="speed").read('{"speed": "1.234,5"}', "") == 1234.5
