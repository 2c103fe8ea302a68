"""Commands that are killed and repeated. The stages are scripted; the runner and store are real."""

import json
import random
import shutil
from contextlib import suppress
from functools import cache

import pytest

from refine_core import InputError, RefineError, StoppedError, load_job, run_job
from refine_core.audit.report.schema import Report
from refine_core.stages.base import Inputs
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.store import MANIFEST, CheckpointStore, Manifest
from tests.helpers import ROOT, call
from tests.real.conftest import bucket, minio  # noqa: F401

JOB = ROOT / "jobs/smoke/refine.yaml"
ALL = ["warmup", "traces", "sft", "grpo", "audit"]
TRAININGS, STEPS = ("sft", "grpo"), 3


class Killed(BaseException):
    """As SIGKILL: after it, the process changes nothing more in the store."""


@cache
def job_with(*overrides):
    return load_job(JOB, overrides)


class Scripted:
    """Each checkpoint and result names the settings that made it, and the command that did."""

    def __init__(self, output, monkeypatch):
        self.output, self.workspace = output, Workspace.at(output)
        self.store, self.commands = self.workspace.store, 0
        self._changes_left, self._signal = None, Killed
        monkeypatch.setattr("refine_core.runs.runner.launch", self._stage)
        monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)
        monkeypatch.setattr("refine_core.runs.checks.preflight.check_inputs", lambda *_: Inputs({}))
        for name in ("write", "delete"):
            kind = type(self.store)
            monkeypatch.setattr(kind, name, self._mortal(getattr(kind, name)))

    def run(self, sft=1, grpo=1, *more, dies_after=None, signal=Killed, dies_at=None, **options):
        """Return the steps that it took, as (stage, step), or None if it was refused."""
        self.commands, self.taken, self._dies_at = self.commands + 1, [], dies_at
        self._changes_left, self._signal = dies_after, signal
        rates = (f"sft.learning_rate={sft}", f"grpo.learning_rate={grpo}")
        try:
            with suppress(Killed, StoppedError):
                run_job(job_with(f"output={self.output}", *rates, *more), **options)
        except InputError as error:
            assert "was run with other settings" in str(error) or "first. Run that" in str(error)
            return None
        finally:
            self._changes_left = None
        return self.taken

    def checkpoints(self):
        """By key, the settings and the command that made each. A pending stage's are rubbish."""
        states = self.states()
        stages = (name for name in TRAININGS if states.get(name, "pending") != "pending")
        keys = [key for name in stages for key in self.store.list(name) if key.endswith(MANIFEST)]
        return {key: json.loads(self.store.read(key))["made"] for key in keys}

    def states(self):
        stages = json.loads(self.store.read("run.json") or b"{}").get("stages", {})
        return {name: stage["state"] for name, stage in stages.items()}

    def _mortal(self, change):
        def changed(store, key, *content):
            if self._changes_left is not None and not key.startswith("."):
                if self._changes_left == 0:
                    if not content and (files := sorted(store.list(key))):
                        change(store, files[0])  # A folder goes file by file.
                    self._changes_left = 0 if self._signal is Killed else None
                    raise self._signal
                self._changes_left -= 1
            return change(store, key, *content)

        return changed

    def _stage(self, order, *_):
        name, checkpoints = order.stage, CheckpointStore(self.workspace, order.stage)
        if name in TRAININGS:
            rates = [order.job[own]["learning_rate"] for own in TRAININGS]
            made = {"by": self.commands, "with": rates[: TRAININGS.index(name) + 1]}
            saved = max(checkpoints.stored_steps(), default=0)
            if saved:
                resumed = json.loads(self.store.read(checkpoints.key(saved, MANIFEST)))
                assert resumed["made"]["with"] == made["with"], "it resumes other settings' work"
            for step in range(saved + 1, STEPS + 1):
                self._take(name, step)
                layout = order.job["deepspeed"]
                manifest = Manifest(step=step, ranks=1, deepspeed=layout, files={}).model_dump()
                content = json.dumps(manifest | {"made": made}).encode()
                self.store.write(checkpoints.key(step, MANIFEST), content)
        else:
            self._take(name, 1)
        (self.workspace.folder / name / "result").touch()
        if name == "audit":
            Report("scripted", {}).write(self.workspace.folder / name)
        return {}, None

    def _take(self, name, step):
        if (name, step) == self._dies_at:
            self._changes_left = 0 if self._signal is Killed else None
            raise self._signal
        self.taken.append((name, step))


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    return Scripted(tmp_path / "run", monkeypatch)


def any_order(scripted, seed, commands):
    """Return how many checkpoints outlived a command with --redo that covered them."""
    rng, given, spared = random.Random(seed), set(), 0
    rates, redo, only, keep = [1, 1], None, None, f"checkpoint.keep={STEPS}"
    for _ in range(commands):
        if rng.random() < 0.5:  # Else the last command is repeated.
            rates = [rng.choice([1, 2]) if rng.random() < 0.25 else rate for rate in rates]
            redo = rng.choice([None, None, *ALL, "sft", "grpo", "sft:a", "grpo:b"])
            only = rng.choice([*[None] * 8, "sft", "grpo"])
        before, states = scripted.checkpoints(), scripted.states()
        old_record = scripted.store.read("run.json")
        death = {"dies_after": rng.randrange(30), "signal": rng.choice([Killed, StoppedError])}
        scripted.run(*rates, keep, redo=redo, stage=only, **death)
        after, is_new = scripted.checkpoints(), redo is not None and redo not in given
        if scripted.store.read("run.json") != old_record:  # The run has heard the command.
            given.add(redo)
        own = {k: made for k, made in before.items() if made["with"] == rates[: len(made["with"])]}
        covered = ALL[ALL.index(redo.partition(":")[0]) :] if redo else []
        is_open = any(states[key.partition("/")[0]] != "done" for key in own)
        # All that may go: what a new label covers, or a new --redo with no training to go on with.
        asks_anew = is_new and (":" in redo or not is_open)
        for key, made in own.items():
            is_covered = key.partition("/")[0] in covered
            assert after.get(key) == made or (asks_anew and is_covered), (seed, redo, key)
            spared += is_covered and after.get(key) == made
    assert scripted.run(*rates, keep, redo="warmup") is not None
    assert set(scripted.states().values()) == {"done"}
    made = [each["with"] for each in scripted.checkpoints().values()]
    assert sorted(made) == [rates[:1]] * STEPS + [rates] * STEPS
    return spared


@pytest.mark.parametrize(
    "seeds",
    [range(12), pytest.param(range(12, 150), marks=[pytest.mark.real, pytest.mark.exhaustive])],
)
def test_commands_that_are_killed_and_repeated_in_any_order_lose_no_checkpoint(scripted, seeds):
    spared = 0
    for seed in seeds:
        shutil.rmtree(scripted.output, ignore_errors=True)
        spared += any_order(scripted, seed, commands=25)
    print(f"{25 * len(seeds)} commands; checkpoints outlived a --redo {spared} times")
    assert spared > 10 * len(seeds)


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(8))
def test_commands_in_any_order_lose_no_checkpoint_on_s3(bucket, monkeypatch, seed):  # noqa: F811
    any_order(Scripted(bucket.uri("run"), monkeypatch), seed, commands=25)


@pytest.mark.parametrize("signal", [Killed, StoppedError])
@pytest.mark.parametrize("rate", [1, 2], ids=["unchanged", "changed"])
def test_a_repeated_redo_resumes_and_then_finds_all_done(scripted, capsys, rate, signal):
    scripted.run()
    redo = {"redo": "sft", "signal": signal}
    assert scripted.run(rate, dies_at=("sft", 3), **redo) == [("sft", 1), ("sft", 2)]
    assert scripted.run(rate, dies_at=("grpo", 2), **redo) == [("sft", 3), ("grpo", 1)]
    assert scripted.run(rate, dies_at=("audit", 1)) == [("grpo", 2), ("grpo", 3)]
    assert scripted.run(rate, **redo) == [("audit", 1)]
    assert scripted.run(rate, **redo) == []
    assert "keeps sft, grpo, audit, which" in capsys.readouterr().err


def test_a_label_starts_over_once_and_nothing_else_gives_up_a_training(scripted):
    scripted.run(dies_at=("sft", 2))
    assert scripted.run(redo="warmup", dies_at=("sft", 3)) == [("sft", 2)]
    assert scripted.run(redo="sft:anew", dies_at=("sft", 2)) == [("sft", 1)]
    assert scripted.run(redo="sft:anew")[0] == ("sft", 2)
    assert scripted.run(redo="audit") == scripted.run(redo="audit:2") == [("audit", 1)]


def test_a_repeated_redo_replaces_only_what_has_changed_or_is_gone(scripted):
    scripted.run(redo="sft")
    assert scripted.run(1, 2, redo="sft")[0] == ("grpo", 1)
    scripted.store.delete("sft")
    assert scripted.run(1, 2, redo="sft")[0] == ("sft", 1)


@pytest.mark.parametrize(("deepspeed", "first"), [("zero2", 3), ("zero3", 1), ("null", 1)])
def test_a_redo_starts_over_only_if_the_job_cannot_resume(scripted, deepspeed, first):
    scripted.run(1, 1, "deepspeed=zero2", dies_at=("sft", 3))
    assert scripted.run(1, 1, f"deepspeed={deepspeed}", redo="sft", nproc=2)[0] == ("sft", first)


def test_only_a_label_gives_up_a_checkpoint_of_a_newer_format(scripted):
    scripted.run(dies_at=("sft", 3))
    for key in (keys := list(scripted.checkpoints())):
        scripted.store.write(key, b'{"format_version": 3}')
    with pytest.raises(InputError, match="newer Refine"):
        run_job(job_with(f"output={scripted.output}", "sft.learning_rate=1"), redo="sft")
    assert all(map(scripted.store.read, keys))
    assert scripted.run(redo="sft:anew")[0] == ("sft", 1)


def test_a_redo_in_a_pods_command_does_not_lift_the_limit_on_restarts(scripted, monkeypatch):
    monkeypatch.setenv("REFINE_MAX_RESTARTS", "1")
    for _ in range(3):  # The first one finishes the stages before it.
        scripted.run(redo="sft", dies_at=("sft", 1))
    with pytest.raises(RefineError, match="started 2 times and stored nothing new"):
        scripted.run(redo="sft")


def test_the_check_shows_what_a_redo_would_keep(scripted):
    scripted.run(redo="grpo", dies_at=("grpo", 2))
    job = [JOB, "--output", scripted.output, "--set=sft.learning_rate=1"]
    job += ["--set=grpo.learning_rate=1", "--redo"]
    assert "sft (done), grpo (running), audit" in call("check", *job, "grpo").stderr
    assert "sft (done), grpo, audit" in call("check", *job, "grpo:2").stderr
    assert "Did you mean 'grpo'" in call("check", *job, "grp:2", code=2).stderr
