import io
import logging
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from refine_core.runs.launch.child import spawned
from refine_core.telemetry import meter
from refine_core.telemetry.messages import LOGGER, set_up_logging
from refine_core.telemetry.progress import Progress
from tests.helpers import ROOT, call

TEXT = "[bold]100%s[/bold] {x} :smile: \t" + "long " * 100 + "\n  next"
CHILD = """
import logging, os, sys
from refine_core.runs.launch.child import answer

def work(text, dies=False):
    logging.getLogger("refine_core.stage").info(text)
    logging.getLogger("refine_core.stage").warning("careful")
    return os._exit(9) if dies else {"heavy": sorted({"rich", "tenacity"} & sys.modules.keys())}

answer(work)
"""
logger = logging.getLogger("refine_core.anywhere")


@pytest.fixture(autouse=True)
def restored():
    handlers, level = LOGGER.handlers.copy(), LOGGER.level
    yield
    LOGGER.handlers = handlers
    LOGGER.setLevel(level)
    logging.disable(logging.NOTSET)


@pytest.fixture
def child(tmp_path):
    def child(quiet=False, **request):
        env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
        with spawned("the speaker", "speaker", request, env, quiet=quiet) as running:
            running.process.wait()
            return running.reply()

    (tmp_path / "speaker.py").write_text(CHILD)
    return child


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: sum(passed))
    return (passed := []).append


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_text_is_printed_once_and_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR):
        logger.log(level, TEXT)
    assert capsys.readouterr() == ("", f"{TEXT}\nWarning: {TEXT}\nError: {TEXT}\n")


def test_what_a_program_set_before_the_import_stays():
    LOGGER.handlers = [own := logging.NullHandler()]
    LOGGER.setLevel(logging.ERROR)
    set_up_logging()
    assert (LOGGER.handlers, LOGGER.level) == ([own], logging.ERROR)


def test_a_child_logs_through_its_parent_up_to_its_death(child, capfd):
    assert child(text=TEXT, dies=True) == {}
    assert capfd.readouterr() == ("", f"{TEXT}\nWarning: careful\n")


def test_a_program_redirects_and_silences_a_child(child, capfd):
    LOGGER.handlers = [logging.StreamHandler(file := io.StringIO())]
    LOGGER.setLevel(logging.WARNING)
    assert child(text="hidden") == child(text="hidden", quiet=True) == {"heavy": []}
    assert (file.getvalue(), capfd.readouterr()) == ("careful\n", ("", ""))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_child_draws_its_bar_only_on_a_terminal(tmp_path, is_terminal):
    (tmp_path / "counting.py").write_text(
        "import time\nfrom refine_core.runs.launch.child import answer\n"
        "from refine_core.telemetry.progress import Progress\n"
        "def count():\n    print('printed')\n    with Progress('steps', 2) as progress:\n"
        "        time.sleep(0.5); progress.advance()\n    return {}\nanswer(count)"
    )
    code = (
        "from refine_core.runs.launch.child import spawned\n"
        "with spawned('it', 'counting', {}) as child: child.process.wait()"
    )
    env = os.environ | {"TERM": "xterm", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    ours, theirs = os.openpty() if is_terminal else os.pipe()
    assert subprocess.check_output([sys.executable, "-c", code], stderr=theirs, env=env) == b""
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", 0) as screen, suppress(OSError):  # A terminal ends with an error.
        while part := screen.read(4096):
            shown += part
    assert b"printed" in shown and b"steps: 1/2 in " in shown
    assert (b"\x1b[" in shown, b" left" in shown) == (is_terminal, is_terminal)


def test_a_command_names_its_error_though_a_users_code_has_disabled_logging(tmp_path):
    logging.disable()
    assert call("grade", tmp_path / "absent.jsonl", code=2).stderr.startswith("Error: Cannot read")


def test_progress_in_a_log_is_a_line_now_and_then(clock, capsys):
    with Progress("steps", 10, done=4) as progress:
        for _ in range(3):
            clock(10)
            progress.advance(note="loss 1.5")
    assert capsys.readouterr().err.splitlines() == [
        "steps: 6/10, 40 s left, loss 1.5",
        "steps: 7/10 in 30 s, loss 1.5",
    ]


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_progress_on_a_terminal_is_one_line_and_never_hides_the_cursor(clock, monkeypatch, level):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "60"})
    LOGGER.setLevel(level)
    with Progress("[red]rows", 4) as progress:
        clock(1)
        progress.advance(note="long " * 20)
        drawn = terminal.getvalue()
    assert meter._values["progress_ratio",] == 0.25
    if level == logging.WARNING:
        assert terminal.getvalue() == ""
    else:
        assert "[red]rows: 1/4, 3 s left" in drawn
        assert "\n" not in drawn
        assert re.findall(r"\x1b\[\?25(.)", drawn)[-1] == "h"
        assert "\r\x1b[K[red]rows: 1/4 in 1 s" in terminal.getvalue()
