"""That the checks of the part `gpu-path` can fail. `make gpu-check` shows that they pass."""

from functools import partial

import pytest
import torch

from eval.gpu_check import attention, probes, steps
from eval.gpu_check.harness import CheckFailedError, Harness, require
from eval.gpu_check.models import TINY
from eval.gpu_check.waits import recorded_waits
from refine_core.models import logprobs
from refine_core.models.fast import varlen
from refine_core.models.loading import device
from refine_core.models.transfer import indices_on, tensor_like, to_device, to_lists
from refine_core.training.algorithms import dpo
from refine_core.training.backends import native
from refine_core.training.logs.history import summed


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_full((3,), gradient.item())


WAITING = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "truth": lambda x: bool(x.any()),
    "download": lambda x: x.cpu().tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask as index": lambda x: x[x > 0],
    "list as index": lambda x: x[[0, 2]],
    "host's index": lambda x: x[torch.tensor([0, 2])],
    "number at an index": lambda x: x.__setitem__(indices_on([0, 1], x.device), 1.0),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "upload": lambda x: torch.ones(2).to(x),
    "in backward": lambda x: ReadsInBackward.apply(x.requires_grad_()).backward(),
    "to_lists": lambda x: to_lists([x, x.sum(), x > 0]),
    "summed": lambda x: summed([{"a": x.sum(), "b": 1.0, "c": x.max()}] * 3),
}
NOT_WAITING = {
    "host's own": lambda x: torch.tensor([1, 0]).nonzero().tolist(),
    "to_device": lambda x: x + to_device(torch.ones(3), x.device),
    "tensor_like": lambda x: x + tensor_like([1, 2, 3], x),
    "indices_on": lambda x: x[indices_on([0, 2], x.device)],
    "slice": lambda x: x[1:].sum() * 2,
}


def assert_waits_are_counted(name):
    given = torch.ones(3, device=device())
    with recorded_waits() as waits:
        (WAITING | NOT_WAITING)[name](given)
    assert len(waits) == (name in WAITING)


@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_a_wait_is_counted_once_and_nothing_else_is(name):
    assert_waits_are_counted(name)


def test_figures_that_are_read_together_keep_their_values():
    odd = [torch.tensor(2**24 + 1), torch.tensor(0.1), torch.tensor(0.1).bfloat16(), 0.1]
    assert summed([dict(zip("abcd", odd, strict=True))]) == {
        name: float(x) for name, x in zip("abcd", odd, strict=True)
    }
    assert summed([{"x/max": odd[1], "y": 1}, {"y": odd[0], "x/max": 2}]) == {
        "x/max": 2,
        "y": 2**24 + 2,
    }


def test_a_copy_in_each_pass_fails_with_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "TRAININGS", {"DPO": steps.TRAININGS["DPO"]})
    monkeypatch.setattr(dpo, "tensor_like", lambda values, like: like.new_tensor(values))
    with pytest.raises(CheckFailedError, match=r"DPO waits 4 times: 2 at test_gpu_path\.py"):
        steps.update_waits(tmp_path)


def test_padded_sft_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(logprobs, "can_pack", lambda _: False)
    with pytest.raises(CheckFailedError, match=r"its passes read \[\(4, "):
        steps.packed_sft(tmp_path)


def test_keys_that_lose_a_part_of_their_gradient_fail(monkeypatch):
    of_rows = varlen.VarlenRows._of_rows

    def halved(self, packed):
        return of_rows(self, (packed + packed.detach()) / 2)

    monkeypatch.setattr(varlen.VarlenRows, "_of_rows", halved)
    with pytest.raises(CheckFailedError, match="keys' gradient is off"):
        attention.in_one_call(TINY.causal)


def test_an_optimiser_that_is_not_fused_fails_and_so_do_weights_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "adamw", lambda model, _: torch.optim.AdamW(model.parameters()))
    monkeypatch.setattr(steps, "setup_in", partial(steps.setup_in, precision="fp32"))
    with pytest.raises(CheckFailedError, match="updated 0 of"):
        steps.fused_optimizer("plain", tmp_path)
    with pytest.raises(CheckFailedError, match=r"is sent in torch\.float32"):
        steps.sent_in_bf16("plain", tmp_path)


def test_each_probe_has_an_outcome_of_its_own(tmp_path):
    own = [
        probes.Probe("fails", lambda _: require(False, "no luck")),
        probes.Probe("raises", lambda _: 1 / 0),
        probes.Probe("lacks", lambda _: {}, ["no_such_package"]),
        probes.Probe("works", lambda _: {"gap": 0.5}),
    ]
    probes.run_probes(own, tmp_path, tmp_path / "probes.json")
    on = Harness(TINY, False, tmp_path, tmp_path, tmp_path / "log", 0)
    assert probes._outcome("works", on) == {"gap": 0.5}
    for name, cause in {"fails": "no luck", "raises": "ZeroDivision", "lacks": "ended"}.items():
        with pytest.raises(CheckFailedError, match=cause):
            probes._outcome(name, on)
