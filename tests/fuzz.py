"""Our own parsers on any input: each must return, or raise `InputError`.

    pip install atheris
    python -m tests.fuzz TARGET -max_total_time=120 -timeout=5 -seed=1

tests/test_fuzz.py runs the same targets on a few seeded inputs.
"""

import json
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

if IS_FUZZING := __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["refine_core"]) if IS_FUZZING else nullcontext():
    from refine_core.config.job import Source
    from refine_core.data import inspection
    from refine_core.data.columns.fields import Fields
    from refine_core.data.formats.rows import Origin, Row
    from refine_core.data.kinds import KINDS
    from refine_core.data.math import equations, programs
    from refine_core.data.records import Response, Steps
    from refine_core.data.remarks import keeping_remarks
    from refine_core.errors import InputError
    from refine_core.grading import scorers, trace, upstream
    from refine_core.grading.math import choices, literal
    from refine_core.methods.refiner.tasks.verifier import Verifier
    from refine_core.runs.jobs.loading import load_job
    from refine_core.storage.files import json_line

FOLDER = tempfile.TemporaryDirectory()
FILE = Path(FOLDER.name, "input")
ROOT = Path(__file__).parents[1]
GOLDS = [(gold, "How many hours?") for gold in ("7", "x + 1", "1, 2", "cat", "[true]", "a; b")]
GOLDS += [(letter, "(A) 12 (B) red") for letter in "AB"]
TASKS = {
    Verifier("math"): ("Ann has 3 and 4.", "#0: add ( number0, number1 ) | EOS"),
    Verifier("logic"): ("If a cat is red, then it is big. The cat is red.", "#0: cat is big"),
    Verifier("norms"): ("Situation: A fire.", "It's good to help. Action: Ann helps."),
}


def halves(data):
    return data.decode(errors="replace").partition("\0")[::2]


def traces(data):
    text = data.decode(errors="replace")
    assert 0 <= (trace.read_structure(text).confidence or 0) <= 1
    upstream.read_structure(text)
    upstream.extract_answer(text)
    for gold, question in GOLDS:
        scorers._claim(Response(0, question, gold, text), text, "auto")


def answers(data):
    gold, answer = halves(data)
    literal.compare(gold, answer)
    scorers._claim(Response(0, gold, gold, answer), answer, "auto")
    upstream.compare(gold, answer)
    options = choices.find_options(gold)
    choices.gold_letters(answer, options)
    choices.named_letters(answer, options)


def steps(data):
    text = data.decode(errors="replace")
    for written in (text, programs.write_program(equations.to_program(text, [3, 4]) or ())):
        if program := programs.parse_program(written, 2):
            programs.run_program(program, [3, 4])
    for verifier, (question, gold) in TASKS.items():
        verifier.oracle(Steps(1, question, None, steps=gold), text)
        verifier.wording.parse(text)


def _read(values):
    for kind in KINDS.values():
        with suppress(InputError):
            origin = Origin("a", Source(path="a"))
            found = kind.layout()(Fields(Row(values, "a, line 1", origin)), 1)
            for record in found if isinstance(found, list) else [found]:
                json_line(kind.write(record))


def transcripts(data):
    chosen, rejected = halves(data)
    _read({"chosen": chosen, "rejected": rejected})
    _read({"prompt": chosen, "chosen": rejected, "rejected": "No"})


def tables(data):
    """Any data file, so JSON and every layout too."""
    FILE.write_bytes(data)
    with suppress(InputError), keeping_remarks():
        inspection.inspect(Source(path=str(FILE)), None)


def jobs(data):
    FILE.write_bytes(data)
    with suppress(InputError):
        load_job(FILE)


def _seeds():
    from tests.data.test_forms import FORMS
    from tests.data.test_kinds import LAYOUTS
    from tests.data.test_logs import FORMS as LOG_FORMS
    from tests.data.test_logs import batch, harness, sample
    from tests.helpers import lines, trace

    cases = lines(ROOT / "tests/grading/answers.jsonl")
    dialogue = "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Why?\n\nAssistant: "
    rows = ("".join(json.dumps(row) + "\n" for row in own) for own, *_ in LAYOUTS.values())
    logs = [json.dumps(harness()), json.dumps(batch("4"))]
    logs += [write(sample()) for write in LOG_FORMS.values()]
    found = {
        traces: [trace(), *(case["response"] for case in cases)],
        answers: [f"{case['gold']}\0{case['response'][-40:]}" for case in cases],
        steps: [*(gold for _, gold in TASKS.values()), "(3 + 4) * 5", "* + 3 4 number0"],
        transcripts: [f"{dialogue}So.\0{dialogue}No.", "The sky is blue.\0The sky is red."],
        tables: [*FORMS.values(), *rows, *logs],
        jobs: [path.read_text() for path in sorted(ROOT.glob("jobs/[slc]*/*.yaml"))],
    }
    return {f: [s if isinstance(s, bytes) else s.encode() for s in own] for f, own in found.items()}


SEEDS = _seeds()

if IS_FUZZING:
    [target] = (each for each in SEEDS if each.__name__ == sys.argv[1])
    (corpus := Path(FOLDER.name, "corpus")).mkdir()
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], target)
    atheris.Fuzz()
