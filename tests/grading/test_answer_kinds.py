"""Answers as models write them, by the kind of difficulty. The verdicts are model-labelled."""

from pathlib import Path

import pytest

from refine_core import grade
from tests.helpers import lines

EGGS = "A tray has 3 rows of 4 eggs. How many eggs are on it?"
METALS = "Which metal is liquid?\nA. iron\nB. mercury\nC. copper\nD. zinc"
EVENS = "Which are even? Choose all that apply.\n(A) 14\n(B) 9\n(C) 22\n(D) 31"
CAPITAL = "What is the capital of Norway?"

# A question and its gold, the responses that are right, and those that are wrong.
KINDS = {
    "negation": (
        EGGS,
        "12",
        [
            "It is 12 rather than 7.",
            "It isn't 7. It is 12.",
            "It is 12. It is not 7.",
            "Not 7, but 12.",
            r"Not \boxed{7}, but \boxed{12}.",
            r"It is \boxed{12}, not \boxed{7}.",
            "The answer is not 7; it is 12.",
            "The eggs that are not broken number 12.",
            "7 is wrong, so there are 12 eggs.",
        ],
        [
            "The answer is not 12.",
            "It cannot be 12.",
            "I don't think it's 12.",
            "There are never 12 eggs.",
            "It is 7, not 12.",
            "It is anything but 12.",
            "12 is incorrect.",
            "12 is not the answer.",
            "The tray does not hold 12 eggs.",
            r"It is not $\boxed{12}$.",
            r"\boxed{x \neq 12}",
            r"\boxed{\text{not } 12}",
            "x ≠ 12",
            "x != 12",
            "I got 12. But it can't be 12.",
            "Answer: definitely not 12",
            "Is it 12?",
            r"\boxed{12}. Wait, that is wrong.",
            r"\boxed{12}. Actually, it is 13.",
            "\\boxed{12}\nFinal answer: 13",
            r"<think>\boxed{12}</think>I do not know.",
        ],
    ),
    "hedge or bound": (
        EGGS,
        "12",
        ["I think there are 12.", "It is probably 12.", "It adds up to 12.", "It is 12, or 12.0."],
        [
            "It is 12 or more.",
            "More than 12.",
            "It is at most 12.",
            "Up to 12 eggs fit.",
            "It is less than 12.",
            "There are over 12 eggs.",
            "Answer: > 12",
            r"\boxed{\geq 12}",
            r"\boxed{x \le 12}",
            r"\boxed{12 \text{ or more}}",
            r"At least \boxed{12}.",
            "It is 10 to 12 eggs.",
            "About 10-12 eggs.",
            "From 10 to 12.",
            "Maybe 11, maybe 12.",
            "11 eggs or 12 eggs.",
            "It could be 11. Or it could be 12.",
            "The answer is 12. Or maybe 13.",
            "The answer is 12 (or 13).",
            "The answer is 12, possibly 14.",
            "It is 10, 11, 12.",
            "10 11 12",
            r"\boxed{12} or 13",
            r"Either 11 or \boxed{12}.",
            "It is half of 12.",
            "It is 12 squared.",
            "Answer: 12+",
            r"\boxed{12 \pm 1}",
        ],
    ),
    "a bound that is asked for": (
        "What is the least number of buses for 150 people?",
        "4",
        ["They need at least 4 buses.", r"At least \boxed{4}."],
        ["At most 4 buses.", "Fewer than 4."],
    ),
    "a denial that is asked for": (
        "How many eggs did she not sell?",
        "5",
        ["She did not sell 5 eggs."],
        ["It is not 5."],
    ),
    "several answers at once": (
        EGGS,
        "12",
        [
            r"Each row has \boxed{4}. Three rows of them make 3 × 4 = \boxed{12}.",
            r"First, \boxed{3} rows. So \boxed{12}.",
            r"\boxed{12} or \boxed{12.0}",
            "Answer: 7\nNo, that is a mistake.\nAnswer: 12",
        ],
        [
            "\\boxed{11}\n\\boxed{12}",
            r"It may be \boxed{10}. It could also be \boxed{12}.",
            r"$\boxed{11}$ and $\boxed{12}$",
            r"\boxed{12} \boxed{13}",
            "<answer>11</answer><answer>12</answer>",
            "Answer: 11\nAnswer: 12",
            r"\boxed{11, 12}",
            "Answer: 12, 13",
        ],
    ),
    "the sum repeated": (
        EGGS,
        "12",
        ["3 * 4 = 12", "3 x 4 = 12."],
        ["It is 3 * 4.", r"\boxed{3 \times 4}"],
    ),
    "trailing remark": (
        EGGS,
        "12",
        [
            "There are 12 eggs in 3 rows.",
            "There are 12 eggs (3 rows of 4).",
            "There are 12 eggs, because 3 rows hold 4 each.",
            "There are 12 eggs. See step 2.",
            "There are 12 eggs [1].",
            "There are 12 eggs.\nCheck: 12 / 3 = 4.",
            "There are 12 eggs. Would you like 5 more problems?",
            "There are 12 eggs. Hope this helps 100%!",
            "There are 12 eggs. I am 90% sure.",
            "There are 12 eggs. Note that this took 2 steps.",
            "Twelve.",
        ],
        [
            "There are 7 eggs. See step 12.",
            "There are 7 eggs (I tried 12 times).",
            "7. Want 12 more?",
        ],
    ),
    "sign": (
        "",
        "-5",
        ["It is minus 5.", "Negative 5.", "It is 5 degrees below zero.", "答案是负5", "x = − 5"],
        ["It is 5.", "It is ten minus 5.", "The answer is positive 5."],
    ),
    "no sign": (
        "",
        "5",
        ["10 minus 5 is 5.", "Total - 5"],
        ["It's minus 5.", "Answer: negative 5", "x = - 5"],
    ),
    "mixed number": (
        "",
        "2.5",
        [
            "It is 2½.",
            "It is 2 1/2 cups.",
            "2 and a half hours",
            r"\boxed{2\frac{1}{2}}",
            "2 and 1/2",
        ],
        ["It is ½.", "It is 12½.", "It is -2½."],
    ),
    "part of a number": (
        "",
        "2",
        ["It is 2.", "It is 2.0!"],
        [
            "2 and a half",
            "It is 1/2.",
            "It is √2.",
            "It is 3^2.",
            "It is 2π.",
            "2 million",
            "2万",
            "2k",
            "1,2",
        ],
    ),
    "spaced digits": (
        "",
        "1250000",
        ["It is 1 250 000.", "1\u202f250\u202f000", "125万"],
        ["250 000"],
    ),
    "date": (
        "",
        "2031-04-09",
        ["It is on 2031-04-09.", "It is on April 9, 2031.", "Answer: 9 April 2031"],
        ["2031-05-08", "2018", "April 10, 2031"],
    ),
    "score": (
        "",
        "3-1",
        ["It ended 3-1.", "It ended 3–1."],
        [r"\boxed{2}", "1-3", "It ended 5-3."],
    ),
    "time": ("", "4:30 pm", ["It leaves at 4:30 p.m.", "16:30"], ["It leaves at 4:30 am."]),
    "speed": (
        "",
        "20 km/h",
        ["It goes 20 kilometers per hour.", "20km/h", "It is 20."],
        ["It goes 20 mph.", "It goes 20 km/s.", r"\boxed{20 \text{ m/s}}"],
    ),
    "area": (
        "",
        "5 m^2",
        ["It is 5 square meters.", "5 m²"],
        ["It is 5 meters.", "5 cubic meters"],
    ),
    "money": (
        "",
        "$18",
        ["It costs 18 dollars.", r"\boxed{18}"],
        ["It is 18 cents.", "It is €18."],
    ),
    "temperature": (
        "",
        "30°C",
        ["It is 30 degrees Celsius."],
        ["30 degrees Fahrenheit", "It is 30 K."],
    ),
    "two units": (
        "",
        "3 hours 20 minutes",
        ["It takes 3 hours and 20 minutes."],
        ["It takes 20 minutes.", "3 hours", "2 hours 30 minutes"],
    ),
    "one of two units": (
        "",
        "3 hours",
        ["It takes 3 hrs."],
        ["It takes 3 hours 20 minutes.", "3天"],
    ),
    "what is counted": (
        "",
        "3 cats",
        ["There are 3 cats.", "3", "3 black cats"],
        ["There are 3 dogs."],
    ),
    "Chinese": (
        "",
        "24",
        ["所以一共有24支笔。", "答：24支。", "答案是二十四。", "不是20，而是24。", "６×４＝２４"],
        ["答案不是24。", "答案是24或25。", "至少24支。", "答案是25。第24题。", "答案是20到24。"],
    ),
    "parts": (
        "",
        "2, 3",
        [
            r"\boxed{3} and \boxed{2}",
            "The roots are 2 and 3.",
            r"$x = \boxed{2}$ or $x = \boxed{3}$",
        ],
        [r"\boxed{3}", r"\boxed{1}, \boxed{2}, \boxed{3}", "The root is 3."],
    ),
    "named parts": (
        "",
        "x = 7, y = 3",
        ["So x = 7 and y = 3.", r"\boxed{y = 3}, \boxed{x = 7}"],
        [r"\boxed{x = 3} and \boxed{y = 7}", r"\boxed{y = 3}"],
    ),
    "ordered parts": (
        "Give (a) the perimeter and (b) the area.",
        "20, 25",
        ["(a) Four sides of 5 make 4 × 5 = \\boxed{20}.\n(b) The area is 5 × 5 = \\boxed{25}."],
        ["(a) \\boxed{25}\n(b) \\boxed{20}"],
    ),
    "formula": (
        "",
        "x^2 - 1",
        ["It is (x - 1)(x + 1).", "So f(x) = x² − 1.", "We get $x^{2}-1$ in the end."],
        ["It is x^2 + 1.", "It is 1.", "It is not x^2 - 1."],
    ),
    "root": (
        "",
        r"5\sqrt{2}",
        ["The side is 5√2 cm.", "It is 5*sqrt(2)."],
        ["It is √2.", "It is 5."],
    ),
    "option": (
        METALS,
        "B",
        [
            "I would go with B.",
            "So it's B, since iron is solid.",
            "It is mercury.",
            "A is solid. C is solid. Therefore B is correct.",
            "Option A is wrong, and option B is right.",
            "The answer is B, not A.",
            "(B) mercury",
            "选项B正确。",
            "答案：Ｂ",
            '```json\n{"answer": "B"}\n```',
            "[THINK]The answer is A.[/THINK]B",
        ],
        [
            "B is wrong.",
            "It is not B.",
            "We can rule out B.",
            "It is A or B.",
            "A and B are correct.",
            "Answer: B. Or maybe C.",
            "Answer: B) iron",
            "Option A is solid.\nOption B is shiny.",
            "Is it B?",
            r"\boxed{A} or \boxed{B}",
            "It is not mercury.",
            "The answer is A. B is a trap.",
            "Both are metals.",
        ],
    ),
    "several options": (
        EVENS,
        "A, C",
        ["The even ones are A and C.", r"\boxed{A} and \boxed{C}", '{"answer": ["C", "A"]}', "AC"],
        ["Answer: A or C", "Answer: A, B, C", "Answer: C"],
    ),
    "options in order": (
        "Put in order: (A) 3 (B) 1 (C) 2",
        "BCA",
        ["Answer: B, C, A"],
        ["Answer: A, B, C"],
    ),
    "JSON": (
        EGGS,
        "12",
        [
            '{"result": 12, "rows": 3}',
            '{"answer": "12 eggs", "confidence": 0.9}',
            'Here: {"answer": 12, "n": 3}',
        ],
        ['{"answer": 7, "check": 12}', '{"answer": [11, 12]}', '{"answer": null, "guess": 12}'],
    ),
    "reasoning format": (
        EGGS,
        "12",
        [
            "<thinking>The answer is 7.</thinking>12",
            "◁think▷Answer: 7◁/think▷It is 12.",
            "<|begin_of_thought|>Answer: 7<|end_of_thought|><|begin_of_solution|>12",
            "analysisThe answer is 7.assistantfinalIt is 12.",
            "<seed:think>Answer: 7</seed:think>12<|im_end|>",
            "<answer>12</answer><reasoning>3 rows of 4</reasoning>",
        ],
        [
            "<|channel|>analysis<|message|>Perhaps 12",
            "[THINK]It may be 12",
            "<thinking>The answer is 12.</thinking>It is 7.",
        ],
    ),
    "name": (
        CAPITAL,
        "Oslo",
        [
            "Oslo is the capital of Norway.",
            "It's Oslo.",
            "The capital is Oslo. It is beautiful.",
            "It is Oslo, not Bergen.",
            "It is not Bergen; it is Oslo.",
            "Sure! Oslo.",
            "The capital is Oslo, which lies on a fjord.",
            r"\boxed{\text{Oslo}}",
        ],
        [
            "It is not Oslo.",
            "Oslo is not the capital.",
            "Oslo or Bergen",
            "It is Bergen, rather than Oslo.",
            "Bergen is smaller than Oslo.",
            "Bergen\nOslo",
            "The capital is Oslo. Actually, it is Bergen.",
            "Is it Oslo?",
            "It is near Oslo.",
            "Answer: Oslo. Or maybe Bergen.",
        ],
    ),
    "truth": (
        "Is 15 prime?",
        "no",
        ["No, it is not.", "The answer is no."],
        ["No idea.", "Yes and no.", "Yes, no."],
    ),
    "address": (
        "Where does she live?",
        "12 Oak Street",
        ["12 oak street", "She lives at 12 Oak Street."],
        ["12 Elm Road", "12", r"\boxed{12}", "112 Oak Street"],
    ),
}
CASES = [
    pytest.param(question, gold, response, verdict, id=f"{kind}: {response[:40]!r}")
    for kind, (question, gold, *both) in KINDS.items()
    for verdict, responses in zip(("correct", "wrong"), both, strict=True)
    for response in responses
] + [
    pytest.param(
        *(case[key] for key in ("question", "gold", "response", "verdict")), id=case["kind"]
    )
    for case in lines(Path(__file__).with_name("more_answers.jsonl"))
]


@pytest.mark.parametrize(("question", "gold", "response", "verdict"), CASES)
def test_an_answer_gets_its_verdict(question, gold, response, verdict):
    assert grade(response, gold, question=question).verdict == verdict
