"""`method: dpo` as a job: its check, and its audit by the implicit reward."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.compute import estimate
from refine_core.generation.local import LocalGenerator
from refine_core.methods.registry import stages_of
from refine_core.models.loading import ModelSpec
from refine_core.stages.implicit_reward import METRICS
from tests.helpers import call, context_of, jsonl, lines, report, sets

SMOKE = "jobs/smoke/dpo.yaml"


def rows(numbers, chosen="yes", rejected="no, no"):
    return [{"prompt": f"Say {n}.", "chosen": chosen, "rejected": rejected} for n in numbers]


def logprob(model, question, answer):
    chat, turns = model.chat, [{"role": "user", "content": question}]
    prompt, reply = chat.encode(chat.render(turns)), [*chat.encode(answer), chat.end_of_turn]
    with torch.no_grad():
        every = model.model(torch.tensor([prompt + reply])).logits[0].log_softmax(1)
    return sum(every[len(prompt) + n - 1, token].item() for n, token in enumerate(reply))


def test_the_audit_ranks_by_the_gain_over_the_start_beside_the_length_baseline(tmp_path):
    """Shorter answers win in training, and longer ones in the audit."""
    sides = [("yes, yes", "no"), ("yes, yes", "n"), ("no, no, no", "yes"), ("yyy", "oo")]
    audited = [row for n, own in enumerate(sides) for row in rows([100 + n // 2], *own)]
    audited += rows([102], "yes" * 3000, "no")
    data = {"train": str(jsonl(tmp_path / "train.jsonl", rows(range(16))))}
    data |= {"eval": str(jsonl(tmp_path / "eval.jsonl", audited))}
    how = {"learning_rate": 1e-3, "batch_size": 8, "eval_size": 0}
    keys = {"data": data, "dpo": how, "audit": {"max_tokens": 2, "baselines": ["base"]}}
    context = context_of(tmp_path, "dpo", **keys)
    training, audit = stages_of(context.job)
    training.run(context)
    (tmp_path / "audit").mkdir()
    audit.run(replace(context, stage="audit"))

    before, after = (
        LocalGenerator.load(ModelSpec.of(context.job, context.model_of(name)), 1)
        for name in ("base", "dpo")
    )

    def gain(row, side):
        return logprob(after, row["prompt"], row[side]) - logprob(before, row["prompt"], row[side])

    right = [gain(row, "chosen") > gain(row, "rejected") for row in audited[:4]]
    found = report(tmp_path / "audit")
    values = {name: metric["value"] for name, metric in found["metrics"].items()}
    assert 0 < values["preference_accuracy"] == fmean(right) < 1
    assert values["length_baseline_accuracy"] == 0
    assert found["baselines"]["base"]["preference_accuracy"]["value"] == 0.5
    assert len(lines(tmp_path / "audit/responses.jsonl")) == 3
    assert any("1 of 5 pairs are left out" in warning for warning in found["warnings"])


def test_the_audit_sees_an_update_that_bf16_would_round_away(tmp_path):
    data = {"train": str(jsonl(tmp_path / "train.jsonl", rows(range(8))))}
    data |= {"eval": str(jsonl(tmp_path / "eval.jsonl", rows(range(100, 116))))}
    how = {"learning_rate": 1e-7, "batch_size": 4, "eval_size": 0}
    keys = {"data": data, "dpo": how, "audit": {"max_tokens": 1}, "precision": "bf16"}
    context = context_of(tmp_path, "dpo", **keys)
    training, audit = stages_of(context.job)
    training.run(context)
    (tmp_path / "audit").mkdir()
    audit.run(replace(context, stage="audit"))
    assert report(tmp_path / "audit")["metrics"]["preference_accuracy"]["value"] == 1


def check(tmp_path, *keys, code=0):
    return call("check", SMOKE, "--output", tmp_path / "run", *sets(*keys), code=code).stderr


def test_the_check_shows_the_loss_mask_and_the_share_of_long_pairs(tmp_path):
    train = jsonl(tmp_path / "a.jsonl", [*rows(range(3)), *rows([3], "yes" * 30)])
    said = check(tmp_path, f"data.train={train}", "dpo.max_length=40", "dpo.eval_size=0")
    assert "     loss | yes<|im_end|>" in said
    assert "1 of 4 pairs checked (25.0%) would be truncated or dropped at dpo.max_length=40" in said


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        (rows(range(4)), ["dpo.max_length=8"], "every pair is too long to learn from"),
        (rows(range(4), "y" * 9000), ["dpo.max_length=9999"], "Lower dpo.max_length to"),
        ([{"question": "1 + 1?", "answer": "2"}], [], "Give `chosen` and `rejected`"),
    ],
)
def test_the_check_refuses(tmp_path, given, keys, message):
    train = jsonl(tmp_path / "a.jsonl", given)
    assert message in check(tmp_path, f"data.train={train}", *keys, code=2)


@pytest.mark.parametrize("name", METRICS)
def test_a_few_prompts_that_agree_leave_doubt(name):
    found = estimate(name, np.ones(8), np.arange(8), "", known=Catalog(METRICS)).metric
    assert found.low < 0.9 < found.value
