"""The release's job files, and its page of settings, mean here what they meant there."""

import json
import re

import pytest
import yaml

from refine_core import load_job
from tests.helpers import report
from tests.promises.release import run

METHODS = ["sft", "grpo", "ppo", "refine", "refiner", "crystal", "hindsight"]
SERVED = {"model": "m", "url": "http://127.0.0.1:1/v1"}
TEACHER = {"teacher": SERVED}


def at(method, *places, **needed):
    return [(method, place, needed) for place in places]


# For each heading of the page: a method, where its job has these keys, and what they need there.
PLACES = {
    "Every job": at("sft", ""),
    "`data`": at("sft", "data"),
    "A source in `data.train` or `data.eval`": at(
        "sft",
        "data.train.0",
        "data.eval.0",
        data={"train": [{"path": "a"}], "eval": [{"path": "b"}]},
    ),
    "`checkpoint`": at("sft", "checkpoint"),
    "`resources`": at("sft", "resources"),
    "`audit`": at("sft", "audit"),
    "`judge`, beside the keys that it shares with `teacher`": at("sft", "judge", judge=SERVED),
    "`sft`": at("sft", "sft"),
    "`grpo` and `ppo`, beside the keys of `sft` up to `eval_samples`": at("grpo", "grpo")
    + at("ppo", "ppo"),
    "`grpo` adds": at("grpo", "grpo"),
    "`ppo` adds": at("ppo", "ppo"),
    "`lora`, in any training stage": at("sft", "sft.lora", sft={"lora": {}}),
    "`method: grpo` and `method: ppo` add to their section": at("grpo", "grpo") + at("ppo", "ppo"),
    "An entry of `rewards`": at("grpo", "grpo.rewards.0", grpo={"rewards": [{"judge": SERVED}]}),
    "`method: refine` adds": at("refine", ""),
    "`method: refine`: `teacher`": at("refine", "teacher", **TEACHER),
    "`method: refine`: `traces`": at("refine", "traces", **TEACHER),
    "`method: refine` changes in `sft`": at("refine", "sft", "warmup"),
    "`method: refine`: `warmup` is as `sft`, with": at("refine", "warmup"),
    "`method: refine` changes in `grpo`": at("refine", "grpo"),
    "`method: refiner` adds, beside a `teacher` and `ppo`": at("refiner", ""),
    "`method: refiner`: `generator` is as `teacher`, with": at(
        "refiner", "generator", generator=SERVED
    ),
    "`method: refiner`: `critic_data`": at("refiner", "critic_data"),
    "`method: refiner`: each training stage is as `sft` up to `eval_samples`, with": at(
        "refiner", "warmup", "critic", "loop"
    ),
    "`method: refiner`: `warmup` adds": at("refiner", "warmup"),
    "`method: refiner`: `critic` adds": at("refiner", "critic"),
    "`method: refiner`: `loop` adds": at("refiner", "loop"),
    "`method: refiner` changes in `audit`": at("refiner", "audit"),
    "`method: crystal` adds, beside a `teacher`": at("crystal", ""),
    "`method: crystal`: `knowledge`": at("crystal", "knowledge", **TEACHER),
    "An entry of `knowledge.examples`": at(
        "crystal",
        "knowledge.examples.0",
        knowledge={"examples": [{"question": "Q", "knowledge": "K"}]},
        **TEACHER,
    ),
    "`method: crystal`: `direct` is as `sft` up to `eval_samples`, with": at(
        "crystal", "direct", "imitation"
    ),
    "`method: crystal`: `imitation` is as `direct`, with": at("crystal", "imitation"),
    "`method: crystal` changes in `ppo`": at("crystal", "ppo"),
    "`method: crystal` changes in `audit`": at("crystal", "audit"),
    "`method: hindsight`: `hindsight` is as `sft` up to `eval_samples`, with": at(
        "hindsight", "hindsight"
    ),
    "`hindsight.general_text`": at(
        "hindsight", "hindsight.general_text", hindsight={"general_text": {"data": "a.jsonl"}}
    ),
    "`method: hindsight`: `feedback`": at("hindsight", "feedback"),
    "An entry of `feedback.own`": at(
        "hindsight", "feedback.own.0", feedback={"own": [{"good": "Yes:", "bad": "No:"}]}
    ),
    "`method: hindsight` changes in `audit`": at("hindsight", "audit"),
}


def flat(value, place=""):
    if not isinstance(value, dict | list) or not value:
        return {place: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, own in items for key, leaf in flat(own, f"{place}.{name}").items()}


def section(values, place):
    for part in filter(None, place.split(".")):
        values = values[int(part)] if part.isdecimal() else values.setdefault(part, {})
    return values


def test_each_job_file_is_read_as_it_was(released):
    """With all its defaults, since a job whose defaults move trains another model."""
    jobs = json.loads((released / "jobs.json").read_text())
    assert len(jobs) == 22
    for path, values in jobs.items():
        then, now = flat(values), flat(load_job(released / path).model_dump(mode="json"))
        assert {key: now.get(key, "gone") for key in then} == then, path


@pytest.mark.parametrize("heading", PLACES)
def test_each_documented_setting_takes_its_values_and_has_its_default(released, tmp_path, heading):
    tables = dict(re.findall(r"## (.+)\n\n((?:\|.*\n)+)", (released / "settings.md").read_text()))
    assert tables.keys() == PLACES.keys()
    rows = re.findall(r"^\| `(\w+)` \| (?:required|`(.+?)`) \| (.*)", tables[heading], re.MULTILINE)
    assert len(rows) == tables[heading].count("\n") - 2

    def read(method, place, needed, **keys):
        job = {"name": "n", "method": method, "model": "m", "data": {"train": "a.jsonl"}}
        job = json.loads(json.dumps(job | needed))
        section(job, place).update(keys)
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return section(load_job(tmp_path / "job.yaml").model_dump(mode="json"), place), job

    for where in PLACES[heading]:
        unset, job = read(*where)
        for key, default, meaning in rows:
            if key in section(job, where[1]):
                assert unset[key]
                continue
            default = json.loads(default)
            assert read(*where, **{key: default})[0][key] == unset[key], key
            for choice in re.findall(r"`(\w+)`", meaning.partition("One of ")[2]):
                value = [*{*default, choice}] if isinstance(default, list) else choice
                assert read(*where, **{key: value})[0][key] == value


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_its_smoke_job_runs(warm, released, tmp_path, method):
    """Those that reward random weights for right answers take CHANGELOG.md's upgrade step."""
    command = ["run", released / f"jobs/smoke/{method}.yaml", "--output", "run"]
    if method in ("grpo", "ppo"):
        assert "no step had a signal" in run(warm, tmp_path, *command, code=2)
        command += ["--set", f"{method}.require_signal=false"]
    run(warm, tmp_path, *command)
    assert report(tmp_path / "run/audit")["metrics"]
