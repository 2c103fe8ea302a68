import pytest

from refine_core import InputError
from refine_core.data.remarks import keeping_remarks
from refine_core.runs.checks.preflight import check_inputs
from tests.helpers import call, jsonl
from tests.methods.pipeline.test_settings import KINDS, RL, RM, WARM
from tests.methods.pipeline.tools import PAIRS, pipeline, smoke_entry, written


def sums(first, last):
    return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(first, last)]


def test_one_check_finds_the_faults_of_every_stage(tmp_path):
    stages = [
        WARM | {"data": "gone.jsonl"},
        {"name": "prefs", "kind": "dpo", "data": PAIRS, "lora": {"target_modules": ["nothing"]}},
        RM | {"max_length": 2},
        RL | {"rewards": ["gone.py:paid"]},
    ]
    said = call("check", written(tmp_path, *stages), code=2).stderr
    assert "4 problems" in said
    assert "- warm: Cannot read gone.jsonl" in said
    assert "- prefs.lora.target_modules" in said
    assert "rm.max_length" in said
    assert "- rl: " in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stage_sets_rows_aside_only_for_its_audit_or_if_they_are_pairs(kind):
    entry = smoke_entry(kind, name="own")
    entry = {key: entry[key] for key in entry.keys() - {"audit"}}
    job = pipeline(entry | {"data": {"train": entry["data"]["train"], "max_train": 40}}, WARM)
    rows = check_inputs(job).rows
    if job.own.is_audited:
        assert kind in ("reward_model", "refiner", "crystal")
        assert rows["own.data.train"] + rows["own.data.eval"] == 40
    elif kind in ("dpo", "hindsight"):
        assert (rows["own.data.train"], rows["own.data.train, set aside"]) == (36, 4)
    else:
        assert (rows["own.data.train"], rows.get("own.data.eval")) == (40, None)


def test_rows_set_aside_are_audited_only_if_no_stage_trains_on_them(tmp_path):
    shared = jsonl(tmp_path / "shared.jsonl", sums(0, 100))
    other = jsonl(tmp_path / "other.jsonl", sums(50, 150))
    stages = [{"kind": "sft"}, {"kind": "grpo"}]
    rows = check_inputs(pipeline(*stages, data={"train": str(shared)})).rows
    assert [rows[key] for key in ("sft.data.train", "grpo.data.train", "data.eval")] == [90, 90, 10]
    leaky = pipeline(*stages, WARM | {"data": str(other)}, data={"train": str(shared)})
    audited = check_inputs(leaky).graded["data.eval"]
    assert 0 < len(audited) < 10
    assert all(int(row.gold) <= 50 for row in audited)


def test_a_stage_is_checked_with_its_own_scorer(tmp_path):
    labels = jsonl(tmp_path / "a.jsonl", [{"question": f"Q{n}", "answer": "no"} for n in range(9)])
    entry = RL | {"data": str(labels), "scorer": "json"}
    said = call("check", written(tmp_path, WARM, entry), code=2).stderr
    assert "rl.data.train: 9 of 9 golds are not valid JSON" in said
    assert "data.eval: every gold matches itself in the grader, by the scorer math" in said


def test_outside_a_pipeline_a_stage_cannot_be_named():
    job = "jobs/smoke/grpo.yaml"
    said = call("check", job, "--set", "grpo.rewards=[{model: 'stage:rm'}]", code=2).stderr
    assert "stage:rm names a stage" in said


@pytest.mark.parametrize("count", [30, 12_000])
def test_a_reward_model_is_audited_on_pairs_that_an_earlier_stage_left_alone(tmp_path, count):
    rows = [{"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "No"} for n in range(count)]
    file = str(jsonl(tmp_path / "pairs.jsonl", rows))
    prefs, rm = pipeline({"kind": "dpo", "data": file}, RM | {"data": file}).links()
    assert len(rm.splits.eval) == min(count // 10, 1000)
    assert not {row.id for row in rm.splits.eval} & {row.id for row in prefs.splits.train}


def test_an_audit_of_rows_that_an_earlier_stage_learns_is_refused(tmp_path):
    file = str(jsonl(tmp_path / "sums.jsonl", sums(0, 50)))
    stages = [WARM | {"data": file}, RL | {"data": file, "audit": {}}]
    with pytest.raises(InputError, match="rl: earlier stages train on 5 of the 5 rows of its"):
        check_inputs(pipeline(*stages))
    assert check_inputs(pipeline(stages[0], stages[1] | {"model": "stage:base"}))


def test_the_check_warns_of_audited_rows_in_any_stage(tmp_path):
    first, test = jsonl(tmp_path / "a.jsonl", sums(0, 9)), jsonl(tmp_path / "b.jsonl", sums(6, 14))
    stages = [WARM | {"data": str(first)}, RL | {"scorer": "exact"}]
    with keeping_remarks() as said:
        check_inputs(pipeline(*stages, data={"eval": str(test)}))
    assert said[0] == "warm trains on 3 of the 8 rows of data.eval."
    assert said[1].startswith("rl has a scorer of its own")


def test_a_stage_may_limit_the_jobs_rows():
    stages = [{"kind": "sft", "data": {"max_train": 5}}, {"kind": "grpo"}]
    data = {"train": "builtin:arithmetic", "eval": "builtin:arithmetic", "max_train": 9}
    rows = check_inputs(pipeline(*stages, data=data | {"max_eval": 2})).rows
    assert rows == {"sft.data.train": 5, "grpo.data.train": 9, "data.eval": 2}
