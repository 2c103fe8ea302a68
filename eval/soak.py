"""Kill runs at random moments, and check that each ends as an unbroken one does.

    python -m eval.soak s3://BUCKET/PATH [--kills 50] [--seed 0]

The seed decides which machines die, how, and at what. The instant that this hits varies with the
machine's speed.
"""

import json
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from eval.machines import Machines, results
from refine_core.errors import RefineError
from refine_core.storage.s3 import S3Store

_REWARDS = "grpo.rewards=tests/training/rewards_for_tests.py:digits"
_SETTINGS = {
    "sft": ["sft.max_steps=120", "sft.lora={lora_dropout: 0.1}", "sft.logging_steps=2"],
    "grpo": ["grpo.max_steps=70", "grpo.learning_rate=3e-3", "grpo.beta=0.05", _REWARDS],
    "refine": ["warmup.max_steps=20", "sft.max_steps=20", "grpo.max_steps=12"],
}
_FOR_ALL = ["checkpoint.every_steps=3", "audit={max_tokens: 32, batch_size: 2, samples: 4}"]
# Most of a tiny run's time is its start, so its work and its uploads are aimed at.
_MOMENTS = {"any time": 1, "after some work": 2, "in an upload": 2}
_PASSING_CODES = {0, 143, 175, -signal.SIGKILL, -signal.SIGTERM}


@dataclass(frozen=True)
class Case:
    method: str
    nodes: int
    deepspeed: str = "null"

    def arguments(self, output: str) -> list[str]:
        keys = [*_SETTINGS[self.method], *_FOR_ALL, f"deepspeed={self.deepspeed}"]
        overrides = (f"--set={key}" for key in keys)
        return [f"jobs/smoke/{self.method}.yaml", "--output", output, *overrides]


_CASES = [Case("grpo", 2, "zero2"), Case("refine", 1), Case("sft", 2), Case("grpo", 1)]


def _trigger(moment: str, store: S3Store, rng: random.Random) -> Callable[[], bool]:
    """Return what says that the moment has come."""
    before, started = store.list("").keys(), time.monotonic()
    delay, nth = rng.uniform(0, 12), rng.randint(1, 3)
    checkpoints: set[str] = set()

    def has_come() -> bool:
        if moment == "any time":
            return time.monotonic() - started > delay
        time.sleep(0.03)
        new = store.list("").keys() - before
        checkpoints.update(key for key in new if key.endswith("/manifest.json"))
        # A moment that does not come soon must not let the run finish unharmed.
        if len(checkpoints) >= (min(nth, 2) if moment == "after some work" else 4):
            return True
        if moment == "in an upload":
            return _is_uploading(store, new)
        return sum("/partial/" in key for key in new) >= nth

    return has_come


def _is_uploading(store: S3Store, keys: set[str]) -> bool:
    """Whether some of these files belong to a checkpoint or a model that does not count yet."""
    begun = {"/".join(key.split("/")[:3]) for key in keys if "/checkpoints/" in key}
    if any(f"{folder}/manifest.json" not in keys for folder in begun):
        return True
    exported = {key.partition("/")[0] for key in keys if "/model/" in key}
    stages = json.loads(store.read("run.json") or b"{}").get("stages", {}) if exported else {}
    return any(stages[name]["state"] != "done" for name in exported)


def _break_once(machines: Machines, store: S3Store, rng: random.Random) -> str | None:
    """Return what was done to the running job, or None if it finished first."""
    [moment] = rng.choices([*_MOMENTS], [*_MOMENTS.values()])
    victims = rng.choice([None, [rng.randrange(len(machines.scratches))]])
    pause, wipes = rng.uniform(0, 0.3) * (moment == "after some work"), rng.random() < 0.8
    before = store.list("").keys()
    if not machines.until(_trigger(moment, store, rng)):
        return None
    time.sleep(pause)
    machines.kill(victims)
    if -signal.SIGKILL not in machines.wait():
        return None
    if wipes:
        machines.wipe()
    hit = " [left an upload unfinished]" * _is_uploading(store, store.list("").keys() - before)
    who = "all" if victims is None else f"node {victims[0]}"
    return f"{moment}, {who}, scratch {'wiped' if wipes else 'kept'}{hit}"


def soak(
    output: Annotated[str, typer.Argument(metavar="URI", help="Runs go to a new folder below it.")],
    kills: int = 50,
    seed: int = 0,
) -> None:
    """Exit with 1 if a run is lost or a result differs. The runs are then kept."""
    rng, tally = random.Random(seed), Counter[str]()
    root = S3Store(f"{output.rstrip('/')}/soak-{secrets.token_hex(4)}")
    expected: dict[Case, object] = {}
    for number in count():
        if tally["kills"] >= kills:
            break
        case, store = _CASES[number % len(_CASES)], S3Store(root.uri(f"run-{number}"))
        print(f"Run {number}: {case}", file=sys.stderr)
        with (
            tempfile.TemporaryDirectory() as folder,
            Machines(Path(folder), case.nodes, {"REFINE_LEASE_SECONDS": "1"}) as machines,
        ):
            if case not in expected:
                _require(machines, machines.run(*case.arguments(root.uri(f"whole-{number}"))), {0})
                expected[case] = results(S3Store(root.uri(f"whole-{number}")))
            share = tally["kills"] + -(-kills // len(_CASES))
            while True:
                machines.start(*case.arguments(store.uri()))
                may_kill = tally["kills"] < min(kills, share)
                blow = _break_once(machines, store, rng) if may_kill else None
                _require(machines, machines.wait(), _PASSING_CODES if blow else {0})
                if not blow:
                    break
                tally.update(kills=1, kills_in_uploads="unfinished" in blow)
                print(f"  kill {tally['kills']}: {blow}", file=sys.stderr)
        tally.update(runs=1, results_changed=results(store) != expected[case])
    print(json.dumps({"seed": seed, **tally}))
    if tally["results_changed"]:
        sys.exit(f"Compare the runs in {root.uri()}.")
    root.delete("")


def _require(machines: Machines, codes: list[int], allowed: set[int]) -> None:
    for node, code in enumerate(codes):
        if code not in allowed:
            sys.exit(f"{machines.log(node)}\nThe run is lost: node {node} exited with {code}.")


if __name__ == "__main__":
    try:
        typer.run(soak)
    except RefineError as error:
        sys.exit(f"Error: {error}")
