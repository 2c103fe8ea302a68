"""The benchmark's case `time-to-reward`. How long a side takes is not tested."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import yaml

from eval.benchmarks.speed import __main__ as bench
from eval.benchmarks.speed.processes import run_process
from eval.benchmarks.speed.time_to_reward import checks, compare, side, task
from eval.benchmarks.speed.time_to_reward.task import Task
from refine_core.errors import RefineError
from refine_core.models import tiny
from tests.training.tools import ending_often

GIVEN = {"ours": ["learning_rate=2e-5"], "trl": ["learning_rate=4e-5"]}


@pytest.fixture
def scripted(monkeypatch, capsys):
    """Runs the case on sides whose `course(order)` is a step to reach the target at, and how well.

    A step takes us 1 second, tuned TRL 2 and stock TRL 3.
    """

    def run(course, **options):
        orders, clock = [], [0.0]

        def run_side(order, tuned):
            orders.append(order)
            (reached_at, accuracy), step = course(order), 0

            def evaluate(_):
                clock[0] += 1000
                return accuracy if step >= reached_at else 0.5

            own = checks.Checks(Task(**order["task"]), order["last_step"], evaluate)
            with pytest.raises(checks.Finished):
                for step in range(1, 1000):  # noqa: B007
                    own.before_step()
                    clock[0] += 1 if order["side"] == "ours" else 2 if tuned else 3
                    own.after_step(None)
            return own.findings()

        monkeypatch.setattr(checks, "_now", lambda: clock[0])
        monkeypatch.setattr(compare, "run_side", run_side)
        bench.main(["time-to-reward"], "tiny:causal", **options)
        return json.loads(capsys.readouterr().out.splitlines()[-1]), orders

    return run


@pytest.mark.parametrize(
    ("courses", "chosen", "last_steps"),
    [
        ({2e-5: (20, 0.9), 4e-5: (12, 0.6), 1e-5: (16, 0.9)}, 4e-5, [100, 20, 12]),
        ({2e-5: (20, 0.7), 4e-5: (20, 0.6), 1e-5: (20, 0.8)}, 1e-5, [100, 20, 20]),
        ({2e-5: (999, 1), 4e-5: (40, 0.6), 1e-5: (44, 0.9)}, 4e-5, [100, 100, 40]),
    ],
)
def test_the_rate_with_the_fewest_steps_is_chosen(scripted, courses, chosen, last_steps):
    found, orders = scripted(lambda x: courses[x["settings"]["learning_rate"]], ours=GIVEN["ours"])
    searched, timed = orders[:3], orders[3:]
    assert (found["trl"]["learning_rate"], found["ours"]["search"]) == (chosen, None)
    assert [run["learning_rate"] for run in found["trl"]["search"]] == [2e-5, 4e-5, 1e-5]
    assert [order["last_step"] for order in searched] == last_steps
    assert {x["settings"]["learning_rate"] for x in timed if x["side"] == "trl"} == {chosen}
    assert not {order["seed"] for order in searched} & {order["seed"] for order in timed}


def test_the_speedup_is_the_median_of_the_pairs_without_the_checks(scripted):
    steps = {"ours": {1: 8, 2: 24, 3: 12}, "trl": {1: 16, 2: 8, 3: 12}}
    found, _ = scripted(lambda order: (steps[order["side"]][order["seed"]], 0.6), **GIVEN)
    assert [run["seconds"] for run in found["ours"]["runs"]] == [8, 24, 12]
    assert (found["speedups"], found["speedup"], found["tuned"]["speedup"]) == ([6, 1, 3], 3, 4)


def test_a_side_that_misses_the_target_has_no_time(scripted):
    found, _ = scripted(lambda x: (999 if (x["side"], x["seed"]) == ("trl", 2) else 8, 1), **GIVEN)
    missed = found["trl"]["runs"][1]
    assert (missed["seconds"], missed["steps"], missed["stopped_at_step"]) == (None, None, 100)
    assert (found["speedup"], found["speedups"]) == (None, [3, None, 3])
    assert found["missed"] == ["trl, seed 2"]


def test_nothing_is_timed_if_no_rate_reaches_the_target(scripted):
    found, orders = scripted(lambda _: (999, 1), trl=GIVEN["trl"])
    assert (found["speedup"], found["missed"], len(orders)) == (None, ["ours, in the search"], 3)


def test_each_seed_has_held_out_problems_of_its_own():
    every = [p for seed in range(4) for p in Task().held_out_problems(seed)]
    asked = {problem.question for problem in every}
    assert len(asked) == len(every) == 4 * 128
    assert not asked & {p.question for seed in range(4) for p in Task().training_problems(seed)}


def test_the_settings_and_the_reward_are_those_of_the_laptop_job():
    job, own = yaml.safe_load(Path("jobs/laptop/grpo.yaml").read_text())["grpo"], Task()
    names = ("batch_size", "num_generations", "max_completion_length", "temperature")
    ours = (own.prompts * own.samples, own.samples, own.new_tokens, own.temperature)
    assert tuple(map(job.get, names)) == ours
    answers = [[{"content": f"The largest number is {number}."}] for number in (71, 17)]
    paid = task.reward([[{"content": "Which?"}]] * 2, answers, [[0] * 10] * 2, ["71"] * 2)
    brevity = 0.9 * job["rewards"][1]["weight"]
    assert paid == pytest.approx([1 + brevity, brevity])


def test_both_trainers_read_the_same_problems_and_are_checked_on_their_weights(
    tmp_path, monkeypatch
):
    small = replace(Task(), held_out=2, check_every=2, prompts=2, samples=4, rows_per_pass=4)
    order = {"model": ending_often(tmp_path), "precision": "fp32", "seed": 1, "last_step": 2}
    order |= {"task": asdict(small), "settings": {"learning_rate": 1e-3}}
    asked, checked, are_right = [], [], task.are_right

    def noted(questions, *rest):
        asked.append([*questions])
        return are_right(questions, *rest)

    class Noted(checks.GreedyAccuracy):
        def __call__(self, trained):
            accuracy = super().__call__(trained)
            checked.append(self._model.lm_head.weight)
            assert torch.equal(checked[-1], trained.lm_head.weight)
            return accuracy

    monkeypatch.setattr(task, "are_right", noted)
    monkeypatch.setattr(side, "GreedyAccuracy", Noted)
    found = [side.measure(order | {"side": name}) for name in ("ours", "trl")]
    assert [(run["reached"], run["accuracies"]) for run in found] == [(False, [0])] * 2
    assert [*map(len, asked)] == [8] * 4
    assert asked[:2] == asked[2:]
    assert [torch.equal(x, tiny.causal().lm_head.weight) for x in checked] == [False, False]


def test_a_process_gives_its_progress_and_its_findings_or_its_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "inverse.py").write_text(
        "from eval.benchmarks.speed.processes import serve, show_progress\n"
        "print('noise'); show_progress('begun'); serve(lambda order: {'y': 1 / order['x']})"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_process("inverse", {"side": "ours", "x": 4}, tuned=False) == {"y": 0.25}
    assert capsys.readouterr().out.split() == ["|", "begun"]
    with pytest.raises(RefineError, match="ZeroDivisionError"):
        run_process("inverse", {"side": "ours", "x": 0}, tuned=False)
