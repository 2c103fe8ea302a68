import json
from pathlib import Path

import pytest

from refine_core.cluster.bundle import Bundle
from refine_core.errors import InputError
from refine_core.runs.jobs.loading import load_job, parse_job
from tests.helpers import ROOT, job_of, refine


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.syspath_prepend(tmp_path / "here")


def write(name, text=""):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def bundle(method="sft", **keys):
    return Bundle(job_of(method, **keys), "s3://up", imports=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/[sc]*/*.yaml")), ids=str)
def test_a_job_without_local_files_stays_as_it_is(path):
    made = Bundle(job := load_job(path), "s3://up", imports=True)
    assert (parse_job(made.job, ""), made.uploads, made.files) == (job, {}, {})


def test_addresses_follow_the_content_and_sources_keep_their_names():
    sources = [write("a/x.csv", "1"), {"path": write("b/x.csv", "2"), "name": "b"}, "s3://c/x.csv"]
    write("model/config.json")
    keys = {"data": {"train": sources}, "model": "model", "teacher": {"model": "model"}}
    made = bundle("refine", **keys)
    assert [source["name"] for source in made.job["data"]["train"]] == [
        "a/x.csv",
        "b",
        "s3://c/x.csv",
    ]
    assert made.job["model"] == made.job["teacher"]["model"] == made.uploads["model"]
    assert len(set(made.uploads.values())) == 3
    write("a/x.csv", "3")
    again = bundle("refine", **keys).uploads
    assert [name for name in again if again[name] != made.uploads[name]] == ["a/x.csv"]


def test_code_and_settings_go_along_with_what_they_import():
    write("../far/near_by.py", "ONE = 1")
    write("own_package/__init__.py")
    write("own_package/scores.py", "def b(**_): pass")
    rewards = [
        write("../far/r.py", "import near_by\ndef a(**_): pass") + ":a",
        "own_package.scores:b",
    ]
    made = bundle(
        "grpo", grpo={"rewards": rewards}, deepspeed=write("ds.json"), chat_template="chatml"
    )
    assert [r["function"] for r in made.job["grpo"]["rewards"]] == ["outside/r.py:a", rewards[1]]
    expected = (
        "ds.json outside/near_by.py outside/r.py own_package/__init__.py own_package/scores.py"
    )
    assert sorted(made.files) == expected.split()


def test_each_stage_of_a_pipeline_brings_its_files_and_names_of_stages_stay():
    for folder in ("model", "data", "warmup", "stage:rm", "stage:warm"):
        write(f"{folder}/config.json", folder)
    reward = write("code/r.py", "def a(**_): pass") + ":a"
    scorer = write("code/s.py", "def b(**_): pass") + ":b"
    stages = [
        {"name": "warm", "kind": "sft", "model": "data", "chat_template": write("t.jinja")},
        {"name": "rm", "kind": "reward_model", "model": "stage:warm"},
        {
            "name": "rl",
            "kind": "grpo",
            "rewards": [reward, {"model": "stage:rm"}],
            "scorer": scorer,
        },
        {"name": "small", "kind": "distill", "teacher": {"model": "model"}},
        {"name": "fix", "kind": "refiner", "critic": {"model": "warmup"}},
    ]
    stages = [each | {"data": write(f"{each['name']}.csv", each["name"])} for each in stages]
    values = {"name": "a", "model": "a/b", "data": {"eval": write("eval.csv")}, "stages": stages}
    made = Bundle(parse_job(values, ""), "s3://up", imports=True)
    sent = parse_job(made.job, "")
    assert {*made.uploads} == {"data", "model", "eval.csv", *(x["data"] for x in stages)}
    assert sorted(made.files) == ["code/r.py", "code/s.py", "t.jinja"]
    assert [x.data.train[0].path for x in sent.entries] == [made.uploads[x["data"]] for x in stages]
    assert (sent.warm.model, sent.small.teacher.model) == (
        made.uploads["data"],
        made.uploads["model"],
    )
    named = (sent.rm.model, sent.rl.rewards[1].model, sent.fix.critic.model)
    assert named == ("stage:warm", "stage:rm", "warmup")


def test_an_adapter_is_refused_as_a_model_if_its_base_would_stay_behind():
    base = Path(write("base/config.json")).parent.absolute()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    write("tuned/adapter_config.json", json.dumps(config))
    with pytest.raises(InputError, match="only this machine has"):
        bundle(model="tuned")
    made = bundle(model="base", sft={"lora": {"adapter": "tuned"}})
    assert made.job["sft"]["lora"]["adapter"] == made.uploads["tuned"]


def test_an_unchecked_reward_that_names_no_file_is_left_for_the_pod_to_refuse():
    made = Bundle(job_of("grpo", grpo={"rewards": "acuracy"}), "s3://up", imports=False)
    assert (made.job["grpo"]["rewards"], made.files) == ([{"function": "acuracy"}], {})


def test_files_that_cannot_go_along():
    Path("image.png").write_bytes(b"\x89PNG")
    made = bundle()
    made.add_file(write("../a/r.py", "1"))
    for path, message in [
        ("image.png", "not UTF-8"),
        ("none", "No such"),
        (write("../b/r.py"), "both"),
    ]:
        with pytest.raises(InputError, match=message):
            made.add_file(path)


def test_without_a_cluster_the_commands_say_so():
    assert "Set KUBECONFIG" in refine("status", code=2).stderr
    said = refine("data", "pull", "s3://runs/a", "a", code=2).stderr
    assert "no S3 credentials" in said
    assert "names no cluster" in said
