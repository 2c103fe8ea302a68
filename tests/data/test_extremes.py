import json
import re
from collections import Counter

from refine_core import grade
from refine_core.data.synthetic.extremes import extreme_problems


def numbers(row):
    return json.loads(re.search(r"\[.*\]", row["question"])[0])


def test_the_gold_is_the_number_that_is_asked_for_and_its_place_tells_nothing():
    rows = extreme_problems("train", 2000, 0)
    for row in rows:
        assert row["gold"] == str(sorted(numbers(row))[-1 if "largest" in row["question"] else 0])
    places = Counter((row["extreme"], numbers(row).index(int(row["gold"]))) for row in rows)
    assert (len(places), min(places.values()) > 200) == (8, True)
    assert max(Counter(row["gold"] for row in rows).values()) < 100


def test_no_evaluation_problem_has_the_numbers_of_a_training_problem():
    def sets(split, seed):
        return {frozenset(numbers(row)) for row in extreme_problems(split, 10_000, seed)}

    train, held = sets("train", 0), sets("eval", 1)
    assert (len(train), len(held), train & held) == (10_000, 10_000, set())


def test_only_the_right_number_earns_credit_and_repeating_the_list_does_not():
    def verdict(row, reply):
        return grade(reply, row["gold"], question=row["question"]).verdict

    for row in extreme_problems("train", 20, 0):
        assert verdict(row, row["solution"]) == "correct"
        for n in numbers(row):
            said = verdict(row, f"The {row['extreme']} number in {numbers(row)} is {n}.")
            assert said == ("correct" if str(n) == row["gold"] else "wrong")
        assert verdict(row, f"The {row['extreme']} number is {numbers(row)}.") == "wrong"
