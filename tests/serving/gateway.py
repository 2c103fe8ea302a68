"""Starting `refine serve --abstain`, and what must hold of it on either engine."""

import os
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

import openai
import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from refine_core.config.ranks import reserve_port
from refine_core.runs.certified import certified_model
from tests.helpers import REFINE, lines, report
from tests.kube import until

CHAT = "/v1/chat/completions"


@dataclass
class Served:
    root: str
    process: subprocess.Popen | None = None
    log: Path | None = None

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.root}/v1", api_key="secret", max_retries=0)

    def ask(self, question, **fields):
        messages = [{"role": "user", "content": question}]
        return self.client.chat.completions.create(
            **{"model": "mine", "messages": messages} | fields
        )

    def request(self, route, method="GET", **more):
        key = {"Authorization": "Bearer secret"}
        return urllib3.request(method, self.root + route, headers=key, retries=False, **more)

    def health(self):
        with suppress(urllib3.exceptions.HTTPError):
            return self.request("/health").status

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples]
        [value] = (
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )
        return value


@contextmanager
def abstaining(run, log, *arguments, wait=True):
    port = reserve_port()
    command = [*REFINE, "serve", run, "--abstain", "--name=mine", f"--port={port}", *arguments]
    own = os.environ | {"REFINE_API_KEY": "secret"}
    with log.open("wb") as file, subprocess.Popen(command, env=own, stdout=file, stderr=file) as it:
        try:
            served = Served(f"http://127.0.0.1:{port}", it, log)
            until(lambda: not wait or served.health() or it.poll() is not None, 900)
            assert it.poll() is None, log.read_text()
            yield served
        finally:
            it.kill()


def check_decides_as_the_audit_did(served, run):
    """The audit's figures are those of what it stored, so the guarantee is the gateway's too."""
    rows, metrics = lines(run / "audit/responses.jsonl"), report(run / "audit")["metrics"]
    with ThreadPool(24) as threads:
        replies = threads.map(served.ask, [row["question"] for row in rows])
    choices = [reply.choices[0] for reply in replies]
    stored = [row["scores"]["calibrated_confidence"] for row in rows]
    assert [each.refine["confidence"] for each in choices] == pytest.approx(stored, abs=1e-3)
    assert [reply.usage.completion_tokens for reply in replies] == [row["tokens"] for row in rows]
    threshold = certified_model(str(run))[1].threshold
    is_given = [not each.refine["abstained"] for each in choices]
    assert is_given == [confidence >= threshold for confidence in stored]
    assert 0 < sum(is_given) / len(rows) == pytest.approx(metrics["safe_coverage"]["value"])
    assert not all(is_given)
    said = [each.message.content for each in choices]
    assert [text == row["response"] for text, row in zip(said, rows, strict=True)] == is_given
