import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refine_core.generation.chat import Chat
from refine_core.models import tiny
from refine_core.models.fast import chunked_divergence
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import probe_logits
from refine_core.rollouts.teacher import Completed, LocalTeacher, Paired
from refine_core.training.algorithms.distill import DistillLoss, ExactDivergence, SampledDivergence
from tests.methods.distill.tools import model_of, saved

# The teacher's prompts are others, and two rows begin alike.
ROWS = [
    Paired(continued(own, reply), continued([9, 8, *own], reply))
    for own, reply in [([1, 2], [3, 4, 5]), ([1, 2], [3, 7]), ([6], [200, 11, 12, 13, 257])]
]
COUNTS = {"tokens": 10, "passes": 1}
SAME_TOKENS = SimpleNamespace(vocabulary=258, swapped={})
CAPPED = {"kind": "gemma2", "final_logit_softcapping": 2.0}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_divergence, "_CHUNK", 4)


def logits(model, side):
    """Each row by itself, through the model's own forward pass."""
    rows = [(getattr(row, side)[0], row.labels) for row in ROWS]
    return torch.cat([model(torch.tensor([ids])).logits[0, -n - 1 : -1, :258] for ids, n in rows])


def with_gradient(model, loss):
    return loss.detach(), torch.autograd.grad(loss, [*model.parameters()])


@pytest.mark.parametrize(
    ("beta", "temperature", "of_student", "of_teacher"),
    [
        (1, 1, {}, {}),
        (0, 2, {"tie_word_embeddings": True}, {"vocab_size": 264}),
        (0.3, 0.7, {"vocab_size": 264}, CAPPED),
        (0.5, 0.7, CAPPED | {"vocab_size": 264}, {}),
    ],
)
def test_the_loss_and_its_gradient_are_trls(beta, temperature, of_student, of_teacher):
    with warnings.catch_warnings(action="ignore"):
        from trl.experimental.gkd import GKDTrainer

    student, teacher = model_of(**of_student), model_of(layers=1, hidden_size=48, **of_teacher)
    probe_logits(student)
    algorithm = DistillLoss(ExactDivergence(SAME_TOKENS, teacher, beta, temperature))
    parts = [algorithm.loss(student, rows, COUNTS) for rows in (ROWS[:2], [], ROWS[2:])]
    pair = logits(student, "student"), logits(teacher, "teacher").detach()
    theirs, reverse = (
        GKDTrainer.generalized_jsd_loss(*pair, beta=x, temperature=temperature) for x in (beta, 1)
    )
    assert theirs > 0.01
    ours = with_gradient(student, sum(part.value for part in parts))
    torch.testing.assert_close(ours, with_gradient(student, theirs), rtol=0, atol=1e-5)
    logged = sum(part.metrics.get("teacher_kl", 0) for part in parts)
    assert float(logged) == pytest.approx(reverse.item(), abs=1e-5)


def test_no_tensor_has_the_logits_of_more_than_a_chunk():
    sizes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.shape[-1:] == (258,):
                sizes.add(made.numel() // 258)
            return made

    student, algorithm = model_of(), DistillLoss(ExactDivergence(SAME_TOKENS, model_of(layers=1)))
    with Watch():
        algorithm.loss(student, ROWS, COUNTS).value.backward()
    assert max(sizes - {32}) == 4  # The transposed weights have 32 rows.


@pytest.mark.parametrize("is_other_sampler", [False, True])
def test_the_sampled_estimate_has_the_exact_loss_and_gradient_for_its_mean(is_other_sampler):
    student, teacher = model_of(), model_of(layers=1)
    own, teachers = (
        x(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(0) for x in (student, teacher)
    )
    exact = with_gradient(student, (own.exp() * (own - teachers.detach())).sum())
    drawn = (own + is_other_sampler * torch.linspace(-0.5, 0.5, 258)).log_softmax(0).detach()
    rows = [Paired(row := continued([1, 2], [token]), row) for token in range(258)]
    rows = [
        replace(row, sampled=[x], logprobs=[y])
        for row, x, y in zip(rows, drawn.tolist(), teachers.tolist(), strict=True)
    ]
    divergence = SampledDivergence(is_other_sampler)
    mean = sum(
        x.exp() * divergence(student, [row])[0].total for x, row in zip(drawn, rows, strict=True)
    )
    torch.testing.assert_close(with_gradient(student, mean), exact, rtol=0, atol=1e-5)


def test_the_teacher_reads_its_own_template_up_to_the_students_reply(tmp_path):
    ends_otherwise = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + '<|im_start|>' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think>{% endif %}"
    )
    folder = saved(tmp_path, ends_otherwise, max_position_embeddings=26)
    chat = Chat(tiny.tokenizer(), embeddings=264)
    teacher, asked = LocalTeacher(chat, ModelSpec(folder)), [{"role": "user", "content": "Hi"}]
    prompt = chat.encode(chat.render(asked))
    replies = [*chat.encode("Yo"), 257], [5, 6, 260, 7], [5] * 9
    whole, unknown, long = teacher.pair([Completed(asked, prompt, x) for x in replies])
    assert chat.decode(whole.teacher[0]) == "user: Hi<|im_start|>assistant: Yo<|im_start|>"
    assert whole.student == continued(prompt, replies[0])
    assert [(x.labels, x.is_cut) for x in (whole, unknown, long)] == [(3, 0), (2, 1), (6, 1)]
    # The student is pulled to its own end token as far as the teacher expects the teacher's.
    student, model = model_of(vocab_size=264), teacher.load().float()
    found = ExactDivergence(teacher, model)(student, [whole])[0].kl_N
    own = student(torch.tensor([whole.student[0]])).logits[0, -4:-1, :258].log_softmax(1)
    other = model(torch.tensor([whole.teacher[0]])).logits[0, -4:-1].log_softmax(1)
    other = other[:, [*range(256), 257, 256]]
    torch.testing.assert_close(found, (own.exp() * (own - other)).sum(1))
