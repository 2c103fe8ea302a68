"""Tools and environments as people write them for TRL."""

import asyncio
import random
import socket
import sqlite3
import sys
import time
import urllib.request

DATABASE = sqlite3.connect(":memory:")
"""Bound to the thread that made it."""


class Counter:
    def reset(self, target=None, **kwargs):
        self.total, self.target = 0, target or random.randint(2, 4)
        return "1. Go." if "seed" in kwargs else " Go."

    def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        self.total += n
        return self.total

    def get_reward(self):
        return -abs(self.total - self.target)

    def _is_no_tool(self):
        pass

    @property
    def nor_is_this(self):
        raise AssertionError


class AsyncCounter(Counter):
    async def reset(self, **kwargs):
        await asyncio.sleep(0)
        return Counter.reset(self, **kwargs)

    async def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        await asyncio.sleep(0)
        return Counter.add(self, n)

    async def get_reward(self):
        return Counter.get_reward(self)


class Flaky(Counter):
    """Its service is down for each third call."""

    calls = 0

    def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        Flaky.calls += 1
        if Flaky.calls % 3 == 0:
            raise ConnectionResetError("away")
        return Counter.add(self, n)


class Strict(Counter):
    def reset(self, target):
        self.total, self.target = 0, target


class Broken(Counter):
    def reset(self, **kwargs):
        raise KeyError("board")


def add(n: int) -> int:
    """Add.

    Args:
        n: It.
    """
    return n


def total(completions, environments, **kwargs):
    for turns, environment in zip(completions, environments, strict=True):
        assert turns[-1]["role"] == "assistant"
        assert environment.total >= max(
            (int(t["content"]) for t in turns if t["role"] == "tool" and t["content"].isdigit()),
            default=0,
        )
    return [environment.total for environment in environments]


def called_twice(completions, **kwargs):
    return [sum(turn["role"] == "tool" for turn in turns) == 2 for turns in completions]


def _swallowing():
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


def _spinning():
    while True:
        pass


def _fetch(how, port):
    if how == "openai":
        import openai

        url = f"http://127.0.0.1:{port}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0).models.list()
    return urllib.request.urlopen(f"http://127.0.0.1:{port}/").read()


_ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x FROM c) SELECT count(*) FROM c"
_ACTS = {
    "fine": lambda: "fine",
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "sleeps": lambda: time.sleep(3600),
    "swallows": _swallowing,
    "spins": _spinning,
    "computes": lambda nine=9: nine**nine**nine,
    "queries": lambda: DATABASE.execute("SELECT 7").fetchone()[0],
    "queries for ever": lambda: DATABASE.execute(_ENDLESS).fetchone(),
    "floods": lambda: "a" * 10**7 + "z",
    "gives blocks": lambda: [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}],
    "gives half a character": lambda: "\ud800",
    "has a loop of its own": lambda: asyncio.run(asyncio.sleep(0, "fine")),
    "finds no host": lambda: (_ for _ in ()).throw(socket.gaierror()),
}


def act(how: str, port: int = 0) -> str:
    """Misbehave.

    Args:
        how: In which way.
        port: Of a server to ask.
    """
    return _fetch(how, port) if port else _ACTS[how]()


async def act_async(how: str) -> str:
    """Misbehave.

    Args:
        how: In which way.
    """
    if how == "waits in a thread":
        await asyncio.to_thread(time.sleep, 3600)
    await asyncio.sleep(3600 if how == "waits" else 0.01)
    return _ACTS[how]()


async def meet(count: int, arrived: list = []) -> str:  # noqa: B006
    """Wait for the others.

    Args:
        count: How many there are.
        arrived: Those so far.
    """
    arrived.append(1)
    while len(arrived) < count:
        await asyncio.sleep(0)
    return "met"


def undescribed(n):
    return n


class Uneven(Counter):
    """Its calls take as long as they happen to."""

    async def reset(self, **kwargs):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))
        return Counter.reset(self, **kwargs)

    def get_reward(self):
        return Counter.get_reward(self) + random.random()

    async def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.1))
        return Counter.add(self, n)


class Straggler(Counter):
    """A run's first call lasts until `_release()` holds. Each call is noted in `calls`."""

    calls = None
    _release = None

    async def add(self, n: int) -> int:
        """Add.

        Args:
            n: It.
        """
        self.calls.append(self)
        is_first = len(self.calls) == 1
        while is_first and not Straggler._release():
            await asyncio.sleep(0.001)
        return Counter.add(self, n)
