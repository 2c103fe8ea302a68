"""The retry policy, on a clock that moves only when it is told to."""

import time
from types import SimpleNamespace

import pytest

from refine_core.cluster import watch
from refine_core.cluster.status import Status
from refine_core.errors import TransientError
from refine_core.retries import poll, retry


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (slept := []).append)
    monkeypatch.setattr(time, "monotonic", lambda: 1 + sum(slept))
    return slept


def refused():
    raise ConnectionError("refused")


def test_pauses_double_up_to_the_longest_and_end_with_the_patience(pauses):
    with pytest.raises(ConnectionError, match="refused"):
        retry(refused, OSError, 3, longest_pause=1, on_first=(told := []).append)
    assert pauses == pytest.approx([0.1, 0.2, 0.4, 0.8, 1, 0.5])
    assert [*map(str, told)] == ["refused"]


def test_a_request_that_fails_after_a_long_time_still_has_all_the_patience(pauses):
    def upload():
        if not pauses:
            time.sleep(1000)
        return "stored" if sum(pauses) > 1002 else refused()

    assert retry(upload, OSError, 3) == "stored"


def test_another_error_and_a_cancelled_request_are_not_repeated(pauses):
    with pytest.raises(ConnectionError):
        retry(refused, ValueError, 3)
    with pytest.raises(ConnectionError):
        retry(refused, OSError, 3, is_cancelled=lambda: True)
    assert pauses == []


def test_a_poll_returns_its_last_result(pauses):
    assert poll(iter([None, 0, "found"]).__next__) == "found"
    assert poll(list, 0) == []
    assert pauses == pytest.approx([0.1, 0.2])
    with pytest.raises(ConnectionError):
        poll(refused)


@pytest.mark.parametrize("gives_lines", [True, False])
def test_a_log_is_given_up_only_if_it_breaks_without_new_lines(
    pauses, monkeypatch, capsys, gives_lines
):
    pod = {"metadata": {"uid": "a"}, "status": {"phase": "Running"}}

    def look(_):
        is_over = sum(pauses) > 3000
        return (Status("Succeeded", exit_code=0), []) if is_over else (Status("Running"), [pod])

    def log(*_, **__):
        if gives_lines:
            time.sleep(1000)
            yield f"{sum(pauses):09.1f}", "line\n"
        raise TransientError("broken\nRun again.")

    monkeypatch.setattr(watch.Logs, "_look", look)
    monkeypatch.setattr(watch, "_log", log)
    logs = watch.Logs(SimpleNamespace(cluster=None), "job", 0)
    if gives_lines:
        assert logs.follow().exit_code == 0
        assert capsys.readouterr() == ("line\n" * 3, "")
    else:
        with pytest.raises(TransientError):
            logs.follow()
        assert (sum(pauses), capsys.readouterr().err) == (pytest.approx(300), "Warning: broken\n")
