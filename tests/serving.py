"""Starts `pinfer-tune serve` as a user would, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families
from support import COMMAND, need, refusal, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
KEY_VARIABLE = "PINFER_TUNE_API_KEY"
_TIMEOUT_S = 300


@dataclass(frozen=True)
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]


def answer_of(connection):
    with closing(connection), connection.getresponse() as response:
        return Answer(response.status, response.headers, response.read())


class Served:
    def __init__(self, process, url, key, log):
        self.process, self.url, self._log = process, url, log
        self.port = urlsplit(url).port
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        self.client = openai.OpenAI(
            base_url=url,
            api_key=key or "unused",
            max_retries=0,
            timeout=_TIMEOUT_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # no proxy
        )

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url.removesuffix("/v1"),
            api_key=self.client.api_key,
            max_retries=0,
            timeout=_TIMEOUT_S,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_TIMEOUT_S)
        connection.connect()
        return connection

    def send(self, path, body=None, headers=None, method=None):
        """A GET, or with a body a POST. Gives the connection, without waiting for the answer."""
        connection, method = self.connect(), method or ("GET" if body is None else "POST")
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, self._headers | (headers or {}))
        return connection

    def ask(self, path, body=None, headers=None, method=None):
        return answer_of(self.send(path, body, headers, method))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if (s.name, s.labels) == (f"pinfer_tune_{name}", labels)
        )

    def wait_for_active(self, count):
        wait_until(lambda: self.metric("requests_active") == count)

    def peak_bytes(self):
        """By the kernel's count."""
        status = Path(f"/proc/{self.process.pid}/status")
        need(status.exists(), "reads Linux's /proc")
        return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1])


@contextmanager
def serving(tuned, *options, key=None):
    """On a free port of the default address."""
    command = [*COMMAND, "serve", *map(str, [tuned, "--port", 0, *options])]
    env = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    env |= {KEY_VARIABLE: key} if key else {}
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True, env=env) as child,
    ):
        try:
            line, log = child.stdout.readline(), Path(file.name)
            assert line.startswith("Serving at "), log.read_text()
            served = Served(child, line.split()[-1], key, log)
            with served.client:
                yield served
            assert "Traceback" not in served.log, served.log
        finally:
            child.kill()


def least_mib(tuned, *options):
    """The smallest budget that `serve` takes."""
    message = refusal("serve", tuned, "--port", 0, *options, "--memory", "1M")
    return int(re.search(r"too small .* the minimum is (\d+) MiB$", message)[1])
