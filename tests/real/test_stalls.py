"""The watchdog over several ranks and nodes, and beside a real store."""

import json
import os
import signal
import threading
import time

import psutil
import pytest

from eval.machines import Machines
from refine_core.runs.launch.watchdog import watching
from refine_core.storage.s3 import S3Store
from refine_core.telemetry import life
from tests import forking
from tests.helpers import sets
from tests.real.test_faults import gates  # noqa: F401
from tests.training.tools import REWARDS

pytestmark = pytest.mark.real

HANGS = "tests/runs/hangs.py"
LIMIT = 12


def machines_for(folder, nodes=1, **env):
    warm = forking.shared() if forking.can_fork() else None
    return Machines(folder, nodes, {"REFINE_STALL_SECONDS": str(LIMIT), **env}, warm)


def job(folder, reward, *more):
    settings = sets(f"grpo.rewards={reward}", "grpo.max_completion_length=8", *more)
    return ["jobs/smoke/grpo.yaml", "--output", folder / "run", *settings]


def cause(log):
    return log.rpartition("\nError: ")[2]


def test_a_rank_that_hangs_in_c_on_another_node_ends_all_with_their_stacks(tmp_path):
    with machines_for(tmp_path, 2, HUNG_RANK="1") as machines:
        codes = machines.run(*job(tmp_path, f"{HANGS}:in_c_beside_a_tracker"))
    assert codes == [175, 175], machines.log()
    for node in range(2):
        assert "in the stage grpo: rank 1 is in in_c (" in cause(log := machines.log(node))
        assert f"The stack of rank {node}:" in log
    assert "in all_gather_object" in machines.log(0)


def test_a_suspended_rank_is_named(tmp_path, gates):  # noqa: F811
    gates.close(2)
    with machines_for(tmp_path) as machines:
        machines.start(*job(tmp_path, f"{REWARDS}:gated"), "--nproc", 2)
        assert machines.until(gates.holds(2, rank=1))
        max(psutil.Process(machines.runners[0].pid).children(), key=lambda p: p.pid).suspend()
        gates.open(2)
        assert machines.wait() == [175]
    assert "rank 1 was suspended" in cause(log := machines.log())
    assert all(f"The stack of rank {rank}:" in log for rank in range(2))


@pytest.mark.exhaustive
def test_a_rank_that_hangs_at_exit_does_not_cost_the_finished_stage(tmp_path):
    with Machines(tmp_path, env={"REFINE_STALL_SECONDS": str(LIMIT)}) as machines:
        assert machines.run(*job(tmp_path, f"{HANGS}:at_exit")) == [175]
    assert "rank 0 has done its work, but does not exit" in cause(machines.log())
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert stages["grpo"]["state"] == "done"


@pytest.mark.exhaustive
def test_a_hang_in_another_nodes_checks_ends_all(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os, time\nif os.environ['PET_NODE_RANK'] == '1': time.sleep(10**6)\n"
        "def one(completions, **_): return [1] * len(completions)\n"
    )
    with machines_for(tmp_path, 2) as machines:
        assert machines.run(*job(tmp_path, f"{tmp_path}/own.py:one")) == [175, 175]
    assert f"node 1 is in <module> ({tmp_path}/own.py, line 2)" in cause(machines.log())


def test_a_slow_run_is_left_alone_though_only_another_node_works_and_all_are_suspended(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os, time\nfrom refine_core import grade\n"
        "def slow(completions, trainer_state, **_):\n"
        "    if os.environ.get('RANK') == '1' and trainer_state.global_step == 1:\n"
        f"        open({str(tmp_path / 'began')!r}, 'w')\n"
        f"        for n in range({2 * LIMIT}):\n"
        "            time.sleep(1); grade(f'\\\\boxed{{x+{n}}}', f'{n}+x')\n"
        "    return [len(each[0]['content']) for each in completions]\n"
    )
    with machines_for(tmp_path, 2) as machines:
        machines.start(*job(tmp_path, f"{tmp_path}/own.py:slow"))
        assert machines.until((tmp_path / "began").exists)
        machines.kill(sent=signal.SIGSTOP)
        time.sleep(1.5 * LIMIT)
        machines.kill(sent=signal.SIGCONT)
        assert machines.wait() == [0, 0], machines.log()
    assert "stands still" not in machines.log()


def test_the_retries_of_a_store_and_an_upload_are_life(minio, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_STALL_SECONDS", "1")
    monkeypatch.setenv("REFINE_STORE_RETRY_SECONDS", "600")
    store = S3Store(bucket.uri())
    store.write("a", b"kept")
    minio.stop()
    (restart := threading.Timer(4, minio.start)).start()
    try:
        with watching():
            assert store.read("a") == b"kept"
    finally:
        restart.join()
    (tmp_path / "b").write_bytes(os.urandom(10))
    monitor = life.Monitor()
    with life.polling():  # As a rank that waits for its checkpoint to be stored.
        store.read("a")
        assert not monitor.has_advanced()
        store.upload(tmp_path / "b", "b")
        assert monitor.has_advanced()
