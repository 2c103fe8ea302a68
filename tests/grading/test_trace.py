import pytest

from refine_core.grading import upstream
from refine_core.grading.trace import read_structure, whole_text
from tests.helpers import trace

T = trace()


def test_a_sound_trace():
    found = read_structure(f"\n{T}\n")
    assert (found.well_formed, found.citations, found.confidence) == (True, {"facts", "plan"}, 0.8)


@pytest.mark.parametrize(
    "text",
    [
        f"Sure! {T}",
        f"{T} Bye.",
        T + "<final_answer>5</final_answer>",
        T.replace("<plan>1.", "stray <plan>1."),
        T.replace("<think>", "<plan>Again.</plan><think>"),
        trace(think="a <think> b"),
        trace(facts=" "),
        trace(think="<facts> <plan>"),
    ],
)
def test_only_upstream_accepts_stray_repeated_and_empty_blocks(text):
    assert not read_structure(text).well_formed
    assert upstream.read_structure(text).well_formed


@pytest.mark.parametrize(
    ("assessment", "confidence"),
    [
        ("Confidence: 3/10, no, Confidence: 10/10.", 1.0),
        ("**Confidence:** 0/10", 0.0),
        ("Confidence: 99/10", None),
        ("Confidence: 3/10 Confidence: 11/10", None),
        ("Confidence: -1/10", None),
        ("Confidence: 7.5/10", 0.75),
        ("Confidence: 7/100", 0.07),
        ("Fine.", None),
    ],
)
def test_confidence_is_the_last_one_in_the_assessment(assessment, confidence):
    text = trace(think="Confidence: 5/10", self_assessment=assessment)
    assert read_structure(text).confidence == confidence
    assert upstream.read_structure(text).confidence == 0.5


def test_an_ordinary_response_states_confidence_outside_its_reasoning():
    assert read_structure("<think>Confidence: 1/10</think>4. Confidence: 6/10").confidence == 0.6
    assert read_structure("<think>Confidence: 1/10</think>4.").confidence is None


def test_a_citation_needs_text_around_it():
    think = "<understanding> <facts>\nNow I use <plan> here."
    assert read_structure(trace(think=think)).citations == {"plan"}


def test_reasoning_returned_apart_goes_back_into_the_trace():
    before, after = T.split("</think>")
    assert read_structure(whole_text(after, before)).well_formed
    assert read_structure(whole_text(trace(think=None), "Two and two.")).well_formed
    assert whole_text("4", "hm") == "<think>hm</think>\n\n4"
