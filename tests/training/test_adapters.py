"""Starting from a stored adapter: as the model, or to go on training it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from refine_core import InputError
from refine_core.cluster.bundle import Bundle
from refine_core.generation.loading import load_chat
from refine_core.generation.vllm import engine_settings
from refine_core.methods.registry import stages_of
from refine_core.models.loading import ModelSpec, empty_model, load_model
from refine_core.models.names import folder_digest
from refine_core.models.reward_model import RewardModel
from refine_core.runs.checks.preflight import check_inputs
from refine_core.runs.jobs.loading import load_job
from refine_core.runs.record import RunRecord
from refine_core.runs.redo import Redo
from refine_core.runs.stored import open_run
from refine_core.storage.hub import download_model
from refine_core.storage.workspace import Workspace
from refine_core.training.setup import Reference
from tests.export.tools import (
    alone,
    entry,
    export,
    gap,
    job_file,
    load,
    logits,
    pipeline,
    stored_adapter,
    trained,
)
from tests.helpers import job_of, lines, refine
from tests.scripted_hub import MODEL
from tests.storage.test_hub import hub, model  # noqa: F401
from tests.templates import model_folder
from tests.training.test_qlora import checked
from tests.training.test_resume import stop_after
from tests.training.tools import grpo, on_each_step, ppo, sft, weights

SLOW = [pytest.mark.real, pytest.mark.exhaustive]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def base(tmp_path):
    return model_folder(tmp_path / "base")


@pytest.fixture
def first(tmp_path):
    return tmp_path / "first"


def loaded(name):
    return load_model(spec := ModelSpec(str(name), precision="fp32"), load_chat(spec))


def rename_base(adapter, name):
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(name)}))


@pytest.mark.parametrize("kind", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_an_adapter_is_a_model_for_any_engine(base, first, kind):
    expected = stored_adapter(first, base, **kind)
    assert gap(loaded(first), expected) < 1e-4 < 1e-2 < gap(load(base), expected)
    assert gap(load(engine_settings(ModelSpec(str(first)))["model"]), expected) < 1e-4


def test_an_adapter_as_a_model_counts_with_its_base_and_is_merged_anew(base, first):
    stored_adapter(first, base)
    digest, before = folder_digest(str(first)), loaded(first)
    (changed := load(base)).lm_head.weight.data *= 2
    changed.save_pretrained(base)
    assert folder_digest(str(first)) != digest
    torch.testing.assert_close(logits(loaded(first)), 2 * logits(before))


def test_an_adapter_on_the_hub_is_a_model_also_while_the_hub_is_away(hub, model, first):  # noqa: F811
    expected = stored_adapter(first, model)
    rename_base(first, MODEL)
    hub.repos["org/adapter"] = {path.name: path.read_bytes() for path in first.iterdir()}
    assert gap(loaded("org/adapter"), expected) < 1e-4
    hub.script = lambda _: 503
    download_model.cache_clear()
    assert gap(loaded("org/adapter"), expected) < 1e-4


def test_a_reward_model_s_adapter_pays_as_its_merged_model_does(tmp_path):
    stage = trained(tmp_path / "run", alone("reward_model")) / "reward_model"
    asked = [[{"role": "user", "content": "Sum?"}]] * 2, ["4", "It is five."]
    specs = (ModelSpec(str(stage / name), precision="fp32") for name in ("adapter", "model"))
    found, expected = (RewardModel(spec).score(*asked) for spec in specs)
    assert found == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="is a reward model, which writes no answers"):
        loaded(stage / "adapter")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (lambda first: "/no/such/base", "lies on /no/such/base, where there is no model"),
        (lambda first: first, "is its own base"),
        (lambda first: "", "does not name its base"),
        (lambda first: "tiny:seq2seq", "does not load on tiny:seq2seq"),
    ],
)
def test_a_wrong_base_is_explained(base, first, name, cause):
    stored_adapter(first, base)
    rename_base(first, name(first))
    with pytest.raises(InputError, match=cause):
        loaded(first)


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_redo_never_deletes_what_the_job_s_adapter_lies_on(tmp_path, first, name):
    run = trained(tmp_path / "run", alone(lora=None))
    stored_adapter(first, run / "sft/model")
    rename_base(shutil.copytree(first, tmp_path / "second"), first)
    job = load_job(job_file(tmp_path, alone(model=tmp_path / name)))
    with pytest.raises(InputError, match=r"would delete .*sft/model"):
        open_run(job, {}, Workspace.at(run), Redo.of("sft", job), None)
    assert (run / "sft/model/config.json").is_file()


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("two") / "run", pipeline(entry("warm"), entry("next")))


def test_the_check_tells_the_stages_models_apart(two_stages, first):
    copy = shutil.copytree(two_stages / "next/adapter", first)
    for adapter in (two_stages / "next/adapter", copy):
        with pytest.raises(InputError, match=r"act twice. Set model to .*warm/model"):
            checked(lora={"adapter": str(adapter)}, model=str(two_stages / "next/model"))
    lora, base = {"adapter": str(copy)}, two_stages / "next/../warm/model"
    assert not checked(lora=lora, model=str(base)).warnings
    [warning] = checked(lora=lora, model=str(model_folder(first.parent / "model"))).warnings
    assert "was trained on" in warning


def test_an_adapter_notices_that_its_base_was_redone(tmp_path, first):
    run = trained(tmp_path / "run", pipeline(entry("warm", lora=None), entry("next")))
    shutil.copytree(run / "next/adapter", first)
    export(run, exported := tmp_path / "out", "--adapter")
    assert gap(loaded(first), load(run / "next/model")) < 1e-4
    kept = shutil.copytree(base := run / "warm/model", tmp_path / "kept")
    shutil.copy(run / "next/model/model.safetensors", base)
    for adapter in (first, exported):
        with pytest.raises(InputError, match="was trained on other weights"):
            loaded(adapter)
    with pytest.raises(InputError, match="was trained on other weights"):
        checked(lora={"adapter": str(first)}, model=str(base))
    rename_base(first, kept)
    assert gap(loaded(first), load(run / "next/model")) < 1e-4


def test_a_damaged_adapter_is_explained(tmp_path, base, first):
    stored_adapter(first, base)
    (first / "adapter_model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match="check that its files are whole"):
        loaded(first)
    with pytest.raises(InputError, match="check that its files are whole"):
        checked(lora={"adapter": str(first)}, model=base)


def test_the_check_warns_of_an_adapter_s_own_template(base, first):
    stored_adapter(first, base)
    assert not checked(lora={"adapter": str(first)}, model=base).warnings
    (first / "chat_template.jinja").write_text("{{ messages }}")
    [warning] = checked(lora={"adapter": str(first)}, model=base).warnings
    assert f"set chat_template to {first}" in warning


@pytest.mark.real
@pytest.mark.exhaustive
def test_an_adapter_on_a_model_with_its_own_code_is_checked_and_loaded(base, first):
    expected = stored_adapter(first, base)
    code = "import transformers\nclass Own(transformers.LlamaForCausalLM):\n    pass\n"
    Path(base, "own.py").write_text(code)
    config = json.loads((path := Path(base, "config.json")).read_text())
    path.write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}))
    spec = ModelSpec(str(first), precision="fp32", trust_remote_code=True)
    found = load_model(spec, load_chat(spec))
    assert type(empty_model(spec)).__name__ == type(found).__name__ == "Own"
    assert gap(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("train", "penalty"),
    [(grpo, {"beta": 0.1}), pytest.param(ppo, {"kl_coef": 0.1}, marks=pytest.mark.real)],
)
def test_the_reference_keeps_the_starting_adapter(tmp_path, base, first, train, penalty):
    expected, gaps = logits(stored_adapter(first, base)), []

    def compare(step, setup):
        own = logits(setup.model)
        with Reference(setup.model, None)() as reference:
            gaps.append([(x - expected).abs().max() for x in (own, logits(reference))])

    how = {"lora": {"adapter": str(first)}, "learning_rate": 1e-2, "max_steps": 3} | penalty
    with on_each_step(compare):
        train(tmp_path, "mean_id", job={"model": base}, **how)
    assert gaps[0] == [0, 0]
    assert gaps[-1][0] > 0.01 and gaps[-1][1] == 0
    stage = tmp_path / train.__name__
    assert lines(stage / "metrics.jsonl")[-1]["kl"] != 0
    before, after = (load_file(x / "adapter_model.safetensors") for x in (first, stage / "adapter"))
    assert {k: x.shape for k, x in after.items()} == {k: x.shape for k, x in before.items()}
    assert not any(after[key].equal(before[key]) for key in before)
    assert gap(loaded(stage / "adapter"), load(stage / "model")) < 1e-4


def test_an_adapter_that_is_trained_on_resumes(tmp_path, monkeypatch, base, first):
    stored_adapter(first, base, target_modules=["q_proj", "embed_tokens"])
    job = {"model": base, "checkpoint": {"every_steps": 1}}
    how = {"job": job, "lora": {"adapter": str(first)}, "max_steps": 3, "beta": 0.1}
    how |= {"learning_rate": 1e-2, "reward": "mean_id", "eval_size": 0}
    grpo(tmp_path / "whole", **how)
    stop_after(monkeypatch, 2, grpo, tmp_path / "broken", **how)
    grpo(tmp_path / "broken", **how)
    assert torch.equal(weights(tmp_path / "broken/grpo"), weights(tmp_path / "whole/grpo"))


def test_an_adapter_that_is_trained_on_counts_by_its_content_and_is_sent(tmp_path, base, first):
    def changes(adapter):
        job = job_of("sft", sft={"lora": {"adapter": str(adapter)}})
        return record.changes(job, check_inputs(job).hashes, stages_of(job)[0])

    stored_adapter(first, base)
    job = job_of("sft", sft={"lora": {"adapter": str(first)}})
    record = RunRecord.new(job, check_inputs(job).hashes, {})
    assert changes(shutil.copytree(first, tmp_path / "moved")) == []
    stored_adapter(first, base, lora_alpha=1)
    assert changes(first) == ["the content of sft.lora.adapter has changed"]
    assert Bundle(job, "s3://up", imports=True).job["sft"]["lora"]["adapter"].startswith("s3://up/")


def test_an_adapter_whose_base_is_only_here_is_not_sent_as_a_model(base, first):
    stored_adapter(first, base)
    with pytest.raises(InputError, match="a folder that only this machine has"):
        Bundle(job_of("sft", model=str(first)), "s3://up", imports=True)
    rename_base(first, "org/model")
    assert Bundle(job_of("sft", model=str(first)), "s3://up", imports=True).uploads


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ({"use_dora": True}, "has use_dora=True, .* as the job's `model`"),
        ({"modules_to_save": ["lm_head"]}, "has modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "also replaces model.embed_tokens.weight"),
    ],
)
def test_an_adapter_that_cannot_go_on_is_refused(tmp_path, base, first, kind, cause):
    (other := load(base)).model.embed_tokens.weight.data += 1
    stored_adapter(first, base, other, **kind)
    with pytest.raises(InputError, match=rf"sft\.lora\.adapter: .*{cause}"):
        sft(tmp_path, job={"model": base}, lora={"adapter": str(first)})


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"adapter": "a", "r": 4}, "r cannot be changed"),
        ({"bnb_4bit_quant_type": "fp4"}, "needs load_in_4bit"),
    ],
)
def test_a_key_without_effect_is_refused(lora, cause):
    with pytest.raises(InputError, match=cause):
        job_of("sft", sft={"lora": lora})


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "adapter", "code", "said"),
    [
        ("{base}", "{first}", 0, "GB of memory"),
        pytest.param("{first}", None, 0, "GB of memory", marks=SLOW),
        pytest.param("tiny:causal", "{first}", 0, "Make sure that the stage starts", marks=SLOW),
        pytest.param("tiny:seq2seq", "{first}", 2, "does not load on the stage's", marks=SLOW),
        pytest.param("{first}", "{first}", 2, "would act twice", marks=SLOW),
        pytest.param("{base}", "{base}", 2, "There is no adapter", marks=SLOW),
    ],
)
def test_the_check_tries_an_adapter(tmp_path, base, first, model, adapter, code, said):  # noqa: F811
    stored_adapter(first, base)
    model, adapter = (x and x.format(base=base, first=first) for x in (model, adapter))
    job = job_file(tmp_path, alone(model=model, lora={"adapter": adapter}))
    printed = refine("check", job, "--output", tmp_path / "run", code=code).stderr
    assert said in printed
    assert "Cannot check" not in printed


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", [{"fsdp": True}, {"deepspeed": "zero3"}, {}], ids=str)
@pytest.mark.parametrize("as_model", [False, True], ids=["trained on", "as the model"])
def test_two_ranks_start_from_an_adapter_as_one_does(tmp_path, base, first, backend, as_model):
    stored_adapter(first, base)
    job = alone("grpo", *((first, {}) if as_model else (base, {"adapter": str(first)})))
    job["grpo"] |= {"beta": 0.1, "batch_size": 8, "max_steps": 3}
    one = trained(tmp_path / "one", job)
    two = ["--output", tmp_path / "two", "--stage=grpo", "--nproc=2"]
    refine("run", job_file(tmp_path, job | backend), *two)
    found, expected = (lines(x / "grpo/metrics.jsonl") for x in (tmp_path / "two", one))
    assert [x["kl"] for x in found] == pytest.approx([x["kl"] for x in expected], abs=1e-4)
    assert expected[0]["kl"] < 1e-6 < 1e-3 < expected[-1]["kl"]
    assert gap(loaded(tmp_path / "two/grpo/adapter"), load(tmp_path / "two/grpo/model")) < 1e-4
