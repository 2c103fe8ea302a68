"""Continuous batching: rows come and go, and each is still what it would be alone."""

import random
from functools import partial

import pytest
import torch

from refine_core.generation import decoding
from refine_core.generation.decoding import Decoder, Decoding, Row, decode
from refine_core.models.fast import kv_cache, layers
from refine_core.models.fast.packing import ARCHITECTURES
from refine_core.models.labels import continued
from refine_core.models.logprobs import label_logprobs
from refine_core.models.value_head import VALUE_HEAD, add_value_head
from tests.training.tools import architecture

GROUPED = {"num_attention_heads": 4, "head_dim": 8, "pad_token_id": None}


def model_of(kind="llama", ends=(0, 11, 22), **keys):
    model = architecture(kind, **GROUPED | keys)
    model.generation_config.eos_token_id = [*ends]
    return model


def prompts_of(rng, count):
    """Of few tokens, so that many share their starts."""
    return [rng.choices([1, 2], k=rng.randint(1, 9)) for _ in range(count)]


def passes_of(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda *c: shapes.append(c[2].shape[:2]))
    return shapes


@pytest.mark.parametrize("burst", [1, 8])
@pytest.mark.parametrize(("kind", "keys"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_a_row_that_takes_a_used_slot_gets_what_it_would_alone(kind, keys, burst, monkeypatch):
    monkeypatch.setattr(kv_cache, "_BLOCK", 4)
    model, prompts = model_of(kind, **keys), prompts_of(random.Random(0), 24)
    how = Decoding(20, 1.0, min_tokens=2)
    alone = [decode(model, [p], how, [random.Random(i)])[0] for i, p in enumerate(prompts)]
    monkeypatch.setitem(decoding.BURST, "cpu", burst)
    shares = []
    found = decode(model, prompts, how, [*map(random.Random, range(24))], shares.append, slots=5)
    assert [(each.ids, each.ended) for each in found] == [(each.ids, each.ended) for each in alone]
    for ours, theirs in zip(found, alone, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert min(len(each.ids) for each in found) == 3
    assert sum(shares) == pytest.approx(24)


def test_a_finished_rows_place_is_taken_at_once():
    passes = passes_of(model := model_of(ends=[]))
    how = Decoding(12, 1.0, limits=[12, 3, 3, 3, 3])
    decode(model, [[7]] * 5, how, [*map(random.Random, range(5))], slots=2)
    assert passes == [(2, 1)] * 12


def test_a_new_rows_prompt_is_read_in_the_pass_of_those_that_run():
    passes = passes_of(model := model_of(ends=[]))
    how = Decoding(4, 1.0, limits=[4, 1, 2])
    decode(model, [[1], [2], [3, 4, 5, 6]], how, [*map(random.Random, range(3))], slots=2)
    assert passes == [(2, 1), (1, 3 + 2), (2, 1), (1, 1)]


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_such_a_pass_gives_each_row_its_own_probabilities_and_values(kind):
    model, prompts = model_of(kind, ends=[]), prompts_of(random.Random(1), 8)
    add_value_head(model)
    torch.nn.init.normal_(getattr(model, VALUE_HEAD).weight)
    how, rngs = Decoding(6, 1.0, limits=[6, 1, 3, 2] * 2), lambda: [*map(random.Random, range(8))]
    together, joining = (decode(model, prompts, how, rngs(), slots=slots) for slots in (8, 3))
    for ours, theirs in zip(joining, together, strict=True):
        assert ours.ids == theirs.ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.values == pytest.approx(theirs.values, abs=1e-4)


def run(decoder, *rows, version=0):
    for row in rows:
        decoder.submit(row)
    with decoder.running(version):
        left = len(rows)
        while left:
            left -= len(decoder.step())


def test_a_later_turn_reads_only_what_is_new_unless_the_weights_are():
    passes = passes_of(model := model_of(ends=[]))
    decoder = Decoder(model, Decoding(4, 1.0), 2)
    run(decoder, first := Row([1, 2, 3, 4, 5], random.Random(0), 4))
    run(decoder, second := Row([*first.ids, 6, 7], random.Random(1), 1))
    assert passes[-2:] == [(1, 2), (1, 1)]
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(-1)
    run(decoder, third := Row([*second.ids, 8], random.Random(2), 3), version=1)
    [expected] = label_logprobs(model, [continued([*second.ids, 8], third.result.ids)])
    assert third.result.logprobs == pytest.approx(expected, abs=1e-4)
    assert (second.version, third.version) == (0, 1)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_invariant_rows_are_the_same_to_the_bit_whenever_their_turns_come(kind, bf16, monkeypatch):
    monkeypatch.setattr(kv_cache, "_BLOCK", 16)
    monkeypatch.setattr(layers, "_LARGE_LAYER", 0)
    wide = {"hidden_size": 200, "intermediate_size": 328}
    model = model_of(kind, **wide | ({"head_dim": 40} if kind == "llama" else {}))
    autocast = partial(torch.autocast, "cpu", enabled=bf16)

    def play(timing):
        decoder = Decoder(model, Decoding(16, 1.0), 7, autocast, invariant=True)
        prompts, found = prompts_of(random.Random(0), 7), [[] for _ in range(7)]
        due = [(0, Row(p, random.Random(i), 16, slot=i)) for i, p in enumerate(prompts)]
        running = now = 0
        with decoder.running():
            while due or running:
                now = now + 1 if running else min(time for time, _ in due)
                for each in [each for each in due if each[0] <= now]:
                    due.remove(each)
                    decoder.submit(each[1])
                    running += 1
                for row in decoder.step():
                    running -= 1
                    (own := found[row.slot]).append(row.result)
                    rng = random.Random(f"{row.slot}/{len(own)}")
                    again = Row([*row.ids, *prompts_of(rng, 1)[0]], rng, 16, slot=row.slot)
                    due += [(now + timing.randint(0, 25), again)] * (len(own) < 3)
        return found

    assert play(random.Random(1)) == play(random.Random(2))


@pytest.mark.parametrize("dtype", layers._BLOCKED_TYPES, ids=str)
def test_blocked_weights_give_the_same_products(dtype):
    model = torch.nn.Linear(256, 256)
    model.device, states = torch.device("cpu"), torch.randn(5, 1, 256)
    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        with layers.for_sampling(model, 64, True), torch.profiler.profile() as profile:
            found = model(states)
        torch.testing.assert_close(found, model(states))
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


def test_the_nucleus_of_a_row_with_equal_logits_does_not_depend_on_its_neighbour():
    peaked = torch.randn(2000, generator=torch.Generator().manual_seed(0)).mul(3).round()
    points, how = [i / 200 for i in range(200)], Decoding(1, 1.0, top_p=0.9)
    alone = decoding._draw(peaked.repeat(200, 1), how, points)
    beside = decoding._draw(
        torch.cat([peaked.repeat(200, 1), 0 * peaked[None]]), how, [*points, 0.5]
    )
    assert all(torch.equal(a, b[:200]) for a, b in zip(alone, beside, strict=True))
    assert beside[2][-1].exp() == pytest.approx(1 / 1800, rel=1e-2)


def test_the_row_of_the_lowest_priority_takes_the_next_free_slot():
    decoder = Decoder(model_of(ends=[]), Decoding(1, 1.0), 1)
    rows = [Row([7], random.Random(0), 1, priority=priority) for priority in (2, 1, 2, 0)]
    for row in rows:
        decoder.submit(row)
    with decoder.running():
        assert [rows.index(*decoder.step()) for _ in rows] == [3, 1, 0, 2]
