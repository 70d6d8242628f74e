"""A step that hangs ends the job, and a job that is only slow goes on."""

import gc
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from MaxText.runtime import watchdog
from tests.commands import ROOT, two_processes

TICK = 2.0

# The peer is slow to read one batch. Later its devices never finish a step, and so nor do any.
SLOW_THEN_STUCK = """
import os, sys, time
from MaxText.cli.main import run_and_exit
from MaxText.data.synthetic import SyntheticSource
from MaxText.toolkit import Program

def delayed(function, delays):
    calls = iter(range(10**9))
    def call(*arguments):
        time.sleep(delays.get(next(calls), 0))
        return function(*arguments)
    return call

if os.environ["NODE_RANK"] == "1":
    SyntheticSource.rows = delayed(SyntheticSource.rows, {10: 4})
    Program.__call__ = delayed(Program.__call__, {25: 1000})
run_and_exit(["train", *sys.argv[1:]])
"""


def test_a_peers_slow_data_is_waited_for_and_its_hung_step_ends_the_job(tmp_path, monkeypatch):
    (script := tmp_path / "stuck.py").write_text(SLOW_THEN_STUCK)
    job = {"topology": "2x1", "dcn_fsdp_parallelism": 2, "per_device_batch_size": 2}
    job |= {"hang_timeout_seconds": 2, "checkpoint_period": 15, "async_checkpointing": False}
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with two_processes(tmp_path, script=script, **job) as (leader, peer):
        assert (leader.wait(120), peer.wait(10)) == (1, 1), leader.said
    assert "error: Step 25 has not ended in" in leader.said, leader.said
    assert f"The last checkpoint is {tmp_path}/run/checkpoints/15." in leader.said
    assert "The stacks of process 1" in peer.said and "in _dispatch" in peer.said


class Rang(Exception):
    pass


@pytest.fixture
def dog(monkeypatch):
    """With a clock that the test moves."""
    clock = SimpleNamespace(now=0.0)

    def ring(message, **_):
        raise Rang(message)

    monkeypatch.setattr(watchdog, "_repeat", lambda *_: None)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watchdog, "end_job", ring)
    watched = watchdog.Watchdog(300, lambda: "The last checkpoint is 7.")

    def wait(seconds):
        for _ in range(int(seconds / TICK)):
            clock.now += TICK
            watched._look()

    def step(number, seconds):
        with watched.starting(number):
            finished = watched.until(Future())
        wait(seconds)
        finished.set_result(None)

    return SimpleNamespace(watched=watched, wait=wait, step=step)


@pytest.mark.parametrize(("usual", "limit"), [(2, 300), (100, 1000)])
def test_the_limit_is_the_timeout_or_ten_usual_steps(dog, usual, limit):
    dog.step(0, 2000)  # the first
    for number in 1, 2, 3:
        dog.step(number, usual)
        dog.wait(5000)  # a compile, a write or a wait for data
    dog.step(4, limit - TICK)
    with pytest.raises(Rang, match=rf"Step 5 has not ended in {limit} s.* {usual} s.*\n.* is 7"):
        dog.step(5, limit)


def test_the_first_step_gets_a_warning_and_ten_times_as_long(dog, caplog):
    with pytest.raises(Rang, match=r"Step 0 has not ended in 3000 s. A GPU"):
        dog.step(0, 3000)
    assert caplog.messages == ["Step 0 has not ended in 300 s. The job will end at 3000 s."]


def test_so_does_other_work_on_the_devices_whose_time_is_no_steps(dog):
    dog.step(0, 2)
    for _ in range(3):
        with dog.watched.watching("A batch"):
            dog.wait(3000 - TICK)
    with pytest.raises(Rang, match="A sum has not ended in 3000 s"), dog.watched.watching("A sum"):
        dog.wait(3000)
    with pytest.raises(Rang, match="Step 1 has not ended in 300 s"):
        dog.step(1, 300)


def test_a_step_that_could_not_start_is_not_waited_for(dog):
    dog.step(0, 2)
    with pytest.raises(MemoryError), dog.watched.starting(1):
        raise MemoryError
    dog.wait(5000)
    with pytest.raises(Rang, match="Step 2 "):
        dog.step(2, 300)


def test_its_thread_ends_with_it_and_0_starts_none():
    before = set(threading.enumerate())
    watchdogs = [watchdog.Watchdog(seconds, str) for seconds in (0, 1)]
    [thread] = set(threading.enumerate()) - before
    del watchdogs
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_deadline_rings_only_for_a_block_that_outlasts_it(monkeypatch):
    rang = Future()
    monkeypatch.setattr(watchdog, "end_job", lambda message, *_, **__: rang.set_result(message))
    with watchdog.deadline(0, "never"), watchdog.deadline(0.01, "late"):
        assert rang.result(30) == "late"
