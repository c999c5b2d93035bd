"""An OpenAI-compatible server on loopback, for faults that a real server does not produce."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def find_builder(message):
    match = re.search(r"(\w+) built it", message)
    return match[1] if match else "nobody"


def create_completion(text, prompt_tokens=0, finish_reason="stop", message_fields=None, **choice):
    message = {"role": "assistant", "content": text} | (message_fields or {})
    return {
        "choices": [{"message": message, "finish_reason": finish_reason} | choice],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 1},
    }


def create_error(status, message="no", **headers):
    return status, {"error": {"message": message}}, {"retry-after-ms": "1"} | headers


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, reply):
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines([content] if isinstance(content, bytes) else content)

    def do_GET(self):
        self.server.headers.append(str(self.headers))
        self.send_reply(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(str(self.headers))
        if not self.path.endswith("/chat/completions"):
            self.server.routed.append((self.path, body))
            route = self.server.routes.get(self.path, lambda _: create_error(404, "Not Found"))
            self.send_reply(route(body))
            return
        self.server.bodies.append(body)
        message = body["messages"][0]["content"]
        reply = self.server.reply(message, body)
        self.send_reply(reply or create_completion(find_builder(message), len(message.split())))


class FakeServer(ThreadingHTTPServer):
    """`reply(message, body)` returns a body, (status, body, headers), or None for the default.

    `routes` maps each other path to a function of the body, and `routed` lists their requests.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.options = ["teacher=server", f"teacher.base_url={self.url}", "cache_dir=cache"]
        self.listing = {"data": [{"id": "fake", "max_model_len": 4096}]}
        self.reply = lambda message, body: None
        self.bodies, self.headers = [], []
        self.routes, self.routed = {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def messages(self):
        return [body["messages"][0]["content"] for body in self.bodies]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
