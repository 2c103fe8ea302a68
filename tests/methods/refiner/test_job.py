import json
import re
import shutil
import subprocess

import pytest

from refine_core import InputError
from refine_core.cluster.bundle import Bundle
from refine_core.methods.refiner.method import REFINER, _given
from refine_core.runs.checks.preflight import check_inputs
from refine_core.runs.record import RunRecord
from tests.helpers import REFINE, ROOT, job_of, jsonl, lines, refine, report
from tests.methods.refiner.test_training import DATA, run_stage

OWN_TASK = re.search(r"```python\n(.*?)```", (ROOT / "docs/refiner.md").read_text(), re.DOTALL)[1]
ROWS = [{"question": q, "steps": " ".join(sorted(q.split()))} for q in ("b a", "a c", "c b", "d a")]


def test_the_manuals_task_from_its_data_to_its_answers(tmp_path):
    (folder := tmp_path / "first").mkdir()
    (folder / "sorting.py").write_text(OWN_TASK)
    path = str(jsonl(folder / "rows.jsonl", ROWS))
    how = {"batch_size": 4, "learning_rate": 3e-3, "max_steps": 100, "dropout": False}
    job = {
        "name": "s",
        "method": "refiner",
        "model": "tiny:causal",
        "held_out": 0,
        "precision": "fp32",
        "task": f"{folder}/sorting.py:Sorting",
        "data": {"train": path, "eval": path},
        "warmup": how,
        "critic_data": {"max_tokens": 4},
        "critic": how | {"model": "warmup", "max_steps": 4, "lora": {"r": 2}},
        "loop": how | {"learning_rate": 1e-5, "max_steps": 2, "max_completion_length": 4},
        "ppo": {"batch_size": 4, "max_steps": 1, "max_completion_length": 4},
        "audit": {"max_tokens": 8, "baselines": ["ppo"], "gates": "critic_fixed_rate@1>=0"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    refine("run", folder / "job.yaml", "--output", folder / "run")
    assert report(folder / "run/audit")["gates"][0]["passed"]
    check_the_report(folder / "run", tmp_path / "versus")
    check_that_other_golds_change_only_the_oracle(folder, job, tmp_path)
    check_ask(folder / "run")


def check_the_report(run, versus):
    found = report(run / "audit")
    assert [curve["stage"] for curve in found["curves"]] == ["warmup", "critic", "loop"]
    assert "rewards/bleu/mean" in lines(run / "ppo/metrics.jsonl")[0]
    assert "upper bound" in (run / "audit/report.html").read_text()
    refine("compare", run / "audit/ppo", run, "--output", versus)
    assert report(versus)["metrics"]["oracle_fixed_rate@3"]["n"] == 4


def check_that_other_golds_change_only_the_oracle(folder, job, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("audit"))
    other = [row | {"steps": row["steps"][::-1]} for row in ROWS]
    data = job["data"] | {"eval": str(jsonl(tmp_path / "other.jsonl", other))}
    run_stage(
        tmp_path / "run",
        "audit",
        **{k: job[k] for k in job if k != "method"} | {"data": data},
    )
    old, new = (lines(place / "run/audit/evidence.jsonl") for place in (folder, tmp_path))
    assert {a["test"] for a, b in zip(old, new, strict=True) if a != b} == {"oracle", "control"}


def check_ask(run):
    printed = refine("ask", run, "b a").stdout
    assert re.fullmatch(
        r"Problem: b a\nTry 1: .*\nAnswer: .*\nFeedback: .*\nStop: .*", printed, re.DOTALL
    )
    typed = "word 0 is misplaced\nTry harder\n"
    command = [*REFINE, "ask", run, "b a", "--interactive"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
    assert re.findall(r"^Try (\d):", done.stdout, re.MULTILINE) == ["1", "2", "3"]
    assert done.stderr.count("may ignore this") == 1


def test_a_changed_task_file_is_noticed_and_sent_to_a_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.py").write_text(OWN_TASK)
    (tmp_path / "warmup").mkdir()
    keys = {"task": "t.py:Sorting", "critic": {"model": "warmup"}}
    job = job_of("refiner", data={"train": str(jsonl(tmp_path / "d.jsonl", ROWS))}, **keys)
    made = Bundle(job, "s3://up", imports=True)
    assert (made.files, made.job["critic"]) == ({"t.py": OWN_TASK}, keys["critic"])
    elsewhere = job_of("refiner", critic={"model": "./warmup"})
    assert Bundle(elsewhere, "s3://up", imports=True).job["critic"]["model"].startswith("s3://up/")
    record = RunRecord.new(job, check_inputs(job).hashes, {})
    (tmp_path / "t.py").write_text(f"{OWN_TASK}\n# Changed.")
    changes = record.changes(job, check_inputs(job).hashes, REFINER.stages(job)[0])
    assert changes == ["the content of task has changed"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return steps[-1]", "return steps[9]", r"IndexError: .*t.py, line 16\)"),
        ("def oracle", "def other", "abstract method '?oracle"),
        ("Sorting(Task)", "Sorting", "must be a subclass of refine_core.Task"),
        ("word != gold[i]", "True", "faults them against themselves"),
        ("== sorted(question.split())", "== []", "line 1, field 'steps': .* cannot read 'a b'"),
    ],
)
def test_a_faulty_task_is_named_before_training(tmp_path, old, new, message):
    (tmp_path / "t.py").write_text(OWN_TASK.replace(old, new))
    data = {"train": str(jsonl(tmp_path / "d.jsonl", ROWS))}
    with pytest.raises(InputError, match=message):
        check_inputs(job_of("refiner", task=f"{tmp_path}/t.py:Sorting", data=data))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "maths"}, "Did you mean 'math'"),
        ({"task": "logic"}, "the task logic cannot read"),
        ({"critic_data": {"written": 1}}, "needs a teacher"),
        ({"teacher": {"model": "t"}}, "nothing to do"),
        ({"critic_data": {"perturbed": 0, "tries": 0}}, "would see no mistake"),
        ({"generator": {"model": "g"}, "critic": {"model": "warmup"}}, "has no warm-up"),
        ({"generator": {"model": "g"}, "audit": {"baselines": ["base"]}}, "no earlier models"),
        ({"audit": {"samples": 4}}, "samples has no effect"),
        ({"audit": {"gates": "auroc>0.5"}}, "names no metric"),
        ({"audit": {"gates": "critic_fixed_rate@K>0"}}, "Did you mean 'critic_fixed_rate@1'"),
        ({"judge": {"model": "j"}}, "asks no judge"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        check_inputs(job_of("refiner", data=DATA, **keys))


def test_a_gate_on_a_round_that_is_not_run_gets_a_warning():
    gates = ["critic_fixed_rate@2>0", "oracle_fixed_rate@2>0"]
    [warning] = job_of("refiner", audit={"gates": gates}).gates_in_vain()
    assert gates[0] in warning


def test_problems_that_differ_only_in_their_numbers_count_as_seen(tmp_path, capsys):
    train, held = ([{"question": f"Double {n}.", "equation": f"{n} * 2"}] for n in (3, 4))
    data = {"train": jsonl(tmp_path / "a", train), "eval": jsonl(tmp_path / "b", held)}
    check_inputs(job_of("refiner", data={key: str(path) for key, path in data.items()}))
    assert "1 of the 1 rows of data.eval are also in" in capsys.readouterr().err


def test_copies_in_another_case_are_held_out_together(tmp_path):
    texts = [f"{word} {n}{end}" for word in "abcdefghij" for n, end in ((1, "?"), (2, " ."))]
    rows = [{"question": q, "equation": "3"} for text in texts for q in (text, text.upper())]
    data = {"train": str(jsonl(tmp_path / "d.jsonl", rows)), "eval": "builtin:steps"}
    _, train, [held] = _given(job_of("refiner", data=data))
    assert (len(train), held.question[0] in {p.question[0] for p in train}) == (36, False)


def test_golds_that_are_wrong_or_no_number_are_named(tmp_path, capsys):
    rows = [{"question": f"{a}: 1?", "equation": "1", "answer": a} for a in ("1", "2", "one")]
    path = str(jsonl(tmp_path / "d.jsonl", rows))
    check_inputs(job_of("refiner", data={"train": path, "eval": "builtin:steps"}))
    assert re.search(
        r"their gold. Their ids: 2.\n.*unscored. Their ids: 3", capsys.readouterr().err
    )
