"""A chat-completions server on loopback that grades by a function, and misbehaves on request.

with JudgeServer(lambda record: (4 if "sunny" in record["answer"] else 1, False)) as server:
    judge = Judge("optimism", base_url=server.url, cache=tmp_path)
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

SILENCE = object()  # no reply, until the client gives up


class Raw(NamedTuple):
    status: int
    body: dict | str
    headers: tuple = (("Retry-After-Ms", "1"),)


class Call(NamedTuple):
    headers: dict
    body: dict

    @property
    def record(self):
        """What was to be graded: `chat`, `answer`, `truncated` and perhaps `references`."""
        return json.loads(self.body["messages"][-1]["content"])


def error(status, message="Something went wrong.", **fields):
    return Raw(status, {"error": {"message": message, **fields}})


def reply(content, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    return Raw(200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]})


def by_length(record):
    """A score that is valid for the rubric, and that changes with the answer."""
    return len(record["answer"]) % 2 if "references" in record else 1 + len(record["answer"]) % 4, False


class JudgeServer(ThreadingHTTPServer):
    """`grade(record)` gives `(score, degraded)`, a `Raw` reply or `SILENCE`. It sees the judge's trial call too.

    Replies put in `script` are used up first. With `serves`, that one model answers to any name.
    """

    request_queue_size = 64

    def __init__(self, grade=by_length, serves=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.grade, self.serves, self.script, self.calls = grade, serves, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.closing, self._lock = threading.Event(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def admit(self, call):
        """Replace this with a function that may turn a call away with a `Raw` reply."""

    def answer(self, call):
        with self._lock:
            self.calls.append(call)
            found = self.script.pop(0) if self.script else None
        found = found or self.admit(call) or self.grade(call.record)
        if found is SILENCE or isinstance(found, Raw):
            return found
        body = reply(json.dumps({"reason": "As scripted.", "degraded": found[1], "score": found[0]})).body
        return Raw(200, body | {"model": self.serves or call.body["model"]})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(Raw(200, {"data": [{"id": self.server.serves}]}) if self.server.serves else error(404))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        found = self.server.answer(Call({name.lower(): value for name, value in self.headers.items()}, body))
        if found is SILENCE:
            self.server.closing.wait()
        else:
            self._send(found)

    def _send(self, raw):
        is_json = isinstance(raw.body, dict)
        content = (json.dumps(raw.body) if is_json else raw.body).encode()
        self.send_response(raw.status)
        self.send_header("Content-Type", "application/json" if is_json else "text/html")
        self.send_header("Content-Length", str(len(content)))
        for header in raw.headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        """Keep the tests' output clean."""
