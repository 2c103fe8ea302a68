import json

import pytest

from refine_core.audit.job import AuditedJob
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.data.records import Answer, Preference, Response
from refine_core.data.sources import hold_out
from refine_core.errors import InputError
from refine_core.stages import pairs


class PairsJob(AuditedJob):
    metrics = pairs.METRICS


def record(id_, *ranked, turns=None):
    texts = turns or [f"Question {id_}"]
    prompt = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return Preference(id_, tuple(prompt), tuple(Answer(*each) for each in ranked))


def report_on(records, rewards, longer):
    rankings = pairs.rankings_of(records)
    audited = ModelAudit.of([Response.to(r.problem, "x") for r in rankings], Audit())
    audited.method = PairsJob
    pairs.note_pairs(audited, rankings, rewards, longer)
    return audited.report("test")


def test_rows_of_one_prompt_are_one_ranking_in_which_ties_give_no_pair():
    rows = [
        record(1, ("a", 0), ("b", 1), ("c", 1), turns=["Q"]),
        record(2, ("x", 0), ("y", 1)),
        record(3, ("c", 0), ("a", 1), turns=["Q"]),
    ]
    first, second = pairs.rankings_of(rows)
    assert (first.problem.id, first.answers) == (1, ["a", "b", "c"])
    assert (first.pairs, second.pairs) == ([(0, 1), (0, 2), (2, 0)], [(0, 1)])
    assert first.accuracy([1, 0, 1]) == pytest.approx(2 / 3)
    assert (first.accuracy([1, 0, None]), first.accuracy([None, 0, 1])) == (1, None)


def test_the_turns_of_a_dialogue_are_held_out_together():
    rows = [
        record(f"{n}.{turn}", ("a", 0), ("b", 1), turns=[f"Hello {n}", *["Hi", "More"] * turn])
        for n in range(20)
        for turn in range(3)
    ]
    kept, held = pairs.hold_out_rankings(pairs.rankings_of(rows), 5, 0)
    assert (len(kept), len(held)) == (54, 6)
    assert not {pairs.opening_of(r.problem) for r in kept} & {
        pairs.opening_of(r.problem) for r in held
    }


def test_the_baseline_keeps_the_direction_of_training_even_where_that_loses():
    assert not pairs.longer_wins([record(n, ("a", 0), ("long", 1)) for n in range(3)])
    rows = [record(n, ("long", 0), ("a", 1)) for n in range(30)]
    assert pairs.longer_wins(rows)
    report = report_on(rows, [[1, 0]] * 30, longer=False)
    assert [report.metrics[name].value for name in pairs.METRICS] == [1, 0, 1]
    assert report.metrics["preference_accuracy"].low < 0.95
    assert "The model beats that." in [*pairs.on_pairs(report, "It")][1]


def test_a_prompt_counts_once_and_the_baseline_gets_the_same_pairs():
    many = record(0, ("aaaa", 0), ("bbb", 1), ("cc", 2), ("d", 3))
    rows = [many, record(1, ("long", 0), ("a", 1)), record(2, ("a", 0), ("long", 1))]
    report = report_on(rows, [[3, 2, 1, 0], [0, 1], [0, None]], longer=True)
    found = report.metrics["preference_accuracy"]
    assert (found.value, found.n, report.metrics["length_baseline_accuracy"].value) == (0.5, 2, 1)
    assert any("1 of 8 pairs are left out" in warning for warning in report.warnings)


def test_the_audit_asks_each_prompt_once_and_hashes_every_row(tmp_path):
    rows = [{"prompt": f"Q{n // 2}", "chosen": "yes", "rejected": f"no {n}"} for n in range(40)]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = PairsJob(name="x", method="x", model="m", output="o", data={"train": str(path)})
    data = pairs.preference_data(job)
    once = pairs.asked_once(data)
    assert (len(data.splits.eval), len(once.splits.eval)) == (4, 2)
    assert once.inputs() == data.inputs()


def dialogues(*sizes):
    """For each size, so many that open alike."""
    turns = [(f"Hi {n}", "Hello", f"Q{i}") for n, size in enumerate(sizes) for i in range(size)]
    return [record(n, ("a", 0), ("b", 1), turns=own) for n, own in enumerate(turns)]


def splits_of(tmp_path, records, seed=0):
    sides = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    rows = [{"prompt": each.prompt} | sides for each in records]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = PairsJob(name="x", method="x", model="m", seed=seed, data={"train": str(path)})
    return pairs.preference_data(job).splits


@pytest.mark.parametrize(("sizes", "count"), [((200, *[1] * 9), 1), ((150, *[2] * 400), 64)])
def test_a_common_opening_is_never_held_out(sizes, count):
    rankings = pairs.rankings_of(dialogues(*sizes))
    for seed in range(20):
        kept, held = pairs.hold_out_rankings(rankings, 32, seed)
        assert (len(kept), len(held)) == (sum(sizes) - count, count)


def test_a_common_opening_is_not_set_aside_for_the_audit(tmp_path):
    splits = splits_of(tmp_path, dialogues(200, *[1] * 9), seed=2)
    assert (len(splits.train), len(splits.eval)) == (208, 1)
    with pytest.raises(InputError, match="too many open with the same user turn"):
        splits_of(tmp_path, dialogues(30))


def test_groups_of_usual_sizes_are_drawn_as_any_keys_are():
    rankings = pairs.rankings_of(dialogues(30, *[1, 2, 8] * 20))
    for seed in range(20):
        kept, _ = hold_out(rankings, 4, seed, lambda each: pairs.opening_of(each.problem))
        assert pairs.hold_out_rankings(rankings, 4, seed)[0] == kept
