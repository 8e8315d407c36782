"""Counts words, in the interpreter."""

WORK_PERCENT = 100


def count(lines: list[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for index in range(len(lines) * WORK_PERCENT // 100):
        for word in lines[index % len(lines)].split():
            counts[word] = counts.get(word, 0) + 1
    return counts
