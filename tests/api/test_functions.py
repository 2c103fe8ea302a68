import asyncio
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import refine_core as refine
from refine_core.config.tools import ToolUse
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.runs.checks.preflight import import_digests
from refine_core.user_code.functions import UserFunction, load_named, name_of
from refine_core.user_code.pickling import Survey

JOB = {"name": "t", "method": "grpo", "model": "tiny:causal", "data": "builtin:arithmetic"}
CELL = """
import dataclasses, enum, functools, json, os.path, re, typing
from random import choice
import numpy as np
import pydantic

WORDS, WEIGHTS, PATTERN = {"alpha", "beta", "gamma", "delta"}, np.array([1.0, 2]), re.compile("a+")

class Order(pydantic.BaseModel):
    item: str

    @pydantic.field_validator("item")
    @classmethod
    def lower(cls, item):
        return item.lower()

class Level(enum.Enum):
    LOW = 1

@dataclasses.dataclass(frozen=True)
class Rule(typing.Generic[typing.TypeVar("T")]):
    banned: frozenset = frozenset({"w", "x", "y", "z"})

    def holds(self, text):
        return text not in self.banned

@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)

def helper(text):
    return len(PATTERN.findall(Order(item=text).item)) + (text in {"p", "q", "r"})

def make(scale):
    def reward(completions, bonus=0.5, *, rule=Rule(), **_):
        assert choice([os.path.sep]) and Level.LOW.value and rule.holds("a")
        base = bonus + WEIGHTS[1] + depth(2)
        return [base + scale * helper(x) + (x in WORDS) for x in completions]
    return reward

reward = make(10)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def cell(source, name="<cell>"):
    """As a notebook defines it: in `__main__`, where no other process can import it."""
    exec(compile(source, name, "exec"), names := {"__name__": "__main__"})
    return names


def load(**grpo):
    return refine.load_job(JOB | {"grpo": grpo})


def spec_of(function):
    return load(rewards=[function]).grpo.rewards[0].function


def digest(source):
    return Survey.of(cell(source)["reward"], "key").digest


def elsewhere(program, seed=0):
    env = os.environ | {"PYTHONHASHSEED": str(seed)}
    done = subprocess.run([sys.executable, "-P", "-c", program], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def called(spec, completions):
    load = "from refine_core.user_code.functions import load_named as load"
    return json.loads(elsewhere(f"{load}; print([*map(float, load({spec!r}, '')({completions}))])"))


def test_a_function_works_in_another_process_with_all_that_it_uses():
    reward = cell(CELL)["reward"]
    assert called(spec_of(reward), ["Alpha", "beta"]) == reward(["Alpha", "beta"]) == [24.5, 15.5]


def test_its_identity_is_that_of_any_process_cell_and_hash_seed():
    show = "from refine_core.user_code.pickling import Survey; print(Survey.of(reward, '').digest)"
    used = (
        f"\n\n# A comment\n{CELL}\nreward(['a']); import json.tool; Level.__annotations__\n{show}"
    )
    assert elsewhere(CELL + show, 1) == elsewhere(used, 2)


@pytest.mark.parametrize(
    "change",
    [
        ("scale * helper", "scale + helper"),
        ("bonus=0.5", "bonus=0.25"),
        ("make(10)", "make(10.0)"),
        ("item.lower()", "item.upper()"),
        ("item: str", "item: str = pydantic.Field(min_length=2)"),
        ('"q", "r"', '"q", "s"'),
        ('"delta"', '"epsilon"'),
        ("[1.0, 2]", "[1.0, 3]"),
        ('"a+"', '"a*"'),
        ("not in self", "in self"),
        ("LOW = 1", "LOW = 2"),
        ("1 + depth", "2 + depth"),
        ("rule=Rule()", "rule=Rule(frozenset())"),
    ],
)
def test_any_change_of_what_it_does_is_seen(change):
    assert digest(CELL) == digest(CELL) != digest(CELL.replace(*change))


def test_weights_count_by_their_values():
    source = (
        "import torch; torch.manual_seed({}); net = torch.nn.Linear(2, 1); reward = lambda: net"
    )
    kept = cell(source.format(0))["reward"]
    assert Survey.of(kept, "").digest == digest(source.format(0)) != digest(source.format(1))


def test_functions_share_what_they_shared_but_change_apart():
    source = "seen = []\nput = lambda x: seen.append(x)\nsize = lambda: len(seen) * {}"
    first, second = (cell(source.format(factor)) for factor in (1, 2))
    before, after = (load(tools=[x["put"], x["size"]]).grpo.tools for x in (first, second))
    put, size = (load_named(spec, "tool") for spec in after)
    put("a")
    assert (size(), second["seen"]) == (2, [])
    assert [Path(a).name == Path(b).name for a, b in zip(before, after, strict=True)] == [
        True,
        False,
    ]


def test_loading_a_class_leaves_the_original_alone():
    names = cell("LIMIT = 1\nclass Game:\n    def reset(self, **_): return LIMIT")
    copy = load_named(load(environment=names["Game"]).grpo.environment, "environment")
    names["LIMIT"] = 2
    assert (copy().reset(), names["Game"]().reset()) == (1, 2)


def test_a_function_that_was_imported_from_random_follows_the_seed():
    spec = spec_of(cell("from random import random\nf = lambda **_: random()")["f"])
    random.seed(1)
    assert load_named(spec, "reward")() == random.Random(1).random()


def test_tools_are_described_also_from_a_partial_and_from_annotations_as_text():
    names = cell('''
from __future__ import annotations
from functools import partial
from typing import Literal

def find(word: str, order: Literal["up", "down"], words: list) -> str:
    """Find a word.

    Args:
        word: What to find.
        order: From where.
    """
    return str(words.index(word))

tool = partial(find, words=["a", "b"])
''')
    [schema] = Toolbox(ToolUse(tools=(specs := load(tools=names["tool"]).grpo.tools))).schemas
    shown = schema["function"]["parameters"]["properties"]
    assert (schema["function"]["name"], [*shown]) == ("find", ["word", "order"])
    assert shown["order"]["enum"] == ["up", "down"]
    assert load_named(specs[0], "tool")(word="b", order="up") == "1"


def test_names_come_from_the_function_or_else_from_its_key():
    names = cell("class Polite:\n    def __call__(self, **_): ...\nf = lambda **_: 0")
    f, polite = names["f"], names["Polite"]()
    rewards = ["accuracy", f, {"function": f, "weight": np.float32(0.1)}, polite]
    job = refine.load_job(
        JOB | {"scorer": f, "grpo": {"rewards": rewards}, "audit": {"metrics": {"short": f}}}
    )
    assert [x.title for x in job.grpo.rewards] == ["accuracy", "reward_1", "reward_2", "Polite"]
    assert (job.grpo.rewards[2].weight, job.audit.metric_names) == (0.1, ["short"])
    assert name_of(job.scorer) == "scorer"


def test_a_module_of_the_users_is_found_from_elsewhere_and_hashed(tmp_path):
    (folder := tmp_path / "lib").mkdir()
    (folder / "api_outer.py").write_text("def scale(): return 2")
    (folder / "api_inner.py").write_text("SHIFT = 1")
    sys.path.append("lib")
    source = "from api_outer import scale\ndef f(c, **_):\n import api_inner\n"
    source += " return [scale() + api_inner.SHIFT]"
    job = load(rewards=cell(source)["f"])
    assert called(job.grpo.rewards[0].function, []) == [3]
    assert [*import_digests(job)] == [f"grpo.rewards.0 (api_{x})" for x in ("inner", "outer")]


def test_an_error_shows_the_users_line_though_its_file_is_gone():
    source = (
        "import json\n\ndef parse(completions, **_):\n    return [json.loads(completions[0])]\n"
    )
    (file := Path("cell.py").absolute()).write_text(source)
    spec = spec_of(cell(source, str(file))["parse"])
    file.unlink()
    with pytest.raises(refine.RefineError) as caught:
        UserFunction(spec, "reward")({"completions": ["{"]})
    assert str(caught.value).startswith("The reward function parse failed: JSONDecodeError")
    assert str(caught.value).endswith("(in parse, line 4: return [json.loads(completions[0])])")


def test_an_async_function_is_called_within_a_running_loop():
    source = "import asyncio\nasync def f(**_): return await asyncio.sleep(0, [1])"
    function = UserFunction(spec_of(cell(source)["f"]), "scorer")

    async def in_a_cell():
        return function({"completions": ["a"]})

    assert asyncio.run(in_a_cell()) == [1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "import sqlite3; db = sqlite3.connect(':memory:')",
            "'db': cannot pickle .*functools.cache",
        ),
        (
            "import os; db = {'auth': 'Bearer ' + os.environ['SHOP_TOKEN']}",
            "'db': .* of SHOP_TOKEN",
        ),
        ("import typing; db = typing.NewType('db', int)", "'db': db can only be imported"),
    ],
)
def test_what_cannot_be_sent_is_named_with_its_key(monkeypatch, source, cause):
    monkeypatch.setenv("SHOP_TOKEN", "made-up-for-a-test")
    with pytest.raises(refine.InputError, match=f"^grpo.rewards.1 cannot be sent .* uses {cause}"):
        load(rewards=["accuracy", cell(f"{source}\nf = lambda **_: db")["f"]])
    assert not Path("runs").exists()


def test_the_environment_is_not_copied(monkeypatch):
    monkeypatch.setenv("SHOP", "1")
    spec = spec_of(cell("from os import environ\nf = lambda c, **_: [environ['SHOP']]")["f"])
    monkeypatch.setenv("SHOP", "2")
    assert called(spec, []) == [2]


def test_each_value_that_a_job_cannot_hold_is_named():
    with pytest.raises(refine.InputError) as caught:
        refine.load_job(JOB | {"model": torch.nn.Linear(1, 1), "grpo": {"learning_rate": len}})
    assert "model: a job cannot hold a Linear. Save it" in str(caught.value)
    assert "grpo.learning_rate: a job cannot hold a builtin" in str(caught.value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content.replace(b'"bytecode": "', b'"bytecode": "0'), "are of Python 3"),
        (lambda content: content[:-9], "Cannot load the functions"),
    ],
)
def test_a_file_that_does_not_suit_is_refused(damage, cause):
    spec = spec_of(lambda **_: [])
    (file := Path(spec).parent).write_bytes(damage(file.read_bytes()))
    with pytest.raises(refine.InputError, match=cause):
        load_named(spec, "reward")


def test_a_dict_takes_overrides_and_stays_as_it_was():
    job = JOB | {"grpo": {"rewards": [len]}}
    loaded = refine.load_job(job, ["grpo.max_steps=3", "output=there"])
    assert loaded.grpo.max_steps == 3
    assert loaded.grpo.rewards[0].function.startswith(str(Path("there").absolute()))
    assert job == JOB | {"grpo": {"rewards": [len]}}


def test_a_pydantic_class_leaves_the_locals_around_it_behind():
    source = """
import pydantic, threading
def make():
    unused, locks = "no part of it", [threading.Lock()]
    class Answer(pydantic.BaseModel):
        x: int
    return lambda completions, **_: [Answer(x=x).x for x in completions]
"""
    assert load_named(spec_of(cell(source)["make"]()), "")(["3"]) == [3]
    [file] = Path("runs/t/from-python").glob("*.functions")
    assert b"no part of it" not in file.read_bytes().partition(b"\n")[2]


@pytest.mark.parametrize("name", ["MY_KEY", "AWS_ACCESS_KEY_ID", "SECRET_FOR_JUDGE"])
@pytest.mark.parametrize(
    "form", [str.encode, lambda x: bytearray(x.encode()), np.array, lambda x: {"__file__": x}]
)
def test_a_secret_is_refused_in_any_form(monkeypatch, name, form):
    monkeypatch.setenv(name, "made-up-value\n")
    held = form("made-up-value")
    with pytest.raises(refine.InputError, match=f"holds the value of {name}"):
        spec_of(lambda completions, **_: [held])
    assert not Path("runs").exists()


def test_equal_objects_stay_apart_and_one_object_stays_one():
    class Count:
        calls = 0

        def __call__(self, completions, **_):
            self.calls += 1
            return self.calls

    given = {"a": (first := Count()), "b": Count(), "c": first, "d": Count()}
    rewards = load(rewards=[{"function": x, "name": n} for n, x in given.items()]).grpo.rewards
    assert [load_named(each.function, "")([]) for each in rewards] == [1, 1, 2, 1]
