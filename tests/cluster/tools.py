"""Looking at a job on the test cluster. Each wait is for a condition, and only gives up late."""

import json
import re
import subprocess
import time
from contextlib import contextmanager

import urllib3

from tests.helpers import REFINE, ROOT, call
from tests.kube import get, until

SFT, GRPO = ROOT / "jobs/smoke/sft.yaml", ROOT / "jobs/smoke/grpo.yaml"
PATIENCE = 1800
"""Seconds. On busy cores, a test takes several times as long as on idle ones."""


def eventually(look):
    return until(look, PATIENCE, pause=1)


@contextmanager
def following(name, path, node=0):
    """Gives a function that waits for a line in the job's log, or else for its exit code."""
    command = [*REFINE, "logs", "-f", name, f"--node={node}"]
    with path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def wait(text=None, times=1):
        def is_there():
            return text and path.read_text().count(text) >= times

        eventually(lambda: process.poll() is not None or is_there())
        assert text is None or is_there()
        return process.returncode

    try:
        yield wait
    finally:
        process.kill()
        process.wait()
        print(path.read_text())


def status_with(name, state, text=""):
    def look():
        said = call("status", name).stdout
        is_wanted = re.match(f"{name}: ({state})\n", said) and text in said
        assert is_wanted or not re.match(f"{name}: (Succeeded|Failed)\n", said), said
        return is_wanted and said

    return eventually(look)


def pods(name, *more):
    return get("pods", "-l", ",".join([f"app.kubernetes.io/instance={name}", *more]))["items"]


def ask_prometheus(url, route, **fields):
    retries = urllib3.Retry(10, backoff_factor=0.5)  # The forwarded port is opened anew at times.
    reply = urllib3.request("GET", f"{url}/api/v1/{route}", fields=fields, retries=retries).json()
    assert reply["status"] == "success", reply
    return reply["data"]["result"]


def empty_queries(url, board, since, **chosen):
    """Ask as Grafana would, and return the queries that give nothing."""
    now, empty = time.time(), []
    chosen |= {"namespace": ".*", "__rate_interval": "10s", "__range": f"{round(now - since)}s"}
    for target in (t for panel in json.loads(board)["panels"] for t in panel["targets"]):
        query = re.sub(r"\$(\w+)", lambda name: chosen[name[1]], target["expr"])
        span = {"start": since, "end": now, "step": 1} if target["range"] else {}
        if not ask_prometheus(url, "query_range" if span else "query", query=query, **span):
            empty.append(query)
    return empty
