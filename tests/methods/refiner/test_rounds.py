"""The loop at inference, its audit and the frozen generator, with scripted models."""

from dataclasses import replace

import pytest

from refine_core.generation.generator import Completion, Sampling
from refine_core.methods.refiner.audit import RoundsAuditor
from refine_core.methods.refiner.frozen import Prompted, demonstrations, steps_in
from refine_core.methods.refiner.models import remembered
from refine_core.methods.refiner.prompts import Request
from refine_core.methods.refiner.rounds import Try, repair
from refine_core.methods.refiner.settings import Frozen, RepairAudit
from tests.methods.refiner.tools import ADD, FIRE, LOGIC, MATH, NORMS, TIMES, TREE, G, program

SUM, DIFFERENCE, PRODUCT, QUOTIENT = (
    program(f"{name} ( number0, number1 )") for name in ("add", "subtract", "multiply", "divide")
)
FAULT = "The operator add in #0 is wrong."
PROBLEMS = [
    replace(G, id=i, question=f"{i + 9} and 3?", gold=str(i + 6), steps=DIFFERENCE)
    for i in range(200)
]


def saying(text_for):
    return lambda attempts: [MATH.wording.parse(text_for(attempt)) for attempt in attempts]


def writing(text_for):
    return lambda requests: [Try(text_for(request)) for request in requests]


def measured(write, critic, problems=PROBLEMS, **how):
    audited = RoundsAuditor(MATH, problems, RepairAudit(**how), 0).audit_model(
        writing(write), saying(critic)
    )
    return audited.report("scripted").metrics


def test_each_way_to_stop():
    questions, asked = [f"{word} 1 2" for word in ("fine", "odd", "stuck", "on")], []
    following = {SUM: PRODUCT, PRODUCT: QUOTIENT}

    def write(request):
        asked.append(request)
        return (
            "#0: add(number0,number1)"
            if "stuck" in request.question
            else following[request.previous]
        )

    critic = saying(lambda a: {"fine": "No hint.", "odd": "Eh?"}.get(a.question.split()[0], FAULT))
    done = repair(MATH, questions, [SUM] * 4, writing(write), critic, 2)
    assert [(each.stop, len(each.tries)) for each in done] == [
        *[("no hint", 1), ("unreadable feedback", 1), ("repeated try", 2), ("last round", 3)]
    ]
    assert asked[2:] == [Request("on 1 2", PRODUCT, FAULT)]


def test_the_control_tells_reading_feedback_from_guessing():
    def reader(request):
        return DIFFERENCE if request.feedback == FAULT else SUM

    def guesser(request):
        return {"": SUM, SUM: PRODUCT, PRODUCT: DIFFERENCE}[request.previous]

    reads, guesses = (measured(write, lambda _: "No hint.") for write in (reader, guesser))
    assert reads["oracle_gain"].value == guesses["oracle_gain"].value == 1
    assert (reads["oracle_over_control"].low > 0, guesses["oracle_over_control"].value) == (True, 0)
    # One kind in four is right, and the control has three rounds.
    assert reads["exact_match_control"].low < 1 - 0.75**3 < reads["exact_match_control"].high
    assert [guesses[f"oracle_fixed_rate@{n}"].value for n in (1, 2, 3)] == [0, 1, 0]
    noisy = measured(reader, lambda _: "No hint.", noise_percent=[25, 100])
    assert 1 > noisy["exact_match_noise@25"].value > noisy["exact_match_noise@100"].value


def test_the_learned_critics_figures():
    """Of four problems, it mends one, misses one, breaks one and is unreadable on one."""
    first = dict(
        zip((p.question for p in PROBLEMS), [SUM, SUM, DIFFERENCE, DIFFERENCE], strict=False)
    )

    def write(request):
        return {SUM: DIFFERENCE, DIFFERENCE: SUM}.get(request.previous, first[request.question])

    found = measured(write, lambda a: [FAULT, "No hint.", FAULT, "Eh?"][a.place], PROBLEMS[:4])
    expected = {
        "exact_match": 0.5,
        "exact_match_critic": 0.5,
        "critic_gain": 0,
        "accuracy_oracle": 1,
        "critic_fixed_rate@1": 0.25,
        "critic_broken_rate@1": 0.25,
        "critic_exact_match": 0.25,
        "critic_false_alarm_rate": 0.5,
        "critic_miss_rate": 0.5,
        "critic_unparsed_rate": 0.25,
    }
    assert {name: found[name].value for name in expected} == expected


def test_other_golds_change_no_round_of_the_learned_critic():
    def heard(gold):
        log = []

        def write(request):
            log.append(request)
            return {"": SUM, SUM: PRODUCT}.get(request.previous, QUOTIENT)

        problems = [replace(PROBLEMS[0], steps=gold, gold=gold)]
        critic = saying(lambda attempt: log.append(attempt) or FAULT)
        RoundsAuditor(MATH, problems, RepairAudit(rounds=3), 0).audit_model(writing(write), critic)
        return log[:7], log[7:]

    (learned, later), (same, other) = heard(SUM), heard(PRODUCT)
    assert learned == same
    assert [attempt.steps for attempt in learned[1::2]] == [SUM, PRODUCT, QUOTIENT]
    assert later != other


def test_a_greedy_model_is_asked_nothing_twice():
    asked = []
    ask = remembered(lambda keys: asked.append(keys) or [key.upper() for key in keys])
    assert (ask("aba"), ask("bc"), ask("a")) == ([*"ABA"], [*"BC"], ["A"])
    assert asked == [["a", "b"], ["c"]]


class Scripted:
    def __init__(self, *rounds):
        self.rounds, self.asked = [*rounds], []

    def generate(self, prompts, sampling, title=None):
        self.asked.append((prompts, sampling))
        return [*map(Completion, self.rounds.pop(0))]


def prompted(model, strategy):
    shown = demonstrations(MATH, [G, *PROBLEMS[:3]], 2, 3)
    return Prompted(model, MATH, Frozen(model="m", strategy=strategy), shown, Sampling(9, 0))


def test_there_is_a_repair_to_show_for_each_kind_of_mistake():
    *repairs, one, two = demonstrations(MATH, [replace(G, id=i) for i in range(9)], 2, 0)
    assert len({MATH.wording.parse(each.feedback).mistakes[0].kind for each in repairs}) == 4
    assert all(MATH.oracle(G, each.previous).text == each.feedback for each in repairs)
    assert (len(repairs), one.feedback, two.steps) == (4, "", G.steps)


@pytest.mark.parametrize(
    ("verifier", "record", "reply"),
    [
        (MATH, G, f"Answer: `{G.steps}`"),
        (MATH, G, f"Sure!\n```text\n#0: {ADD} |\n#1: {TIMES} | EOS\n```\nSo 35."),
        (MATH, G, f"#0: {ADD}\n\n#1: {TIMES}\nEOS"),
        (LOGIC, TREE, "The steps:\n" + TREE.steps.replace(" #", "\n#") + "\nThat is all."),
        (NORMS, FIRE, f"Sure!\nHere is the norm: {FIRE.steps}"),
    ],
)
def test_steps_are_found_in_a_chatty_reply(verifier, record, reply):
    found = steps_in(verifier, record.question, reply)
    assert verifier.written(record.question, found) == verifier.written(
        record.question, record.steps
    )


def test_self_consistency_votes_by_the_answer():
    model = Scripted(["?", "?", SUM, program(ADD, TIMES), program("add(number1, number0)", TIMES)])
    assert prompted(model, "self_consistency").write([Request(G.question)]) == [Try(G.steps)]
    [(prompts, sampling)] = model.asked
    assert (len(prompts), sampling.temperature) == (5, 0.7)


def test_react_sees_what_its_steps_give_and_not_what_it_imagines():
    run = f"Thought: Hm.\nRun: {SUM}"
    model = Scripted(
        [f"{run}\nObservation: 99", run], [f"Finish: {G.steps}", f"Run: {PRODUCT}"], ["Run: ?"]
    )
    tries = prompted(model, "react").write([Request(G.question), Request("1 and 2?")])
    assert tries == [Try(G.steps), Try(PRODUCT)]
    assert [turn["content"] for turn in model.asked[1][0][0][-2:]] == [run, "Observation: 7"]
