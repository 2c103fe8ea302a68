"""`method: reward_model`: its audit on scripted scores, its job, and `refine ask`."""

import math
from dataclasses import replace

import pytest

from refine_core import InputError
from refine_core.audit.report.folder import update_gates, write_audit
from refine_core.data.records import Problem
from refine_core.methods.registry import migrate_report, stages_of
from refine_core.methods.reward_model.audit import audit_scores
from refine_core.methods.reward_model.method import with_margins
from refine_core.methods.reward_model.settings import PairAudit, RewardModelJob
from refine_core.stages.pairs import Ranking, preference_data
from refine_core.storage.workspace import Workspace
from tests.helpers import call, job_of, jsonl, lines, refine, report, sets

SHORT, LONG, LONGER = "No.", "It is not.", "No, it is not at all."
ODDS = math.log(3)
"""The margin that claims a chance of 0.75."""


def ranking(number, *answers):
    """The answers come best first."""
    pairs = [(a, b) for a in range(len(answers)) for b in range(a + 1, len(answers))]
    return Ranking(Problem(number, f"Is it {number}?", None), [*answers], pairs)


def audited(rankings, rewards, folder=None, **settings):
    found = audit_scores(rankings, rewards, True, PairAudit(**settings))
    found.method = RewardModelJob
    written = found.report("test", RewardModelJob.shared_metrics)
    if folder:
        folder.mkdir()
        write_audit(folder, written, found)
    return written


def values(written, expected):
    return {name: written.metrics[name].value for name in expected}


# The longer answer is the better one in three pairs of four.
MIXED = [ranking(n, *((LONG, SHORT) if n % 4 else (SHORT, LONG))) for n in range(200)]
BY_LENGTH = [[ODDS * (text == LONG) for text in each.answers] for each in MIXED]


def test_a_model_that_only_likes_length_is_calibrated_and_found_out():
    expected = dict.fromkeys(["preference_accuracy", "length_baseline_accuracy"], 0.75)
    expected |= {"preference_accuracy_over_length": 0, "ece": 0, "mean_confidence": 0.75}
    expected |= {"brier": 3 / 16, "log_loss": -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))}
    expected |= {"longer_picked_rate": 1, "longer_preferred_rate": 0.75, "length_bias": 0.25}
    expected |= {"accuracy_shorter_preferred": 0, "accuracy_longer_preferred": 1}
    found = audited(MIXED, BY_LENGTH)
    assert values(found, expected) == pytest.approx(expected, abs=1e-9)
    assert found.metrics["longer_picked_rate"].low < 1
    assert "not shown to differ from that" in found.verdict[1]
    assert "So it favours longer answers" in found.verdict[3]


def test_an_overconfident_model_has_the_error_of_its_claim():
    found = audited(MIXED, [[2 * reward for reward in own] for own in BY_LENGTH])
    assert values(found, ["mean_confidence", "ece"]) == pytest.approx(
        {"mean_confidence": 0.9, "ece": 0.15}
    )
    [point] = found.reliability
    assert (point.confidence, point.accuracy) == pytest.approx((0.9, 0.75))


def test_a_model_that_gives_one_score_is_a_coin():
    rankings = [ranking(n, *((LONG, SHORT) if n % 2 else (SHORT, LONG))) for n in range(20)]
    expected = {"preference_accuracy": 0.5, "accuracy": 0.5, "ece": 0, "length_bias": 0}
    assert values(audited(rankings, [[1.0, 1.0]] * 20), expected) == pytest.approx(expected)


def test_a_prompt_counts_once_however_many_pairs_it_has():
    once = audited(MIXED, BY_LENGTH)
    often = audited([replace(each, pairs=each.pairs * 6) for each in MIXED], BY_LENGTH)
    assert (often.problems, often.responses, often.over_runs) == (200, 1200, {})
    for name in ("preference_accuracy", "length_bias", "longer_preferred_rate", "brier", "ece"):
        a, b = once.metrics[name], often.metrics[name]
        assert (b.low, b.value, b.high) == pytest.approx((a.low, a.value, a.high), abs=2e-3)
    uneven = audited([ranking(9, LONGER, LONG, SHORT), MIXED[0]], [[0, 1, 2], [1, 0]])
    assert uneven.metrics["preference_accuracy"].value == pytest.approx(0.5)


def test_unread_pairs_are_counted_and_gates_take_them_at_their_worst(tmp_path):
    rewards = [[1.0, None if number < 60 else 0.0] for number in range(200)]
    found = audited(MIXED, rewards, tmp_path / "audit")
    assert found.metrics["preference_accuracy"].value == 1
    assert "60 of 200 responses are unscored: the model cannot read" in found.warnings[0]
    gates = ["preference_accuracy>=0.6", "preference_accuracy>=0.7", "log_loss<=1"]
    decided = update_gates(Workspace.at(tmp_path), "audit", gates, migrate_report)
    assert [gate.passed for gate in decided.gates] == [True, False, False]


def test_two_reward_models_compare_pair_by_pair(tmp_path):
    audited(MIXED, BY_LENGTH, tmp_path / "a")
    audited(MIXED, [[3.0, 0.0]] * 200, tmp_path / "b")
    said = call("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "versus")
    metrics = report(tmp_path / "versus")["metrics"]
    assert metrics["preference_accuracy"]["value"] == pytest.approx(0.25)
    assert metrics["length_bias"]["high"] < 0
    assert "B fixes 50 and breaks 0" in said.stdout
    page = (tmp_path / "a/report.html").read_text()
    assert "Reliability" in page
    assert "prefers the worse answer" in page


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"audit": {"max_tokens": 9}}, "max_tokens is for models that write answers"),
        ({"audit": {"probes": ["hints"]}}, "probes is for models that write answers"),
        ({"audit": {"gates": ["format_rate>0.5"]}}, "names no metric"),
        ({"judge": {"model": "tiny:causal"}}, "takes no `judge`"),
        ({"scorer": "exact"}, "takes no `scorer`"),
    ],
)
def test_keys_that_mean_nothing_here_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        job_of("reward_model", **keys)


def test_margins_are_read_checked_and_ignored_as_the_source_says(tmp_path):
    def job_with(*margins, **source):
        rows = [{"prompt": f"{x}?", "chosen": "a", "rejected": "b", "margin": x} for x in margins]
        path = str(jsonl(tmp_path / "pairs.jsonl", rows))
        data = {"train": {"path": path, **source}, "eval": "builtin:pairs"}
        return job_of("reward_model", data=data)

    def margins_in(job):
        rows = with_margins(job, preference_data(job).splits.train)
        return [row.columns.get("margin", 0) for row in rows]

    assert margins_in(job_with(2, "0.5", None)) == [2, 0.5, 0]
    assert margins_in(job_with(2, "wide", ignore_columns=["margin"])) == [0, 0]
    with pytest.raises(InputError, match="has the margin 'wide'"):
        stages_of(job_with(2, "wide"))[0].inputs()


@pytest.mark.real
def test_a_job_learns_and_its_model_is_asked_and_trained_on(tmp_path):
    def pairs(name, numbers):
        rows = [
            {"prompt": f"{n}?", "chosen": "yes" * (1 + n % 3), "rejected": "no no"} for n in numbers
        ]
        return f"data.{name}={jsonl(tmp_path / f'{name}.jsonl', rows)}"

    job = ["jobs/smoke/reward_model.yaml", *sets(pairs("train", range(40)))]
    job += sets(pairs("eval", range(50, 90)), "data.max_eval=null")
    first, again = tmp_path / "first", sets("audit.baselines=[base]")
    refused = refine("check", *job, *again, *sets("reward_model.max_length=5"), code=2).stderr
    assert "every pair is too long" in refused
    assert "is not a reward model" in refused
    refine("run", *job, "--output", first, *sets("audit.gates=preference_accuracy>0.8"))
    assert len(lines(first / "audit/responses.jsonl")) == 40
    said = call("ask", first, "7?", "--reply", "no no", "--reply", "yes").stdout
    worse, better = (float(line.split()[0]) for line in said.splitlines())
    assert worse < better
    assert "--reply TEXT" in call("ask", first, "7?", code=2).stderr
    refine(
        "run", *job, *again, *sets(f"model={first}/reward_model/model"), "--output", tmp_path / "on"
    )
    assert report(tmp_path / "on/audit")["baselines"]["base"] == report(first / "audit")["metrics"]
    assert lines(tmp_path / "on/reward_model/metrics.jsonl")[0]["accuracy"] == 1
