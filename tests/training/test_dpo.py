import math

import pytest
import torch

from refine_core import InputError, RefineError
from refine_core.config.dpo import Dpo
from refine_core.data.records import Answer, Preference
from refine_core.generation.loading import load_chat
from refine_core.models import logprobs, tiny
from refine_core.models.loading import ModelSpec
from refine_core.stages.dpo import train_dpo
from refine_core.stages.implicit_reward import labelled_answers
from refine_core.stages.pairs import rankings_of
from refine_core.training.algorithms.dpo import pair_losses
from tests.export.tools import stored_adapter
from tests.helpers import context_of, job_of, lines
from tests.templates import model_folder
from tests.training.dpo_parity import Case, preferences, record, repeat_with_trl
from tests.training.test_resume import JOB, Killed, history, stop_after
from tests.training.tools import weights

ROWS = preferences(20)


def dpo(folder, rows=ROWS, job=None, **settings):
    settings = {"batch_size": 4, "learning_rate": 1e-3, "eval_samples": 0} | settings
    context = context_of(folder, "dpo", dpo=settings, **job or {})
    return train_dpo(context, ModelSpec.of(context.job, context.job.model), rows, context.job.dpo)


def pair(question, chosen, rejected):
    answers = (Answer(chosen, 0), Answer(rejected, 1))
    return Preference(question, ({"role": "user", "content": question},), answers)


@pytest.fixture
def reference_passes(monkeypatch):
    """The rows of each. Training has its own name for the function, and the export's check
    gives it a temperature."""
    passes, score_rows = [], logprobs.score_rows

    def counted(model, rows, *temperature):
        passes.extend([] if temperature else [rows])
        return score_rows(model, rows, *temperature)

    monkeypatch.setattr(logprobs, "score_rows", counted)
    return passes


def test_the_metrics_have_trls_names_and_values(tmp_path):
    ours = record(tmp_path, case := Case("sigmoid sft"))
    for own, theirs in [*zip(ours["steps"], repeat_with_trl(tmp_path, case, ours), strict=True)][
        1:
    ]:
        assert own["log"] == pytest.approx({n: theirs["log"][n] for n in own["log"]}, abs=1e-4)
        assert {"rewards/margins", "rewards/accuracies", "logps/chosen"} < own["log"].keys()


@pytest.mark.parametrize("model", ["tiny:causal", "tiny:seq2seq"])
def test_it_starts_at_its_reference_and_learns_what_holds_for_unseen_prompts(tmp_path, model):
    rows = [pair(f"Say {n}.", "yes " * (1 + n % 3), "no! " * (1 + n % 2)) for n in range(40)]
    done = dpo(tmp_path, rows, {"model": model}, max_steps=4, eval_samples=1)
    first = lines(tmp_path / "dpo/metrics.jsonl")[0]
    assert (first["loss"], first["rewards/margins"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert (done["pairs"], done["held_out"], done["eval_rewards/accuracies"]) == (36, 4, 1)
    assert done["eval_loss"] < first["loss"] - 0.01
    assert lines(tmp_path / "dpo/samples.jsonl")[0]["reference"].startswith("yes")


def test_an_adapter_that_is_trained_on_belongs_to_the_reference(tmp_path):
    model = stored_adapter(first := tmp_path / "first", base := model_folder(tmp_path / "base"))
    row, lora = pair("Say it.", "yes", "no"), {"adapter": str(first)}
    dpo(tmp_path, [row], {"model": str(base)}, max_steps=1, lora=lora)
    chosen, _ = labelled_answers(load_chat(ModelSpec(str(base))), *rankings_of([row]))
    [line], [expected] = history(tmp_path / "dpo"), logprobs.label_logprobs(model, [chosen])
    found = line["logps/chosen"], line["rewards/chosen"]
    assert found == pytest.approx((sum(expected), 0), abs=1e-5)


def test_the_size_of_a_pass_changes_no_figure(tmp_path):
    how = {"batch_size": 8, "max_steps": 3, "loss_type": ["ipo", "sft"]}
    for size in (1, 8):
        dpo(tmp_path / str(size), per_device_train_batch_size=size, **how)
    for one, all_ in zip(*(history(tmp_path / size / "dpo") for size in "18"), strict=True):
        del one["rewards/accuracies"], all_["rewards/accuracies"]  # At first, rounding decides it.
        assert one == pytest.approx(all_, rel=1e-4, abs=1e-4)


def test_a_pass_reads_the_prompt_and_each_answer_of_a_ranking_once(tmp_path, monkeypatch):
    read, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding,
        "forward",
        lambda own, ids: read.append(ids.numel()) or forward(own, ids),
    )
    texts = ["aaaa", "bbb", "cc", "d"]
    row = Preference(0, ROWS[0].prompt, (*map(Answer, texts, range(4)),))
    dpo(tmp_path, [row], batch_size=6, per_device_train_batch_size=6, eval_size=0)
    chat = load_chat(ModelSpec("tiny:causal"))
    once = len(chat.encode(chat.render(row.prompt))) + len("".join(texts))
    assert read[:2] == [once, once]  # The reference, and the step. The export's check follows.


def test_the_reference_scores_each_answer_in_use_once(tmp_path, reference_passes):
    rows = preferences(50, (0, 1))
    dpo(tmp_path / "few", rows, max_steps=2, eval_size=3)
    assert sum(map(len, reference_passes)) == 2 * (8 + 3)
    reference_passes.clear()
    dpo(tmp_path / "epochs", ROWS[:2], num_train_epochs=2, eval_size=0)
    assert sum(map(len, reference_passes)) == 2 * 4


@pytest.mark.parametrize(("lora", "loses_journal"), [(None, False), ({}, False), (None, True)])
def test_a_resumed_run_is_the_same_and_repeats_no_reference(
    tmp_path, monkeypatch, reference_passes, lora, loses_journal
):
    how = {"rows": ROWS[:4], "job": JOB, "max_steps": 6, "eval_steps": 3, "lora": lora}
    dpo(whole := tmp_path / "whole", **how)
    stop_after(monkeypatch, 5, dpo, broken := tmp_path / "broken", **how)
    for file in broken.glob("dpo/partial/**/*.json") if loses_journal else ():
        file.unlink()
    reference_passes.clear()
    dpo(broken, **how)
    assert bool(reference_passes) == loses_journal
    assert history(broken / "dpo") == history(whole / "dpo")
    assert torch.equal(weights(broken / "dpo"), weights(whole / "dpo"))


def test_a_kill_within_the_reference_keeps_its_passes(tmp_path, monkeypatch, reference_passes):
    monkeypatch.setattr(logprobs, "_BATCH_TOKENS", 1)
    how, counted = {"rows": preferences(8, (0, 1)), "eval_size": 0}, logprobs.score_rows

    def dying(*given):
        if len(reference_passes) == 3:
            raise Killed
        return counted(*given)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(logprobs, "score_rows", dying)
        dpo(tmp_path, **how)
    dpo(tmp_path, **how)
    assert len(reference_passes) == len({str(rows) for rows in reference_passes}) == 8


def test_groups_get_their_own_totals_however_they_are_cut_and_stored(monkeypatch):
    chat, model = load_chat(ModelSpec("tiny:causal")), tiny.causal().eval()
    groups = [[], *(labelled_answers(chat, each) for each in rankings_of(ROWS[:5]))]
    expected = [[*map(sum, logprobs.label_logprobs(model, rows))] for rows in groups]
    for name, value in {"_GROUP_TOKENS": 100, "_BATCH_TOKENS": 100, "_MOST_FILES": 3}.items():
        monkeypatch.setattr(logprobs, name, value)
    assert logprobs.total_logprobs(model, groups) == [pytest.approx(own) for own in expected]


LONG = [
    pair("Fits", "a", "b"),
    pair("Cut", "a" * 40, "b"),
    pair("Alike", "a" * 40 + "1", "a" * 40 + "2"),
    pair("No room " * 9, "a", "b"),
]


@pytest.mark.parametrize(
    ("overlong", "counts"),
    [
        ("truncate", {"pairs": 2, "truncated": 1, "dropped_no_difference_left": 2}),
        ("drop", {"pairs": 1, "dropped_too_long": 3}),
    ],
)
def test_pairs_that_are_too_long_are_counted(tmp_path, capsys, overlong, counts):
    done = dpo(tmp_path, LONG, max_length=40, overlong=overlong, eval_size=0)
    assert {k: v for k, v in done.items() if k not in ("prompts", "held_out", "steps")} == counts
    assert "raise dpo.max_length, now 40" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"every pair is too long.*dpo\.max_length, now 5"):
        dpo(tmp_path / "none", LONG, max_length=5, overlong=overlong)


def test_earlier_replies_of_a_dialogue_have_no_labels():
    turns = zip(("user", "assistant", "user"), ("Hi", "Hello", "More"), strict=True)
    row = Preference(0, tuple({"role": r, "content": t} for r, t in turns), LONG[0].answers)
    chat = load_chat(ModelSpec("tiny:causal"))
    (ids, labels), _ = labelled_answers(chat, *rankings_of([row]))
    assert chat.decode(ids[:-2]) == chat.render(row.prompt)
    assert labels == [-100] * (len(ids) - 2) + [*chat.encode("a"), chat.end_of_turn]


def test_discopop_stays_finite_for_a_pair_that_is_far_wrong():
    ratios = torch.tensor([[-2000.0, 0.0]], requires_grad=True)
    (loss := pair_losses("discopop", ratios, torch.ones(1, 2), Dpo())).backward()
    assert (loss.item(), ratios.grad[0, 0].item()) == pytest.approx((200, -0.1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "aot"}, "dpo.loss_type"),
        ({"loss_type": []}, "dpo.loss_type"),
        ({"loss_weights": [1, 2]}, "one weight for each loss"),
        ({"loss_weights": 0}, "nothing would be learnt"),
        ({"loss_weights": [-1]}, "dpo.loss_weights"),
        ({"loss_type": "exo_pair"}, "infinite at label_smoothing=0"),
        ({"label_smoothing": 0.1}, "no effect on sigmoid"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "dpo.label_smoothing"),
        ({"beta": 0}, "dpo.beta"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        job_of("dpo", dpo=settings)


def test_the_advice_after_a_divergence_allows_for_the_stored_reference(tmp_path):
    with pytest.raises(RefineError, match=r"not a number.*and give --redo dpo\.$"):
        dpo(tmp_path, ROWS[:4], learning_rate=1e30, max_steps=4, eval_size=0)
