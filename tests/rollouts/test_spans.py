"""Which of the sampled tokens state the confidence."""

from itertools import compress

import pytest

from refine_core.data.records import Problem
from refine_core.generation.chat import Chat
from refine_core.models import tiny
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.spans import confidence_tokens
from tests.helpers import trace

CHAT, END = Chat(tiny.tokenizer()), "<|im_end|>"


def span_of(*turns, text=None):
    """`turns` go by turns between what the model was given and what it wrote."""
    episode = Episode(Problem(0, "q", "4"), 0, []).answering(text or turns[-1].removesuffix(END))
    for number, turn in enumerate(turns):
        episode.add_tokens(CHAT.encode(turn), is_own=bool(number % 2))
    own = [*compress(episode.token_ids, episode.loss_mask)]
    return CHAT.decode([own[place] for place in confidence_tokens(episode, CHAT.decode)])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"4\nConfidence: 8/10{END}", " 8/10"),
        ("4\nConfidence: 8/10", " 8/10"),
        (f"**Confidence:** high (85%). It is 4.{END}", "** high (85%"),
        (f"It is 4, and I am 90% sure.{END}", "90% sure"),
        (f"答案是四。置信度：80％。{END}", "80％"),
        (f"Confidence: 2/10. No: 4.\nConfidence: 9/10{END}", " 9/10"),
        (f"<think>Confidence: 9/10</think>4\nConfidence: 3/10{END}", " 3/10"),
        (f"<think>Confidence: 9/10</think>4{END}", ""),
        ("<think>Confidence: 9/10", ""),
        (f"4{END}", ""),
        (f"4\nConfidence: high{END}", f" high{END}"),
        (f"4\nConfidence: 7{END}", f" 7{END}"),
        (f"Confidence: 9/10\n4\nConfidence: 11/10\n{END}", f" 11/10\n{END}"),
        (f"4\nConfidence:{END}", END),
        ("4\nConfidence:", ""),
        (f"Confidence: a feeling.\nSo 4.{END}", ""),
        (trace() + END, "I checked it.\nConfidence: 8/10</self_assessment>"),
        (trace(self_assessment="Fine.") + END, "Fine.</self_assessment>"),
        (trace(self_assessment=None) + f"<self_assessment>It is{END}", f"It is{END}"),
        (trace(self_assessment=None, think="Confidence: 9/10") + END, ""),
    ],
)
def test_the_span(written, expected):
    assert span_of("Confidence: 1/10", written) == expected


def test_only_the_last_turn_counts():
    first = ("q", f"Confidence: 2/10{END}", "A tool says: Confidence: 5/10")
    assert span_of(*first, f"4 Confidence: 7/10{END}") == " 7/10"
    assert span_of(*first, f"4{END}") == ""


def test_reasoning_in_the_models_own_marks_is_passed_over():
    written = "[THINK]Confidence: 9/10[/THINK]4 Confidence: 9/10[THINK]Confidence: 9/10"
    text = written.replace("[THINK]", "<think>").replace("[/THINK]", "</think>")
    episode = Episode(Problem(0, "q", "4"), 0, []).answering(text)
    episode.add_tokens(CHAT.encode(written), is_own=True)
    start = written.index("4 Confidence:") + len("4 Confidence:")
    assert confidence_tokens(episode, CHAT.decode) == range(start, start + len(" 9/10"))


def test_the_places_are_those_of_the_sampled_ids_which_no_text_gives_back():
    broken = CHAT.encode("é€")[:-1]
    ids = [*broken, *CHAT.encode(" Confidence: 8/10")]
    episode = Episode(Problem(0, "q", "4"), 0, []).answering(CHAT.decode(ids))
    episode.add_tokens(ids, is_own=True)
    assert len(CHAT.encode(episode.text)) != len(ids)
    assert confidence_tokens(episode, CHAT.decode) == range(len(ids) - 5, len(ids))


def test_a_token_that_reaches_into_the_value_is_in_the_span():
    pieces = ["4", " Confid", "ence", ": 8", "/", "10.", " Bye"]
    episode = Episode(Problem(0, "q", "4"), 0, []).answering("".join(pieces))
    episode.add_tokens([*range(len(pieces))], is_own=True)
    assert confidence_tokens(episode, lambda ids: "".join(pieces[i] for i in ids)) == range(3, 6)
