"""Finds the secrets in a command, and masks them wherever the command or its output is shown."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, quote_plus

MASK = "***"

# A name is key-like if its value is likely a secret. Some words show that only at the end of a
# name, since --token-count is an ordinary setting. -hft is llama.cpp's short --hf-token.
_KEY_WORD_ANYWHERE = (
    r"secret|passw(or)?d|passphrase|credential|authorization|bearer|cookie|(^|-)o?auth(-|$)"
    r"|(api|access|private|hf)-?(key|token(?!izer))"
)
_KEY_WORD_AT_END = (
    r"(keys?|token|(^|-)(pass|pwd?|pat|jwt|sig|signature|dsn|hft))(-?(id|value|\d+))?$"
)
_HARMLESS_NAME = (
    r"^no-|-(file|path|dir|env|stdin|sock)$"
    r"|(^|-)(bos|eos|eot|pad|unk|stop|min|max|new|num|n|per|first|last)-token(-id)?$"
)

_SHELL_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\$\([^()]*\)|[^\s;&|"'`\\])++"""
_VARIABLE = r"[A-Z_][A-Z0-9_]*"
_ANOTHER_FLAG = r"(?:--[a-z]|-[a-z]{1,3}(?!\S))"
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"

# The look-aheads let these matches overlap.
_SECRET_IF_KEY_LIKE = (
    rf"(?<![\w.-])(?P<name>-[\w.-]+)(?=(?:\s|\\\n)+(?!{_ANOTHER_FLAG})(?P<value>{_SHELL_WORD}))",
    rf"{_NAME}=(?!=)(?=(?P<value>{_SHELL_WORD}))",
    rf"""{_NAME}\\?["']\s*:\s*\\?["'](?=(?P<value>[^"'\\]+))""",  # in JSON
    # In an HTTP header. "ms per token: 20" is not one.
    rf"""(?i)(?!(?:key|token|pass):){_NAME}:[ \t]*+(?:(?:bearer|basic|token) )?+"""
    r"""(?=(?P<value>(?<=\s)[^\n"'\\]+|[^\s"'\\]+))""",
)
_ALWAYS_SECRET = (
    rf"""(?<![^\s;&|("'`])(?P<name>{_VARIABLE})=(?!=)(?P<value>{_SHELL_WORD})""",
    r"://[^:/\s@]*:(?P<value>[^\s\"']+)@(?=[\w\[${])",
    r"https?://(?P<value>[^:/\s@\"']+)@",
    r"""(?<!\S)(?:-u|--user)[\s=]+["']?[^\s:]+:(?P<value>[^\s"']+)""",
    r"\bBearer (?P<value>[\w.~+/=-]{8,})",
    r"(?<![\w./-])(?P<value>(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)"
    r"[\w-]{16,}+)(?![./])",
)
# Where a shell takes a lower-case name for a variable too.
_ASSIGNMENTS = rf"(?:^|[;&|(]\s*|(?:\b(?:env|export)|\s-e)\s+)((?:\w+={_SHELL_WORD}\s+)++)"
_REFERENCE = r"\$\w+|\$\{\w+(:?\?[^}]*)?\}|\$\([^)]*\)"  # it names a value without giving it

# In a settings file: YAML, TOML, JSON, INI, or a name and a value with only a space between.
_QUOTED = r"""(?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>(?:''|[^'])*)')"""
_SETTING = r"""(?<![\w.-])(?P<name>[\w.-]+)["']?[ \t]*[:=][ \t]*"""
_SPACED_SETTING = r"^\s*(?:[A-Z]+\s+)?(?P<name>\w[\w.-]*)[ \t]+(?![\s:=])"
_ITEM_START = r"""\s*(?:-(?:\s+|$))*(?:["']?[\w.-]+["']?:(?:\s+|$))?"""
_BLOCK_START = r"\s*(?:[|>][+-]?|\"{3}|'{3})?\s*(?:#.*)?"

_FRAGMENT_CHARS = 8  # a part of a secret that is this long is masked too
_SHORTEST_CHARS = 3  # hiding every "1" would hide no secret, and spoil the message


class Secret(NamedTuple):
    """The position of a secret value in a text."""

    start: int
    end: int
    name: str  # of its flag or variable; empty if it has none


def without_passwords(text: str) -> str:
    """Masks the password in a message that quotes a database's URL."""
    literal = r"""(?!'?"\$\{\w+:\?\}")"""  # a launch command's reference must stay usable
    text = re.sub(rf"(:/+[^:/\s]*:){literal}.*@", r"\1***@", text)
    return re.sub(rf"(?i)(password=){literal}[^&\s]+", r"\1***", text)


def is_key_like(name: str) -> bool:
    """Whether a flag or a variable, such as --api-key or HF_TOKEN, seems to take a secret."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "-", name).strip("-").lower()
    has_key_word = re.search(f"{_KEY_WORD_ANYWHERE}|{_KEY_WORD_AT_END}", words)
    return bool(has_key_word) and not re.search(_HARMLESS_NAME, words)


def _candidates(line: str) -> Iterator[Secret]:
    for pattern in (*_SECRET_IF_KEY_LIKE, *_ALWAYS_SECRET):
        for match in re.finditer(pattern, line):
            name = match.groupdict().get("name", "")
            if pattern in _ALWAYS_SECRET or is_key_like(name):
                yield Secret(*match.span("value"), name)
    assignment = re.compile(rf"(\w+)=({_SHELL_WORD})")
    for several in re.finditer(_ASSIGNMENTS, line):
        for match in assignment.finditer(line, *several.span(1)):
            yield Secret(*match.span(2), match[1])


def find_in_line(line: str) -> list[Secret]:
    """The literal values of variables and of key-like flags in a line for a shell, in order."""
    found: list[Secret] = []
    for start, end, name in sorted(_candidates(line), key=lambda one: (one.start, -one.end)):
        quoted = bool(re.fullmatch(r"""'[^']*'|"[^"]*\"""", line[start:end]))
        secret = Secret(start + quoted, end - quoted, name)
        if not re.sub(_REFERENCE, "", line[secret.start : secret.end]):
            continue
        if found and secret.start < found[-1].end:
            found[-1] = found[-1]._replace(end=max(secret.end, found[-1].end))
        else:
            found.append(secret)
    return found


def with_leaders(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pairs each argument with the flag or program that it belongs to, usually the one before."""
    leader = ""
    for argument in command:
        yield argument, leader
        more_variables = re.fullmatch(r"(.*/)?env", leader) and re.match(r"-|\w+=", argument)
        takes_several = leader.startswith("--") and leader.endswith("s") and is_key_like(leader)
        more_keys = takes_several and not argument.startswith("-")
        if not (more_variables or more_keys):
            leader = argument


def find_in_argument(argument: str, previous: str) -> list[Secret]:
    """Like `find_in_line`, for one argument of a command that runs without a shell."""
    name, _, value = argument.partition("=")
    after_flag = re.fullmatch(r"-[\w.-]+", previous) and is_key_like(previous)
    if after_flag and argument and not re.match(_ANOTHER_FLAG, argument):
        return [Secret(0, len(argument), previous)]
    if previous in ("-u", "--user") and ":" in argument:
        return [Secret(argument.index(":") + 1, len(argument), "")]
    if previous in ("-H", "--header") and (header := re.match(r"([\w.-]+):\s*(?=\S)", argument)):
        found = find_in_line(argument)
        if not found and is_key_like(header[1]) and not re.search(_REFERENCE, argument):
            return [Secret(header.end(), len(argument), header[1])]
        return found
    is_script = re.fullmatch(r"-[a-z]*c", previous)  # as in sh -c 'A=1 program'
    if value and not is_script and re.fullmatch(r"[\w.-]+", name):
        is_variable = re.fullmatch(_VARIABLE, name) or re.fullmatch(r"(.*/|--)?env|-e", previous)
        if is_variable or is_key_like(name):
            return [Secret(len(name) + 1, len(argument), name)]
    return find_in_line(argument)


def _values_from(line: str, start: int, name: str) -> Iterator[Secret]:
    """The value that starts here, or each of a list's, without its quotes or a comment."""
    if line.startswith(("[", "{"), start):
        pattern = rf"{_QUOTED}|(?P<bare>[^\s,\[\]{{}}#]+)|(?P<end>\]|#)"
    else:
        tripled = r"""(?:""(?=")|''(?='))?"""
        pattern = rf"{tripled}{_QUOTED}|(?P<bare>[^\s#].*?)(?=\s+#|\s*$)|(?P<end>#)"
    for match in re.compile(pattern).finditer(line, start):
        if not (part := match.lastgroup) or part == "end":
            return
        scheme = re.match(r"(?i)(?:(?:bearer|basic|token) +)?", match[part])
        assert scheme
        yield Secret(match.start(part) + scheme.end(), match.end(part), name)
        if not line.startswith(("[", "{"), start):
            return


def _in_settings(lines: Sequence[str]) -> Iterator[list[Secret]]:
    """The values of key-like settings in each line. A value may go on in the lines below."""
    parent, indent, closer = "", 0, ""  # the setting whose value goes on, and what will end it
    for line in lines:
        depth, found = len(line) - len(line.lstrip()), list[Secret]()
        is_below = depth > indent or (depth == indent and line.lstrip().startswith("- "))
        if parent and closer:
            is_list = closer == "]"
            closed = closer in (re.sub(_QUOTED, "", line) if is_list else line)
            listed = _values_from(f"[{line if is_list else line.partition(closer)[0]}", 0, parent)
            found += (Secret(start - 1, end - 1, parent) for start, end, _ in listed)
            parent = "" if closed else parent
        elif parent and (is_below or re.fullmatch(r"\s*(#.*)?", line)):
            item = re.match(_ITEM_START, line)
            assert item
            found += _values_from(line, item.end(), parent)
        else:
            parent = ""
            for match in (*re.finditer(_SETTING, line), *re.finditer(_SPACED_SETTING, line)):
                if not is_key_like(name := match["name"]):
                    continue
                rest = line[match.end() :]
                if re.fullmatch(_BLOCK_START, rest):
                    parent, indent = name, match.start()
                    closer = rest[:3] if rest.startswith(('"', "'")) else ""
                    continue
                found += _values_from(line, match.end(), name)
                if rest.startswith("[") and "]" not in re.sub(_QUOTED, "", rest):
                    parent, closer = name, "]"
        yield found


def find_in_file(text: str) -> list[Secret]:
    """Like `find_in_line`, for a settings file or a script. No secret spans two lines."""
    lines, offset, secrets = text.split("\n"), 0, list[Secret]()
    for line, settings in zip(lines, _in_settings(lines), strict=True):
        rest = line  # with line breaks in place of the secrets so far
        for start, end, name in (*settings, *find_in_argument(line, "")):
            for part in re.compile(r"[^\n]+").finditer(rest, start, end):
                is_whole = Secret(*part.span(), name) in settings
                if re.search(r"." if is_whole else r"\w", re.sub(_REFERENCE, "", part[0])):
                    secrets.append(Secret(offset + part.start(), offset + part.end(), name))
            rest = rest[:start] + "\n" * (end - start) + rest[end:]
        offset += len(line) + 1
    return sorted(secrets)


def masked_command(line: str) -> str:
    """A line for a shell, with *** for the literal values of variables and of key-like flags."""
    for start, end, _ in reversed(find_in_line(line)):
        line = line[:start] + MASK + line[end:]
    return line


def masked_model(model: str) -> str:
    """A runtime's MODEL may be a URL with a password or a token in it. A path stays as it is."""
    return masked_command(model) if "://" in model else model


def secrets_of(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """The values that must be hidden in the output of a command that was run with these."""
    values = [
        argument[start:end]
        for argument, previous in with_leaders(command)
        for start, end, _ in find_in_argument(argument, previous)
    ]
    for name, value in environment.items():
        if is_key_like(name) and name != "PWD":
            values.append(value)
        else:
            values += (value[start:end] for start, end, _ in find_in_line(value))
    return values


def _spellings(value: str) -> set[str]:
    """The ways that a program may print a value: plainly, in JSON or in a URL, and line by line."""
    data = value.encode(errors="replace")
    escaped = (json.dumps(value)[1:-1], quote(data, safe=""), quote_plus(data))
    return {value, *escaped, *map(str.strip, value.splitlines())}


def masked_output(text: str, values: Iterable[str], fragment_chars: int = _FRAGMENT_CHARS) -> str:
    """What a program printed, with *** for these values and for any sizeable part of one."""
    hidden = [False] * len(text)
    for spelling in {spelling for value in values for spelling in _spellings(value)}:
        size = min(len(spelling), fragment_chars)
        if size < _SHORTEST_CHARS:
            continue
        fragments = {spelling[start : start + size] for start in range(len(spelling) - size + 1)}
        for start in range(len(text) - size + 1):
            if text[start : start + size] in fragments:
                hidden[start : start + size] = [True] * size
    return "".join(
        character if not hidden[at] else "" if at and hidden[at - 1] else MASK
        for at, character in enumerate(text)
    )
