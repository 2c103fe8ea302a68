"""`refine check` and `refine run` refuse a model that a training stage would refuse."""

import pytest

from tests.helpers import call, sets
from tests.templates import TEMPLATES, UNTRAINABLE, model_folder

ON_A_GPU = "resources.gpus_per_node=1"
EMBEDDINGS = "lora={target_modules: [embed_tokens]}"
REFUSED = {
    "escaped": ("sft", {"template": UNTRAINABLE["escaped"]}, [], "a reply as it is given"),
    "two headers": ("refine", {"template": UNTRAINABLE["two headers"]}, [], "writes both alike"),
    "early stop": ("grpo", {"template": UNTRAINABLE["early stop"]}, [], "stops at that token"),
    **{
        method: (method, {"template": TEMPLATES["channels"]}, [], "needs plain text")
        for method in ("crystal", "hindsight", "refiner")
    },
    "end token": ("ppo", {"beyond": {"eos_token": "<new>"}}, [], "resize_token_embeddings"),
    "generation config": ("sft", {"max_new_tokens": 0}, [], "must be greater than 0"),
    "a later stage": ("refine", {}, ["grpo.lora={target_modules: [norm]}"], "is not supported"),
    "no matrix": ("sft", {}, ["sft.lora={target_modules: [norm]}"], "is not supported"),
    "vllm": ("grpo", {"tied": True}, [f"grpo.{EMBEDDINGS}", ON_A_GPU], "vLLM would apply"),
}


def check(command, folder, method, keys, code):
    keys = sets(f"model={folder / 'base'}", *keys)
    job = f"jobs/smoke/{method}.yaml"
    return call(command, job, "--output", folder / "run", *keys, code=code).stderr


@pytest.mark.parametrize("name", REFUSED)
def test_the_check_names_the_fault(tmp_path, name):
    method, model, keys, cause = REFUSED[name]
    model_folder(tmp_path / "base", **model)
    assert cause in check("check", tmp_path, method, keys, 2)


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["escaped", "crystal", "a later stage"])
def test_a_run_is_refused_before_its_first_stage(tmp_path, name):
    method, model, keys, cause = REFUSED[name]
    model_folder(tmp_path / "base", **model)
    assert cause in check("run", tmp_path, method, keys, 2)
    assert not (tmp_path / "run").exists()


def test_a_critics_own_model_is_checked(tmp_path):
    model_folder(tmp_path / "base")
    critic = model_folder(tmp_path / "critic", TEMPLATES["channels"], beyond={"eos_token": "<new>"})
    said = check("check", tmp_path, "refiner", [f"critic.model={critic}"], 2)
    assert "needs plain text" in said
    assert "resize_token_embeddings" in said


def test_what_can_be_trained_passes_and_its_own_form_is_shown(tmp_path):
    model_folder(tmp_path / "base", TEMPLATES["channels"], tied=True, temperature=0.6)
    said = check("check", tmp_path, "sft", [f"sft.{EMBEDDINGS}"], 0)
    assert "     loss | <|channel|>" in said
    check("check", tmp_path, "grpo", [f"grpo.{EMBEDDINGS}", ON_A_GPU, "engine=transformers"], 0)
