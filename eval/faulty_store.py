"""A real MinIO on loopback, and a relay before it that sees each request and can spoil it."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self
from urllib.parse import unquote

from refine_core.config.ranks import reserve_port

KEY, SECRET = "tester", "not-to-be-logged"

Fate = Literal["passed on", "503", "request cut", "answer lost", "answer cut"]
_HOST = "127.0.0.1"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")
_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Minio:
    def __init__(self, folder: Path, scheme: str = "http", **env: str) -> None:
        self._folder, self.port, self._env = folder, reserve_port(), env
        self.url = f"{scheme}://{_HOST}:{self.port}"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        folders = ["--certs-dir", str(self._folder / "certs"), str(self._folder / "data")]
        self._process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", f"{_HOST}:{self.port}", *folders],
            env=os.environ | own | self._env,
            stdout=subprocess.DEVNULL,
        )
        while True:
            assert self._process.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex((_HOST, self.port)) == 0:
                    return self
            time.sleep(0.05)

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class Relay:
    """`judge` gets each request's method and path. The request waits until it has returned."""

    def __init__(self, server: Minio) -> None:
        self.judge: Callable[[str, str], Fate] = lambda *_: "passed on"
        self._port, self._listener = server.port, socket.create_server((_HOST, 0))
        self.url = f"http://{_HOST}:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        fate: Fate = "passed on"

        def answer() -> None:
            with suppress(OSError):
                while (piece := server.recv(2**18)) and fate != "answer lost":
                    client.sendall(piece[:-1] if fate == "answer cut" else piece)
                    if fate == "answer cut":
                        break
            _hang_up(client)

        with suppress(OSError), client, socket.create_connection((_HOST, self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=answer, daemon=True).start()
            try:
                # A client waits for each answer, so a request begins where a piece does.
                while piece := client.recv(2**18):
                    if request := _REQUEST.match(piece):
                        fate = self.judge(request[1].decode(), unquote(request[2].decode()))
                        if fate == "503":
                            client.sendall(_BUSY)
                    if fate == "request cut" and not (request and piece.startswith(b"PUT")):
                        server.sendall(piece[: len(piece) // 2])
                        break
                    if fate != "503":
                        server.sendall(piece)
            finally:
                _hang_up(server)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
