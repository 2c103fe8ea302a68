"""Logging the stacks of a run that stands still, and finding the most telling place in them."""

import faulthandler
import logging
import os
import re
import signal
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from refine_core.runs.launch import child
from refine_core.telemetry.life import CALLER_OF_USER_CODE, COLLECTIVES, PACKAGE, is_users
from refine_core.user_code.functions import as_mounted

logger = logging.getLogger(__name__)

_ANSWER_SECONDS, _WRITING_SECONDS = 10, 0.2
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_COLLECTIVES = (COLLECTIVES, "/torch/distributed/", "/deepspeed/comm/")


class Blame(IntEnum):
    """The process with the highest is taken for the one that the others wait for."""

    COLLECTIVE = 0
    REFINE = 1
    EXIT = 2
    SILENT = 3
    USER = 4
    STOPPED = 5


class Place(NamedTuple):
    blame: int
    text: str


def log_children() -> list[Place]:
    """Log the stack of each child process that is left, and return where each one is."""
    children = [each for each in child.CHILDREN if each.process.poll() is None]
    stopped = [each for each in children if _is_stopped(each.process.pid)]
    for each in children:
        each.process.send_signal(child.DUMP_SIGNAL)
    for each in stopped:
        each.process.send_signal(signal.SIGCONT)
    deadline, dumps, before = time.monotonic() + _ANSWER_SECONDS, [""] * len(children), None
    while (dumps != before or not all(dumps)) and time.monotonic() < deadline:
        time.sleep(_WRITING_SECONDS)
        before, dumps = dumps, [_text_of(each.stacks) for each in children]
    places = []
    for each, dump in zip(children, dumps, strict=True):
        place = _logged(each.name, dump)
        if each in stopped:
            place = Place(Blame.STOPPED, f"{each.name} was suspended, as by SIGSTOP")
        elif each.reply() and place.blame < Blame.USER:
            place = Place(Blame.EXIT, f"{each.name} has done its work, but does not exit")
        places.append(place)
    return places


def log_own(name: str) -> Place:
    with child.memory_file() as file:
        faulthandler.dump_traceback(file)
        return _logged(name, _text_of(file))


def _logged(name: str, dump: str) -> Place:
    if not dump:
        logger.warning(f"The run stands still, and {name} does not answer with its stack.")
        return Place(Blame.SILENT, f"{name} does not answer, as when a disk or a driver hangs")
    dump = as_mounted(dump)
    logger.warning(f"The run stands still. The stack of {name}:\n{dump.rstrip()}")
    # The main thread is the last. Each one starts with its innermost frame.
    threads = [_within_refine(_FRAME.findall(part)) for part in reversed(dump.split("\n\n"))]
    users = (frame for frames in threads for frame in frames if is_users(frame[0]))
    if frame := next(users, None):
        return Place(Blame.USER, f"{name} is in {_described(frame)}")
    if not (frames := threads[0]):
        return Place(Blame.REFINE, f"{name} is outside of Refine's code")
    ours = next(i for i, frame in enumerate(frames) if frame[0].startswith(PACKAGE))
    if frames[ours][0] == CALLER_OF_USER_CODE:  # It is an installed package's, or it is async.
        return Place(Blame.USER, f"{name} is in a call of your code, at {_described(frames[0])}")
    if any(part in frame[0] for frame in frames[: ours + 1] for part in _COLLECTIVES):
        return Place(Blame.COLLECTIVE, f"{name} waits for others in {_described(frames[ours])}")
    return Place(Blame.REFINE, f"{name} is in {_described(frames[ours])}")


def _within_refine(frames: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Without the frames of the program that called Refine."""
    ours = [i for i, frame in enumerate(frames) if frame[0].startswith(PACKAGE)]
    return frames[: ours[-1] + 1] if ours else []


def _described(frame: tuple[str, ...]) -> str:
    file, line, function = frame
    return f"{function} ({file.replace(PACKAGE, 'refine_core/')}, line {line})"


def _text_of(file: BinaryIO) -> str:
    """faulthandler escapes all that is beyond ASCII."""
    dump = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    with suppress(UnicodeError):
        return dump.decode("unicode_escape").encode(errors="replace").decode()
    return dump.decode(errors="replace")


def _is_stopped(process: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("T")
    return False
