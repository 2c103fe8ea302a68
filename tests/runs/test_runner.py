"""Which stages run, and which changes are refused. Stages that really train are in tests/cli."""

import json
import shutil
import sys

import pytest

from refine_core import InputError, RefineError, TransientError, load_job, run_job
from refine_core.audit.report.schema import Report
from refine_core.storage.files import locked, write_text
from tests.helpers import ROOT, jsonl

ALL = ["warmup", "traces", "sft", "grpo", "audit"]
ROWS = [{"question": f"q{i}", "gold": "1", "solution": f"s{i}"} for i in range(30)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a job with stages that only leave a mark, and returns the names of those that ran."""

    def run(*overrides, fail=None, check=lambda *_: None, **options):
        ran = []

        def worker(order, *_):
            (tmp_path / "run" / order.stage / "result").touch()
            if order.stage == fail:
                raise RefineError("scripted")
            if order.stage == "audit":
                Report("scripted", {}).write(tmp_path / "run/audit")
            ran.append(order.stage)
            return {}, None

        monkeypatch.setattr("refine_core.runs.runner.launch", worker)
        # Such stages need no model and no server.
        monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", check)
        monkeypatch.setattr("refine_core.runs.checks.checkup.check_endpoint", lambda *_: None)
        paths = [f"output={tmp_path / 'run'}", f"data.train={tmp_path / 'train.jsonl'}"]
        run_job(load_job(ROOT / "jobs/smoke/refine.yaml", [*paths, *overrides]), **options)
        return ran

    jsonl(tmp_path / "train.jsonl", ROWS)
    return run


def test_finished_stages_are_skipped_and_a_failure_is_recorded(run, tmp_path):
    with pytest.raises(RefineError):
        run(fail="sft")
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert [s["state"] for s in stages.values()] == ["done", "done", "failed", "pending", "pending"]
    assert stages["sft"]["error"] == "scripted"
    assert run("sft.learning_rate=1e-9") == ALL[2:]
    assert run("sft.learning_rate=1e-9") == []


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ("seed=1", "warmup"),
        ("variant=plain", "warmup"),
        ("grpo.problems=20", "warmup"),
        ("traces.samples=3", "traces"),
        ("teacher.model=tiny:causal", "traces"),
        ("sft.lora={}", "sft"),
        ("grpo.rules=upstream", "grpo"),
        ("data.max_eval=5", "audit"),
    ],
)
def test_a_change_stops_the_run_until_its_stage_is_redone(run, tmp_path, change, stage):
    run()
    before = (tmp_path / "run/run.json").read_bytes()
    with pytest.raises(InputError, match=f"--redo {stage} "):
        run(change)
    assert (tmp_path / "run/run.json").read_bytes() == before
    (tmp_path / "run/audit/old").touch()
    assert run(change, redo=stage) == ALL[ALL.index(stage) :]
    assert not (tmp_path / "run/audit/old").exists()


@pytest.mark.parametrize("work", ["checkpoints/step-2/manifest.json", "partial/a/b/0.json"])
def test_an_open_stage_that_has_saved_work_is_protected_too(run, tmp_path, work):
    with pytest.raises(RefineError):
        run(fail="sft")
    write_text(tmp_path / "run/sft" / work, "{}")
    with pytest.raises(InputError, match=r"sft\.learning_rate was 0\.003, and is now 0\.5"):
        run("sft.learning_rate=0.5")


def test_data_counts_by_its_content(run, tmp_path):
    run()
    assert (
        run(f"data.train={shutil.copy(tmp_path / 'train.jsonl', tmp_path / 'moved.jsonl')}") == []
    )
    swapped = "{solution: question, question: solution}"
    with pytest.raises(InputError, match=r"data\.train"):
        run(f"data.train={{path: {tmp_path / 'train.jsonl'}, columns: {swapped}}}")
    jsonl(tmp_path / "train.jsonl", [ROWS[0] | {"gold": "2"}, *ROWS[1:]])
    with pytest.raises(InputError, match=r"the content of data\.train has changed"):
        run()


def test_resources_checkpoints_and_addresses_may_change(run):
    run("teacher={model: m, url: 'http://127.0.0.1:1/v1'}")
    moved = "teacher={model: m, url: 'http://127.0.0.1:2/v1', concurrency: 2}"
    assert run(moved, "resources.nodes=2", "checkpoint.keep=5", "sft.eval_steps=7") == []
    assert run(moved, "deepspeed=zero2", "audit.batch_size=3") == []


def test_a_job_with_fewer_stages_does_not_wipe_another_run(run, tmp_path):
    run()
    with pytest.raises(InputError, match="method was 'refine'"):
        run_job(load_job(ROOT / "jobs/smoke/sft.yaml", [f"output={tmp_path / 'run'}"]))
    assert all((tmp_path / "run" / name).is_dir() for name in ALL)


def test_one_stage_at_a_time(run):
    with pytest.raises(InputError, match="sft needs warmup first"):
        run(stage="sft")
    with pytest.raises(InputError, match="Did you mean 'warmup'"):
        run(redo="warm")
    assert (run(stage="warmup"), run(stage="traces"), run()) == (ALL[:1], ALL[1:2], ALL[2:])


def test_a_folder_that_is_in_use_or_is_not_ours_is_left_alone(run, tmp_path):
    with locked(tmp_path / "run"), pytest.raises(InputError, match="Another run"):
        run()
    write_text(tmp_path / "run/sft/notes.txt", "mine")
    with pytest.raises(InputError, match="is not a run, but already holds 'sft'"):
        run()


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), ('{"format_version": 2}', "newer Refine")]
)
def test_a_record_that_cannot_be_read_is_not_overwritten(run, tmp_path, content, message):
    run()
    (tmp_path / "run/run.json").write_text(content)
    with pytest.raises(InputError, match=message):
        run(redo="warmup")
    assert (tmp_path / "run/run.json").read_text() == content


def test_redoing_a_stage_never_deletes_the_jobs_own_input(run, tmp_path):
    run()
    model = tmp_path / "run/sft/model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"would delete .*sft/model"):
        run(f"model={model}", redo="warmup")
    assert model.is_dir()
    assert run() == []


def test_a_served_teachers_traces_serve_another_student(run):
    teacher = "teacher={model: m, url: 'http://127.0.0.1:1/v1'}"
    run(teacher)
    with pytest.raises(InputError, match="--redo sft "):
        run(teacher, "model=other/model")
    assert run(teacher, "model=other/model", "precision=fp32", redo="sft") == ALL[2:]


def test_a_change_in_how_problems_are_divided_is_explained(run):
    run()
    with pytest.raises(
        InputError, match=r"was .* 3 left fresh for grpo\.problems, and is now .* 6"
    ):
        run("grpo.problems=20")


@pytest.mark.parametrize("again", [None, "sft"])
def test_a_redo_that_is_killed_while_it_deletes_leaves_nothing_to_resume_from(
    run, tmp_path, monkeypatch, again
):
    run()
    write_text(old := tmp_path / "run/sft/checkpoints/step-2/manifest.json", "{}")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("refine_core.storage.store.FolderStore.delete", lambda *_: sys.exit())
        run("sft.learning_rate=0.5", redo="sft")
    assert old.exists()
    assert run("sft.learning_rate=0.5", redo=again) == ALL[2:]
    assert not old.exists()


def test_a_batch_that_the_ranks_cannot_share_is_refused_before_any_stage(run, tmp_path):
    with pytest.raises(InputError, match=r"warmup\.batch_size=4 .* 3 ranks.* such as 6"):
        run(nproc=3)
    with pytest.raises(InputError, match=r"sft\.batch_size=4 .* per_device_train_batch_size=4"):
        run("sft.per_device_train_batch_size=4", nproc=2)
    assert not (tmp_path / "run").exists()


def test_an_optimizer_in_a_deepspeed_file_is_a_setting(run, tmp_path):
    run()
    own = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Lion"}}
    (tmp_path / "ds.json").write_text(json.dumps(own))
    with pytest.raises(InputError, match="deepspeed's optimizer and scheduler has changed"):
        run(f"deepspeed={tmp_path / 'ds.json'}")


def test_a_resume_is_not_checked_anew_but_a_stage_that_never_started_is(run):
    checked = []

    def note(job, stages, *_):
        checked.append([stage.name for stage in stages])

    with pytest.raises(RefineError):
        run(fail="traces", check=note)
    run(stage="traces", check=note)
    run(check=note)
    assert checked == [ALL, ALL[2:]]


def test_a_store_that_is_away_stays_a_passing_fault(run, monkeypatch):
    def away(*_):
        raise TransientError("away")

    monkeypatch.setattr("refine_core.storage.workspace.Workspace.for_output", away)
    with pytest.raises(TransientError):
        run(check=lambda *given: given[-1].faults.add(InputError("The hub is away too.")))


def test_a_stage_runs_on_a_python_without_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)
    job = load_job(ROOT / "jobs/smoke/sft.yaml", [f"output={tmp_path}", "sft.max_steps=1"])
    assert (run_job(job, stage="sft") / "sft/model/model.safetensors").is_file()
