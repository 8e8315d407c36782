"""A small OpenAI-compatible server, whose tokens are words: mock_server.py ADDRESS FOLDER MODE.

It keeps a record of its processes and its requests in FOLDER. MODE says how it misbehaves.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer, ThreadingUnixStreamServer

ADDRESS, FOLDER, MODE = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
PROMPT_S, TOKEN_S = float(os.environ.get("PROMPT_S", "0")), float(os.environ.get("TOKEN_S", "0"))
TEMPLATE_TOKENS, EARLY_END = 7, 6
GARBAGE = {
    "no_http": b"\x00\xff what?\r\n\r\n",
    "html": b"HTTP/1.0 200 OK\r\n\r\n<html>welcome</html>",
    "no_json": b"HTTP/1.0 200 OK\r\n\r\ndata: {oops\n\n",
    "other_json": b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices": [3]}\n\n',
    "error_event": b'HTTP/1.0 200 OK\r\n\r\ndata: {"error": "no slot"}\n\n',
    "redirect": b"HTTP/1.0 307 Elsewhere\r\nLocation: /other\r\n\r\n",
}
recording = threading.Lock()


def record(name, what):
    with recording, (FOLDER / name).open("a") as file:
        file.write(json.dumps(what) + "\n")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def start(self, status):
        self.send_response(status)
        self.end_headers()

    def event(self, **fields):
        self.wfile.write(f"data: {json.dumps(fields)}\n\n".encode())

    def do_GET(self):
        self.start(404 if self.path != "/health" else 503 if MODE == "never_ready" else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_chat = self.path.endswith("/chat/completions")
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        counted = len(prompt.split()) + TEMPLATE_TOKENS
        key = self.headers["Authorization"]
        record("requests", body | {"prompt": prompt, "counted": counted, "key": key})
        if MODE in GARBAGE:
            self.wfile.write(GARBAGE[MODE])
        elif MODE == "repeats":
            self.start(400)
            self.wfile.write(f"error: {key} {body.get('api_key')} {prompt}".encode())
        elif MODE == "short_context" and counted > 310:
            self.start(400)
            self.wfile.write(b"error: the prompt is too long")
        else:
            self.start(200)
            self.stream(body["max_tokens"], counted, is_chat)

    def stream(self, asked, counted, is_chat):
        most = {"ends_early": EARLY_END, "full": EARLY_END, "silent": 0}.get(MODE, asked)
        tokens, together = min(asked, most), {"bunches": 4, "one_piece": asked}.get(MODE, 1)
        if is_chat:
            self.event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        time.sleep(PROMPT_S * (asked > 1))
        for done in range(0, tokens, together):
            time.sleep(TOKEN_S * together * bool(done))
            text = " word" * together
            self.event(choices=[{"delta": {"content": text}} if is_chat else {"text": text}])
            if done == 5 and MODE == "dies":
                print("error: out of luck", file=sys.stderr, flush=True)
                os._exit(3)
            if done == 5 and MODE == "hangs":
                time.sleep(600)
        reason = "length" if tokens == asked or MODE == "full" else "stop"
        self.event(choices=[{"finish_reason": reason}])
        if MODE != "no_usage":
            counted = min(counted, 20) if MODE == "cuts_prompts" else counted
            self.event(choices=[], usage={"prompt_tokens": counted, "completion_tokens": tokens})
        if MODE == "never_closes":
            time.sleep(600)
        with suppress(ConnectionError):
            self.wfile.write(b"data: [DONE]\n\n")


child = subprocess.Popen(["sleep", "600"], start_new_session=True)
record("pids", os.getpid())
record("pids", child.pid)
record("starts", {"arguments": sys.argv[1:], "hidden": os.environ.get("MOCK_HIDDEN")})
if MODE == "dies_at_start":
    sys.exit("error: no such model")
if MODE == "never_listens":
    time.sleep(600)
if MODE == "waits":  # so that the test can take its port
    while not (FOLDER / "go").exists():
        time.sleep(0.01)
print("loss 0.5", flush=True)
if ADDRESS.isdigit():
    ThreadingTCPServer(("127.0.0.1", int(ADDRESS)), Handler).serve_forever()
else:
    ThreadingUnixStreamServer(ADDRESS, Handler).serve_forever()
