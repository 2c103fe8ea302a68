"""An exported adapter, on the base that it names, is the merged model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from refine_core.models import tiny
from refine_core.models.loading import ModelSpec, whole_location
from tests.export.tools import (
    adapter_config,
    alone,
    base_in_bf16,
    card_of,
    entry,
    export,
    gap,
    load,
    logits,
    on_its_base,
    pipeline,
    snippet,
    stored_adapter,
    trained,
)
from tests.templates import TEMPLATES, model_folder
from tests.training.tools import architecture

SLOW = [pytest.mark.real, pytest.mark.exhaustive]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_adapter_is_the_model(run, stage, *options):
    export(run, out := run.parent / "out", "--adapter", "--stage", stage, *options)
    merged, adapted = load(run / stage / "model"), on_its_base(out)
    assert gap(adapted, merged) < 1e-4
    with adapted.disable_adapter():
        assert gap(adapted, merged) > 1e-2
    assert not (out / "config.json").exists()
    return out


def of_kind(kind):
    def make(folder):
        ends = {"pad_token_id": 257, "bos_token_id": 257, "eos_token_id": 257}
        architecture(kind, vocab_size=258, **ends).bfloat16().save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return make


def tied(folder):
    return model_folder(folder, tied=True)


@pytest.mark.parametrize(
    ("method", "base", "lora", "precision"),
    [
        ("sft", lambda _: "tiny:causal", {"use_rslora": True}, "fp32"),
        ("sft", lambda _: "tiny:seq2seq", {}, "fp32"),
        ("sft", tied, {"target_modules": ["embed_tokens", "q_proj"]}, "fp32"),
        ("reward_model", base_in_bf16, {}, "bf16"),
        pytest.param("sft", of_kind("gemma"), {}, "bf16", marks=pytest.mark.real),
        pytest.param("sft", tied, {"target_modules": ["lm_head"]}, "fp32", marks=SLOW),
        pytest.param("reward_model", lambda _: "tiny:causal", {}, "fp32", marks=SLOW),
        pytest.param("grpo", base_in_bf16, {}, "bf16", marks=SLOW),
        *(pytest.param("sft", of_kind(x), {}, "bf16", marks=SLOW) for x in ("gpt2", "mixtral")),
    ],
)
def test_a_stage_s_adapter_gives_its_merged_logits(tmp_path, method, base, lora, precision):
    job = alone(method, base(tmp_path / "base"), lora, precision=precision)
    out = assert_adapter_is_the_model(trained(tmp_path / "run", job), method)
    assert ("untie them" in card_of(out)[1]) == (base is tied)


def test_an_adapter_with_its_base_inside_may_move(tmp_path):
    export(run := trained(tmp_path / "run", alone()), tmp_path / "out", "--adapter")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert not any(str(tmp_path).encode() in x.read_bytes() for x in moved.rglob("*.*"))
    assert gap(load(whole_location(ModelSpec(str(moved)))), load(run / "sft/model")) < 1e-4


def test_an_adapter_brings_the_end_token_that_training_added(tmp_path):
    base = model_folder(tmp_path / "base", TEMPLATES["no end token"])
    out = assert_adapter_is_the_model(trained(tmp_path / "run", alone(model=base)), "sft")
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (out / name).read_text() == (tmp_path / "run/sft/model" / name).read_text()
    assert (out / "chat_template.jinja").read_text() != TEMPLATES["no end token"]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    stages = [
        entry("warm", lora={"r": 4, "target_modules": ["q_proj", "lm_head"]}),
        entry("rm", "reward_model", {"r": 2}),
        entry("rl", "grpo", {"r": 8, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]}),
        entry("full", lora=None),
        entry("last", lora={"r": 2}),
    ]
    return trained(folder / "run", pipeline(*stages, model=tied(folder / "base")))


@pytest.fixture
def run(chain, tmp_path):
    """A run may move."""
    return shutil.copytree(chain, tmp_path / "run")


@pytest.mark.parametrize(("stage", "rank"), [("rl", 12), ("rm", 6)])
def test_a_chain_of_adapters_is_one_for_the_first_base(chain, run, stage, rank):
    out = assert_adapter_is_the_model(run, stage)
    config = adapter_config(out)
    assert (config["r"], config["base_model_name_or_path"]) == (rank, str(chain.parent / "base"))
    exec(snippet(out, chain.parent / "base"), {})


def test_after_full_training_the_base_is_that_stage_s_model(run):
    out = assert_adapter_is_the_model(run, "last")
    assert adapter_config(out)["base_model_name_or_path"] == str(run / "full/model")
    assert "`refine export RUN --stage full --output DIR`" in card_of(out)[1]
    assert "trained all weights" in export(run, out / "x", "--adapter", "--stage=full", code=2)


def test_another_name_for_the_base_is_checked(chain, run, tmp_path):
    wrong = ["--adapter", "--stage=warm", "--base-model", run / "full/model"]
    assert "was not exported" in export(run, tmp_path / "out", *wrong, code=1)
    assert sorted(tmp_path.iterdir()) == [run]
    copy = shutil.copytree(chain.parent / "base", tmp_path / "copy")
    out = assert_adapter_is_the_model(run, "warm", "--base-model", copy)
    assert adapter_config(out)["base_model_name_or_path"] == str(copy)


def test_an_adapter_in_bf16_is_the_rounded_one(run, tmp_path):
    export(run, tmp_path / "out", "--adapter", "--stage=warm", "--dtype=bf16")
    kept, out = (
        load_file(x / "adapter_model.safetensors") for x in (run / "warm/adapter", tmp_path / "out")
    )
    torch.testing.assert_close(out, {k: x.bfloat16() for k, x in kept.items()}, rtol=0, atol=0)


def test_the_adapter_that_a_job_starts_from_is_part_of_the_export(tmp_path):
    base, patterns = tied(tmp_path / "base"), {"rank_pattern": {"q_proj": 6}}
    stored_adapter(tmp_path / "first", base, **patterns, alpha_pattern={"down_proj": 3})
    run = trained(tmp_path / "run", alone(model=tmp_path / "first", lora={"r": 2}))
    config = adapter_config(assert_adapter_is_the_model(run, "sft"))
    assert (config["r"], config["base_model_name_or_path"]) == (8, base)


def test_resized_embeddings_of_a_starting_adapter_are_kept(tmp_path):
    model = load(base := model_folder(tmp_path / "base"))
    model.resize_token_embeddings(264, mean_resizing=False)
    stored_adapter(tmp_path / "first", base, model)
    run = trained(tmp_path / "run", alone(model=tmp_path / "first"))
    export(run, tmp_path / "out", "--adapter")
    exec(snippet(tmp_path / "out", base), names := {})
    assert logits(names["model"]).shape[-1] == 264
    assert gap(names["model"], load(run / "sft/model")) < 1e-4


@pytest.mark.real
def test_a_starting_adapter_that_cannot_be_joined_is_said_to_be_so(tmp_path):
    stored_adapter(tmp_path / "first", model_folder(tmp_path / "base"), use_dora=True)
    run = trained(tmp_path / "run", alone(model=tmp_path / "first"))
    assert "use_dora=True" in export(run, tmp_path / "out", "--adapter", code=2)
