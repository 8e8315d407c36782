"""The text that a driver compiles."""

import re
from collections.abc import Mapping
from importlib.resources import files

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def source_of(file: str, defines: Mapping[str, int | str]) -> str:
    """One of the files in kernels/, after these macros, with each of its headers inlined once."""
    folder, seen = files(__package__).joinpath("kernels"), set[str]()

    def inlined(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _INCLUDE.sub(lambda line: inlined(line[1]), folder.joinpath(name).read_text("utf-8"))

    values = {name: v if isinstance(v, str) else int(v) for name, v in defines.items()}
    macros = "".join(f"#define {name} {value}\n" for name, value in sorted(values.items()))
    return macros + inlined(file)
