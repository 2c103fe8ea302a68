"""A chat server on loopback whose replies and faults a test scripts."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(content, finish="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    choice = {"index": 0, "finish_reason": finish, "message": message}
    return 200, {}, {"choices": [choice], "usage": {"completion_tokens": 7}}


def fault(status, message="no", **headers):
    return status, headers, {"error": {"message": message}}


class ScriptedServer:
    def __init__(self):
        self.script = lambda request: reply("ok")
        self.models = ["m", "j"]
        self.get_faults = []
        """What the next GET requests receive."""
        self.requests = []
        self.headers = []
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                request |= {"key": self.headers["Authorization"], "time": time.monotonic()}
                self.reply(*outer._answer(request))

            def do_GET(self):
                if outer.get_faults:
                    return self.reply(*outer.get_faults.pop(0))
                listed = {"object": "list", "data": [{"id": name} for name in outer.models]}
                return self.reply(*((200, {}, listed) if outer.models else fault(404)))

            def reply(self, status, headers, body):
                outer.headers.append({k.title(): v for k, v in self.headers.items()})
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    for name, value in headers.items():
                        self.send_header(name.replace("_", "-"), value)
                    self.end_headers()
                    self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            return self.script(request)
        finally:
            with self._lock:
                self._at_once -= 1

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
