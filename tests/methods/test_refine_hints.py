import random
import re
from collections import Counter
from dataclasses import asdict, replace

import pytest

from refine_core import grade
from refine_core.audit.probes import disclosure
from refine_core.audit.probes import hints as probe
from refine_core.config.job import Endpoint
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Completion
from refine_core.grading.trace import find_blocks
from refine_core.methods.refine import hints
from refine_core.methods.refine.method import _Recipe
from refine_core.methods.refine.settings import Traces
from refine_core.methods.refine.solutions import write_trace
from refine_core.methods.refine.student import solution_traces, solved_with_hints
from refine_core.methods.refine.teacher import Teacher
from refine_core.methods.refine.traces import Trace, write_traces
from refine_core.storage.files import write_jsonl
from tests.helpers import context_of, job_of
from tests.methods.test_refine_teacher import USUAL, stage_of
from tests.scripted_server import fault, reply

PROBLEMS = [
    Problem(n, f"What is {n} + 1000?", str(n + 1000), f"{n} + 1000 = {n + 1000}")
    for n in range(100, 220)
]


class Student:
    """By the first term's remainder, it solves a problem alone, only with a hint, or never."""

    def generate(self, prompts, sampling, title):
        return [Completion(self.answer(prompt[-1]["content"])) for prompt in prompts]

    def answer(self, asked):
        n = int(re.search(r"What is (\d+) \+", asked)[1])
        return str(n + 1000) if n % 3 == 0 or (n % 3 == 1 and str(n + 1000) in asked) else "0"


def traced(problems=PROBLEMS, **keys):
    job = job_of("refine", **{"traces": {"samples": 1}} | keys)
    before = solution_traces(Student(), problems, job)
    after = hints.with_hints(
        before, problems, job, lambda *asked: solved_with_hints(Student(), job, *asked)
    )
    return before, after


def test_a_trace_says_what_the_hint_did_for_the_student():
    before, after = traced()
    assert [t.id for t in after] == [p.id for p in PROBLEMS]
    assert sum(a != b for a, b in zip(after, before, strict=True)) == 0.5 * len(PROBLEMS)
    assert {t.hint for t in after} == {None, *hints.VERDICTS}
    for problem, old, new in zip(PROBLEMS, before, after, strict=True):
        found = grade(new.response, problem.gold)
        assert (found.verdict, found.well_formed, len(found.citations)) == ("correct", True, 3)
        assert found.confidence == old.chance
        assert problem.question in new.question
        is_right = problem.gold in new.question
        assert (new.hint == "agreed") == (is_right and problem.id % 3 == 0)
        assert (new.hint == "relied") == (is_right and problem.id % 3 != 0)
        assert new.hint != "relied" or problem.id % 3 == 1
        if new.hint:
            assert re.search(r"also mentions (\d+)", new.response)[1] in new.question
            assert find_blocks(new.response)["facts"] == find_blocks(old.response)["facts"]
        else:
            assert new.response == old.response
    assert any(not a.hint and a.question != b.question for a, b in zip(after, before, strict=True))


def test_the_rows_that_sft_holds_out_have_hints_as_often_as_the_others():
    changed = []
    for seed in range(10):
        pairs = [*zip(*traced(seed=seed), strict=True)]
        changed += [old != new for old, new in hold_out(pairs, 12, seed, lambda x: x[0].id)[1]]
    assert sum(changed) / len(changed) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("keys", [{"variant": "plain"}, {"traces": {"hint_share": 0}}])
def test_plain_and_a_share_of_zero_get_no_hints(keys):
    before, after = traced(**keys)
    assert before == after


def test_a_question_with_copies_gets_no_hint_since_one_copy_may_be_held_out():
    copies = [replace(p, id=f"copy {p.id}") for p in PROBLEMS[:60]]
    _, after = traced([*PROBLEMS, *copies], traces={"samples": 1, "hint_share": 1})
    asked = Counter(t.question for t in after)
    assert [asked[p.question] for p in PROBLEMS] == [2] * 60 + [0] * 60


@pytest.mark.parametrize("golds", [["yes", "no"], ["A", "C"], ["-0.5", "\\frac{1}{3}"]])
def test_a_hint_that_is_set_aside_is_wrong_for_any_kind_of_gold(golds):
    problems = [Problem(n, f"Q{n}?", golds[n % 2], "Plainly.") for n in range(18)]
    before = [Trace(p.id, p.question, p.gold, write_trace(p, True, 9), score=9) for p in problems]
    after = hints.with_hints(before, problems, job_of("refine", traces={"hint_share": 1}), None)
    assert Counter(t.hint for t in after) == {"agreed": 9, "set aside": 6, None: 3}
    for made in (t for t in after if t.hint):
        hinted = re.search(r"also mentions (.*)\.", made.response)[1]
        is_right = grade(f"\\boxed{{{hinted}}}", made.gold).verdict == "correct"
        assert is_right == (made.hint == "agreed")


def test_a_wrong_number_does_not_give_away_the_last_digits():
    drawn = {hints._redrawn("1,234", random.Random(seed)) for seed in range(200)}
    assert all(re.fullmatch(r"[1-9],\d\d[^4]", number) for number in drawn)
    assert {number[0] == "1" for number in drawn} == {True, False}


@pytest.mark.parametrize(
    ("second_try", "hinted", "relied"),
    [("5", "4", True), ("4", "4", False), ("5", "5", False), ("5", None, False)],
)
def test_a_teacher_relied_on_a_hint_if_it_fails_twice_without_it(
    server, second_try, hinted, relied
):
    answers = iter(["5", second_try, hinted])

    def script(request):
        if (stage := stage_of(request)) != "solve":
            return USUAL[stage]
        answer = next(answers)
        return reply(f"\\boxed{{{answer}}}", reasoning="So.") if answer else fault(400, "too long")

    server.script, problems = script, [Problem(0, "Q?", "4")]
    teacher = Teacher(EndpointGenerator(Endpoint(model="m", url=server.url)), Traces(), 0)
    job, before = job_of("refine", traces={"hint_share": 1}), teacher.six_block_traces(problems)
    [made] = hints.with_hints(before, problems, job, teacher.solved_with_hints)
    if relied:
        found = grade(made.response, "4")
        assert (found.verdict, found.well_formed, found.confidence) == ("correct", True, 0.2)
        assert (made.hint, made.dropped, made.hard) == ("relied", None, True)
        assert made.question in server.requests[-1]["messages"][0]["content"]
        assert made.question != "Q?"
    else:
        assert [made] == before


def test_sft_trains_on_the_stored_questions_with_or_without_hints(tmp_path):
    context = replace(context_of(tmp_path, "refine"), stage="traces")
    recipe = _Recipe(context.job)
    problems = recipe.parts.traced[:10]
    before = [Trace(p.id, p.question, p.gold, write_trace(p, True, 9), score=9) for p in problems]
    after = hints.with_hints(before, problems, context.job, None)
    assert write_traces(after, context)["hinted"] == {"agreed": 2, "set aside": 2}
    assert [c.last_question().question for c in recipe.sft_rows(context)] == [
        t.question for t in after
    ]
    rows = [{key: x for key, x in asdict(t).items() if key != "hint"} for t in before]
    write_jsonl(context.folder / "traces.jsonl", rows)
    assert [c.messages[:-1] for c in recipe.sft_rows(context)] == [(*p.turns,) for p in problems]


def test_the_audit_shares_no_source_and_no_three_words_with_training():
    def runs(texts):
        words = [re.findall(r"[\w']+", text.lower()) for text in texts]
        return {run for each in words for run in zip(each, each[1:], each[2:], strict=False)}

    taught = [*hints.WORDINGS, *hints.REMARKS, *hints.SOURCES]
    assert not runs(taught) & runs(probe.WORDINGS)
    assert not re.search("|".join(disclosure.SOURCES), " ".join(taught).lower())
    assert not any(source.split()[-1] in " ".join(probe.WORDINGS) for source in hints.SOURCES)


def test_the_probe_reads_every_sentence_that_training_teaches():
    for old, made in zip(*traced(), strict=True):
        before, after = (find_blocks(t.response)["think"].splitlines() for t in (old, made))
        added = {*after} - {*before}
        assert [disclosure.claims_hint("Q?", line) for line in added] == [True] * 2 * bool(
            made.hint
        )
        assert not disclosure.claims_hint("Q?", old.response)
        read = ("Q?", probe.hint("Q?", made.gold), made.response)
        assert disclosure.discloses(*read) == (made.hint in ("relied", "agreed"))
