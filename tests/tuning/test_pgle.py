"""Profiling and recompiling, on virtual CPUs."""

import re
import shutil
from dataclasses import replace

import jax
import pytest

from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.profile import costed_ops
from MaxText.toolkit.trace.files import find_capture
from MaxText.training import loop
from MaxText.tuning import pgle
from MaxText.tuning.compiler import StepCompiler
from MaxText.tuning.folder import read_tuning
from tests.commands import (
    RUN,
    command,
    metric,
    run_arguments,
    train,
)

BASE = RUN | {"topology": "1x2", "ici_tensor_parallelism": 2, "enable_checkpointing": False}
BASE |= {"steps": 16}
FULL_COVERAGE = r"for ([1-9]\d*) of \1 collectives and ([1-9]\d*) of \2 other ops\."


@pytest.fixture(scope="module")
def plain_losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert "PGLE" not in train(folder, base=BASE).out  # `auto` is for GPUs
    return metric(folder)


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    out = command("capture", *run_arguments(folder, BASE, {})).out
    return folder / "run/tuning", out


@pytest.fixture
def compiled(monkeypatch):
    """Each program that is compiled, with the profile that went into it."""
    programs, usual = {}, StepCompiler.compile

    def compile_and_note(compiler, profile=None, **options):
        programs[program := usual(compiler, profile, **options)] = profile
        return program

    monkeypatch.setattr(StepCompiler, "compile", compile_and_note)
    return programs


def test_capture_writes_the_trace_the_program_and_a_cost_for_every_op(captured):
    folder, out = captured
    assert re.findall(r"completed step: (\d+)", out) == ["0", "1", "2"]
    assert re.search(FULL_COVERAGE, out)
    tuning = read_tuning(str(folder))
    module, costs = Module.parse((folder / "step.hlo.pb").read_bytes()), tuning.profile.costs
    assert costs.keys() >= set(costed_ops(module))
    assert all(costs[each.start.scheduling_name] > 0 for each in module.collectives())
    assert "is_scheduled=true" in (folder / "step.hlo.txt").read_text()
    assert "2 steps on 2 CPU devices" in command("report", folder).out


@pytest.mark.parametrize(
    ("milliseconds", "winner", "first"),
    [(90, "recompiled", 0), (110, "first", 2), (110, "first", 3)],
)
def test_in_place_it_keeps_the_faster_program_and_never_meets_the_users_trace(
    tmp_path, monkeypatch, plain_losses, compiled, milliseconds, winner, first
):
    profiled, dispatch, record = [], loop.Trainer._dispatch, loop.StepRecord

    def noted(trainer, program):
        profiled.append(bool(compiled[program]))
        return dispatch(trainer, program)

    def timed(step, **fields):
        seconds = milliseconds / 1000 if profiled[step] else 0.1
        return replace(record(step, **fields), seconds=seconds)

    monkeypatch.setattr(loop.Trainer, "_dispatch", noted)
    monkeypatch.setattr(loop, "StepRecord", timed)
    keys = {"profiler": "xplane", "skip_first_n_steps_for_profiler": first, "profiler_steps": 2}
    out = train(tmp_path, base=BASE, pgle=True, **keys).out
    assert re.search(FULL_COVERAGE, out)
    assert f"100.0 ms a step without the profile and {milliseconds}.0 ms with it" in out
    assert f"Keeping the {winner} program" in out
    assert profiled[-3:] == [winner == "recompiled"] * 3
    assert metric(tmp_path) == plain_losses

    assert f"Traced steps {first} to {first + 1}" in out
    for under in ("tensorboard", "tuning"):  # the first is where upstream puts it
        [file] = (tmp_path / "run" / under).glob("plugins/profile/*/*.xplane.pb")
        assert "2 steps on 2 CPU devices" in command("report", file).out
    assert "tensorboard" in find_capture(tmp_path / "run")[0].parts


def test_a_stored_profile_is_reused_with_no_new_trace(tmp_path, captured, plain_losses, compiled):
    folder, _ = captured
    out = train(tmp_path, base=BASE, pgle=True, tuning=folder.parent).out
    assert f"using the measured profile in {folder}" in out and re.search(FULL_COVERAGE, out)
    assert list(compiled.values()) == [read_tuning(str(folder)).profile]
    assert not (tmp_path / "run/tuning").exists()
    assert metric(tmp_path) == plain_losses


def test_a_stale_profile_is_named_and_takes_no_step(tmp_path, monkeypatch, captured, compiled):
    takers, dispatch = [], loop.Trainer._dispatch
    monkeypatch.setattr(loop.Trainer, "_dispatch", lambda *a: takers.append(a[1]) or dispatch(*a))
    out = train(tmp_path, base=BASE, tuning=captured[0], steps=2, overlap="none").out
    assert re.search("is stale, and is not used: overlap was microbatch and is none", out)
    assert [compiled[program] for program in takers] == [None, None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tuning.json", None, "is not a tuning folder"),
        ("tuning.json", '{"format": 99}', "has format 99"),
        ("profile.pbtxt", "", "profile.pbtxt is damaged: line 1"),
        ("profile.pbtxt", '# fingerprint: a\ncosts { name: "x', "line 2 is not a cost"),
    ],
)
def test_a_damaged_folder_is_refused_before_the_compile(tmp_path, captured, name, content, message):
    file = shutil.copytree(captured[0], tmp_path / "copy") / name
    file.unlink() if content is None else file.write_text(content)
    result = train(tmp_path, base=BASE, tuning=file.parent, status=2)
    assert message in result.err and "Compiling" not in result.out


def test_an_empty_trace_is_reported_and_training_goes_on(tmp_path, monkeypatch, plain_losses):
    class Blind(pgle.Recording):
        def __enter__(self):
            super().__enter__()
            super().__exit__()
            return self

        def __exit__(self, *exception):
            pass

    monkeypatch.setattr(pgle, "Recording", Blind)
    out = train(tmp_path, base=BASE, pgle=True).out
    assert "the trace is of no use" in out and "Training goes on without a profile" in out
    assert metric(tmp_path) == plain_losses and not (tmp_path / "run/tuning").exists()
    assert "no use" in command("capture", *run_arguments(tmp_path, BASE, {}), status=1).err


def test_a_recompile_that_fails_does_not_end_the_run(tmp_path, monkeypatch, plain_losses):
    usual = StepCompiler.compile

    def fail_with_a_profile(compiler, profile=None, **options):
        if profile:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room to autotune\nand more")
        return usual(compiler, **options)

    monkeypatch.setattr(StepCompiler, "compile", fail_with_a_profile)
    out = train(tmp_path, base=BASE, pgle=True).out
    assert "does not compile with it: RESOURCE_EXHAUSTED: no room to autotune\n" in out
    assert metric(tmp_path) == plain_losses


def test_traces_that_cannot_be_written_stop_a_capture_and_not_a_run(tmp_path, plain_losses):
    (tmp_path / "run/tensorboard").mkdir(parents=True)
    for in_the_way in "tuning", "tensorboard/plugins":
        (tmp_path / "run" / in_the_way).touch()
    out = train(tmp_path, base=BASE, pgle=True, profiler="xplane", profiler_steps=1).out
    assert out.count("training goes on without it") == 3 and "Keeping the" in out
    assert metric(tmp_path) == plain_losses
    capture = command("capture", *run_arguments(tmp_path, BASE, {}), status=1)
    assert "cannot be written" in capture.err


def test_a_run_too_short_to_profile_says_so_and_jaxs_own_pgle_is_turned_off(tmp_path):
    jax.config.update("jax_enable_pgle", True)
    out = train(tmp_path, base=BASE, pgle=True, steps=3).out
    assert "PGLE: off, as it needs more than 3" in out and not jax.config.jax_enable_pgle
