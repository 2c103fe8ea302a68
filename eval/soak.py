"""Kill runs again and again, with a fault of the store before each kill, and check that each ends
as an unbroken one does, and that no stored checkpoint is lost on the way.

    python -m eval.soak [--kills 200] [--seed 0] [--only NAME]

It starts a MinIO of its own, so `minio` must be on the PATH. The seed decides the faults, which
machines die, and at what. The instant that this hits varies with the machine's speed.
"""

import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, NoReturn, cast

import minio
import typer

from eval.faulty_store import KEY, SECRET, Fate, Minio, Relay
from eval.machines import Machines, results
from eval.warm import Warm
from refine_core.storage.s3 import S3Store

_BUCKET = "soak"
_ONLINE = ["learning_rate=3e-3", "max_completion_length=8", "batch_size=8", "max_steps=60"]
_ONLINE += ["rewards=tests/training/rewards_for_tests.py:low_bytes"]
_SETTINGS = {
    "sft": ["sft.max_steps=75", "sft.batch_size=4", "sft.logging_steps=2"],
    "grpo": [f"grpo.{key}" for key in (*_ONLINE, "beta=0.05", "num_iterations=2")],
    "ppo": [f"ppo.{key}" for key in (*_ONLINE, "batch_size=4", "normalization_samples=8")],
    "refine": ["warmup.max_steps=20", "sft.max_steps=20", "grpo.max_steps=12"],
}
_FOR_ALL = ["checkpoint.every_steps=3", "audit={max_tokens: 8, batch_size: 2, samples: 4}"]
_PATIENCE = {"REFINE_LEASE_SECONDS": "0.6", "REFINE_STORE_RETRY_SECONDS": "120"}
_AIMS = {"step": 6, "save": 6, "upload": 6, "download": 1, "any time": 1}
_FAULTS = {"503": 3, "request cut": 3, "answer lost": 3, "answer cut": 3, "freeze": 1, "crash": 1}
_PASSING_CODES = {0, 175, -signal.SIGKILL}
_MANIFEST = re.compile(r"(\w+)/checkpoints/step-(\d+)/manifest\.json$")
_LONGEST_START = 600


@dataclass(frozen=True)
class Case:
    method: str
    nodes: int
    keys: tuple[str, ...] = ()

    def arguments(self, output: str) -> list[str]:
        overrides = (f"--set={key}" for key in (*_SETTINGS[self.method], *_FOR_ALL, *self.keys))
        return [f"jobs/smoke/{self.method}.yaml", "--output", output, *overrides]


_CASES = {
    "grpo": Case("grpo", 1),
    "sft-lora-ddp": Case("sft", 2, ("sft.lora={lora_dropout: 0.1}",)),
    "grpo-zero2": Case("grpo", 2, ("deepspeed=zero2",)),
    "sft-fsdp": Case("sft", 2, ("fsdp=true",)),
    "refine": Case("refine", 1),
    "ppo": Case("ppo", 1),
    "sft-zero3": Case("sft", 2, ("deepspeed=zero3",)),
    "ppo-fsdp": Case("ppo", 2, ("fsdp=true",)),
}


def _draw(rng: random.Random, weights: dict[str, int]) -> str:
    return rng.choices([*weights], [*weights.values()])[0]


def _kind_of(method: str, path: str) -> str:
    path = path.partition("?")[0]
    if "/partial/" in path:
        return "result" if method == "PUT" else "other"
    if "/checkpoints/" in path or "/model/" in path:
        is_polled = "/receipts/" in path
        return "upload" if method == "PUT" else "other" if is_polled else "download"
    return "beat" if "/.owners/" in path else "other"


def _newest(keys: Iterable[str]) -> Counter[str]:
    """The step of each stage's newest whole checkpoint."""
    newest = Counter[str]()
    for found in filter(None, map(_MANIFEST.search, keys)):
        newest[found[1]] = max(newest[found[1]], int(found[2]))
    return newest


class _Start:
    """One start of a run: a fault of the store, and then a kill."""

    def __init__(self, machines: Machines, server: Minio, rng: random.Random) -> None:
        self._machines, self._server = machines, server
        self.aim, self.fault = _draw(rng, _AIMS), _draw(rng, _FAULTS)
        self.victims = rng.choice([None, [rng.randrange(len(machines.scratches))]])
        self.wipes = rng.random() < 0.7
        early = self.aim in ("download", "any time")
        self._fault_at = rng.choice(["other", "download", "upload", "upload"][: 1 if early else 4])
        self._fault_after, self._fault_length = rng.randint(1, 8), rng.randint(1, 4)
        self._kill_after, self._pause = rng.randint(1, 6), rng.random()
        self._seen, self._aimed_at, self._lock = Counter[str](), Counter[str](), threading.Lock()
        self._spoilt = 0
        # Else nearly all kills would fall before a run's first checkpoints.
        self._awaits_progress = not early and rng.random() < 0.6
        self._healed, self._due, self._killed = (threading.Event() for _ in range(3))
        self._started, self._held = time.time(), ""
        self.written: list[str] = []

    @property
    def had_fault(self) -> bool:
        return self._spoilt > 0

    def judge(self, method: str, path: str) -> Fate:
        kind = _kind_of(method, path)
        with self._lock:
            self.written += [path] * (method == "PUT")
            if kind == "beat" or self._killed.is_set():
                return "passed on"
            is_progress = kind == "result" or "/model/" in path or bool(_newest([path]))
            self._awaits_progress &= not (method == "PUT" and is_progress)
            if not self._healed.is_set():
                return self._spoil(kind)
            if self._awaits_progress:
                return "passed on"
            self._aimed_at[kind] += 1
            # A stage that trains nothing, and a moment that does not come, must not go unharmed.
            holds = kind in (self.aim, "result") and self._aimed_at[kind] >= self._kill_after
            holds |= kind == "upload" and "/model/" in path and self._pause < 0.5
            self._held = self._held or kind * holds
        if holds:
            self._due.set()
            self._killed.wait(_LONGEST_START)
            # The request of a machine that has died may still arrive, or a part of it.
            return "request cut" if self._pause < 0.3 else "passed on"
        return "passed on"

    def _spoil(self, kind: str) -> Fate:
        self._seen[kind] += 1
        at = (self._fault_at, "upload", "result")
        if not self._spoilt and (kind not in at or self._seen[kind] < self._fault_after):
            return "passed on"
        self._spoilt += 1
        if self.fault in ("freeze", "crash"):
            if self._spoilt == 1:
                threading.Thread(target=self._interrupt).start()
            return "passed on"
        if self._spoilt >= self._fault_length:
            self._healed.set()
        return cast(Fate, self.fault)

    def _interrupt(self) -> None:
        if self.fault == "freeze":
            self._server.freeze()
            time.sleep(0.3 * self._fault_length)
            self._server.thaw()
        else:
            self._server.stop()
            self._server.start()
        self._healed.set()

    def kill(self) -> str | None:
        """Return where the kill landed, or None if the run ended first."""
        try:
            if not self._wait():
                return None
            self._machines.kill(self.victims)
            return self._place()
        finally:
            with self._lock:
                self._killed.set()
            if self.had_fault and self.fault in ("freeze", "crash"):
                self._healed.wait()

    def _wait(self) -> bool:
        logs: set[int] = set()
        while not self._due.wait(0.004):
            if not self._machines.running:
                return False
            if time.time() > self._started + _LONGEST_START:
                _fail(self._machines, "The run hangs.")
            if not self._healed.is_set() or self._awaits_progress:
                continue
            if self.aim == "any time":
                self._due.wait(3 * self._pause)
                break
            logs.add(self._logged())
            if self.aim == "step" and len(logs - {0}) > self._kill_after:
                self._due.wait(0.05 * self._pause)
                break
            if self.aim == "save" and len(logs - {0}) > self._kill_after // 2 and self._is_saving():
                break
        return True

    def _files(self, pattern: str, nodes: Iterable[int] | None) -> list[Path]:
        """This start's, on these machines, in any stage's folder."""
        found = []
        for node in nodes or range(len(self._machines.scratches)):
            try:
                paths = self._machines.scratches[node].glob(f"runs*/*/*/{pattern}")
                found += [path for path in paths if path.stat().st_mtime > self._started]
            except OSError:  # It went as we looked.
                continue
        return found

    def _logged(self) -> int:
        try:
            return sum(path.stat().st_size for path in self._files("metrics.jsonl", [0]))
        except OSError:
            return 0

    def _is_saving(self) -> bool:
        return bool(self._files(".trainer/rank-*/*", self.victims))

    def _place(self) -> str:
        """By what the dead machines left on their disks, and the request that was under way."""
        if self._held:
            return {"result": "traces or audit"}.get(self._held, self._held)
        if self._is_saving():
            return "save"
        return "step" if self._logged() else "start"


def _fail(machines: Machines, reason: str) -> NoReturn:
    logs = (f"Node {node}:\n{machines.log(node)}" for node in range(len(machines.scratches)))
    sys.exit("\n".join([*logs, reason]))


def _require(machines: Machines, allowed: set[int]) -> list[int]:
    if not allowed.issuperset(codes := machines.wait()):
        _fail(machines, f"The run is lost: its nodes exited with {codes}.")
    return codes


class _Soak:
    def __init__(self, folder: Path, server: Minio, relay: Relay, warm: Warm, seed: int) -> None:
        self._folder, self._server, self._relay, self._warm = folder, server, relay, warm
        self._rng, self._numbers = random.Random(seed), count()
        self._expected: dict[Case, dict[str, object]] = {}
        self.kills, self.places, self.faults, self.runs = (Counter[str]() for _ in range(4))

    def run(self, name: str, most_kills: int) -> None:
        case = _CASES[name]
        if case not in self._expected:
            self._expected[case] = self._finish(name, 0)
        found, expected = self._finish(name, most_kills), self._expected[case]
        if changed := [key for key in expected | found if found.get(key) != expected.get(key)]:
            sys.exit(f"{name} ended with another {', '.join(changed)} than an unbroken run.")
        self.runs[name] += 1

    def _finish(self, name: str, most_kills: int) -> dict[str, object]:
        case, own = _CASES[name], f"{name}-{next(self._numbers)}"
        store, env = S3Store(f"s3://{_BUCKET}/{own}"), {"AWS_ENDPOINT_URL": self._relay.url}
        with Machines(self._folder / own, case.nodes, env | _PATIENCE, self._warm) as machines:
            while most_kills and self._break_once(name, machines, store):
                most_kills -= 1
            if not most_kills:
                machines.start(*case.arguments(store.uri()))
            _require(machines, {0})
            machines.wipe()
        return results(store)

    def _break_once(self, name: str, machines: Machines, store: S3Store) -> bool:
        """Return False if the run finished first."""
        before, start = _newest(store.list("")), _Start(machines, self._server, self._rng)
        self._relay.judge = start.judge
        machines.start(*_CASES[name].arguments(store.uri()))
        place = start.kill()
        codes = _require(machines, _PASSING_CODES if place else {0})
        self.faults[start.fault] += start.had_fault
        again = [path for path in start.written if (step := _newest([path])) and step <= before]
        if again or not before <= _newest(store.list("")):
            _fail(machines, f"A checkpoint is lost: the newest were {dict(before)}. {again}")
        if not place or -signal.SIGKILL not in codes:
            return False
        if start.wipes:
            machines.wipe()
        self.kills[name] += 1
        self.places[place] += 1
        who = "all" if start.victims is None else f"node {start.victims[0]}"
        print(
            f"Kill {self.kills.total()}, {name} after {dict(before)}: {start.fault}, "
            f"then {who} in {place}; scratch {'wiped' if start.wipes else 'kept'}",
            file=sys.stderr,
        )
        return True


def soak(
    kills: int = 200,
    seed: int = 0,
    only: Annotated[list[str] | None, typer.Option(help=f"Of: {', '.join(_CASES)}.")] = None,
) -> None:
    """Exit with 1 if a run or a checkpoint is lost, or a result differs. The runs are then kept."""
    if unknown := {*(names := only or [*_CASES])} - _CASES.keys():
        sys.exit(f"There is no case {unknown.pop()}. Choose from {', '.join(_CASES)}.")
    if not shutil.which("minio"):
        sys.exit("There is no `minio` on the PATH. Install conda-forge's minio-server.")
    folder, started = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    print(f"Until all is well, the logs and MinIO's data stay in {folder}.", file=sys.stderr)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with Warm() as warm, Minio(folder) as server, Relay(server) as relay:
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        os.environ.update(keys, AWS_ENDPOINT_URL=server.url, REFINE_STORE_RETRY_SECONDS="120")
        minio.Minio(
            endpoint=f"127.0.0.1:{server.port}", access_key=KEY, secret_key=SECRET, secure=False
        ).make_bucket(bucket_name=_BUCKET)
        test = _Soak(folder, server, relay, warm, seed)
        for number, name in enumerate(names):
            share = len(range(number, kills, len(names)))
            while left := share - test.kills[name]:
                test.run(name, left)
    shutil.rmtree(folder)
    figures = {"seed": seed, "kills": test.kills.total(), "landed_in": test.places}
    figures |= {"store_faults": test.faults, "runs": test.runs}
    print(json.dumps(figures | {"seconds": round(time.monotonic() - started)}))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The runs end with us.
    typer.run(soak)
