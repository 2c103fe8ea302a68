"""How runners find each other and how a worker's end is read. No stage gets to train here."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
import torch

from eval.machines import Machines
from refine_core import InputError, TransientError, load_job, run_job
from refine_core.config.ranks import reserve_port
from refine_core.runs.launch import workers
from refine_core.runs.launch.diagnosis import explain
from refine_core.runs.launch.nodes import Nodes
from refine_core.runs.launch.placement import Placement
from refine_core.signals import handling
from tests.helpers import REFINE, ROOT, refine, sets

JOB = ROOT / "jobs/smoke/sft.yaml"
TWO = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WORLD_SIZE": "8"}, Placement()),
        ({"PET_NNODES": "1", "PET_NPROC_PER_NODE": "4"}, Placement(4)),
        ({"PET_NPROC_PER_NODE": "auto"}, Placement(max(1, torch.cuda.device_count()))),
        (TWO | {"PET_NNODES": "2:2"}, Placement(1, 1, 2, "127.0.0.1", 29_500)),
        (TWO | {"PET_NNODES": "1:2"}, "PET_NNODES is '1:2'"),
        (TWO | {"PET_NODE_RANK": "2"}, "PET_NODE_RANK is '2'.*from 0 to 1"),
        (TWO | {"PET_MASTER_ADDR": ""}, "Set PET_MASTER_ADDR"),
        ({"PET_NPROC_PER_NODE": "0"}, "PET_NPROC_PER_NODE is '0'"),
    ],
)
def test_the_place_is_read_from_the_environment(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            Placement.find()
    else:
        assert Placement.find() == expected
        assert Placement.find(nproc=3).per_node == 3


@pytest.mark.parametrize(
    ("node", "message"), [(0, "Node 1 did not join"), (1, "Cannot reach node")]
)
def test_a_node_that_stays_alone_gives_up(tmp_path, monkeypatch, node, message):
    own = {"PET_NODE_RANK": node, "PET_MASTER_PORT": reserve_port(), "REFINE_JOIN_SECONDS": 0.3}
    for name, value in (TWO | own).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(TransientError, match=message):
        run_job(load_job(JOB, [f"output={tmp_path}"]))
    assert list(tmp_path.iterdir()) == []


def start_node(node, port, folder, *more):
    folder.mkdir(exist_ok=True)
    own = TWO | {"PET_NODE_RANK": str(node), "PET_MASTER_PORT": str(port)}
    return subprocess.Popen(
        [*REFINE, "run", JOB, *more],
        env=os.environ | own,
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sft.max_steps=3", "Node 1 differs from node 0 in sft."),
        ("data.train=absent.csv", "Cannot read absent.csv"),
        ("seed=0", "Node 1 does not see node 0's files"),
    ],
)
def test_nodes_that_do_not_fit_together_all_say_so(tmp_path, change, message):
    port = reserve_port()
    lead = start_node(0, port, tmp_path / "a")
    assert "Waiting for 1 more" in lead.stderr.readline()
    while True:  # A stranger at the port, such as a health check, does no harm.
        with socket.socket() as stranger:
            if stranger.connect_ex(("127.0.0.1", port)) == 0:
                stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
                break
    for node in (start_node(1, port, tmp_path / "b", *sets(change)), lead):
        assert message in node.communicate()[1]
        assert node.returncode == 2


def test_a_node_that_falls_silent_is_given_up(tmp_path):
    with Machines(tmp_path, 2, {"REFINE_SILENCE_SECONDS": "3"}) as machines:
        machines.start(JOB, "--output", tmp_path / "run", *sets("sft.max_steps=9999"))
        assert machines.until(psutil.Process(machines.runners[1].pid).children)
        machines.kill([1], signal.SIGSTOP)
        assert machines.runners[0].wait() == 175
        assert "Node 1 is gone" in machines.log()


def test_nodes_that_were_all_suspended_do_not_give_each_other_up():
    """Node 0 goes on first, and hears nothing from the other until that has gone on too."""
    code = (
        "from refine_core.runs.launch.nodes import Nodes, Placement\n"
        "with (nodes := Nodes(Placement.find())).joined():\n"
        "    print(flush=True); input(); nodes.send('ready'); print(nodes.receive()['kind'])"
    )
    env = os.environ | TWO | {"PET_MASTER_PORT": str(reserve_port()), "REFINE_SILENCE_SECONDS": "4"}
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    nodes = [start([sys.executable, "-c", code], env=env | {"PET_NODE_RANK": n}) for n in "01"]
    try:
        for node in nodes:
            node.stdout.readline()
        for node in nodes:
            node.send_signal(signal.SIGSTOP)
        for node, pause in zip(nodes, (5, 0.1), strict=True):
            time.sleep(pause)
            node.send_signal(signal.SIGCONT)
        for node in nodes:
            print(file=node.stdin, flush=True)
        assert [node.communicate()[0] for node in nodes] == ["ready\n"] * 2
    finally:
        for node in nodes:
            node.kill()


@pytest.mark.parametrize(("kills", "code", "message"), [(0, 175, "was killed"), (1, 1, "memory")])
def test_a_kill_for_memory_is_told_from_any_other(tmp_path, monkeypatch, kills, code, message):
    counts, poll = iter([7, 7 + kills]), workers.Workers.poll

    def killing(self):
        for worker in self.running.values():
            worker.process.kill()
        poll(self)

    monkeypatch.setattr(workers, "_oom_kills", lambda: next(counts))
    monkeypatch.setattr(workers.Workers, "poll", killing)
    with pytest.raises(Exception, match=message) as raised:
        run_job(load_job(JOB, [f"output={tmp_path}"]))
    assert raised.value.exit_code == code


def test_an_allocation_that_fails_is_explained():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    failure = explain(raised.value, "sft")
    assert failure.exit_code == 1
    assert "out of memory" in failure.message
    assert "Lower its per_device_train_batch_size" in failure.message


def test_node_0_ends_with_a_node_whose_grace_ran_out(tmp_path):
    with Machines(tmp_path, 2) as machines:
        machines.start(JOB, "--output", tmp_path / "run", *sets("checkpoint.grace_seconds=1"))
        for runner in reversed(machines.runners):  # Node 0 first has a child for the check.
            assert machines.until(psutil.Process(runner.pid).children)
            [worker] = psutil.Process(runner.pid).children()
            assert machines.until(lambda worker=worker: worker.num_threads() > 1)
            worker.suspend()
        machines.runners[1].terminate()
        assert machines.wait() == [143, 143]


def test_sigterm_within_the_users_code_is_a_stop_and_not_their_error(tmp_path):
    (tmp_path / "slow.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\n")
    own = sets(f"grpo.rewards={tmp_path / 'slow.py'}:reward", f"output={tmp_path / 'run'}")
    assert "Stopped by SIGTERM" in refine("run", "jobs/smoke/grpo.yaml", *own, code=143).stderr


def test_a_wait_ends_though_its_time_runs_out_within_a_signals_handler():
    nodes = Nodes(Placement())
    stop = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    rescue = threading.Timer(10, nodes._inbox.put, [{"kind": "rescue"}])
    with handling(signal.SIGUSR1, lambda: time.sleep(0.4)):
        stop.start()
        rescue.start()
        received = nodes.receive(0.3)
        stop.join()
    rescue.cancel()
    assert received is None
