import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refine_core import InputError, grade
from refine_core.config.job import SCORERS

TEXT = st.text(min_size=1, max_size=30).filter(str.strip)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)
AWKWARD = [
    "Answer: 5",
    "not 3",
    "or",
    "Confidence: 0.9",
    "<think>",
    "\\boxed{1}",
    "A",
    "12",
    " ",
    "\n",
]
GOLDS = (
    TEXT | JSON.map(json.dumps) | st.lists(st.sampled_from(AWKWARD)).map("".join).filter(str.strip)
)


@pytest.mark.parametrize("scorer", [name for name in SCORERS if name != "code"])
@settings(max_examples=200)
@given(gold=GOLDS)
def test_a_response_that_equals_its_gold_is_right(scorer, gold):
    assert grade(gold, gold, scorer=scorer).verdict == "correct"


@pytest.mark.parametrize("scorer", ["auto", "json"])
@given(st.dictionaries(st.text("abc", min_size=1), JSON, min_size=1), st.integers(0, 4))
def test_json_is_right_in_any_layout_and_wrong_with_another_field(scorer, value, indent):
    written = json.dumps(dict(reversed(value.items())), indent=indent)
    assert grade(f"It is:\n```json\n{written}\n```", value, scorer=scorer).verdict == "correct"
    assert grade(json.dumps(value | {"d": 1}), value, scorer=scorer).verdict == "wrong"


@given(
    st.from_regex(r"[a-z]{3,8}(_[a-z]{3,8})", fullmatch=True),
    st.sampled_from(["{}", "{}.", "**{}**", "Label: {}"]),
)
def test_a_label_is_right_after_reasoning_and_before_a_confidence(label, form):
    response = f"<think>Maybe other.</think>{form.format(label.upper())}\nConfidence: 80%"
    found = grade(response, label)
    assert (found.verdict, found.confidence) == ("correct", 0.8)


@pytest.mark.parametrize(
    ("scorer", "golds"),
    [
        (
            "math",
            ["12", "-0.5", "033", "$1,250", "9 (apples)", "5 duck eggs", "20 km/h", "50%", "4 PM"],
        ),
        (
            "math",
            [r"\frac{1}{2}", "3x^2 + 1", "2ab", "[1, 2]", "x = 7, y = 3", "27 and 64", "n", "B"],
        ),
        ("math", ["2031-04-09", "1e3", "52_8", "3R^2", r"\text{13}", "sqrt(2)", "π", "24个"]),
        ("label", ["12 Oak Street", "12 oak street", "12 Monkeys", "Route 66", "B12", "H2O", "3M"]),
        ("label", ["lost_card", "yes", "02134", "v1.2.3", "C++", "N/A", "ORD-0012", "北京", "A+"]),
        ("label", [r"\text{Evelyn}", "a@b.example", "+1 555 0100", "iPhone 15", "St. Louis", "O"]),
        ("json", ['{"a": 1}', "{'a': None}", '["a", "b"]', "[1, 2, 3]", "[[1, 2], [3, 4]]", "{}"]),
        (None, ["SELECT a FROM t WHERE b > 3", "The cat sat on the mat.", "def f():\n  return 1"]),
    ],
)
def test_auto_goes_by_the_kind_of_gold(scorer, golds):
    assert {gold: grade("x", gold).scorer for gold in golds} == dict.fromkeys(golds, scorer)


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("Route 66", "Highway 66"),
        ("Apollo 11", "11"),
        ("B12", "12"),
        ("3M", "3"),
        ("02134", "2134"),
        ("555-0100", "455"),
        ("1.2.3", "1.2"),
        ("12 Monkeys", r"\boxed{12}"),
        ("SELECT a FROM t LIMIT 5", "SELECT b FROM u LIMIT 5"),
        ('{"n": 5}', "5"),
    ],
)
def test_a_gold_is_not_reduced_to_the_number_in_it(gold, response):
    assert grade(response, gold).verdict != "correct"


def test_auto_says_what_it_cannot_judge():
    found = grade("select name from pets", "SELECT name FROM pets")
    assert (found.verdict, "`exact`" in found.reason) == ("unscored", True)
    assert grade("```sql\nSELECT 1 FROM a\n```", "SELECT 1 FROM a").verdict == "correct"
    assert grade("", "SELECT 1 FROM a").verdict == "wrong"
    with pytest.raises(InputError, match="Did you mean 'label'"):
        grade("a", "a", scorer="labels")


@pytest.mark.parametrize(
    ("scorer", "gold", "right", "wrong"),
    [
        (
            "label",
            "positive",
            [
                "Positive.",
                "Sentiment: positive",
                "## Positive (0.98)",
                "This is a positive review.",
                "Positive, because it praises the film.",
                '"positive"',
            ],
            [
                "not positive",
                "positive or negative",
                "very positive",
                "positive\nnegative",
                "positively",
            ],
        ),
        ("label", "not_spam", ["Not spam", "This is not_spam."], ["spam", "This is spam."]),
        (
            "label",
            "spam",
            ["I would classify it as spam."],
            ["not_spam", "This is not spam.", "non-spam"],
        ),
        ("label", "C", ["c"], ["C++", "C#"]),
        ("label", "billing", ["<label>billing</label>"], ["billing - refund", "billing, refund"]),
        ("label", "Washington, D.C.", ["It is Washington, D.C."], ["Washington"]),
        ("label", "1", ["1", "Label: 1"], ["-1", "10", "0 or 1"]),
        (
            "exact",
            "Ab c",
            [
                " Ab c\n",
                "<think>x</think>Ab c",
                r"\boxed{Ab c}",
                "Answer: Ab c",
                "Ab c\nConfidence: 9/10",
            ],
            ["ab c", "Ab  c", "Ab c.", "It is Ab c"],
        ),
        ("exact", "12", ["12"], ["12.0", "12 eggs"]),
        ("exact", '{"answer": 1}', ['```json\n{"answer": 1}\n```'], ["1", '{"answer":1}']),
        (
            "json",
            '{"a": 1, "b": [1, 2]}',
            ['{"b": [1, 2], "a": 1.0}', '{"a": 1, "b": [1, 2], "confidence": 0.9}'],
            [
                '{"a": true, "b": [1, 2]}',
                '{"a": "1", "b": [1, 2]}',
                '{"a": 1, "b": [2, 1]}',
                '{"a": 0, "a": 1, "b": [1, 2]}',
                '{"a": 0} or {"a": 1, "b": [1, 2]}',
                '{"x": {"a": 1, "b": [1, 2]}',
                '{"a": 1.0000000000000000001, "b": [1, 2]}',
                "{'a': 1, 'b': [1, 2]}",
                "[" * 100_000,
            ],
        ),
        ("json", "true", ["```\ntrue\n```"], ["1", "True"]),
    ],
)
def test_a_scorers_verdicts(scorer, gold, right, wrong):
    expected = dict.fromkeys(right, "correct") | dict.fromkeys(wrong, "wrong")
    assert {text: grade(text, gold, scorer=scorer).verdict for text in expected} == expected


@pytest.mark.parametrize(
    ("statement", "confidence"),
    [
        ("Confidence: 9.5/10", 0.95),
        ("Confidence: 9,5 / 10", 0.95),
        ("**Confidence:** 97%", 0.97),
        ("Confidence: 0.9", 0.9),
        ("confidence = .9", 0.9),
        ("Confidence: 85", 0.85),
        ("Confidence level: 4/5", 0.8),
        ("Confidence: 9 out of 10", 0.9),
        ("Confidence (0-10): 8", 0.8),
        ("Confidence: High (90%)", 0.9),
        (r"Confidence: \boxed{0.9}", 0.9),
        ("<confidence>0.9</confidence>", 0.9),
        ("(confidence 0.9)", 0.9),
        ("My confidence is 90 percent.", 0.9),
        ("I'm 90% confident.", 0.9),
        ("I say so with 90% confidence.", 0.9),
        ("置信度：90％", 0.9),
        ("Confidence: 7", None),
        ("Confidence: 7-8/10", None),
        ("Confidence: 150%", None),
        ("Confidence: 5/0", None),
        ("Confidence: high", None),
    ],
)
@pytest.mark.parametrize("answer", ["42", "lost_card", '{"a": 1}'])
def test_a_confidence_is_read_and_is_never_the_answer(statement, confidence, answer):
    found = grade(f"{answer}\n{statement}", answer)
    assert (found.verdict, found.confidence) == ("correct", confidence)
    assert grade(statement, "42").extracted is None


def test_the_confidence_of_statistics_is_no_stated_one():
    for text in ("The 95% confidence interval has width 4.", "We are 95% confident that it is 4."):
        assert (grade(text, "4").verdict, grade(text, "4").confidence) == ("correct", None)
    assert grade("The confidence level is 95%.", "95%").verdict == "correct"
