"""Rewards and scorers that hang, in the ways in which real ones do."""

import asyncio
import atexit
import ctypes
import os
import threading
import time
from pathlib import Path


def _is_due(trainer_state):
    """Not in the check's trial, and only on the rank $HUNG_RANK."""
    is_chosen = os.environ.get("RANK") == os.environ.get("HUNG_RANK")
    return is_chosen and trainer_state.global_step == 1


def spin():
    while True:
        Path(__file__).read_bytes()


def spinning(completions, trainer_state, **_):
    if _is_due(trainer_state):
        spin()
    return [len(each[0]["content"]) for each in completions]


def in_c_beside_a_tracker(completions, trainer_state, **_):
    """Each rank has a thread that moves bytes all the time."""

    def track():
        while True:
            Path(os.devnull).write_bytes(bytes(2**20))
            time.sleep(0.1)

    threading.Thread(target=track, daemon=True).start()
    return in_c(completions, trainer_state)


def in_c(completions, trainer_state, **_):
    if _is_due(trainer_state):
        ctypes.PyDLL(None).system(b"exec tail --pid=$PPID -f /dev/null")  # It keeps the GIL.
    return [len(each[0]["content"]) for each in completions]


def at_exit(completions, trainer_state, **_):
    if _is_due(trainer_state):
        atexit.register(spin)
    return [len(each[0]["content"]) for each in completions]


def asleep(completions, **_):
    time.sleep(10**6)


def stubborn(completions, **_):
    while True:
        try:
            time.sleep(10**6)
        except BaseException:
            continue


async def awaiting(completions, **_):
    await asyncio.Event().wait()
