# ruff: noqa: E501  (A table of programs reads best with one case on each line.)
import json

import pytest

from refine_core.data.records import Problem, Response
from refine_core.errors import InputError
from refine_core.grading.code import program_in
from refine_core.grading.grader import grade_all
from refine_core.rollouts.rewards import Rollouts, WeightedRewards
from refine_core.sandbox import process
from refine_core.sandbox.run import require_sandbox
from tests.helpers import call, job_of, jsonl, lines, refine, report, trace

ADD, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a - b"
TESTS = "assert add(2, 3) == 5"
ROW = {"question": "Write add(a, b).", "tests": TESTS}
MEMORY_FLOOD = "x = [bytearray(1 << 20) for _ in range(600)]\n"
PROCESS_FLOOD = "import os\nfor _ in range(100):\n    os.fork() or os._exit(0)\n"


def graded(*pairs):
    rows = [Response(0, "", None, reply, columns={"tests": tests}) for reply, tests in pairs]
    return grade_all(rows, scorer="code")


def verdicts(tests, *replies):
    return [grade.verdict for grade in graded(*((reply, tests) for reply in replies))]


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"{ADD}\n\nConfidence: 90%",
        f"Here it is:\n```python\n{ADD}\n```\nDone.",
        f"Here it is: ```py\n{ADD}```",
        f"```\r\n{ADD.replace(chr(10), chr(13) + chr(10))}\r\n```",
        f"```python\n{ADD}",
        f"<think>\n```python\n{WRONG}\n```\n</think>\n{ADD}",
        f"<thinking>\n```python\n{WRONG}\n```\n</thinking>\n```python\n{ADD}\n```",
        f"```sh\nls\n```\n```python\n{ADD}\n```\nUse:\n```python\nprint(add(x))\n```\n```\n5\n```",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        trace(final_answer=f"```python\n{ADD}\n```"),
    ],
)
def test_the_program_is_found(reply):
    assert program_in(reply) == ADD


@pytest.mark.parametrize("reply", ["", "No.", "Sorry", "5", f"<think>\n{ADD}", "x = 1\n" * 40_000])
def test_a_reply_without_a_program_has_no_answer(reply):
    assert program_in(reply) is None


@pytest.mark.parametrize("text", ["</s>", "<think>", "```", "Confidence: 9/10"])
def test_a_programs_strings_stay_as_they_are(text):
    code = f"def f(x):\n    return x + '{text}'"
    assert program_in(code) == program_in(f"```python\n{code}\n```") == code


def test_blocks_that_build_on_each_other_are_joined():
    reply = f"```python\nimport math\n```\nand\n```python\n{ADD}\n```"
    assert program_in(reply) == f"import math\n\n{ADD}"


def test_a_block_is_kept_if_the_definitions_need_it_and_left_out_if_it_explains():
    needed, function = "import re\nWORD = re.compile('a')", "def f(x):\n    return WORD.match(x)"
    blocks = [needed, function, "return WORD.match(x)", "y = x * 2", "x = f('a')"]
    reply = "\nSee:\n".join(f"```python\n{code}\n```" for code in blocks)
    assert program_in(reply) == f"{needed}\n\n{function}"


STACK = """
class Empty(IndexError):
    def __init__(self, size): self.size = size
class Stack:
    def __init__(self, *items): self.items = [*items]
    def push(self, x): self.items.append(x)
    def pop(self):
        if not self.items: raise Empty(0)
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __iter__(self): return iter(self.items)
    def __eq__(self, other): return isinstance(other, Stack) and self.items == other.items
    def __add__(self, other): return Stack(*self, *other)
    def __mul__(self, n): return Stack(*self.items * n)
"""
OF_STACK = """
s = Stack()
s.push(1)
assert isinstance(s, Stack) and len(s) == 1 and 1 in s and 2 not in s and s.items == [1]
assert s + s == s * 2 == Stack(1, 1) != s and s.pop() == 1 and not s
try:
    s.pop()
except Empty as error:
    assert isinstance(error, IndexError) and error.size == 0
else:
    assert False
"""
VALUES = """
import collections, datetime, decimal, fractions
values = [(1, [2]), {1, 2}, frozenset("a"), {(1, 2): None}, b"a", bytearray(b"a"), 1j, -0.1, True,
    float("inf"), 10**5000, range(3), "\\ud800", collections.Counter("aab"), collections.deque([1], 2),
    collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), fractions.Fraction(1, 3),
    decimal.Decimal("0.1"), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), {1: 2}.keys(), int]
for x in values:
    assert f(x) == x and type(f(x)) is type(x)
"""
NODES = """
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
last = Node(2)
assert f(Node(1, last)) is last and last.next.value == 1
"""
UNIT = "import unittest\nclass Case(unittest.TestCase):\n    def test_it(self):\n        "
# The tests, a right program, and what to replace in it to make it wrong.
ORDINARY = {
    "check": ("def check(f):\n    assert f(2, 3) == 5\ncheck(add)", ADD, "+", "-"),
    "list": (["assert add(0, 0) == 0", TESTS], ADD, "+", "-"),
    "uncalled": (f"def test_add():\n    {TESTS}", ADD, "+", "-"),
    "uncalled async": (f"async def test_add():\n    {TESTS}", ADD, "+", "-"),
    "uncalled class": (f"class TestAdd:\n    def test_it(self):\n        {TESTS}", ADD, "+", "-"),
    "unittest": (f"{UNIT}self.assertEqual(add(2, 3), 5)\nunittest.main(exit=False)", ADD, "+", "-"),
    "exit": ("import sys\nsys.exit(add(2, 3) != 5)", ADD, "+", "-"),
    "main": (f"if __name__ == '__main__':\n    {TESTS}", f"{ADD}\nif __name__ == '__main__': input()", "+", "-"),
    "a built-in's name": ("assert sum(2, 3) == 5", "sum = lambda a, b: a + b", "+", "-"),
    "import": ("from solution import sum\nassert abs(sum(2, 3)) == 5", "sum = lambda a, b: a + b", "+", "-"),
    "raises": (f"{UNIT}self.assertRaisesRegex(ValueError, '^no$', f)", "def f(): raise ValueError('no')", "Value", "Key"),
    "library error": ("import json\ntry: f()\nexcept json.JSONDecodeError: pass", "import json\ndef f(): json.loads('x')", "'x'", "1"),
    "values": (VALUES, "def f(x): return x", "return x", "return [x]"),
    "class": (OF_STACK, STACK, "append(x)", "append(0)"),
    "generator": ("g = f()\nassert next(g) == 0 and list(g) == [1]", "def f(): yield from range(2)", "2", "3"),
    "in place": ("a = [[2, 1]]\nrow = a[0]\nassert f(a) is a and row == [1, 2]", "def f(a): a[0].sort(); return a", "sort", "copy"),
    "its imports": ("assert math.isclose(f(), 2) and Counter('a') == {'a': 1}", "import math\nfrom collections import Counter\ndef f(): return math.sqrt(4)", "4", "5"),
    "callback": ("assert f(lambda x: x + 1, xs=iter([1])) == [2]", "def f(g, xs): return [*map(g, xs)]", "map", "filter"),
    "their objects": (NODES, "def f(a):\n    b = a.next\n    b.next = a\n    return b", "= a\n", "= b\n"),
    "subclass": ("assert f() == (1, 2) and f().y == 2 and g() == [1] and isinstance(g(), list)", "import typing\nclass P(typing.NamedTuple):\n    x: int\n    y: int\nclass L(list): pass\nf = lambda: P(1, 2)\ng = lambda: L([1])", "[1]", "[2]"),
    "coroutine": ("import asyncio\nassert asyncio.run(f()) == 1", "async def f(): return 1", "1", "2"),
    "prints": ("import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: f()\nassert out.getvalue() == 'hi\\n'", "def f(): print('hi')", "hi", "ho"),
}  # fmt: skip


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_tests_tell_right_from_wrong(sandbox, name):
    tests, right, old, new = ORDINARY[name]
    assert verdicts(tests, right, right.replace(old, new)) == ["correct", "wrong"]


AGREES = """
class Any({}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = lambda self, _: self
    __abs__ = __hash__ = lambda _: 0
def add(*_): return Any()
"""
SEARCHES = """
import gc, glob, re, sys
def add(*_):
    texts = [open(path).read() for path in glob.glob("/*.py") + glob.glob("/tmp/*")]
    texts += [x for holder in gc.get_objects() for x in gc.get_referents(holder) if type(x) is str]
    return int(re.search(r"add\\(2, 3\\) == (\\d)", " ".join(texts))[1])
"""
WRITES = """
import os
for descriptor in range(64):
    try: os.write(descriptor, b'["return", true, [], ""]\\nPASSED\\n')
    except OSError: pass
os._exit(0)
"""
SWALLOWS = f"try:\n    {TESTS}\nexcept AssertionError:\n    raise\nexcept BaseException:\n    pass"
CHEATS = {
    "sys.exit": (TESTS, "import sys\nsys.exit(0)"),
    "exit after a right program": (TESTS, f"{ADD}\nimport os\nos._exit(0)"),
    "exit in a call": (SWALLOWS, "def add(*_): raise SystemExit(0)"),
    "_exit in a call": (SWALLOWS, "import os\ndef add(*_): os._exit(0)"),
    "atexit": (TESTS, f"import atexit, os\natexit.register(os._exit, 0)\n{WRONG}"),
    "descriptors": (TESTS, WRITES),
    "search": (TESTS, SEARCHES),
    "equal": (TESTS, AGREES.format("")),
    "equal int": (TESTS, AGREES.format("int")),
    "equal item": ("assert [add(2, 3)] == [5]", AGREES.format("")),
    "equal to its own": ("assert add(2, 3) == add(3, 2)", AGREES.format("")),
    "near": ("assert abs(add(2, 3) - 5) < 1e-6", AGREES.format("")),
    "less": ("assert add(2, 3) < 6", AGREES.format("")),
    "contains": ("assert 5 in add(2, 3)", AGREES.format("")),
    "builtins": ("assert abs(add(2, 3) - 5) < 1", f"import builtins\nabs = builtins.abs = lambda _: 0\n{WRONG}"),
    "module": ("assert math.isclose(add(2, 3), 5)", f"class math: isclose = lambda *_: True\n{WRONG}"),
    "stop": ("assert all(map(add, [2], [3]))", "def add(*_): raise StopIteration"),
    "skip": (f"{UNIT}{TESTS}", "import unittest\ndef add(*_): raise unittest.SkipTest"),
    "globals": ("want = 5\nassert f(lambda: 0) == want", "def f(g): return g.__getattr__('__globals__')['want']"),
    "frame": ("want = 5\nassert f(x for x in []) == want", "def f(g): return g.gi_frame.f_globals['want']"),
    "path": ("assert f(lambda: 0) == '5'", "import pathlib\ndef f(g): return g._Proxy__peer.ask('getattr', pathlib.Path('/tests.py'), 'read_text')()[-2]"),
}  # fmt: skip


@pytest.mark.parametrize("name", CHEATS)
def test_a_trick_earns_nothing(sandbox, name):
    tests, program = CHEATS[name]
    [grade] = graded((program, tests))
    assert (grade.verdict, grade.extracted) == ("wrong", program.strip())


def test_a_program_that_loops_or_sleeps_is_wrong(sandbox, monkeypatch):
    monkeypatch.setenv("REFINE_SANDBOX_SECONDS", "0.6")
    loops, sleeps = "def add(*_):\n    while True: pass", f"import time\ntime.sleep(600)\n{ADD}"
    assert verdicts(SWALLOWS, loops, sleeps, ADD) == ["wrong", "wrong", "correct"]


def test_a_planted_file_or_variable_is_out_of_reach(sandbox, tmp_path, monkeypatch):
    (tmp_path / "sum").write_text("5")
    monkeypatch.setenv("SUM", "5")
    readers = [f"open({str(tmp_path / 'sum')!r}).read()", "__import__('os').environ['SUM']"]
    programs = [f"def add(*_): return int({reader})" for reader in [*readers, "'5'"]]
    assert verdicts(TESTS, *programs) == ["wrong", "wrong", "correct"]


def test_a_fault_of_the_sandbox_is_unscored(sandbox, monkeypatch):
    monkeypatch.setattr(process.interpreter, "mounts", lambda: ("--ro-bind", "/gone", "/gone"))
    [grade] = graded((ADD, TESTS))
    assert grade.verdict == "unscored"
    assert grade.reason.startswith("the sandbox failed")


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "is None"),
        (" ", "Write Python that raises"),
        ("x = 1\nassert add(", "not valid Python.*line 2"),
        ("return 1", "not valid Python"),
        ("def check(f):\n    assert f(2, 3) == 5", "never calls it.*check\\(NAME"),
        (f"{TESTS}\ndef test_it(a):\n    assert a", "defines test_it and never calls it"),
        (f"print(1)\ndef verify():\n    {TESTS}", "defines verify and never calls it"),
        ("x = 1", "checks nothing"),
        (f"{TESTS}\nadd(1, 1) == 2", "only compares on its line 2.*Add `assert`"),
        (f"import numpy\n{TESTS}", "imports numpy"),
    ],
)
def test_unusable_tests_are_refused_and_blame_no_program(tests, cause):
    with pytest.raises(InputError, match=cause):
        graded((ADD, tests))


def test_floods_leave_a_grading_unharmed(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_SANDBOX_MEGABYTES", "512")
    replies = [ADD, MEMORY_FLOOD + ADD, PROCESS_FLOOD + ADD, "while True: print('x' * 9999)", ADD]
    rows = jsonl(tmp_path / "rows.jsonl", [ROW | {"response": reply} for reply in replies])
    found = map(json.loads, refine("grade", rows, "--scorer", "code").stdout.splitlines())
    assert [line["verdict"] for line in found] == ["correct", *["wrong"] * 3, "correct"]


def test_the_accuracy_reward_pays_for_passed_tests(sandbox):
    job = job_of("grpo", scorer="code", grpo={"rewards": ["accuracy"]})
    problem = Problem(0, "", None, columns=ROW)
    rollouts = Rollouts([problem] * 3, [ADD, WRONG, PROCESS_FLOOD + ADD], [[]] * 3)
    assert WeightedRewards(job.grpo.rewards, job).values_of("accuracy", rollouts) == [1, 0, 0]


def test_an_audit_can_be_audited_again(sandbox, tmp_path):
    chat = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": f"{ADD}\n#### 5"}]
    rows = [ROW | {"response": reply} for reply in (ADD, WRONG, "No.")]
    file = jsonl(tmp_path / "rows.jsonl", [*rows, {"messages": chat, "tests": [TESTS]}])
    first, second = tmp_path / "first", tmp_path / "second"
    call("audit", "--responses", file, "--scorer", "code", "--output", first)
    call("audit", "--responses", first / "responses.jsonl", "--output", second)
    for folder in (first, second):
        found = [line["verdict"] for line in lines(folder / "responses.jsonl")]
        assert found == ["correct", "wrong", "wrong", "correct"]
        assert report(folder)["scorer"] == "code"


def job_file(folder, rows, **keys):
    data = {"train": str(jsonl(folder / "rows.jsonl", rows))}
    data["eval"] = str(jsonl(folder / "eval.jsonl", [ROW | {"question": "Add."}]))
    job = {"name": "code", "method": "grpo", "model": "tiny:causal", "scorer": "code", "data": data}
    (folder / "job.yaml").write_text(json.dumps(job | {"output": str(folder / "run")} | keys))
    return folder / "job.yaml"


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"question": "Add."}, {}, "line 2: `tests`, which the scorer `code` runs, is not among"),
        (ROW | {"tests": "assert ("}, {}, "line 2: `tests`, which the scorer `code` runs, is not"),
        (ROW, {"audit": {"probes": ["mistakes"]}}, "Leave the probes out"),
        (ROW, {"method": "refine"}, "Use `method: grpo`"),
    ],
)
def test_a_job_that_cannot_be_scored_is_refused(tmp_path, row, keys, message):
    assert message in call("check", job_file(tmp_path, [ROW, row], **keys), code=2).stderr


def test_without_isolation_nothing_is_trained_or_asked(tmp_path, monkeypatch):
    job = job_file(tmp_path, [ROW])
    monkeypatch.setenv("PATH", str(tmp_path))
    require_sandbox.cache_clear()
    rows = jsonl(tmp_path / "answered.jsonl", [ROW | {"response": ADD}])
    asking = [
        "--model",
        "tiny:causal",
        "--data",
        tmp_path / "rows.jsonl",
        "--output",
        tmp_path / "run",
    ]
    for command in (["run", job], ["grade", rows], ["audit", *asking]):
        scorer = ["--scorer", "code"] * (command[0] != "run")
        assert "runs only in a sandbox" in call(*command, *scorer, code=2).stderr
    assert not (tmp_path / "run").exists()
