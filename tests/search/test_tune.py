"""The `tune` command, and `train` with its folder."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest

from MaxText.search.candidate import Predicted
from MaxText.search.engine import Failed
from MaxText.search.request import read_request
from MaxText.search.tune import predictor
from MaxText.toolkit import Profile, resolve_flags
from MaxText.training.step import lower_step
from MaxText.tuning.compiler import StepCompiler
from MaxText.tuning.folder import read_tuning
from MaxText.tuning.overrides import Overrides, overridden_job
from tests.commands import ROOT, RUN, command, train
from tests.support import TINY, arguments, h100_job, needs_gpu_compiler, tiny_job

pytestmark = needs_gpu_compiler

SMALL = {"base_num_decoder_layers": 1, "scan_layers": False, "max_segments_per_seq": 1}
JOB = RUN | SMALL | {"topology": "1x2", "ici_tensor_parallelism": 2, "per_device_batch_size": 1}
JOB["compile_xla_flags"] = "--xla_backend_optimization_level=0"  # compiles in half the time
SHORT = {"base": JOB, "steps": 2, "enable_checkpointing": False}
KINDS = "all_gather", "all_reduce", "reduce_scatter"
THRESHOLDS = " ".join(f"--xla_gpu_{kind}_combine_threshold_bytes=64" for kind in KINDS)


@pytest.fixture(autouse=True)
def on_the_tests_devices():
    jax.devices()  # or the command would start JAX in its own way


def tune_arguments(folder, *options, **keys):
    return ["tune", *arguments(**JOB | keys, base_output_directory=folder), *map(str, options)]


def tune_with_model(folder, outcomes, *options, status=0, **keys):
    """`outcomes` stands for the compiler: what each change adds to 100 ms, or an exception."""
    asked = []

    def predict(baseline, candidate, seconds):
        asked.append(candidate.name)
        effects = {c.label: outcomes.get(c.label) for c in candidate.changes}
        effects = {label: effect for label, effect in effects.items() if effect is not None}
        if errors := [each for each in effects.values() if isinstance(each, BaseException)]:
            raise errors[0]
        return Predicted(
            step_ms=100 + sum(effects.values()),
            comm_ms=20,
            exposed_ms=10,
            needed_bytes=2**40 if candidate.name in outcomes.get("too large", ()) else 1,
            program=str(sorted(effects)),
            sizes={"all-gather": [64, 1024]},
            in_loops=[],
        )

    with mock.patch.object(predictor, "predict_apart", predict):
        result = command(*tune_arguments(folder, "--jobs", 1, *options, **keys), status=status)
    return result, asked


def fates(folder):
    rows = (folder / "run/tuned/candidates.txt").read_text().splitlines()[1:]
    return {row.split("  ")[1]: row.split("  ")[-1].strip() for row in rows}


def journal(folder):
    return json.loads((folder / "run/tuned/journal.json").read_text())


def test_with_no_gpu_it_tunes_on_predictions_and_says_so(tmp_path):
    keys = {"overlap": "none", "compile_xla_flags": THRESHOLDS}
    out = command(*tune_arguments(tmp_path, **keys)).out
    untuned, xla = (each["predicted"] for each in journal(tmp_path)["candidates"])
    assert fates(tmp_path).keys() == {"untuned", "scheduler=xla"}
    assert 16 * 2 * 32 * 4 in untuned["sizes"]["all-gather"]  # two rows of the residual stream
    assert untuned["program"] != xla["program"]
    assert "no GPU" in out and read_tuning(str(tmp_path / "run")).source == "predicted"
    for name in "report.txt", "report.html":
        assert "tuned on predictions" in (tmp_path / "run/tuned" / name).read_text()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'F0101 00:00 1 a.cc:9] Check failed: x' >&2; kill -ABRT $$", "^Check failed: x$"),
        ("kill -KILL $$", "SIGKILL.*out of memory"),
    ],
)
def test_a_compile_that_dies_says_why(monkeypatch, script, reason):
    monkeypatch.setattr(predictor, "child_command", lambda *_: {"args": ["sh", "-c", script]})
    with pytest.raises(Failed, match=reason):
        predictor.predict_apart(mock.Mock(arguments=(), environ={}), mock.MagicMock(), None)


def test_gains_are_combined_and_train_follows_the_folder(tmp_path):
    outcomes = {
        "overlap=ring": -10,
        "overlap=none": -20,
        "too large": ["overlap=none"],
        "scheduler=xla": Failed("Check failed"),
        "all-gather threshold 2 KiB": -5,
        "all-gather threshold 64 B": -1,
    }
    result, _ = tune_with_model(tmp_path, outcomes)
    assert "85.0 ms against 100.0 untuned, 15.0% shorter (predicted)" in result.out
    assert fates(tmp_path).items() >= {
        ("overlap=ring, all-gather threshold 2 KiB", "winner"),
        ("scheduler=xla", "failed to compile: Check failed"),
        ("all-gather threshold 128 B", "the same program as untuned"),
    }
    assert fates(tmp_path)["overlap=none"].startswith("over the budget")

    folder = tmp_path / "run/tuned"
    assert "--xla_gpu_all_gather_combine_threshold_bytes=2048" in read_tuning(str(folder)).xla_flags
    out = train(tmp_path, **SHORT, tuning=folder).out
    assert "overlap:  ring" in out and "chosen on predicted times" in out
    assert read_request(arguments(**JOB, tuning=folder)).job.overlap.mode == "ring"


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"overlap": "none"}, "overlap=none (command line) overrides ring (tuning)"),
        ({"ici_tensor_parallelism": 1}, "Dropped overlap=ring (tuning). overlap=ring needs"),
    ],
)
def test_a_key_of_the_folder_gives_way_and_is_named(keys, note):
    own, words = tiny_job(**JOB | keys), arguments(**JOB | keys)
    overrides = Overrides(overlap="ring", overlap_slices=-1, scan_unroll=1, scheduler="xla")
    job, notes = overridden_job(own.config, overrides, words, jax.devices()[:2], own.topology)
    assert (job.overlap.mode, job.config.compiler.scheduler) == ("none", "xla")
    assert notes[0].startswith(note)


def test_a_folders_scan_unroll_that_does_not_fit_takes_no_other_key_with_it():
    own = tiny_job(**JOB)
    overrides = Overrides(overlap="ring", overlap_slices=-1, scan_unroll=3, scheduler="auto")
    devices, words = jax.devices()[:2], arguments(**JOB)
    job, notes = overridden_job(own.config, overrides, words, devices, own.topology)
    assert (job.overlap.mode, job.scan_unroll) == ("ring", 1)
    assert notes[0].startswith("Dropped scan_unroll=3 (tuning).")


def test_an_interrupted_search_resumes(tmp_path):
    _, before = tune_with_model(tmp_path, {"scheduler=xla": KeyboardInterrupt()}, status=130)
    result, after = tune_with_model(tmp_path, {})
    assert "overlap=ring" in before and "overlap=ring" not in after
    assert after[0] == "scheduler=xla" and "untuned program stays" in result.out


def test_the_time_limit_leaves_the_untuned_program(tmp_path):
    _, asked = tune_with_model(tmp_path, {"overlap=ring": -10}, "--time-limit", 1e-6)
    assert asked == ["untuned"] and fates(tmp_path)["untuned"] == "winner"
    assert fates(tmp_path)["overlap=ring"] == "not reached within the time limit"


def test_no_folder_is_offered_when_nothing_fits(tmp_path):
    result, _ = tune_with_model(tmp_path, {"too large": ["untuned"]}, status=2)
    assert "No candidate fits" in result.err and not (tmp_path / "run/tuned/tuning.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "such as topology=32x8"),
        ("topology=1x2 tuning=old", "Remove tuning=old"),
        ("topology=1x2 --time-limit nan", "--time-limit must be"),
        ("topology=1x2 --jobs 0", "--jobs must be"),
        ("topology=1x2 base_output_directory=/dev/null/x", "cannot be used"),
    ],
)
def test_mistakes_are_named(words, message):
    assert message in command("tune", *arguments(**TINY), *words.split(), status=2).err


_ABORTING = """
import os, sys
if "MaxText.cli.tune_on_devices" in sys.orig_argv:
    from MaxText.search.tune.measuring import Measuring
    time = Measuring._time

    def aborting(self, entrant, steps):
        if entrant.name == "overlap=ring":
            with self._running(entrant.candidate, ""):
                os.abort()
        return time(self, entrant, steps) / (100 if entrant.name == WINNER else 1)

    Measuring._time = aborting
"""


def with_faults(folder, winner):
    """In the measuring process `overlap=ring` aborts, and the winner's clock runs slow."""
    (folder / "sitecustomize.py").write_text(f"WINNER = {winner!r}\n{_ABORTING}")
    return mock.patch.dict(os.environ, PYTHONPATH=str(folder))


def test_a_race_outlives_an_abort_and_train_reproduces_its_winner(tmp_path):
    tune_with_model(tmp_path, {"overlap=ring": -2, "overlap=none": -1})
    with with_faults(tmp_path, "overlap=none, with its profile"):
        command(*tune_arguments(tmp_path, "--jobs", 2, hardware="cpu"))
    folder = tmp_path / "run/tuned"
    assert fates(tmp_path)["overlap=ring"] == "failed while running: ended by SIGABRT"
    assert fates(tmp_path)["overlap=none, with its profile"] == "winner"
    assert "Exposed communication goes from" in (folder / "report.txt").read_text()
    assert "measured on CPUs" in (folder / "report.txt").read_text()
    assert [entry.name for entry in (tmp_path / "run").iterdir()] == ["tuned"]

    manifest = json.loads((folder / "tuning.json").read_text()) | {"source": "rehearsed"}
    (folder / "tuning.json").write_text(json.dumps(manifest))
    out = train(tmp_path, **SHORT, tuning=folder, pgle=True).out
    assert "overlap:  none" in out and "using the rehearsed profile" in out
    assert "costs were rehearsed" in out and "PGLE: off" not in out

    manifest["made_for"]["jax"], manifest["xla_flags"] = "0.9.0", "--xla_gpu_long_gone=1"
    (folder / "tuning.json").write_text(json.dumps(manifest))
    out = train(tmp_path, **SHORT | {"steps": 5}, tuning=folder, pgle=True).out
    assert "stale" in out and "jax was 0.9.0" in out and "PGLE: wrote the trace" in out


def test_two_processes_agree_on_the_winner(tmp_path):
    """Only the peer's clock favours it, so they agree only if they pool their times."""
    tune_with_model(tmp_path, {"overlap=none": -1}, pgle=False)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    job = {"JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": port, "NNODES": "2"}
    job["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
    _, *argv = tune_arguments(tmp_path, hardware="cpu", pgle=False)
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer/sitecustomize.py").write_text(_SLOW_UNTUNED)
    peers = os.environ | job | {"NODE_RANK": "1", "PYTHONPATH": str(tmp_path / "peer")}
    with subprocess.Popen([sys.executable, ROOT / "tools/tune.py", *argv], env=peers) as peer:
        try:
            with mock.patch.dict(os.environ, job, NODE_RANK="0"):
                command("tune", *argv)
            assert peer.wait(60) == 0
        finally:
            peer.kill()
    tuning = read_tuning(str(tmp_path / "run"))
    assert (tuning.overrides.overlap, tuning.use_profile) == ("none", False)


_SLOW_UNTUNED = """
import dataclasses, sys
if "MaxText.cli.tune_on_devices" in sys.orig_argv:
    from MaxText.training.loop import Trainer
    run, programs_seen = Trainer.run, []

    def slower(self, programs):
        programs_seen.append(programs[0])
        extra = 10 * (programs[0] is programs_seen[0])
        return [dataclasses.replace(r, seconds=r.seconds + extra) for r in run(self, programs)]

    Trainer.run = slower
"""


def test_a_warm_cache_never_gives_one_mode_the_program_of_another():
    flags, hits = resolve_flags("default", environ={}), []

    def compiled(mode):
        job = tiny_job(**JOB, overlap=mode)
        return StepCompiler(job, 1, flags).compile()

    def count(event, **_):
        hits.extend([event] * event.endswith("/cache_hits"))

    cold = {mode: compiled(mode).fingerprint for mode in ("none", "auto")}
    jax.monitoring.register_event_listener(count)
    try:
        warm = {mode: compiled(mode).fingerprint for mode in reversed(cold)}
    finally:
        jax.monitoring.unregister_event_listener(count)
    assert warm == cold and len(set(cold.values())) == len(hits) == 2


def test_the_schedule_pass_and_the_profile_are_in_the_cache_key(monkeypatch):
    """JAX's key covers the compile options, and knows nothing else of either."""

    def note(lowered, options):
        seen.add(repr(options))
        raise InterruptedError

    flags, seen = resolve_flags("default", environ={}), set()
    monkeypatch.setattr(jax.stages.Lowered, "compile", note)
    profiles = None, *(Profile("f", {"op": cost}) for cost in (1, 2))
    variants = {}, {"scheduler": "xla"}, {"scheduler_max_moves": 1}, {"memory_budget_gib": 1}
    lowered = lower_step(h100_job(**JOB), 1)
    monkeypatch.setattr("MaxText.tuning.compiler.lower_step", lambda *_: lowered)
    for keys in variants:
        compiler = StepCompiler(h100_job(**JOB | keys), 1, flags)
        for profile in profiles:
            with pytest.raises(InterruptedError):
                compiler.compile(profile)
    assert len(seen) == len(variants) * len(profiles)
