"""Keeps the password of a database URL out of any message that quotes it."""

import re


def without_passwords(text: str) -> str:
    text = re.sub(r"(:/+[^:/\s]*:).*@", r"\1***@", text)
    return re.sub(r"(?i)(password=)[^&\s]+", r"\1***", text)
