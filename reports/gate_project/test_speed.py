import checksum
import words

LINES = [" ".join(f"w{(line * 7 + word) % 50}" for word in range(10)) for line in range(1000)]


def test_c_extension(benchmark):
    assert benchmark(checksum.checksum, bytes(1 << 20))


def test_python(benchmark):
    assert len(benchmark(words.count, LINES)) == 50
