"""Measures the server through its HTTP API, and writes serving.json and serving.md.

Each result is saved as it comes, under the model's name. docs/benchmarks.md has the commands and
the method. Leave the machine idle while it runs.
"""

import argparse
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import date
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from compare import Run, race
from saved import add_result
from tables import column, judged, mean, shown, table
from watching import COMMAND

from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import geometric_mean, paired_ratio
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.files import read_text
from pinfer_tune.system.process import peak_bytes_of, storage_read_bytes
from pinfer_tune.system.units import MIB, format_size, parse_size

CLIENTS, SHORT_CONTEXT, PROMPT_TOKENS = 4, 2048, 32
LONG_CONTEXT, CONVERSATION_TOKENS, FOLLOW_UPS = 4096, 2500, 3
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    process: int

    def post(self, path: str, **body: object) -> Any:
        headers = {"content-type": "application/json"}
        return _OPENER.open(
            urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        )

    def ask(self, path: str, **body: object) -> Run:
        with self.post(path, **body) as answer:
            return dict(json.load(answer))

    def read_bytes(self) -> int:
        if (size := storage_read_bytes(self.process)) is None:
            raise RunError("the kernel does not count a process's reads")
        return size


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid)
            while process.poll() is None:
                with suppress(OSError):
                    _OPENER.open(f"{server.url}/health").close()
                    break
                time.sleep(0.2)
            else:
                raise RunError(f"{arguments} failed")
            yield server
        finally:
            process.terminate()


def ours(options: argparse.Namespace, context: int, *, in_budget: bool) -> Any:
    memory = ["--memory", options.memory] * in_budget
    return started(*COMMAND, "serve", options.gguf, "--context", context, *memory)


def _decode(server: Server, prompts: Iterator[list[int]], clients: int, tokens: int) -> Run:
    """Each prompt is read beforehand, so that only decoding is timed."""
    own = [next(prompts) for _ in range(clients)]

    def complete(limit: int, prompt: list[int]) -> int:
        sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1}
        asked = {"prompt": prompt, "max_tokens": limit, "ignore_eos": True, **sampling}
        return int(server.ask("/v1/completions", **asked)["usage"]["completion_tokens"])

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(partial(complete, 1), own))
        before, began = server.read_bytes(), time.perf_counter()
        made = sum(pool.map(partial(complete, tokens), own))
        elapsed_s = time.perf_counter() - began
    return {"tokens_per_s": made / elapsed_s, "read_bytes": (server.read_bytes() - before) / made}


def together(options: argparse.Namespace, text: str) -> Run:
    with ExitStack() as stack:
        servers = {"streamed": stack.enter_context(ours(options, SHORT_CONTEXT, in_budget=True))}
        if options.llama_server:
            servers["in memory"] = stack.enter_context(
                ours(options, SHORT_CONTEXT, in_budget=False)
            )
            flags = ["-c", SHORT_CONTEXT, "-np", CLIENTS, "-t", this_device().cores, "-lv", 1]
            servers["peer"] = stack.enter_context(
                started(options.llama_server, "-m", options.gguf, *flags)
            )
        ids = servers["streamed"].ask("/tokenize", content=text[:20_000])["tokens"]
        sides = {
            f"{name}, {clients}": partial(
                _decode,
                server,
                (ids[at : at + PROMPT_TOKENS] for at in count(clients * 500, PROMPT_TOKENS)),
                clients,
                options.tokens,
            )
            for name, server in servers.items()
            for clients in (1, CLIENTS)
        }
        runs = race(options.rounds, **sides)
        return {"runs": runs, "peak_bytes": peak_bytes_of(servers["streamed"].process)}


def _turn(server: Server, messages: list[Run], content: str) -> Run:
    """Adds a question and its answer, and times the first token by the client's clock."""
    messages.append({"role": "user", "content": content})
    asked = {"max_tokens": 24, "stream": True, "stream_options": {"include_usage": True}}
    said, times, began = "", [], time.perf_counter()
    with server.post("/v1/chat/completions", messages=messages, temperature=0, **asked) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - began)
                chunk = json.loads(line.removeprefix(b"data: "))
                said += "".join(one["delta"].get("content", "") for one in chunk["choices"])
    messages.append({"role": "assistant", "content": said})
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {"first_s": times[0], "prompt_tokens": usage["prompt_tokens"], "cached_tokens": cached}


def _take_turns(server: Server, documents: Iterator[str]) -> Run:
    talks: list[list[Run]] = [[], []]
    cold, later = list[Run](), list[Run]()
    for turn in range(1 + FOLLOW_UPS):
        for talk in talks:
            question = f"Tell me fact number {turn + 1} of that text."
            found = _turn(server, talk, question if turn else f"{next(documents)}\n\n{question}")
            (later if turn else cold).append(found)
            _turn(server, [], f"Make a title for this: {talk[-1]['content']}")
    slowest = max(later, key=lambda one: one["first_s"])
    return {
        "cold_s": mean(cold, "first_s"),
        "mean_s": mean(later, "first_s"),
        "slowest_s": slowest["first_s"],
        "prompt_tokens": mean(cold, "prompt_tokens"),
        "new_tokens": mean(later, "prompt_tokens") - mean(later, "cached_tokens"),
    }


def turns(options: argparse.Namespace, text: str) -> Run:
    def documents(server: Server) -> Iterator[str]:
        for start in count(0, 8000):
            ids = server.ask("/tokenize", content=text[start : start + 16_000])["tokens"]
            yield server.ask("/detokenize", tokens=ids[:CONVERSATION_TOKENS])["content"]

    with (
        ours(options, LONG_CONTEXT, in_budget=False) as roomy,
        ours(options, LONG_CONTEXT, in_budget=True) as tight,
    ):
        sides = {"in memory": roomy, "from disk": tight}
        runs = race(
            options.rounds, **{n: partial(_take_turns, s, documents(s)) for n, s in sides.items()}
        )
        return {"runs": runs, "peak_bytes": peak_bytes_of(tight.process)}


def _together_tables(cases: list[Run]) -> Iterator[str]:
    yield f"## {CLIENTS} clients together"
    yield f"The context is {SHORT_CONTEXT}, and each prompt has {PROMPT_TOKENS} tokens."
    rows, verdicts = [], []
    for one in cases:
        budget = format_size(one["memory_bytes"])
        names = {"streamed": f"Ours, in {budget}", "in memory": "Ours, in memory"}
        for side, said in (names | {"peer": "llama-server, in memory"}).items():
            if f"{side}, 1" not in one["runs"]:
                continue
            pair = [one["runs"][f"{side}, {clients}"] for clients in (1, CLIENTS)]
            gain = paired_ratio(column(pair[1]), column(pair[0]))
            speeds = (f"{geometric_mean(column(runs)):.1f}" for runs in pair)
            read = " and ".join(f"{mean(runs, 'read_bytes') / MIB:.0f}" for runs in pair)
            rows.append((one["name"], said, *speeds, shown(gain), read, str(len(pair[0]))))
            if side == "streamed":
                case = f"{one['name']} in {budget} (peak {one['peak_bytes'] / MIB:,.0f} MiB)"
                verdicts.append(judged(case, gain, 1.8, "x"))
    speeds = ("One client", "All together", "Gain")
    yield table(iter(rows), "Model", "Server", *speeds, "MiB read a token", "Rounds")
    yield table(iter(verdicts), "Case", "Target", "Result", "Verdict")


def _turns_tables(cases: list[Run]) -> Iterator[str]:
    yield "## Two conversations that take turns"
    for one in cases:
        yield (
            f"{one['name']}, with a context of {LONG_CONTEXT}. For *from disk* it streams in "
            f"{format_size(one['memory_bytes'])}, and peaks at {one['peak_bytes'] / MIB:.0f} MiB. "
            "Times are seconds to the first token."
        )
        rows = (
            (
                side,
                *(f"{mean(runs, key):.0f}" for key in ("prompt_tokens", "new_tokens")),
                *(f"{mean(runs, key):.2f}" for key in ("cold_s", "mean_s", "slowest_s")),
                *judged(
                    "",
                    paired_ratio(column(runs, "slowest_s"), column(runs, "cold_s")),
                    0.1,
                    "%",
                    at_most=True,
                )[1:],
            )
            for side, runs in one["runs"].items()
        )
        times = ("Cold", "Follow-up", "Its slowest", "Target", "Slowest over cold", "Verdict")
        yield table(rows, "Kept", "First prompt", "Tokens read later", *times)


CASES = {"together": (together, _together_tables), "turns": (turns, _turns_tables)}


def render(results: Run) -> str:
    last = max(
        (one for cases in results.values() for one in cases.values()), key=lambda one: one["date"]
    )
    device = last["device"]
    parts = [
        "# Serving",
        f"Written by `serving.py` on {last['date']}, on a virtual machine ({device['cpu']}, "
        f"{device['cores']} cores, {device['isa']}) whose host probably caches the disk. Each "
        "model is a Q4_0 GGUF, read in place and not tuned. Speeds are in tokens/s, and ratios "
        "have 95% intervals. See [the method](../docs/benchmarks.md#serving).",
    ]
    for case, (_, tables) in CASES.items():
        parts += tables([*results[case].values()]) if case in results else ()
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="what the tables call the model; say if it is synthetic")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--text", type=Path, required=True, help="real text")
    parser.add_argument("--memory", type=parse_size, required=True)
    parser.add_argument("--llama-server", type=Path, help="to compare with, in memory")
    parser.add_argument("--tokens", type=int, default=96, help="of each answer that is timed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    facts = {"date": date.today().isoformat(), "device": asdict(this_device())}
    facts |= {"name": options.name, "memory_bytes": options.memory}
    found = facts | CASES[options.case][0](options, read_text(options.text))
    add_result(options.out / "serving.json", options.case, options.name, found, render)


if __name__ == "__main__":
    main()
