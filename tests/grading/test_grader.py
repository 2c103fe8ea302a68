import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import Response, grade
from refine_core.grading.grader import are_real_numbers, grade_all
from refine_core.grading.math.pool import Pool
from tests.helpers import POWER_TOWER, lines, trace

# Answers that other graders misjudge. The verdicts are model-labelled.
CASES = lines(Path(__file__).with_name("answers.jsonl"))
OPTIONS = "Which is largest?\n(A) 12\n(B) 40\n(C) a red giant\n(D) 7"


def boxed(answer):
    return f"So \\boxed{{{answer}}}."


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_known_hard_cases(case):
    assert grade(case["response"], case["gold"]).verdict == case["verdict"]
    assert grade(boxed(case["gold"]), case["gold"]).verdict == "correct"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("1000", "1e3"),
        ("1,250", "1250.00"),
        ("1250", "1{,}250"),
        ("18", r"\$18 \text{ per day}"),
        ("-5", "−$5"),
        ("1500000", "1.5 million"),
        ("1/2", "0.5"),
        ("5 cm", "5 centimetres"),
        ("5 eggs", "5 duck eggs"),
        ("0.5", r"50\%"),
        ("50", r"50\%"),
        (r"\frac{1}{4}", r"25\%"),
        (r"\frac{3}{2}", "1 1/2"),
        (r"\frac{1}{3}", "0.333333"),
        ("1/3", "0.3333333"),
        (r"\sqrt{2}", "1.414214"),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"),
        (r"3+2\sqrt{2}", r"(1+\sqrt{2})^2"),
        (r"\frac{1}{2}", r"\sin(\pi/6)"),
        (r"2\pi", "2π"),
        ("x^2+2x+1", "(x+1)^2"),
        ("5", "x = 5"),
        (r"\{1,2\}", r"\{2,1\}"),
        ("1,2", "2, 1"),
        (r"90^\circ", "90"),
        ("52_8", "52_{8}"),
        ("52_8", "52"),
        ("16:30", r"4:30 \text{ p.m.}"),
        (r"\text{Evelyn}", "evelyn"),
        ("1+2i", "2i+1"),
        ("5", "5m"),
        ("5", "5kg"),
        ("5 m", r"5 \text{ meters}"),
        ("30 degrees", "30°C"),
        ("200", r"2 \text{ hundred}"),
        ("3000000", "3 million people"),
        ("4", "4 pm"),
        ("4:00 pm", "4 p.m."),
        ("18", r"\approx 18"),
        ("0.5", r"\frac{1}{2} \text{ hour}"),
        (r"3\sqrt{2}", r"\sqrt{18}\,\text{m}^2"),
        (r"4\pi", r"4\pi \text{ square units}"),
        (r"30^\circ, 60^\circ", "60, 30"),
        (r"2\pi h", r"2h\pi"),
        ("7", "a + b = 7"),
        ("5", "2 + 3 = 5"),
        (r"\begin{pmatrix}1/2\\2\end{pmatrix}", r"\begin{pmatrix}0.5\\2\end{pmatrix}"),
    ],
)
def test_equal_answers(gold, answer):
    assert grade(boxed(answer), gold).verdict == "correct"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("0.0000001", "0.0000002"),
        (r"10^{-9}", r"2 \times 10^{-9}"),
        (r"10^{-30}\pi", r"2 \cdot 10^{-30}\pi"),
        (r"(\frac{1}{90!}, 1)", r"(\frac{1}{91!}, 1)"),
        ("(0.0000001, 1)", "(0.0000002, 1)"),
        (r"10^{60}", r"10^{60}+1"),
        ("123456789012345678", "123456789012345679"),
        (r"\frac{1}{3}", "0.33"),
        (r"\frac{1}{3}", "0.333334"),
        (r"\pi", "3.14"),
        ("5", "-5"),
        ("5", "5 or 6"),
        ("5", "5 thousand"),
        ("5", "5x"),
        ("5", "5!"),
        ("5 hours", "5 minutes"),
        ("5 miles", "5 meters"),
        ("0", "3x + 4y = 0"),
        ("1,2,3", "4,5,3"),
        ("(1,2)", "(2,1)"),
        ("[1,2]", "(1,2)"),
        ("52_8", "52_9"),
        ("4:30 am", "4:30 pm"),
        ("listen", "silent"),
        ("New York 2", "York New 2"),
        ("ACB", "ABC"),
        ("1", "1/0"),
        ("2m", "2s"),
        ("2ab", "2"),
        ("3t", "3"),
        ("2", "2t"),
        ("3", r"3 \text{ dozen}"),
        ("3", r"3 \text{ millions}"),
        ("5", r"5\text{ or more}"),
        ("12", r"12 \text{ hours } 30 \text{ minutes}"),
        (r"5 \text{ km}", r"5 \text{ m}"),
        ("5 kg", "5 g"),
        ("5 cm^2", "5 cm^3"),
        ("30°C", "30°F"),
        ("4 pm", "4 am"),
        (r"\frac{1}{2} \text{ hour}", r"\frac{1}{2} \text{ minute}"),
        ("4", "x^2=4"),
        ("5", "2x=5"),
        ("5", "x+3=5"),
    ],
)
def test_unequal_answers(gold, answer):
    assert grade(boxed(answer), gold).verdict == "wrong"


@pytest.mark.parametrize(
    ("response", "extracted"),
    [
        (r"\boxed{1} Answer: 2, then 3", "1"),
        ("Answer: 2\nThat took 3 steps", "2"),
        ("A: 2\nThat took 3 steps", "2"),
        ("<answer>She has 2 left</answer> after 3 steps", "2"),
        ("The answer is 2. That took 3 steps.", "2"),
        ("**Answer:** $1,250.50 over 3 days", "1,250.50"),
        ("Final answer:\n\n$$\\frac{1}{2}$$\nin 3 steps", "$$\\frac{1}{2}$$"),
        ("Answer: Paris", "Paris"),
        ("#### Step 1: add\nWe get 9", "9"),
        ("#### 1. Add them\nWe get 9", "9"),
        ("We get 9, so the answer is correct.", "9"),
        ("From 10-3 we get -7.", "-7"),
        ("It is 10-3", "10-3"),
        ("The area is 12 m^2", "12"),
        ("It is 9.\nConfidence: 7/10", "9"),
        (r"\boxed{\{1\}} and \boxed{} and \boxed{3", r"\{1\}"),
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        (r"<think>maybe \boxed{1}</think>Answer: 2", "2"),
        ("<think>Let me try 17", None),
        ("The answer is 18, because 16 - 7 = 9 eggs are sold.", "18"),
        ("Answer: 18 (9 × 2)", "18"),
        ("Answer: Yes, because 3 > 2.", "Yes"),
        ("Answer: 18\nThe answer is correct because 18 / 2 = 9.", "18"),
        ("Answer: 18\n\n#### Verification\nIt holds.", "18"),
        ("#### Solution\nShe makes $18.", "18"),
        ("**Answer:**\nLet us work it out.\nShe makes $18.", "18"),
        ("It may be 18.\nAnswer: unknown", "unknown"),
        (r"The profit is $\$70{,}000$.", "70,000"),
        ("The answer is 70{,}000 dollars.", "70,000"),
        (r"The change is $-\$5$.", "-5"),
        ("It is –5.", "-5"),
        (r"So the side is $x = 3\sqrt{2}$.", r"3\sqrt{2}"),
        ("(1,2)", "(1,2)"),
        ("So 18.\nConfidence: 9 out of 10", "18"),
        (r"<think>Maybe \boxed{12}. No.</think>The total is 11.", "11"),
        (r"<think>So \boxed{18}.</think>She makes $18 from 9 eggs.", "18"),
        (r"<think>So \boxed{18}.</think>Done.", "18"),
        ("<think>Perhaps the answer is 5? No. Let me try", None),
        (trace(final_answer=r"\sqrt{2}"), r"\sqrt{2}"),
        ("no idea", None),
        ("", None),
        (trace(think=r"\boxed{9}", final_answer="7"), "7"),
        (trace(think=r"\boxed{9}", final_answer=""), None),
        (trace(think=r"\boxed{9}", final_answer=None), None),
        (trace(self_assessment=r"Or \boxed{9}. Confidence: 1/10"), "4"),
        (trace(final_answer="No idea"), None),
        (trace().partition("4}")[0] + "12", None),
    ],
)
def test_what_counts_as_the_answer(response, extracted):
    assert grade(response, "0").extracted == extracted


@pytest.mark.parametrize(
    ("response", "gold", "verdict"),
    [
        (r"\boxed{B}", "B", "correct"),
        (r"\boxed{\textbf{(B)}\ 40}", "(B)", "correct"),
        ("The answer is (B).", "B", "correct"),
        ("Answer: b", "B", "correct"),
        ("**Answer: C) a red giant**", "C", "correct"),
        ("Answer: A red giant", "C", "correct"),
        ("Answer: A red giant", "A", "wrong"),
        ("Since 12 is less, I pick option B", "B", "correct"),
        (r"\boxed{40}", "B", "correct"),
        (r"\boxed{B}", "40", "correct"),
        (r"\boxed{A}", "B", "wrong"),
        ("Answer: B or C", "B", "wrong"),
        ("Answer: (B) or (C)", "B", "wrong"),
        ("It is (A) or (B)", "B", "wrong"),
        ("A guess is all I have", "A", "wrong"),
        ("The answer is B since 40 is more than 12.", "B", "correct"),
        ("The answer is B since 40 is more than 12.", "A", "wrong"),
        ("The correct answer is C, the star.", "C", "correct"),
        ("Answer: C (the star)", "C", "correct"),
        ("Answer: C - the star", "C", "correct"),
        ("Answer: [B]", "B", "correct"),
        ("Answer: B, C", "B", "wrong"),
        ("The correct option is B.", "B", "correct"),
        ("The answer is (B). Option (A) is less.", "B", "correct"),
        ("C. The star\n\nIt is huge.", "C", "correct"),
        ("A. is small\nB. is large\nSo there.", "A", "wrong"),
        ("A red giant", "C", "correct"),
        ("I pick the star.\nIt is not (A).", "A", "wrong"),
        ("Answer: B\nA: too small.", "B", "correct"),
    ],
)
def test_multiple_choice(response, gold, verdict):
    assert grade(response, gold, question=OPTIONS).verdict == verdict


@pytest.mark.parametrize("threaded", [False, True])
def test_a_power_tower_is_unscored_and_the_next_answer_is_graded(threaded):
    batch = [Response(0, "", "2", boxed(POWER_TOWER)), Response(1, "", "2", boxed(r"\sqrt{4}"))]
    if threaded:
        with ThreadPoolExecutor(1) as thread:
            grades = thread.submit(grade_all, batch, timeout=1).result()
    else:
        grades = grade_all(batch, timeout=1)
    assert [(g.verdict, g.reason) for g in grades] == [
        ("unscored", "grader time-out after 1 s"),
        ("correct", None),
    ]
    busy = [c for c in psutil.Process().children() if c.cpu_percent(0.2) > 20]
    assert busy == []


def test_waiting_in_the_queue_is_no_time_out():
    pool = Pool(2)
    burst = [(str(n), rf"\frac{{{2 * n}}}{{2}}") for n in range(1000)]
    assert pool.map("equal", burst, 1) == [True] * 1000
    pool.close()


def test_a_grader_error_is_a_reason_and_a_dead_worker_is_replaced():
    before, pool = set(psutil.Process().children()), Pool(1)
    assert pool.map("equal", [("1",)], 5) == ["grader error: TypeError"]
    [worker] = set(psutil.Process().children()) - before
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert pool.map("equal", [("x+x", "2x")], 5) == [True]
    pool.close()


def test_empty_replies_keep_their_places():
    replies = ["", boxed("2x"), "", "  ", boxed("3x"), boxed("x+x")]
    grades = grade_all([Response(i, "", "2x", reply) for i, reply in enumerate(replies)])
    assert [g.verdict == "correct" for g in grades] == [False, True, False, False, False, True]


@pytest.mark.parametrize(
    "unit",
    ["\\boxed{", "{", "1,", "9", "$", "**", " ", "\n", "Answer: ", "<think>", "#", "\\boxed "],
)
def test_degenerate_output_gets_a_verdict(unit):
    for gold, question in [("7", OPTIONS), ("7", ""), ("cat", ""), ('{"a": 1}', "")]:
        assert grade(unit * 20_000, gold, question=question).verdict != "correct"


def test_an_endless_chinese_numeral_is_no_number():
    assert grade("答案是" + "一" * 5000, "7").verdict == "wrong"


@given(st.text("0123456789 ,./$%-eE:\\{}()#*\nAB", max_size=40), st.integers(-(10**20), 10**20))
def test_a_boxed_integer_matches_only_itself_whatever_comes_before(noise, number):
    response = f"{noise} so \\boxed{{{number:,}}}"
    assert grade(response, number).verdict == "correct"
    assert grade(response, number + 1).verdict == "wrong"


@pytest.mark.parametrize("reply", [trace(final_answer="Paris."), "Paris", "The answer is paris."])
def test_bare_words_count_where_the_gold_is_words(reply):
    assert grade(reply, "Paris").verdict == "correct"


@pytest.mark.parametrize(
    ("answer", "gold", "attempted"),
    [
        ("Answer: unknown", "4", False),
        ("I do not know", "Paris", False),
        ("Unknown", "unknown", True),
        ("Rome", "Paris", True),
    ],
)
def test_giving_up_in_words_is_no_attempt(answer, gold, attempted):
    assert grade(trace(final_answer=answer), gold).attempted == attempted


def test_real_numbers():
    golds = ["7", "-0.5", r"\frac{1}{2}", r"\sqrt{2}", "x+1", "(1,2)", r"\sqrt{-1}", "yes"]
    assert are_real_numbers(golds) == [True] * 4 + [False] * 4


def test_upstream_rules_round_and_count_a_time_out_as_wrong():
    batch = [Response(0, "", "0.333", boxed("0.334")), Response(1, "", "2", boxed(POWER_TOWER))]
    assert [g.verdict for g in grade_all(batch, rules="upstream", timeout=1)] == [
        "correct",
        "wrong",
    ]


def test_sigterm_to_the_graders_process_changes_no_verdict(monkeypatch):
    pool, start = Pool(1), subprocess.Popen
    moments = ["once it is ready", "while it starts"]

    def doomed(*arguments, **options):
        process = start(*arguments, **options)
        if (moment := moments and moments.pop()) == "while it starts":
            process.terminate()
        elif moment:
            process.stdout.buffer.peek(1)
            process.terminate()
        return process

    monkeypatch.setattr(subprocess, "Popen", doomed)
    assert (pool.map("equal", [["x+x", "2x"]], 5), moments) == ([True], [])
    pool.close()
