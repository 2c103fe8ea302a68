"""A Hugging Face hub on loopback, with one model and one data set, whose faults a test scripts."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40
MODEL, DATA = "org/model", "org/rows"
ROWS = b'{"question": "1 + 1?", "answer": "2"}\n{"question": "2 + 2?", "answer": "4"}\n'
_ROUTE = re.compile(r"/(api/)?(?:models/|datasets/)?(org/\w+)/?([\w-]*)/?\w*/?(.*)")


class ScriptedHub:
    def __init__(self, model):
        self.repos = {MODEL: {path.name: path.read_bytes() for path in model.iterdir()}}
        self.repos[DATA] = {"README.md": b"Sums.", "train.jsonl": ROWS}
        self.script = lambda request: None
        """Gets `METHOD PATH`, and gives a status, `silent`, `broken`, `gated`, or None."""
        self.requests = []
        self._ended = threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                outer.requests.append(request := f"{self.command} {urlsplit(self.path).path}")
                if (fault := outer.script(request)) == "silent":
                    outer._ended.wait()
                    return
                status, headers, body = outer._reply(request, fault)
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in (headers | {"Content-Length": len(body)}).items():
                        self.send_header(name, value)
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(body[:1] if fault == "broken" else body)

            do_GET = do_HEAD = do_POST = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def _reply(self, request, fault):
        if isinstance(fault, int):
            return fault, {}, b""
        if fault == "gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        route = _ROUTE.fullmatch(request.split()[1])
        if not route or route[2] not in self.repos:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        is_api, name, action, path = route.groups()
        files, headers = self.repos[name], {"X-Repo-Commit": COMMIT}
        if path and path not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if not is_api:
            return 200, headers | {"ETag": hashlib.sha1(files[path]).hexdigest()}, files[path]
        found = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
        if action in ("tree", "paths-info"):
            found = [{"type": "file", "path": p, "size": len(files[p]), "oid": p} for p in files]
        return 200, {}, json.dumps(found).encode()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        """From now on, connections are refused."""
        self._ended.set()
        self._server.shutdown()
        self._server.server_close()
