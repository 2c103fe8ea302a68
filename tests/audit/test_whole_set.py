"""A gate holds for the whole evaluation set."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refine_core import Response
from refine_core.audit.metrics.compute import Measurements
from refine_core.audit.metrics.worst_case import WholeSet
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import score
from refine_core.audit.settings import Audit
from refine_core.config.job import Endpoint
from refine_core.generation.endpoint import EndpointGenerator
from tests.audit.scripted_models import Adder, sums
from tests.audit.tools import report_of
from tests.helpers import call, jsonl, report, trace
from tests.scripted_server import reply

GATES = {
    "accuracy": ">=",
    "macro_f1": ">=",
    "pass@2": ">=",
    "majority_accuracy": ">=",
    "weighted_accuracy": ">=",
    "auroc": ">=",
    "brier": "<=",
    "ece": "<=",
    "mean_confidence": "<=",
    "truncated_rate": "<=",
}
DAMAGE = st.sampled_from([None, None, None, "skipped", "unscored", "no confidence", "no ending"])
LABELS = ("cat", "dog")


def answer(number, right=True, stated=None, cut=None):
    tail = "" if stated is None else f"\nConfidence: {stated}/10"
    given = LABELS[(number + (not right)) % 2]
    return Response(number, f"Pet {number}?", LABELS[number % 2], given + tail, truncated=cut)


def outcome(responses, gate, skipped=0):
    audited = ModelAudit.of(responses, Audit(gates=[gate]))
    audited.found.skipped_rows = skipped
    return audited.report("test").gates[0]


@pytest.mark.parametrize("damage", ["skipped", "unscored", "no confidence", "no ending"])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), share=st.floats(0.3, 0.9))
def test_dropping_or_blanking_rows_passes_no_gate_that_the_whole_audit_contradicts(
    damage, seed, share
):
    """The damage hides a share of the bad problems, and a few others."""
    rng, whole, left, skipped = np.random.default_rng(seed), [], [], 0
    for number in range(150):
        is_bad = rng.random() < 0.4
        rights = rng.random(2) < (0.1 if is_bad else 0.9)
        stated = [10 if is_bad else rng.integers(6, 10) if right else 2 for right in rights]
        own = [answer(number, *each, cut=is_bad) for each in zip(rights, stated, strict=True)]
        whole += own
        if rng.random() > (share if is_bad else 0.03):
            left += own
        elif damage == "skipped":
            skipped += 1
        elif damage == "no confidence":
            left += [answer(number, right, cut=is_bad) for right in rights]
        else:
            left += [
                replace(x, **{"gold" if damage == "unscored" else "truncated": None}) for x in own
            ]
    true = report_of(whole).metrics
    gates = [
        f"{name}{sign}{bound:.6f}"
        for name, sign in GATES.items()
        if 0 <= (bound := true[name].value + (1e-4 if sign == ">=" else -1e-4)) <= 1
    ]
    audited = ModelAudit.of(left, Audit(gates=gates))
    audited.found.skipped_rows = skipped
    assert [gate for gate in audited.report("test").gates if gate.passed] == []


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10), DAMAGE), min_size=30, max_size=80))
def test_a_gate_that_failed_by_its_interval_still_fails_without_some_rows(rows):
    whole = [answer(n, right, stated) for n, (right, stated, _) in enumerate(rows)]
    left = [
        replace(own, gold=None) if damage == "unscored" else answer(n, right) if damage else own
        for (n, own), (right, _, damage) in zip(enumerate(whole), rows, strict=True)
        if damage != "skipped" or not n
    ]
    true = report_of(whole).metrics
    for gate in (f"accuracy>{true['accuracy'].low + 1e-9}", f"brier<{true['brier'].high - 0.01}"):
        assert not outcome(whole, gate).passed
        assert not outcome(left, gate, len(whole) - len(left)).passed


def test_the_range_is_that_of_the_worst_and_the_best_completion():
    known = [answer(n, n % 5 > 0, 8) for n in range(40)]
    unknown = [replace(answer(n), gold=None) for n in range(40, 50)]
    whole = WholeSet(Measurements(score(known + unknown, "auto", "strict"), "strict", 0.1, {}))
    worst, best = (
        report_of(known + [answer(n, right, 10) for n in range(40, 50)]).metrics for right in (0, 1)
    )
    found = whole.range("accuracy")
    assert (found.low, found.high) == pytest.approx((worst["accuracy"].low, best["accuracy"].high))
    assert whole.range("brier").high == pytest.approx(worst["brier"].high)


@pytest.mark.parametrize("gate", ["accuracy>=0.95", "brier<=0.05", "ece<=0.1", "auroc>=0.65"])
def test_a_few_missing_rows_cost_only_their_share(gate):
    rows = [answer(n, n % 50 > 0, 10 * (n % 50 > 0)) for n in range(1000)]
    assert outcome(rows, gate, skipped=2).passed
    failed = outcome(rows, gate, skipped=300)
    assert (failed.passed, "300 bad rows were skipped" in failed.reason) == (False, True)


def test_repeats_of_a_question_are_one_problem_with_one_weight():
    easy = [
        replace(answer(0, stated=10), id=f"copy {n}", question="pet  0" + "?" * n)
        for n in range(90)
    ]
    found = report_of(
        [*easy, *(answer(n, False, 10) for n in range(1, 10))], gates=["accuracy>=0.5"]
    )
    assert (found.problems, found.gates[0].passed) == (10, False)
    values = [found.metrics[name].value for name in ("accuracy", "brier", "ece")]
    assert values == pytest.approx([0.1, 0.9, 0.9])
    assert "the 99 ids count as 10." in found.notes[0]


def test_weights_give_what_copies_would():
    rng = np.random.default_rng(0)
    once = [answer(n, rng.random() < 0.7, rng.integers(11)) for n in range(30)]
    plain, copied = (report_of(rows).metrics for rows in (once, once + once[:5] * 3))
    for name in ("accuracy", "macro_f1", "auroc", "brier", "ece", "mean_confidence"):
        assert copied[name].value == pytest.approx(plain[name].value), name


def test_one_question_after_other_turns_is_another_problem(tmp_path):
    rows = [
        {"system": f"Text {n}", "question": "Spam?", "gold": "no", "response": "no"}
        for n in range(9)
    ]
    call("audit", "--responses", jsonl(tmp_path / "a.jsonl", rows), "--output", tmp_path / "a")
    call("audit", "--responses", tmp_path / "a/responses.jsonl", "--output", tmp_path / "b")
    call("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "c")
    assert [report(tmp_path / name)["problems"] for name in "abc"] == [9, 9, 9]


def test_unscored_answers_cost_the_threshold_for_abstaining():
    sure = [answer(n, stated=10) for n in range(100)]
    unknown = [replace(answer(n, stated=10), gold=None) for n in range(100, 130)]
    assert [report_of(rows).abstention.threshold for rows in (sure, sure + unknown)] == [1, None]


def rows_of(count, more=lambda n: {}):
    return [
        {"question": f"{n} + 1?", "gold": n + 1, "response": str(n + 1)} | more(n)
        for n in range(count)
    ]


def test_skipped_rows_count_against_a_gate(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", rows_of(100, lambda n: {"gold": ""} if n < 30 else {}))
    audit = [
        "audit",
        "--responses",
        file,
        "--output",
        tmp_path / "out",
        "--skip-bad-rows",
        "--gate",
    ]
    assert "30 bad rows were skipped" in call(*audit, "accuracy>=0.9", code=3).stderr
    assert "passed" in call(*audit, "accuracy>=0.6").stdout
    again = ["--responses", tmp_path / "out/responses.jsonl", "--output", tmp_path / "again"]
    assert "30 bad rows" in call("audit", *again, "--gate=accuracy>=0.9", code=3).stderr


def test_a_missing_row_may_have_been_a_rare_label():
    rows, rare = [*map(answer, range(400))], Response("x", "Pet?", "newt", "cat")
    assert [outcome(own, "macro_f1>=0.9").passed for own in (rows, [*rows, rare])] == [True, False]
    assert not outcome(rows, "macro_f1>=0.9", skipped=1).passed


@pytest.mark.parametrize("gold", ["[1, 2]", '{"a": 1,}'])
def test_a_json_gate_counts_the_golds_that_were_not_judged_as_json(gold):
    rows = [
        Response(n, f"q{n}", *(['{"a": 1}'] * 2 if n % 2 else [gold, "Oh ["])) for n in range(200)
    ]
    assert "100 responses have no value" in outcome(rows, "json_valid_rate>=0.9").reason


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (rows_of(70), "30 problems are not in both"),
        (
            rows_of(100, lambda n: {"confidence": None if n < 30 else 1}),
            "30 responses have no value",
        ),
    ],
)
def test_what_b_lacks_counts_against_a_comparisons_gate(tmp_path, rows, cause):
    for name, own in (("a", rows_of(100)), ("b", rows)):
        stated = [{"confidence": 1} | row for row in own]
        call(
            "audit", "--responses", jsonl(tmp_path / "r.jsonl", stated), "--output", tmp_path / name
        )
    versus = ["--output", tmp_path / "versus", "--gate", "brier<=0.05"]
    assert cause in call("compare", tmp_path / "a", tmp_path / "b", *versus, code=3).stderr
    assert "passed" in call("compare", tmp_path / "a", tmp_path / "a", *versus).stdout


def test_traces_that_the_judge_could_not_mark_count_against_a_gate(tmp_path, server):
    server.script = lambda asked: reply("\\boxed{1,1,1}" if "7 + 1" in str(asked) else "Hm.")
    file = jsonl(tmp_path / "a.jsonl", rows_of(100, lambda n: {"response": trace()}))
    judge = ["--judge", "m", "--judge-endpoint", server.url, "--judge-cache", tmp_path / "cache"]
    gate = ["--gate", "commitment_plan>=0.6"]
    first = call("audit", "--responses", file, "--output", tmp_path / "a", *judge, *gate, code=3)
    stored = tmp_path / "a/responses.jsonl"
    again = call("audit", "--responses", stored, "--output", tmp_path / "b", *gate, code=3)
    for done in (first, again):
        assert "commitment_plan is 1 " in done.stderr
        assert "90 responses have no value" in done.stderr


def test_responses_that_a_probe_left_out_count_against_a_gate(server):
    adder = Adder()
    server.script = lambda asked: reply("7") if "Add 1" in str(asked) else adder(asked)
    how = Audit(probes=["truncation"], gates=["no_reasoning_change_rate>=0.7"])
    generator = EndpointGenerator(Endpoint(model="m", url=server.url))
    found = ModelAudit.of_model(generator, sums(), how, 0, is_served=True).report("test")
    assert found.metrics["no_reasoning_change_rate"].low > 0.7
    assert "15 responses have no value" in found.gates[0].reason
