"""One device and FSDP2 on one rank, and the state that they store."""

import os
import resource
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

from refine_core.config.ranks import Ranks
from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.training.backends.choice import backend_for
from refine_core.training.backends.fsdp import Fsdp
from refine_core.training.backends.optimizer import parameter_groups
from refine_core.training.backends.replicated import Replicated
from tests.helpers import job_of
from tests.training.backend_cases import (
    CASES,
    SCHEDULE,
    SETTINGS,
    STEPS,
    STOP,
    Case,
    rows_of,
    state_of,
)

ALONE = RankGroup(Ranks())
PLAIN = Case("llama")


@pytest.fixture(scope="module", autouse=True)
def _leave_no_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def stopped(case, folder):
    backend = case.backend(Replicated, ALONE)
    case.train(backend, range(STOP))
    backend.save(folder)
    return backend


@pytest.mark.parametrize("name", CASES)
def test_fsdp_and_one_device_train_alike_and_resume_each_other(name, tmp_path):
    case = CASES[name]
    whole = case.backend(Replicated, ALONE)
    expected, found = case.train(whole, range(STEPS)), []
    for step, kind in enumerate([Fsdp, Replicated, Fsdp, Replicated]):
        backend = case.backend(kind, ALONE)
        if step:
            backend.load(tmp_path / str(step - 1))
        found += case.train(backend, [step])
        (tmp_path / str(step)).mkdir()
        backend.save(tmp_path / str(step))
    # FSDP2's hooks change the order in which the gradients of an encoder's states are added.
    limits = {"rtol": 1e-4, "atol": 2e-5} if case.kind == "t5" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close((found, state_of(backend)), (expected, state_of(whole)), **limits)


def test_a_checkpoint_has_only_trained_weights_and_no_pickle_or_path(tmp_path):
    stopped(CASES["lora"], tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    keys = {key for path in files for key in load_file(path)}
    assert {key for key in keys if ".lora_" not in key} == {"updates"}
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layers": 1}, r"it has exp_avg/model.layers.1.\S+, which the model lacks"),
        ({"layers": 3}, r"it has no weight/model.layers.2.\S+ of the shape \[32\]"),
        ({"vocab_size": 40}, r"it has no exp_avg/lm_head.weight of the shape \[40, 32\]"),
    ],
)
def test_another_models_checkpoint_is_refused(tmp_path, keys, cause):
    stopped(PLAIN, tmp_path)
    with pytest.raises(InputError, match=f"Cannot resume from the checkpoint .*: {cause}.*--redo"):
        Case("llama", keys).backend(Replicated, ALONE).load(tmp_path)


def test_a_failed_write_raises_what_the_saver_reports_as_such(tmp_path):
    backend, limits = PLAIN.backend(Fsdp, ALONE), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(Exception, match="os error"):
            backend.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_fsdp_keeps_weights_whole_only_within_full_weights():
    backend = PLAIN.backend(Fsdp, ALONE)
    reference = backend.frozen(PLAIN.load)
    PLAIN.train(backend, [0])
    assert {type(x) for x in (*backend.model.parameters(), *reference.parameters())} == {DTensor}
    with backend.full_weights():
        assert {type(x) for x in backend.model.parameters()} == {torch.nn.Parameter}
        kept = backend.gather(backend.model.lm_head.weight)
    assert isinstance(backend.model.lm_head.weight, DTensor)
    assert torch.equal(kept, backend.gather(backend.model.lm_head.weight))


def test_fsdp_leaves_no_stale_casts_in_autocasts_cache():
    case = replace(PLAIN, precision="bf16")
    within, outside = case.backend(Fsdp, ALONE), case.backend(Replicated, ALONE)
    with within.spec.autocast():
        found = case.train(within, range(2))
    torch.testing.assert_close(found, case.train(outside, range(2)), rtol=1e-3, atol=0)


def test_fsdp_names_a_weight_that_it_cannot_split():
    model = PLAIN.load()
    model.gain = torch.nn.Parameter(torch.tensor(1.0))
    with pytest.raises(InputError, match=r"cannot split gain of llama.*Set fsdp to false"):
        PLAIN.backend(Fsdp, ALONE).frozen(lambda _: model)


def test_the_job_chooses_fsdp_but_not_beside_deepspeed():
    for fsdp, kind in ((True, Fsdp), (False, Replicated)):
        assert type(backend_for(job_of("sft", fsdp=fsdp), None, SETTINGS, ALONE)) is kind
    with pytest.raises(InputError, match="fsdp and deepspeed both split the model"):
        job_of("sft", fsdp=True, deepspeed="zero2")


def stopped_by_transformers(case, folder, settings=SETTINGS):
    """Format 1, from the Trainer that wrote it. Return the checkpoint and the finished weights."""

    class Reference(Trainer):
        def compute_loss(self, model, inputs, **_):
            *first, last = rows_of(self.state.global_step)
            for row in first:
                (case.loss(model, row) / 4).backward()
            return case.loss(model, last) / 4

    names = {"learning_rate", "weight_decay", "lr_scheduler_type", "max_grad_norm"}
    arguments = TrainingArguments(
        folder,
        max_steps=SCHEDULE.updates,
        save_steps=STOP,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **settings.model_dump(include=names),
    )
    model = case.load()
    rows = [{"input_ids": 0}] * 8
    trainer = Reference(model, arguments, train_dataset=rows)
    trainer.train()
    checkpoint = folder / f"checkpoint-{STOP}"
    groups = [[*map(id, group["params"])] for group in trainer.optimizer.param_groups]
    assert groups == [[id(model.get_parameter(n)) for n in own] for own in parameter_groups(model)]
    return checkpoint, {f"weight/{n}": x for n, x in model.named_parameters() if x.requires_grad}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("case", "max_grad_norm"),
    [
        *((CASES[name], 1.0) for name in ("tied", "t5", "experts")),
        (CASES["gpt2"], 0.0),
        (replace(CASES["lora on embeddings"], value_head=False), 1.0),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_format_1_goes_on_as_transformers_would_have(tmp_path, case, max_grad_norm):
    settings = SETTINGS.model_copy(update={"max_grad_norm": max_grad_norm})
    checkpoint, expected = stopped_by_transformers(case, tmp_path, settings)
    for kind in (Replicated, Fsdp):
        backend = case.backend(kind, ALONE, settings)
        backend.load(checkpoint)
        case.train(backend, range(STOP, SCHEDULE.updates))
        found = {key: x for key, x in state_of(backend).items() if key.startswith("weight/")}
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * (case.kind == "t5"))


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_format_1_that_does_not_match_is_refused_and_runs_no_code(tmp_path):
    checkpoint, _ = stopped_by_transformers(PLAIN, tmp_path)
    weights = load_file(checkpoint / "model.safetensors")
    adam = torch.load(checkpoint / "optimizer.pt")
    decayed, others = adam["param_groups"]

    def refused(name, content, cause):
        copy = shutil.copytree(checkpoint, tmp_path / "copy", dirs_exist_ok=True)
        (torch.save if name.endswith(".pt") else save_file)(content, copy / name)
        with pytest.raises(InputError, match=cause):
            PLAIN.backend(Replicated, ALONE).load(copy)

    name = "model.norm.weight"
    refused("model.safetensors", weights | {name: torch.ones(3)}, f"differ in {name}")
    refused("model.safetensors", weights | {"extra": torch.ones(3)}, "differ in extra")
    del weights[name]
    refused("model.safetensors", weights, f"differ in {name}")
    refused("optimizer.pt", adam | {"param_groups": [others, decayed]}, r"groups of \[5, 16\]")
    refused("optimizer.pt", _Payload(tmp_path / "ran"), "Weights only load failed")
    assert not (tmp_path / "ran").exists()

    # A weight that has had no gradient leaves a gap among the positions.
    del adam["state"][0]
    torch.save(adam, checkpoint / "optimizer.pt")
    (backend := PLAIN.backend(Replicated, ALONE)).load(checkpoint)
    found = state_of(backend)
    assert "exp_avg/model.embed_tokens.weight" not in found
    second = found["exp_avg/model.layers.0.self_attn.q_proj.weight"]
    assert torch.equal(second, adam["state"][1]["exp_avg"])
