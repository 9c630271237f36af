"""Runs Locust in a process of its own, since it patches the interpreter, and serves it scripted replies."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from loadtest.harness.processes import KVGATE, started

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    output: str
    summary: dict | None


def locust(folder, scenario, url, *flags, seconds=2):
    summary = folder / "summary.json"
    command = [sys.executable, "-m", "locust", "-f", ROOT / "loadtest" / f"{scenario}.py", "--headless"]
    command += ["-H", url, "-t", str(seconds), "--summary-file", summary, "--only-summary", *flags]
    # From another folder, and with no help in finding its imports.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("LOCUST_")}
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )
    document = json.loads(summary.read_text()) if summary.exists() else None
    return Outcome(done.returncode, done.stdout + done.stderr, document)


def fast_replica(engine):
    """With the context of the smallest real model that we test."""
    flags = f"--engine {engine} --max-model-len 2048 --step-ms 1 --prefill-us 1 --context-us 0"
    return started(lambda port: [*KVGATE, "sim", "--port", str(port), *flags.split()])


def event(delta, finish=None):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n".encode()


OPENING = event({"role": "assistant", "content": ""})
TOKEN = event({"content": " word"})
FINISH = event({}, "length")
DONE = b"data: [DONE]\n\n"
ERROR = b'data: {"error": {"message": "engine died"}}\n\n'
COMPLETION = b'{"choices": [{"text": " word", "finish_reason": "length"}]}'


def whole(body, status=200):
    return b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


def chunked(*events, ended=True):
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in events) + b"0\r\n\r\n" * ended


@contextlib.contextmanager
def scripted(*replies, key=None):
    """Answers POSTs with these bytes in turn; None hangs. Yields its URL and what it was sent."""
    turns, received, over = itertools.cycle(replies), [], threading.Event()
    cards = {"data": [{"id": "first", "max_model_len": 131072}, {"id": "second"}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(whole(json.dumps(cards).encode()))

        def do_POST(self):
            # The end of a run can cut a request short.
            with contextlib.suppress(ValueError, OSError):
                received.append(json.loads(self.rfile.read(int(self.headers["content-length"] or 0))))
                self.answer(next(turns))

        def answer(self, reply):
            if key and self.headers["authorization"] != f"Bearer {key}":
                reply = whole(b"Unauthorized", 401)
            if reply is None:
                over.wait(60)
            else:
                self.wfile.write(reply)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            over.set()
            server.shutdown()
