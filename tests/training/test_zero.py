"""DeepSpeed's settings. It really runs in tests/real."""

import json

import pytest

from refine_core import InputError
from refine_core.runs.checks.preflight import check_inputs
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


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr("refine_core.runs.checks.preflight.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'refine-core\[deepspeed\]'"):
        check_inputs(job_of("sft", deepspeed="zero2"))


def test_a_checkpoint_of_another_layout_is_refused_with_the_way_out(tmp_path, monkeypatch):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 3, sft, tmp_path, **settings)
    path = tmp_path / "sft/checkpoints/step-2/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ranks": 8, "deepspeed": "zero2"}))
    with pytest.raises(InputError, match=r"by 8 ranks with deepspeed: zero2.*--redo sft"):
        sft(tmp_path, **settings)
    assert steps_in(tmp_path / "sft") == [2]
