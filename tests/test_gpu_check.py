"""The GPU check's own workings. `make gpu-check` runs its checks."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import typer

from eval.gpu_check import checks, command, models, packages
from eval.gpu_check.harness import Check, CheckFailedError
from refine_core.methods.registry import own_methods
from refine_core.training.algorithms.base import LOGPROB_GAP
from tests.helpers import ROOT, jsonl
from tests.kube import until


def python(name, code, needs=()):
    return Check(name, lambda on: {"printed": len(on.run(["-c", code]))}, needs)


def checked(monkeypatch, folder, parts, **options):
    """Return the exit code and the JSON."""
    monkeypatch.setattr(command, "PARTS", parts)
    with pytest.raises(typer.Exit) as ended:
        command.main(output=folder, **options)
    return ended.value.exit_code, json.loads((folder / "all.json").read_text())


def test_it_goes_on_past_each_kind_of_failure(monkeypatch, tmp_path, capsys):
    own = [
        python("exits", "print('Error: no luck'); print('More.'); exit(3)"),
        python("warns", "print('Traceback (most recent call last):')"),
        python("frees twice", "print('CUDA Error: invalid argument at cumem_allocator.cpp')"),
        Check("raises", lambda on: {}["kl"]),
        python("lacks", "", ["no_such_package"]),
        python("works", "import os; print(os.environ['HF_HUB_OFFLINE'])"),
    ]
    code, found = checked(monkeypatch, tmp_path, {"first": own[:2], "second": own[2:]})
    assert (code, found["finished"]) == (1, True)
    assert [(row["outcome"], row["reason"] or row["figures"]) for row in found["checks"]] == [
        ("failed", "exit code 3: Error: no luck"),
        ("failed", "it printed a traceback"),
        ("failed", "it printed a CUDA error"),
        ("failed", "KeyError: \"'kl'\""),
        ("skipped", "not installed: no_such_package"),
        ("passed", {"printed": 2}),
    ]
    assert "4 failed, 1 skipped, 1 passed" in capsys.readouterr().out
    assert "no luck" in (tmp_path / "first.log").read_text()


def test_a_command_that_hangs_ends_with_its_parts_time(monkeypatch, tmp_path):
    hangs = [python("hangs", "import time; time.sleep(600)"), python("waits", "")]
    parts = {"first": hangs, "second": [Check("works", lambda on: {})]}
    _, found = checked(monkeypatch, tmp_path, parts, minutes=0.01)
    assert [row["outcome"] for row in found["checks"]] == ["failed", "failed", "passed"]
    assert all("part's time" in row["reason"] for row in found["checks"][:2])


@pytest.mark.parametrize(("skips", "code"), [(True, 0), (False, 1)])
def test_a_skip_fails_only_if_asked_to(monkeypatch, tmp_path, skips, code):
    parts = {"only": [python("lacks", "", ["no_such_package"])]}
    assert checked(monkeypatch, tmp_path, parts, skips=skips)[0] == code


@pytest.mark.parametrize(("card", "size"), [("NVIDIA H100", "real"), (None, "tiny")])
def test_it_names_the_card_or_says_that_there_is_none(monkeypatch, tmp_path, capsys, card, size):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
    _, found = checked(monkeypatch, tmp_path, {"only": [Check("works", lambda on: {})]})
    assert (found["gpu"], found["size"]) == (card, size)
    assert (card or "There is no GPU") in capsys.readouterr().out


def test_it_names_all_missing_packages_at_once():
    assert packages.missing_packages() == []
    bare = [sys.executable, "-S", "-m", "eval.gpu_check"]
    ended = subprocess.run(bare, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert "torch, transformers, trl, typer, urllib3. Install" in ended.stderr


def test_it_names_the_versions_that_are_not_supported(monkeypatch, tmp_path, capsys):
    own = [SimpleNamespace(name="torch", version="2.11.0+cu130"), *packages.distributions()]
    monkeypatch.setattr(packages, "distributions", lambda: own)
    _, found = checked(monkeypatch, tmp_path, {"only": [Check("works", lambda on: {})]})
    assert found["unsupported"] == ["torch 2.11.0+cu130 is not >=2.13"]
    assert found["unsupported"][0] in capsys.readouterr().out


def test_sigterm_also_ends_the_command_under_way(tmp_path):
    hangs = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    code = "from eval.gpu_check import command, harness\n"
    code += f"check = harness.Check('hangs', lambda on: on.run(['-c', {hangs!r}]))\n"
    code += "command.PARTS = {'only': [check]}; command.run()"
    log = tmp_path / "only.log"
    with subprocess.Popen([sys.executable, "-c", code, f"--output={tmp_path}"], cwd=ROOT) as check:
        until(lambda: log.exists() and log.read_text().count("\n") == 2, 300)
        check.terminate()
    assert check.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int(log.read_text().split()[-1]), 0)


def test_every_method_has_its_smoke_job():
    names = {check.name for part in checks.PARTS.values() for check in part}
    assert {f"smoke job: {method}" for method in own_methods()} <= names


@pytest.mark.parametrize(
    ("shape", "parameters"), [(models.REAL.causal, 596_049_920), (models.REAL.seq2seq, 222_903_552)]
)
def test_a_real_shape_has_as_many_parameters_as_its_model(shape, parameters):
    with torch.device("meta"):
        assert shape.model().num_parameters() == parameters


def test_every_token_of_a_large_vocabulary_has_a_text():
    tokenizer = models._tokenizer(1000, None)
    assert len(tokenizer) == 1000
    assert tokenizer.decode([*tokenizer.encode("é<|im_end|>"), 999]) == "é<|im_end|>w999"


@pytest.mark.parametrize("found", [[2, 1.2], [2, float("nan")], [2]])
def test_losses_that_differ_fail(found):
    assert checks._within(0.1, [2, 1.05], [2, 1]) == pytest.approx(0.05)
    with pytest.raises(CheckFailedError):
        checks._within(0.1, found, [2, 1])


@pytest.mark.parametrize(("gap", "kl", "cause"), [(0.2, 1, "off by"), (0, 0.001, "too small")])
def test_stale_weights_fail_and_so_does_a_policy_that_hardly_moved(tmp_path, gap, kl, cause):
    sound = {f"{LOGPROB_GAP}/mean": 0.001, "kl": 0}
    jsonl(tmp_path / "metrics.jsonl", [sound] * 11 + [{f"{LOGPROB_GAP}/mean": gap, "kl": kl}])
    with pytest.raises(CheckFailedError, match=cause):
        checks._synced(tmp_path)
