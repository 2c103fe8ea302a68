"""reasoning-gym as a source, and its tasks' own scorers."""

import json

import pytest

from refine_core.config.job import Data, Source
from refine_core.data.gym import source as gym
from refine_core.data.layouts.problems import read_problem
from refine_core.data.records import Response
from refine_core.data.remarks import keeping_remarks
from refine_core.data.sources import load_splits, load_training
from refine_core.errors import InputError
from refine_core.grading.grader import grade_all
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import Rollouts, WeightedRewards
from tests.helpers import call, jsonl

DATASETS = pytest.importorskip("reasoning_gym.factory").DATASETS
tasks = pytest.importorskip("refine_core.data.gym.tasks")
SMALL = {"max_terms": 2, "max_digits": 1}
OFFERED = sorted(DATASETS.keys() - tasks.REFUSED.keys())
QUICK = ("chain_sum", "countdown", "graph_color", "n_queens", "simple_integration", "syllogism")
SLOW = [pytest.mark.real, pytest.mark.exhaustive]
EVERY_TASK = [pytest.param(task, marks=[] if task in QUICK else SLOW) for task in OFFERED]
REPLIES = (
    "{}",
    "Let me work it out.\n\n<answer>{}</answer>",
    "<think>\nIt may be 3.\n</think>\n\nThe answer is:\n```\n{}\n```",
    "I checked each step.\n\n**Final answer:**\n{}",
)
ONE_LINE_REPLIES = (
    "I checked each step. The answer is {}.",
    "The answer is **{}**.",
    "So we get $\\boxed{{{}}}$.",
)


def loaded(task, count=4, seed=0, **options):
    source = {"path": f"reasoning-gym:{task}", "options": options}
    data = Data(train=source, eval=source, max_train=count, max_eval=count)
    return load_splits(data, read_problem, seed)


def verdicts(row, *texts, **options):
    responses = [Response(0, row["question"], row["gold"], text, columns=row) for text in texts]
    return [grade.verdict for grade in grade_all(responses, **options)]


@pytest.fixture(scope="module")
def sums():
    with keeping_remarks() as remarks:
        return loaded("chain_sum", 500, **SMALL), remarks


def test_a_small_task_is_used_up_without_repeats_and_says_so(sums):
    splits, remarks = sums
    questions = [problem.question for problem in splits.train + splits.eval]
    assert len(questions) == len({*questions}) == 200  # Two digits, and a plus or a minus.
    assert f"{len(splits.eval)} distinct problems were found for the eval split" in remarks[1]


def test_seeds_give_other_problems_and_keep_the_splits_apart(sums):
    def questions(split, seed, **options):
        return {row["question"] for row in tasks.make_rows("chain_sum", options, split, 30, seed)}

    assert len(questions("train", 0) & questions("train", 1)) < 3
    assert questions("eval", 1, **SMALL) <= {problem.question for problem in sums[0].eval}


def test_the_accuracy_reward_asks_the_task(sums):
    problem = next(p for p in sums[0].train if int(p.gold) > 0)
    texts = [f"That makes {problem.gold}.", f"1{problem.gold}", f"{problem.gold} or 99", ""]
    rewards = WeightedRewards([RewardSpec(function="accuracy")])
    scores = rewards.score(Rollouts([problem] * 4, texts, [[]] * 4))
    assert [part["accuracy"] for part in scores.parts] == [1, 0, 0, 0]


@pytest.mark.parametrize("task", EVERY_TASK)
def test_a_tasks_own_answer_is_right_and_no_reply_runs(task, tmp_path):
    """The rows come from one process, and are judged in another, in another order."""
    source = Source(path=f"reasoning-gym:{task}")
    rows = [row.values for row in gym.gym_rows(source, "train", 3, 0)]
    planted = tmp_path / "planted"
    programs = [f"open('{planted}', 'w')", f"__import__('os').mkdir('{planted}')"]
    for row in reversed(rows):
        [problem] = read_rows(tmp_path, row)
        row = row | {"question": problem.question, "gold": problem.gold}
        if answer := row["gold"] or example_of(row):
            forms = REPLIES + ONE_LINE_REPLIES * ("\n" not in answer)
            texts = [form.format(answer) for form in forms]
            assert dict(zip(texts, verdicts(row, *texts), strict=True)) == dict.fromkeys(
                texts, "correct"
            )
        texts = ["", "I do not know.", *programs, *(f"<answer>{x}</answer>" for x in programs)]
        assert verdicts(row, *texts) == ["wrong"] * 6
    assert not planted.exists()


def read_rows(folder, *rows):
    source = Source(path=str(jsonl(folder / "rows.jsonl", rows)))
    return load_training(source, read_problem, 0)


def example_of(row):
    number = json.loads(row[gym.COLUMN])["item"]
    return tasks.own_answer(tasks.item(row["task"], "{}", number)[1])


def test_another_right_answer_is_right_and_part_of_the_credit_is_not():
    [row] = tasks.make_rows("countdown", {"min_numbers": 3, "max_numbers": 3}, "train", 1, 0)
    other = f"-(-({row['gold']}))".replace("*", " × ")
    target = round(eval(row["gold"]))
    assert verdicts(row, other, f"\\boxed{{{other} = {target}}}", "1 + 1") == [
        "correct",
        "correct",
        "wrong",
    ]
    assert verdicts(row, other, scorer="exact") == ["wrong"]


def test_an_answer_that_hangs_its_scorer_is_unscored():
    [row] = tasks.make_rows("countdown", {}, "train", 1, 0)
    assert verdicts(row, "9**9**9**9", row["gold"], timeout=0.3) == ["unscored", "correct"]


def test_a_files_column_runs_no_code_and_must_name_its_question(tmp_path):
    [row] = tasks.make_rows("basic_arithmetic", {}, "train", 1, 0)
    named, planted = json.loads(row[gym.COLUMN]), tmp_path / "planted"
    changes = [
        {"options": {"operators": [f"+open('{planted}', 'w').write('')+"]}},
        {"task": "codeio"},
        {"item": named["item"] + 1},
        {"item": "1"},
        {"options": []},
    ]
    for column in ["broken", *(json.dumps(named | change) for change in changes)]:
        assert verdicts(row | {gym.COLUMN: column}, row["gold"]) == ["unscored"]
    assert not planted.exists()


def test_a_task_without_golds_is_converted_audited_and_audited_again(tmp_path):
    printed = call("data", "convert", "reasoning-gym:graph_color:num_colors=4", "--as", "problems")
    first, second = map(json.loads, printed.stdout.splitlines()[:2])
    named = json.loads(first[gym.COLUMN])
    assert (named["options"], "gold" in first) == ({"num_colors": 4}, False)
    entry = tasks.item("graph_color", json.dumps(named["options"]), named["item"])[1]
    rows = [first | {"response": tasks.own_answer(entry)}, second | {"response": "{}"}]
    path = jsonl(tmp_path / "a.jsonl", rows)
    for name in ("first", "second"):
        call("audit", "--responses", path, "--output", tmp_path / name)
        path = tmp_path / name / "responses.jsonl"
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        assert [line["verdict"] for line in lines] == ["correct", "wrong"]


@pytest.mark.parametrize(
    ("task", "options", "said"),
    [
        ("chainsum", {}, "Did you mean 'chain_sum'"),
        ("chain_sum", {"max_term": 2}, "Did you mean 'max_terms'"),
        ("chain_sum", {"max_terms": "many"}, "max_terms is 'many'.* integer"),
        ("chain_sum", {"max_terms": 1}, "max_terms must be >= min_terms"),
        ("chain_sum", {"seed": 1}, "Set the job's seed"),
        ("puzzle24", {}, "not offered, as its scorer takes any four numbers"),
    ],
)
def test_a_bad_task_or_option_is_refused(task, options, said):
    with pytest.raises(InputError, match=said):
        tasks.make_rows(task, options, "train", 1, 0)


def test_the_command_names_the_source_of_a_bad_task():
    said = call("data", "inspect", "reasoning-gym:chainsum", code=2).stderr
    assert "reasoning-gym:chainsum: there is no task" in said
    assert "KEY=VALUE" in call("data", "inspect", "reasoning-gym:chain_sum:2", code=2).stderr


def test_options_are_only_for_a_task():
    with pytest.raises(InputError, match="`options` are for a path reasoning-gym:TASK"):
        Source.parse({"path": "a.jsonl", "options": SMALL}, "the job")
    with pytest.raises(InputError, match="write a task's options as"):
        Source.parse({"path": "reasoning-gym:chain_sum:max_terms=2"}, "the job")


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(gym, "VERSION", "0.0.1")
    with pytest.raises(InputError, match=r"\[gym\]"):
        loaded("chain_sum")


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["knights_knaves", "zebra_puzzles", "group_anagrams", "boxnet"])
def test_the_hash_seed_of_the_caller_changes_nothing(task, monkeypatch):
    found = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        gym._made.cache_clear()
        found.append(loaded(task))
    assert found[0] == found[1]
