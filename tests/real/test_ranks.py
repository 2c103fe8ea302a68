"""A job trains alike however it is spread."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from eval.machines import Machines
from refine_core.models import tiny
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import lines, sets
from tests.real.test_resume import has_checkpoint
from tests.templates import model_folder
from tests.training.tools import GENERAL_TEXT, REWARDS, weights

pytestmark = pytest.mark.real
exhaustive = pytest.mark.exhaustive

# With one row held out, one of two ranks has nothing to evaluate.
SETTINGS = {
    "sft": "sft={batch_size: 8, max_steps: 3, learning_rate: 1e-3, max_grad_norm: 0, eval_size: 3}",
    "grpo": "grpo={batch_size: 8, num_generations: 8, max_steps: 3, learning_rate: 1e-3,"
    f" max_grad_norm: 0, max_completion_length: 24, rewards: '{REWARDS}:digits', eval_size: 1}}",
    "ppo": "ppo={batch_size: 8, max_steps: 3, learning_rate: 1e-3, num_ppo_epochs: 1, eval_size: 1,"
    f" max_grad_norm: 0, max_completion_length: 24, rewards: '{REWARDS}:only_odd',"
    " whiten_rewards: true, normalization_samples: 9}",
    "hindsight": "hindsight={batch_size: 8, max_steps: 3, learning_rate: 1e-3, max_grad_norm: 0,"
    " max_masking: 0.5, eval_size: 1, eval_samples: 1}",
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    model, base = tiny.causal(), tmp_path_factory.mktemp("base")
    model.generation_config.eos_token_id = list(range(240, 258))  # For uneven lengths.
    model.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    folders = {}

    def train(method, ranks, *more, code=0):
        if (method, ranks, more) not in folders:
            folder = folders[method, ranks, more] = tmp_path_factory.mktemp(method)
            job = [f"jobs/smoke/{method}.yaml", "--stage", method, "--nproc", ranks]
            job += sets(f"model={base}", "precision=fp32", SETTINGS[method])
            job += sets(GENERAL_TEXT) if method == "hindsight" else []
            with Machines(folder, warm=forking.shared()) as machines:
                more_keys = sets("checkpoint.every_steps=1", "checkpoint.keep=3", *more)
                assert machines.run(*job, *more_keys, "--output", folder) == [code], machines.log()
                assert not re.search(r"Traceback|\wWarning", machines.log())
        return folders[method, ranks, more] / method

    return train


def first_gradient(folder):
    """After one step, Adam's first moment is a tenth of the gradient."""
    state = load_file(folder / "checkpoints/step-1/state/exp_avg-0.safetensors")
    return 10 * torch.cat([state[name].flatten() for name in sorted(state)])


def figures(folder):
    names = ("loss", "grad_norm", "mean_token_accuracy", "reward", "eval_loss", "eval_reward")
    names += ("loss/value", "explained_variance")
    return [
        line[n]
        for line in lines(folder / "metrics.jsonl")
        for n in names
        if line.get(n) is not None
    ]


@pytest.mark.parametrize(
    "method", ["sft", "grpo", "ppo", pytest.param("hindsight", marks=exhaustive)]
)
def test_one_batch_gives_one_gradient_as_1x8_as_4x2_and_on_two_ranks(train, method):
    size = f"{method}.per_device_train_batch_size"
    whole = train(method, 1, f"{size}=8")
    for other in (train(method, 1, f"{size}=2"), train(method, 2, f"{size}=2")):
        gap = (first_gradient(other) - first_gradient(whole)).norm() / first_gradient(whole).norm()
        print(f"{method}: the gradients differ by {gap:.1e} of their length")
        assert gap < 1e-5
        assert figures(other) == pytest.approx(figures(whole), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("method", "ranks", "deepspeed"),
    [
        ("grpo", 2, "zero3_offload"),
        ("ppo", 2, "zero3"),
        pytest.param("ppo", 2, "zero2", marks=exhaustive),
        pytest.param("hindsight", 2, "zero3", marks=exhaustive),
        pytest.param("sft", 1, "zero2", marks=exhaustive),
        pytest.param("sft", 2, "zero2", marks=exhaustive),
        pytest.param("sft", 2, "zero1_offload", marks=exhaustive),
        pytest.param("sft", 2, "zero3", marks=exhaustive),
        pytest.param("grpo", 2, "zero2", marks=exhaustive),
        pytest.param("grpo", 2, "zero2_offload", marks=exhaustive),
    ],
)
def test_deepspeed_trains_the_same_model_and_exports_it_whole(train, method, ranks, deepspeed):
    size = f"{method}.per_device_train_batch_size"
    whole = train(method, 1, f"{size}=8")
    sharded = train(method, ranks, f"{size}=2", f"deepspeed={deepspeed}")
    assert figures(sharded) == pytest.approx(figures(whole), rel=1e-3, abs=1e-6)
    assert_same_model(sharded, whole)


def assert_same_model(folder, expected):
    models = [AutoModelForCausalLM.from_pretrained(each / "model") for each in (folder, expected)]
    assert all(
        weight.numel() and weight.dtype == torch.float32 for weight in models[0].parameters()
    )
    ours, theirs, untrained = (m(torch.arange(40)[None]).logits for m in [*models, tiny.causal()])
    assert (ours - theirs).norm() < 0.01 * (untrained - theirs).norm()
    assert models[0].generation_config == models[1].generation_config


@exhaustive
def test_lora_under_the_users_own_deepspeed_file(train, tmp_path):
    own = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    (tmp_path / "ds.json").write_text(json.dumps(own | {"train_batch_size": "auto"}))
    lora = ("sft.lora={}", "sft.gradient_checkpointing=true")
    assert_same_model(
        train("sft", 2, *lora, f"deepspeed={tmp_path / 'ds.json'}"), train("sft", 1, *lora)
    )


@exhaustive
@pytest.mark.parametrize(
    ("method", "deepspeed", "targets"),
    [("sft", "zero3", "embed_tokens"), ("ppo", "zero2", "embed_tokens, lm_head")],
)
def test_deepspeed_unties_embeddings_that_have_an_adapter(
    train, tmp_path, method, deepspeed, targets
):
    keys = (f"model={model_folder(tmp_path, tied=True)}", f"{method}.learning_rate=1e-2")
    keys += (f"{method}.lora={{target_modules: [{targets}]}}",)
    whole, sharded = train(method, 1, *keys), train(method, 2, *keys, f"deepspeed={deepspeed}")
    assert not json.loads((sharded / "model/config.json").read_text())["tie_word_embeddings"]
    assert torch.allclose(weights(sharded), weights(whole), atol=1e-3)


@exhaustive
def test_weights_that_are_not_gathered_fail_the_export_on_every_rank(train, tmp_path):
    (tmp_path / "spoil.py").write_text(
        "def lose_weights(completions, **_):\n"
        "    from refine_core.training import export\n"
        "    export.trained_weights = lambda _: []\n"
        "    return [len(set(turns[0]['content'])) for turns in completions]\n"
    )
    reward = f"grpo.rewards={tmp_path / 'spoil.py'}:lose_weights"
    folder = train("grpo", 2, reward, "deepspeed=zero3", code=1)
    assert "the export has a loss of" in (folder.parent / "node-0.log").read_text()
    assert not (folder / "model").exists()
    assert (folder / "checkpoints/step-2/manifest.json").exists()


@exhaustive
@pytest.mark.parametrize("deepspeed", ["zero2", "zero3"])
def test_a_bf16_run_exports_its_fp32_masters(train, deepspeed):
    exported = weights(train("sft", 2, "precision=bf16", f"deepspeed={deepspeed}"))
    assert (exported != exported.bfloat16().float()).float().mean() > 0.5


@exhaustive
@pytest.mark.parametrize("deepspeed", ["null", "zero2", "zero3"])
def test_divergence_is_an_error_on_two_ranks(train, deepspeed):
    folder = train("sft", 2, "sft.learning_rate=1e30", f"deepspeed={deepspeed}", code=1)
    assert "is not a number" in (folder.parent / "node-0.log").read_text()
    assert not (folder / "model").exists()
    assert (folder / "checkpoints/step-1/manifest.json").exists()


@exhaustive
@pytest.mark.parametrize(("before", "after", "deepspeed"), [(2, 1, "zero3"), (1, 2, "zero2")])
def test_deepspeed_resumes_from_s3_on_another_number_of_machines(
    train, bucket, tmp_path, before, after, deepspeed
):
    keys = ("sft.max_steps=40", "sft.weight_decay=0.1", "sft.lr_scheduler_type=cosine")
    whole, store = train("sft", 1, *keys), S3Store(bucket.uri("run"))
    model = json.loads((whole.parent / "run.json").read_text())["job"]["model"]
    job = ["jobs/smoke/sft.yaml", "--stage", "sft", "--output", store.uri()]
    job += sets(f"model={model}", "precision=fp32", SETTINGS["sft"], *keys)
    job += sets("checkpoint.every_steps=4", f"deepspeed={deepspeed}")
    with Machines(tmp_path / "before", before, warm=forking.shared()) as machines:
        machines.start(*job)
        assert machines.until(lambda: has_checkpoint(store, "sft", 4)), machines.log()
        machines.kill()
        assert machines.wait() == [-9] * before
    with Machines(tmp_path / "after", after, warm=forking.shared()) as machines:
        assert machines.run(*job) == [0] * after, machines.log()
        assert int(re.search(r"resuming after step (\d+)", machines.log())[1]) < 40
    for name in ("metrics.jsonl", "model/model.safetensors"):
        store.download(f"sft/{name}", tmp_path / name)
    assert figures(tmp_path) == pytest.approx(figures(whole), abs=1e-3)
    assert torch.allclose(weights(tmp_path), weights(whole), atol=1e-3)


@exhaustive
@pytest.mark.parametrize("lora", ["null", "{r: 4}"])
def test_zero3_keeps_flan_t5s_output_layer_apart_from_its_embeddings(train, lora):
    keys = ("model=google/flan-t5-small", f"ppo.lora={lora}", "ppo.max_steps=2")
    keys += ("ppo.learning_rate=1e-4", "ppo.gradient_checkpointing=true")
    whole, sharded = train("ppo", 1, *keys), train("ppo", 2, *keys, "deepspeed=zero3")
    assert figures(sharded) == pytest.approx(figures(whole), rel=1e-2, abs=1e-4)
    assert weights(sharded).numel() == weights(whole).numel() == 76_961_152
    exported = AutoModelForSeq2SeqLM.from_pretrained(sharded / "model")
    base, row = (
        AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small"),
        torch.arange(9, 40)[None],
    )
    assert exported(row, labels=row).loss.item() == pytest.approx(
        base(row, labels=row).loss.item(), rel=0.2
    )


@exhaustive
def test_ppo_with_offloaded_weights_in_bf16(train):
    logged = lines(train("ppo", 1, "deepspeed=zero3_offload", "precision=bf16") / "metrics.jsonl")
    assert min(line["grad_norm"] for line in logged) > 0
