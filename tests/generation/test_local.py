import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from refine_core import InputError
from refine_core.config.ranks import Ranks
from refine_core.generation.decoding import Decoding, _draw, decode
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import label_logprobs
from refine_core.storage.journal import Journal
from refine_core.storage.store import FolderStore
from tests.helpers import problems


@pytest.fixture
def generator():
    loaded = LocalGenerator.load(ModelSpec("tiny:causal", precision="fp32"), batch_size=4)
    with torch.no_grad():  # Larger weights make the output depend on the prompt.
        for name, weight in loaded.model.named_parameters():
            weight *= 1 if "norm" in name else 8
    return loaded


def test_batches_give_what_transformers_gives_for_each_prompt_alone(generator):
    model = generator.model
    model.generation_config.eos_token_id = list(range(0, 256, 12))
    prompts = [generator.chat.encode(p.question * (p.id % 3 + 1)) for p in problems(7)] * 2
    sampled = generator.sample(prompts, Sampling(20, temperature=0))
    alone = [
        model.generate(torch.tensor([p]), max_new_tokens=20, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]
    assert [sample.ids for sample in sampled] == alone
    assert len({len(ids) for ids in alone}) > 2


def test_sampled_logprobs_are_those_of_a_full_forward_pass(generator):
    prompts = [[5, 6, 7], [8], [5, 6, 7]]
    sampled = decode(generator.model, prompts, Decoding(12, 0.6), [*map(random.Random, range(3))])
    rows = [(p + s.ids, [-100] * len(p) + s.ids) for p, s in zip(prompts, sampled, strict=True)]
    for sample, scored in zip(sampled, label_logprobs(generator.model, rows, 0.6), strict=True):
        assert sample.logprobs == pytest.approx(scored, abs=1e-3)
    assert sampled[0].ids != sampled[2].ids


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        (Decoding(1, 1.0), [0.1, 0.5, 0.0, 0.3, 0.1]),
        (Decoding(1, 0.5), [1 / 36, 25 / 36, 0, 9 / 36, 1 / 36]),
        (Decoding(1, 1.0, top_p=0.7), [0, 5 / 8, 0, 3 / 8, 0]),
        (Decoding(1, 1.0, top_k=1), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(how, expected):
    logits = torch.tensor([0.1, 0.5, 0.0, 0.3, 0.1]).log().repeat(20_000, 1)
    points = [(i + 0.5) / 20_000 for i in range(20_000)]
    counts = Counter(_draw(logits, how, points)[1].tolist())
    assert [counts[token] / 20_000 for token in range(5)] == pytest.approx(expected, abs=1e-4)
    assert counts[2] == 0


def test_the_seed_decides_the_samples_and_a_cut_is_reported(generator):
    def run(seed):
        return generator.generate([problems(1)[0].prompt], Sampling(6, 1.0, seed=seed))

    assert run(1) == run(1) != run(2)
    assert (run(1)[0].tokens, run(1)[0].truncated) == (6, True)


def test_the_context_length_bounds_prompt_and_answer(generator):
    generator.model.config.max_position_embeddings = 10
    assert len(generator.sample([[1] * 7], Sampling(50, 0))[0].ids) == 3
    with pytest.raises(InputError, match="reads at most 10"):
        generator.sample([[1] * 10], Sampling(50, 0))


def test_a_model_with_missing_weights_is_refused(generator, tmp_path):
    weights = {k: v for k, v in generator.model.state_dict().items() if "layers.1" not in k}
    generator.model.save_pretrained(tmp_path, state_dict=weights)
    generator.chat.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lack 9 weights"):
        LocalGenerator.load(ModelSpec(str(tmp_path)), 1)


PROMPTS = [[5 + i % 4] * (1 + i % 4) for i in range(10)]


def ids_of(generator, batch_size=4, journal=Journal(), check_stop=lambda: None):  # noqa: B008
    sampler = LocalGenerator(generator.model, generator.chat, batch_size, journal, check_stop)
    return [sample.ids for sample in sampler.sample(PROMPTS, Sampling(5, 1.0, seed=3))]


def test_samples_do_not_depend_on_the_batch_size(generator):
    assert ids_of(generator, 1) == ids_of(generator, 3) == ids_of(generator, 10)
    assert len(set(map(tuple, ids_of(generator)))) > 4


def test_sampling_that_was_stopped_repeats_only_its_last_batch(generator, tmp_path):
    journal, tokens = Journal(FolderStore(tmp_path), "j"), []

    def stop_in_the_third_batch():
        if len(list(tmp_path.glob("j/*/*"))) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ids_of(generator, 4, journal, stop_in_the_third_batch)
    hook = generator.model.register_forward_hook(lambda *call: tokens.append(len(call[2].logits)))
    resumed = ids_of(generator, 4, journal)
    hook.remove()
    assert (resumed, max(tokens)) == (ids_of(generator), 2)


def test_ranks_share_the_batches_and_each_gets_all_samples(generator, tmp_path):
    def work(rank):
        return ids_of(generator, 4, Journal(FolderStore(tmp_path), "j", Ranks(rank, 4)))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [ids_of(generator)] * 4
    assert len(list(tmp_path.glob("j/*/*"))) == 3


def test_a_rank_does_the_work_of_one_that_never_delivers(generator, tmp_path, monkeypatch):
    monkeypatch.setattr("refine_core.storage.journal._PATIENCE_SECONDS", 0.1)
    alone = Journal(FolderStore(tmp_path), "j", Ranks(0, 2))
    assert ids_of(generator, 2, alone) == ids_of(generator)


def test_a_damaged_batch_is_named_and_sampled_again(generator, tmp_path, capsys):
    journal = Journal(FolderStore(tmp_path), "j")
    whole = ids_of(generator, 4, journal)
    (damaged := min(tmp_path.glob("j/*/*"))).write_text("[[0, ")
    assert ids_of(generator, 4, journal) == whole
    assert f"{damaged} is damaged" in capsys.readouterr().err


def test_a_begun_reply_is_continued_from_its_last_token(generator):
    asked, greedy = problems(1)[0].prompt, Sampling(6, temperature=0)
    [found] = generator.generate([[*asked, {"role": "assistant", "content": "<think>ab"}]], greedy)
    [sample] = generator.sample(
        [generator.chat.encode(f"{generator.chat.render(asked)}<think>ab")], greedy
    )
    assert (found.text, found.reasoning) == (generator.chat.decode(sample.content), None)


def test_a_loaded_model_fetches_no_kernels_from_the_hub(tmp_path):
    """transformers would do so on a GPU, at the first `train()`."""
    tiny.causal().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert not LocalGenerator.load(ModelSpec(str(tmp_path)), 1).model.train().use_kernels
