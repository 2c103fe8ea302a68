"""DeepSpeed's settings. It really runs in tests/real."""

import json
from copy import deepcopy
from types import SimpleNamespace

import pytest
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from refine_core import InputError
from refine_core.config.training import Sft
from refine_core.models import tiny
from refine_core.runs.checks.preflight import check_inputs
from refine_core.training.backends.base import Schedule
from refine_core.training.backends.zero_config import PRESETS, Zero
from tests.helpers import job_of
from tests.training.test_resume import JOB, steps_in, stop_after
from tests.training.tools import sft

STAGE_2 = {"zero_optimization": {"stage": 2}}


def test_each_preset_is_what_its_name_says():
    assert [Zero.load(name).layout for name in PRESETS] == list(PRESETS)
    assert Zero.load("zero3_offload").config["zero_optimization"]["offload_param"] == {
        "device": "cpu"
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"zero_optimization": {"stage": 2},}', "line 2: not valid JSON"),
        ("[]", "set zero_optimization.stage"),
        ({"zero_optimization": {"stage": "2"}}, "set zero_optimization.stage"),
        (STAGE_2 | {"train_batch_size": 8}, "follows from each stage's batch_size"),
        (STAGE_2 | {"gradient_clipping": 1.0}, "max_grad_norm"),
        (STAGE_2 | {"fp16": {"enabled": True}}, "fp16 is not supported"),
        (STAGE_2 | {"bf16": True}, "Make it an object"),
        (STAGE_2 | {"checkpoint": {"load_universal": True}}, "could not be resumed"),
    ],
)
def test_a_file_that_would_change_or_lose_the_run_is_refused(tmp_path, content, message):
    (tmp_path / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=rf"ds\.json.*{message}"):
        Zero.load(str(tmp_path / "ds.json"))


def auto(*keys):
    return dict.fromkeys(keys, "auto")


def resolved(config, warmup=0, width=96):
    how = Sft(batch_size=24, per_device_train_batch_size=3, weight_decay=0.1, max_grad_norm=0.7)
    return Zero(config).resolved(how, Schedule(50, warmup), 2, True, width)


@pytest.mark.parametrize("warmup", [0, 5])
def test_auto_is_filled_in_as_by_transformers_trainer(warmup):
    warming = auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = Zero.load("zero3").config | {
        "fp16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "scheduler": {"type": "WarmupDecayLR", "params": warming},
    }
    arguments = SimpleNamespace(
        world_size=2,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        learning_rate=2e-5,
        weight_decay=0.1,
        max_grad_norm=0.7,
        bf16=True,
        adam_beta1=0.9,
        adam_beta2=0.999,
        adam_epsilon=1e-8,
        **dict.fromkeys(["save_on_each_node", "fp16", "fp16_full_eval"], False),
        get_warmup_steps=lambda _: warmup,
    )
    theirs = HfTrainerDeepSpeedConfig(deepcopy(config))
    unset_hf_deepspeed_config()
    theirs.trainer_config_process(arguments)
    theirs.trainer_config_finalize(arguments, SimpleNamespace(config=tiny.causal().config), 50)
    assert resolved(config, warmup) == theirs.config


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"bf16": {"enabled": False}}, "bf16.enabled=False vs True in the job"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, r"betas=.0.9, 0.95. vs"),
        ({"optimizer": {"params": auto("momentum")}}, 'params.momentum cannot be "auto"'),
        (Zero.load("zero2").config, 'reduce_bucket_size cannot be "auto"'),
    ],
)
def test_a_value_that_contradicts_the_job_or_cannot_be_derived_is_refused(own, message):
    with pytest.raises(ValueError, match=message):
        resolved(STAGE_2 | own, width=None)


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr("refine_core.runs.checks.preflight.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'refine-core\[deepspeed\]'"):
        check_inputs(job_of("sft", deepspeed="zero2"))


def test_a_checkpoint_of_another_layout_is_refused_with_the_way_out(tmp_path, monkeypatch):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 3, sft, tmp_path, **settings)
    path = tmp_path / "sft/checkpoints/step-2/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ranks": 8, "deepspeed": "zero2"}))
    with pytest.raises(InputError, match=r"deepspeed: zero2, .* without deepspeed.*--redo sft"):
        sft(tmp_path, **settings)
    assert steps_in(tmp_path / "sft") == [2]
