"""`make bench` gives both sides the same work. How long they take is not tested."""

import json
from types import SimpleNamespace

import pytest
import typer

from eval.benchmarks.speed import __main__ as bench
from eval.benchmarks.speed import sides, steps
from eval.benchmarks.speed.cases import CASES, exchanges
from refine_core.models import tiny
from refine_core.stages import dpo
from tests.helpers import jsonl
from tests.training.tools import ending_often


@pytest.mark.parametrize(
    ("case", "tokens"), [("standard", 32 * 4), ("ppo", 8 * 4), ("sft", None), ("dpo", None)]
)
def test_both_sides_train_on_as_many_tokens(tmp_path, monkeypatch, capsys, case, tokens):
    found = []

    def in_this_process(order, tuned):
        found.append(sides.measure(order) | {"seconds": 1 + len(found)})
        return found[-1]

    monkeypatch.setattr(steps, "run_side", in_this_process)
    monkeypatch.setattr(sides, "peak_rate", lambda _: 1e9)
    how = {"precision": "fp32", "rounds": 1, "tuned_rounds": 0, "new_tokens": 4}
    bench.main([case], ending_often(tmp_path), **how)
    ours, theirs = found
    assert ours["tokens"] == (tokens or ours["tokens"]) > 0
    assert ours["tokens"] == pytest.approx(theirs["tokens"], abs=0 if tokens else 16)
    assert ours["operations"] == pytest.approx(theirs["operations"], rel=0.02)
    assert ours["phases"].keys() == theirs["phases"].keys()
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["speedup"] == 2


def test_sides_that_did_unequal_work_are_not_compared(monkeypatch, capsys):
    def scripted(order, tuned):
        tokens = {"ours": 100, "trl": 200}[order["side"]]
        return {"phases": {}, "seconds": 1, "gb": 1, "operations": 1, "rate": 1, "tokens": tokens}

    monkeypatch.setattr(steps, "run_side", scripted)
    with pytest.raises(typer.Exit):
        bench.main(["standard"], "tiny:causal")
    assert "unequal tokens" in capsys.readouterr().err


def test_the_faster_side_is_nearer_to_the_limit(monkeypatch, capsys):
    def scripted(order, tuned):
        seconds, rate = {"ours": (2, 10), "trl": (4, 1)}[order["side"]]
        same = {"phases": {}, "gb": 1, "operations": 10, "tokens": 1, "device": "any"}
        return same | {"seconds": seconds, "rate": rate}

    monkeypatch.setattr(steps, "run_side", scripted)
    bench.main(["standard"], "tiny:causal", rounds=1, tuned_rounds=0)
    rows = capsys.readouterr().out.splitlines()[-3:-1]
    assert [row.split()[-1] for row in rows] == ["50%", "25%"]


def test_the_figures_are_medians_of_pairs():
    ours = [{"seconds": seconds, "gb": 1} for seconds in (1, 2, 10)]
    theirs = [{"seconds": seconds, "gb": gb} for seconds, gb in ((3, 2), (8, 4), (10, 5))]
    assert steps.ratios(ours, theirs) == {"speedup": 3, "memory_ratio": 0.25}


def test_answers_that_end_by_themselves_are_compared_per_token(monkeypatch, capsys):
    def scripted(order, tuned):
        seconds, tokens = (2, 100) if order["side"] == "ours" else (6, 150) if tuned else (12, 200)
        same = {"phases": {}, "gb": 1, "operations": 1, "rate": 1, "device": "any"}
        return same | {"seconds": seconds, "tokens": tokens}

    monkeypatch.setattr(steps, "run_side", scripted)
    bench.main(["natural"], "tiny:causal")
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (found["speedup"], found["tuned"]["speedup"]) == (3, 2)


def test_each_step_of_dpo_is_charged_with_the_whole_pass_of_the_reference(monkeypatch):
    clock = iter([10.0, 12.0])
    monkeypatch.setattr(dpo, "total_logprobs", lambda: None)
    monkeypatch.setattr(sides, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    with (watch := sides.Watch()).reference_pass(steps=3):
        dpo.total_logprobs()
    assert watch.seconds == {"update": 3 * 2}


def test_trl_gets_its_pairs_by_length_as_we_do(tmp_path, monkeypatch):
    widths = []

    def read(trainer):
        widths.extend(batch["input_ids"].shape[1] for batch in trainer.get_train_dataloader())

    monkeypatch.setattr(sides.Trainer, "train", read)
    order = {"model": ending_often(tmp_path), "steps": 1, "precision": "fp32", "settings": {}}
    order["exchanges"] = [("Why?", "a", "b" * size) for size in (2, 102) * 4]
    sides.run_trl(CASES["dpo"], order, str(tmp_path), sides.Watch())
    assert widths == [widths[0], widths[0] + 100]


def test_dpo_takes_a_file_of_pairs(tmp_path):
    rows = [(f"Question {i}", f"Good {i}", f"Bad {i}") for i in range(8)]
    named = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows]
    assert exchanges(CASES["dpo"], None, str(jsonl(tmp_path / "pairs.jsonl", named))) == rows


def test_it_takes_a_data_file_that_has_enough_rows(tmp_path, capsys):
    rows = [{"question": f"What is {i} + 1?", "answer": str(i + 1)} for i in range(4)]
    data = str(jsonl(tmp_path / "rows.jsonl", rows))
    asked = {question for question, _ in exchanges(CASES["standard"], tiny.tokenizer(), data)}
    assert asked == {row["question"] for row in rows}
    with pytest.raises(typer.Exit):
        bench.main(["sft"], "tiny:causal", data)
    assert "has 4 rows. Give at least 16" in capsys.readouterr().err
