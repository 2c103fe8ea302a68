import jsonschema
import pytest
import yaml

from refine_core import InputError, load_job
from refine_core.methods.registry import model_stage, own_methods, parts_of, stages_of
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.jobs.schema import job_schema
from tests.helpers import ROOT
from tests.methods.pipeline.tools import (
    PAIRS,
    SMOKE,
    SUMS,
    pipeline,
    smoke_entry,
    values_of,
    written,
)

KINDS = [name for name in own_methods() if name != "pipeline"]
WARM = {"name": "warm", "kind": "sft", "data": SUMS}
RM = {"name": "rm", "kind": "reward_model", "data": PAIRS}
RL = {"name": "rl", "kind": "grpo", "data": SUMS}


def names(job):
    return [stage.name for stage in stages_of(job)]


def test_each_stage_starts_from_the_policy_before_it():
    job = load_job(SMOKE)
    assert names(job) == ["warm", "prefs", "rm", "rm.audit", "rl", "audit"]
    assert [link.start for link in job.links()] == ["base", "warm", "prefs", "prefs"]
    assert job.audit.baselines == ["base", "warm", "prefs"]
    assert model_stage(job) == "rl"


def test_a_named_model_starts_a_branch_and_is_what_it_is_compared_with():
    job = pipeline(
        WARM,
        WARM | {"name": "other", "model": "owner/model", "chat_template": "chatml"},
        WARM | {"name": "on"},
        RL | {"model": "stage:warm"},
        RM,
    )
    assert job.audit.baselines == ["base", "warm", "other.base", "other", "on"]
    assert model_stage(job) == "rl"
    assert job.compared([*job.audit.baselines, "rl"], []) == [
        *(("base", "warm"), ("other.base", "other"), ("other", "on"), ("warm", "rl"))
    ]
    assert job.compared(["base", "on", "rl"], []) == [("base", "rl")]
    checked_with = [(part.job.model, part.job.chat_template) for part in parts_of(job)]
    assert checked_with[1:3] == [("owner/model", "chatml")] * 2
    assert checked_with[3:] == [("tiny:causal", None)] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_any_job_pasted_in_as_a_stage_keeps_its_settings(kind):
    alone = load_job(ROOT / f"jobs/smoke/{kind}.yaml")
    job = pipeline(smoke_entry(kind, name="own"), WARM)
    stored = parse_job(job.model_dump(mode="json"), "run.json")
    assert stored == job
    for each in (job, stored):
        assert each.links()[0].job == alone.model_copy(update={"name": "t"})
    assert [name.removeprefix("own.") for name in names(job)[:-2]] == [
        "own" if name == model_stage(alone) else name for name in names(alone)
    ]


def test_defaults_that_one_section_takes_from_another_outlive_storage():
    job = pipeline(RL | {"tools": ["python"], "sft": {"data": "builtin:calculations"}})
    for each in (job, parse_job(job.model_dump(mode="json"), "run.json")):
        assert each.links()[0].job.sft.tools == each.audit.tools == ["python"]


@pytest.mark.parametrize(
    "data",
    ["a.csv", ["a.csv"], {"path": "a.csv"}, [{"path": "a.csv"}], {"train": "a.csv"}],
)
def test_data_in_any_of_its_forms(data):
    assert pipeline({"kind": "sft", "data": data}).sft.data.train[0].path == "a.csv"


def test_set_reaches_a_stage_by_its_name():
    overrides = ["rl.learning_rate=0.5", "warm.sft.max_steps=9", "rl.lora.r=2", "seed=3"]
    overrides += ["prefs.data=b.csv", "prefs.data.max_train=7", "rm.audit.gates=[ece<=0.1]"]
    job = load_job(SMOKE, overrides)
    assert (job.rl.learning_rate, job.warm.max_steps, job.rl.lora.r) == (0.5, 9, 2)
    assert (job.prefs.data.train[0].path, job.prefs.data.max_train) == ("b.csv", 7)
    assert job.rm.audit.gates == ["ece<=0.1"]
    assert [link.job.seed for link in job.links()] == [3] * 4
    assert job.warm.learning_rate == load_job(SMOKE).warm.learning_rate


@pytest.mark.parametrize(
    ("stages", "keys", "message"),
    [
        ([], {}, "stages: List should have at least 1"),
        ([WARM] * 33, {}, "at most 32"),
        (["sft"], {}, "stages.0: expected a section"),
        ([{"name": "a"}], {}, "stages.0.kind: this key is required"),
        ([{"kind": "dop"}], {}, "no method 'dop'. Did you mean 'dpo'"),
        ([{"kind": "pipeline"}], {}, "cannot hold another"),
        ([WARM, WARM | {"name": "Warm"}], {}, "two stages are named"),
        ([WARM | {"name": "../up"}], {}, "cannot name a folder"),
        ([WARM | {"name": "warm-up"}], {}, "as in warm_up"),
        *(([WARM | {"name": x}], {}, "another meaning") for x in ("audit", "base", "data", "json")),
        ([WARM], {"method": "sft"}, "method: a job with `stages`.*Remove it"),
        ([WARM], {"warm": {"max_steps": 1}}, "Write its keys in its own entry"),
        ([WARM | {"lr": 1}], {}, "warm: unknown key 'lr'. Here that is set by 'learning_rate'"),
        ([WARM | {"max_steps": 1, "sft": {"max_steps": 2}}], {}, "max_steps both in `sft`"),
        ([{"kind": "sft"}], {}, "the stage sft has no data"),
        ([WARM], {"data": {}}, "data: {eval: FILE}"),
        ([WARM], {"data": {"train": "a", "eval": "b"}}, "no stage reads data.train"),
        ([WARM], {"data": {"eval": "b", "max_train": 3}}, "max_train limits the job's own"),
        ([RM], {}, "no stage makes a model that answers"),
        ([RL | {"rewards": [{"model": "stage:rm"}]}, RM], {}, "stage:rm is no earlier stage"),
        (
            [WARM, RL | {"rewards": [{"model": "stage:warm"}]}],
            {},
            "rl.rewards.0, stage:warm writes",
        ),
        ([RM, RL | {"rewards": ["stage:rm"]}], {}, 'write {model: "stage:rm"}'),
        ([RM, RL | {"rewards": [{"model": "rm"}]}], {}, 'write {model: "stage:rm"}'),
        ([RM, RL | {"model": "stage:rm"}], {}, "stage:rm scores answers"),
        ([WARM, RL | {"model": "warm"}], {}, "write `model: stage:warm`"),
        ([WARM, RL | {"chat_template": "chatml"}], {}, "chat_template is for a `model`"),
        ([WARM | {"model": "tiny:causal", "chat_template": "chatml"}], {}, "is first named"),
        ([RM, WARM], {"audit": {"baselines": ["rm"]}}, "'rm' is not an earlier model"),
        ([WARM | {"kind": "refine", "traces": {"source": "teacher"}}], {}, "stage warm, traces."),
    ],
)
def test_a_fault_names_its_cause(tmp_path, stages, keys, message):
    with pytest.raises(InputError, match=message):
        load_job(written(tmp_path, *stages, **keys))


def test_the_faults_of_all_stages_come_at_once_each_with_its_line(tmp_path):
    text = SMOKE.read_text().replace("max_completion_length", "max_completion")
    (path := tmp_path / "job.yaml").write_text(text.replace("max_steps: 4", "max_steps: 0", 1))
    numbers = {line.strip(): n for n, line in enumerate(path.read_text().splitlines(), start=1)}
    with pytest.raises(InputError) as raised:
        load_job(path, ["prefs.beta=-1"])
    said = str(raised.value)
    assert said.startswith("3 problems")
    assert f"line {numbers['max_steps: 0']}: warm.max_steps" in said
    assert f"line {numbers['max_completion: 16']}: rl: unknown key" in said
    assert "--set prefs.beta: prefs.beta" in said


def test_the_schema_knows_the_keys_of_each_kind():
    validator = jsonschema.Draft7Validator(job_schema())
    validator.validate(yaml.safe_load(SMOKE.read_text()))
    validator.validate(values_of(*map(smoke_entry, KINDS), {"kind": "sft", "data": "a.csv"}))
    assert not validator.is_valid(values_of(WARM | {"beta": 0.1}))
    assert not validator.is_valid(values_of({"name": "a"}))
