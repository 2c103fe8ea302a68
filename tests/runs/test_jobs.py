import pytest

from refine_core import InputError, load_job
from refine_core.cli.commands.demo import JOB as DEMO
from refine_core.methods.registry import own_methods, stages_of
from refine_core.runs.checks.preflight import check_inputs
from tests.helpers import ROOT

SHIPPED = [DEMO, *sorted(p for p in ROOT.glob("jobs/*/*.yaml") if p.parent.name != "manifests")]
SMOKE = ROOT / "jobs/smoke/refine.yaml"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_shipped_job_loads(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = load_job(path)
    assert stages_of(job)[-1].name == "audit"
    if path.parent.name != "cluster":
        assert min(check_inputs(job).rows.values()) > 0


def test_each_method_has_a_job_of_each_size():
    found = {(path.parent.name, load_job(path).method) for path in SHIPPED}
    assert found >= {
        (size, method) for size in ("smoke", "laptop", "cluster") for method in own_methods()
    }


def test_overrides_reach_any_key_and_text_stays_text():
    overrides = ["sft.learning_rate=1e-5", "name=007", "grpo.lora={r: 4}", "data.max_train=null"]
    job = load_job(SMOKE, [*overrides, "data.train=a: b #1.csv", "teacher.model=no"])
    assert (job.sft.learning_rate, job.name, job.grpo.lora.r) == (1e-5, "007", 4)
    assert (job.data.max_train, job.data.train[0].path, job.teacher.model) == (
        None,
        "a: b #1.csv",
        "no",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.learning_rat=1", "sft: unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ("method=refin", "Did you mean 'refine'"),
        ("sft.batch_size=0", "sft.batch_size: .* greater than or equal to 1"),
        ("sft.batch_size=true", "batch_size is not a switch"),
        ("sft.learning_rate=nan", "finite"),
        ("sft=3", "sft: expected a section"),
        ("sft.per_device_train_batch_size=3", "does not divide batch_size=4"),
        ("sft.overlong=truncate", "sft.overlong"),
        ("grpo.batch_size=6", "such as 8"),
        ("grpo.top_p=0.8", "biases the gradient"),
        ("traces.source=teacher", "the job has none"),
        ("audit.baselines=[grpo]", "Use one of: base, warmup, sft"),
        ("teacher={model: m, url: 'localhost:8000'}", "not an HTTP address"),
        ("data.eval={path: a, weight: 2}", "Remove `weight`"),
        ("model.x=1", "holds a value, not a section"),
        ("sft", "key=value"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(override, message):
    with pytest.raises(InputError, match=message):
        load_job(SMOKE, [override])


def test_a_password_in_an_address_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="api_key_env") as error:
        load_job(SMOKE, ["teacher={model: m, url: 'http://me:hunter2@localhost/v1'}"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a job"),
        ("method: sft\nseed: 1\nseed: 2", "line 3: .*'seed' is there twice"),
        ("method: sft\n\tseed: 1", "line 2: not valid YAML"),
        ("method: sft", "(?s)name: this key is required.*model: this key is required"),
    ],
)
def test_a_bad_job_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_job(tmp_path / "job.yaml")


def test_an_override_changes_one_use_of_an_alias(tmp_path):
    head = "name: a\nmethod: refine\nmodel: m\ndata: {train: t}\n"
    (tmp_path / "job.yaml").write_text(head + "warmup: &both {batch_size: 8}\nsft: *both")
    job = load_job(tmp_path / "job.yaml", ["sft.batch_size=2"])
    assert (job.warmup.batch_size, job.sft.batch_size) == (8, 2)


def test_numbers_are_not_read_in_other_bases(tmp_path):
    head = "name: 1:30\nmethod: sft\nmodel: m\ndata: {train: t}\n"
    (tmp_path / "job.yaml").write_text(head + "seed: 010")
    job = load_job(tmp_path / "job.yaml")
    assert (job.name, job.seed) == ("1:30", 10)


def test_every_bad_key_is_named_with_its_line_and_nothing_that_follows_from_one(tmp_path):
    lines = ["name: a", "method: grpo", "model: 7", "data: {train: t}", "grpo:", "  lr: 1"]
    lines += ["  batch_size: many", "  num_generations: 6", "checkpoint: {keep: 0}"]
    (tmp_path / "job.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError) as raised:
        load_job(tmp_path / "job.yaml", ["seed=x"])
    places = [line.split(": ")[0].rpartition(", ")[2] for line in str(raised.value).splitlines()]
    assert places == ["5 problems:", "- --set seed", "line 3", "line 6", "line 7", "line 9"]
