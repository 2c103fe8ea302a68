from dataclasses import replace

import pytest

from refine_core import InputError
from refine_core.methods.refine.problems import divide, for_grpo
from tests.helpers import job_of, problems

TEACHER = {"model": "tiny:causal"}


def test_the_papers_filter_keeps_short_numbers():
    golds = ["7", r"\sqrt{2}", "12345678901", "x+1", "Paris"]
    rows = [replace(p, gold=gold) for p, gold in zip(problems(5), golds, strict=True)]
    parts = divide(rows, job_of("refine", teacher=TEACHER))
    assert ({p.gold for p in parts.traced}, parts.filtered_out) == (set(golds[:2]), 3)
    with pytest.raises(InputError, match="numeric_only"):
        divide(rows[2:], job_of("refine", teacher=TEACHER))


def test_labels_come_from_problems_that_the_warm_up_has_not_seen():
    rows = [replace(p, solution="s") for p in problems(50)] * 2
    parts = divide(rows, job_of("refine"))
    sets = [{p.question for p in part} for part in (parts.warmup, parts.traced, parts.fresh)]
    assert [len(questions) for questions in sets] == [10, 30, 10]
    assert len(set.union(*sets)) == 50


def test_problems_without_solutions_need_a_teacher():
    with pytest.raises(InputError, match=r"9 of 9 problems have no worked `solution`.*teacher"):
        divide(problems(9), job_of("refine"))


@pytest.mark.parametrize(("wrong", "hard", "fresh"), [(50, 14, 6), (5, 5, 15), (0, 0, 20)])
def test_grpo_gets_the_same_budget_however_many_were_hard(wrong, hard, fresh):
    job = job_of("refine", teacher=TEACHER, traces={"problems": 60}, grpo={"problems": 20})
    parts = divide(problems(100), job)
    chosen = for_grpo(parts, {p.id for p in parts.traced[:wrong]}, job.grpo, 0)
    assert sorted(p.id for p in chosen) == sorted(
        p.id for p in parts.traced[:hard] + parts.fresh[:fresh]
    )
