"""A run goes on from its last committed checkpoint, and says so when it cannot."""

import errno
import fcntl
import json
import shutil
import signal
from contextlib import nullcontext

import pytest

from MaxText.checkpoint.find import starting_point
from MaxText.cli import launch
from MaxText.config.load import flatten, load_config
from MaxText.config.schema import Config
from MaxText.training import loop
from tests.commands import (
    RUN,
    Process,
    command,
    entries,
    metric,
    run_arguments,
    train,
)

STEPS = 6
# The same four rows, over a vocabulary with other padding, in layers that are not stacked.
OTHER_LAYOUT = {
    "topology": "2x2",
    "ici_tensor_parallelism": 2,
    "dcn_fsdp_parallelism": 2,
    "per_device_batch_size": 1,
    "scan_layers": False,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, steps=STEPS, checkpoint_period=2)
    assert entries(folder) == ["2", "4", "5"]
    return folder


@pytest.fixture
def stopped(whole, tmp_path):
    """That run, as if it had died after its last step, with only step 2 committed."""
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    for step in ("4", "5"):
        shutil.rmtree(tmp_path / "run/checkpoints" / step)
    return tmp_path


def checksums(folder, step):
    record = folder / f"run/checkpoints/{step}/about/record.json"
    return json.loads(record.read_text())["checksums"]


def test_resuming_is_exact_and_keeps_only_the_newest(whole, stopped):
    keys = {"checkpoint_period": 2, "max_num_checkpoints_to_keep": 2, "async_checkpointing": False}
    out = train(stopped, steps=STEPS, profiler="xplane", profiler_steps=1, **keys).out
    assert "resuming at step 3" in out and "Traced steps 4 to 4" in out
    assert metric(stopped) == metric(whole)
    assert checksums(stopped, 5) == checksums(whole, 5)
    assert entries(stopped) == ["4", "5"]


def test_weights_that_run_as_two_halves_are_saved_whole_and_resume_exactly(tmp_path):
    once, twice = tmp_path / "once", tmp_path / "twice"
    train(once, steps=4, dtype="bfloat16")
    train(twice, steps=3, dtype="bfloat16", checkpoint_period=1)
    train(twice, steps=4, dtype="bfloat16")
    assert metric(twice) == metric(once)
    assert checksums(twice, 3) == checksums(once, 3)
    # Equal norms in float32 need the low halves too.
    keys = {"load_parameters_path": once / "run", "learning_rate": 0, "steps": 1}
    train(tmp_path, enable_checkpointing=False, **keys)
    norms = metric(tmp_path, "learning/param_norm")[0], metric(once, "learning/param_norm")[3]
    assert norms[0] == pytest.approx(norms[1], rel=3e-7)


def test_resuming_in_another_layout_and_back(whole, stopped):
    out = train(stopped, steps=4, **OTHER_LAYOUT).out
    assert "microbatch" in out and " was " not in out
    train(stopped, steps=STEPS)
    assert metric(stopped) == pytest.approx(metric(whole), rel=1e-5)


def test_resuming_in_a_pipeline_with_split_rows_that_evaluates(whole, stopped):
    keys = {"topology": "2x2", "dcn_pipeline_parallelism": 2, "ici_context_parallelism": 2}
    keys |= {"per_device_batch_size": 1, "eval_interval": 2, "eval_steps": 1}
    out = train(stopped, steps=STEPS, **keys).out
    assert "pipeline: 2 stages" in out and "context:  ulysses" in out and " was " not in out
    assert metric(stopped) == pytest.approx(metric(whole), rel=1e-5)
    assert metric(stopped, "eval/avg_loss")[3] == pytest.approx(metric(whole)[4], rel=1e-5)


def test_the_whole_state_of_another_run_brings_its_model(whole, tmp_path):
    base = {key: value for key, value in RUN.items() if not key.startswith("base_")}
    train(tmp_path, base=base, steps=STEPS, load_full_state_path=whole / "run/checkpoints/2/items")
    assert metric(tmp_path) == {step: metric(whole)[step] for step in (3, 4, 5)}


def test_a_finished_run_compiles_nothing_and_names_what_changed(stopped):
    keys = {"data_shuffle_seed": 7, "learning_rate": 0.5, "load_parameters_path": "/since/deleted"}
    out = train(stopped, steps=3, **keys).out
    assert "All of steps=3 have been taken" in out and "Compiling" not in out
    assert "where it stopped: data_shuffle_seed was 0 and is 7.\n" in out
    assert "saved with: learning_rate was 0.01 and is 0.5.\n" in out


def test_a_change_is_named_in_a_run_that_goes_on_without_saving(whole, tmp_path):
    keys = {"load_full_state_path": whole / "run", "enable_checkpointing": False, "adam_b1": 0}
    assert "adam_b1 was 0.9 and is 0.0" in train(tmp_path, steps=1, **keys).out


def test_changed_files_are_named_moved_ones_are_not_and_no_secret_is_saved(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        (data / f"{name}.txt").write_text(name * 99)
    keys = {"dataset_type": "files", "steps": 1, "hf_access_token": "hf_not_to_be_saved"}
    train(tmp_path, train_files=data / "*", **keys)
    record = (tmp_path / "run/checkpoints/0/about/record.json").read_text()
    assert json.loads(record)["config"].keys() == flatten(Config()).keys()
    assert keys["hf_access_token"] not in record

    data = data.rename(tmp_path / "moved")
    assert " was " not in train(tmp_path, train_files=data / "*", **keys).out
    for name in "bc":
        (data / f"{name}.txt").write_text(name * 98)
    out = train(tmp_path, train_files=data / "*", **keys).out
    assert "b.txt was changed; c.txt was added" in out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_mlp_dim": 64}, "base_mlp_dim=64 (command line), and"),
        ({"rope_max_timescale": 5}, "rope_max_timescale=5.0 (command line), and"),
        ({"weight_dtype": "bfloat16"}, "weight_dtype is bfloat16, and"),
    ],
)
def test_a_mismatch_is_named_before_the_compile(stopped, keys, message):
    result = train(stopped, steps=STEPS, status=2, **keys)
    assert message in result.err and "Compiling" not in result.out
    assert entries(stopped) == ["2"]


def data_files(checkpoint):
    return sorted(checkpoint.glob("items/ocdbt.*/d/*"), key=lambda file: file.stat().st_size)


def flip_a_bit(checkpoint):
    content = bytearray((file := data_files(checkpoint)[-1]).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def change_record(checkpoint, change):
    record = json.loads((file := checkpoint / "about/record.json").read_text())
    change(record)
    file.write_text(json.dumps(record))


def as_format_1(checkpoint, change):
    change_record(checkpoint, lambda r: (r.update(format=1), r.pop("checksum"), change(r)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "is damaged"),
        (lambda c: data_files(c)[-1].write_bytes(b""), "cannot be read"),
        (lambda c: (c / "items/manifest.ocdbt").unlink(), "is damaged"),
        (lambda c: shutil.rmtree(c / "items"), "_METADATA cannot be read"),
        (lambda c: (c / "about/record.json").write_text("{"), "record.json cannot be read"),
        (lambda c: change_record(c, lambda r: r.update(format=99)), "has format 99"),
        (lambda c: change_record(c, lambda r: r.update(step=4)), "record.json was changed"),
        (lambda c: change_record(c, lambda r: r.pop("checksum")), "record.json was changed"),
        (lambda c: as_format_1(c, lambda r: r.update(step=4)), "says that it is step 4"),
        (
            lambda c: as_format_1(c, lambda r: r["checksums"]["adam_nu"].update(norm=1)),
            "the values of adam_nu.norm are not",
        ),
    ],
)
def test_damage_is_named_and_left_in_place(stopped, damage, message):
    damage(checkpoint := stopped / "run/checkpoints/2")
    error = train(stopped, steps=STEPS, status=2).err
    assert message in error and str(checkpoint) in error
    assert entries(stopped) == ["2"]


def test_a_kill_during_a_save_loses_no_committed_step(whole, stopped):
    def saving():
        return any("tmp" in entry for entry in entries(stopped))

    with Process(stopped, steps=STEPS, checkpoint_period=2) as run:
        run.until(saving)
    assert run.returncode == -signal.SIGKILL and saving()
    assert "an earlier run did not finish" in train(stopped, steps=STEPS, checkpoint_period=2).out
    assert entries(stopped) == ["2", "4", "5"]
    assert checksums(stopped, 5) == checksums(whole, 5)


def at_step(monkeypatch, wanted, action):
    usual = loop.learning_rate

    def rate(config, step, steps):
        return (step == wanted and action()) or usual(config, step, steps)

    monkeypatch.setattr(loop, "learning_rate", rate)


def test_sigterm_saves_and_exits(stopped, monkeypatch):
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGTERM))
    assert "Stopped by SIGTERM after step 3" in train(stopped, steps=STEPS, status=143).out
    assert entries(stopped) == ["2", "3"]


def test_a_resumed_job_counts_its_steps_towards_a_stop_from_zero(stopped, monkeypatch):
    """After a SIGTERM during start-up, JAX has all processes stop at exactly 1."""
    monkeypatch.setattr(launch, "termination_notice", lambda: nullcontext(lambda n: n == 1))
    assert "Stopped by SIGTERM after step 4" in train(stopped, steps=STEPS, status=143).out


def test_a_second_job_leaves_a_save_in_progress_alone(stopped):
    (stopped / "run/checkpoints/4.orbax-checkpoint-tmp").mkdir()
    with (stopped / "run/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another job is training" in train(stopped, steps=STEPS, status=2).err
    assert entries(stopped) == ["2", "4.orbax-checkpoint-tmp"]


def test_a_command_that_does_not_resume_spares_the_runs_metrics(stopped):
    before = metric(stopped)
    assert "would overwrite" in train(stopped, enable_checkpointing=False, status=2).err
    assert metric(stopped) == before


def test_another_run_keeps_a_copy_of_the_metrics_that_it_replaces(stopped):
    before = (stopped / "metrics.jsonl").read_bytes()
    assert "is kept in" in train(stopped, run_name="other", steps=1).out
    assert list(metric(stopped)) == [0] and (stopped / "metrics.jsonl.1").read_bytes() == before


def test_a_state_that_is_not_finite_stops_the_run_and_names_the_last_good_one(stopped, monkeypatch):
    at_step(monkeypatch, 3, lambda: float("nan"))
    error = train(stopped, steps=STEPS, checkpoint_period=1, status=1).err
    assert "nan at step 3" in error and f"checkpoint is {stopped}/run/checkpoints/2" in error
    assert entries(stopped) == ["2"]


def test_a_full_disk_costs_no_committed_step(whole, stopped, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr("orbax.checkpoint.PyTreeCheckpointHandler.finalize", full)
        disk.setattr("tensorboardX.event_file_writer.EventsWriter.flush", full)
        keys = {"checkpoint_period": 4, "max_num_checkpoints_to_keep": 1, "log_period": 1}
        result = train(stopped, steps=STEPS, status=1, **keys)
    assert "gets no more metrics" in result.out
    assert "step 4 could not be written: [Errno 28]" in result.err
    assert f"The last checkpoint is {stopped}/run/checkpoints/2" in result.err
    train(stopped, steps=STEPS)
    assert metric(stopped) == metric(whole)


def test_an_output_folder_that_cannot_be_written_fails_before_the_compile(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").write_text("a file is in the way")
    result = train(tmp_path, status=2)
    assert "cannot be written" in result.err and "Compiling" not in result.out


def test_a_run_without_a_name_says_how_to_resume_it(whole, tmp_path):
    out = train(tmp_path, run_name="", steps=1, load_full_state_path=whole / "run").out
    [folder] = tmp_path.glob("default_*")
    assert f"repeat the command with run_name={folder.name}" in out


def test_a_capture_and_a_rehearsal_leave_the_run_alone(stopped):
    before = metric(stopped)
    out = command("capture", *run_arguments(stopped, RUN, {"checkpoint_period": 1})).out
    assert "completed step: 0" in out
    assert entries(stopped) == ["2"] and metric(stopped) == before
    rehearsal = run_arguments(stopped, RUN, {"rehearse": True, "topology": "1x8"})
    assert starting_point(load_config(rehearsal, {}).config) is None


def test_evaluation_gives_the_next_steps_loss_and_is_charged_to_no_step(
    whole, tmp_path, monkeypatch
):
    clock, evaluate, delay = loop.time.perf_counter, loop.Evaluator.evaluate, []
    monkeypatch.setattr(loop.time, "perf_counter", lambda: clock() + sum(delay))
    monkeypatch.setattr(loop.Evaluator, "evaluate", lambda *a: delay.append(1000) or evaluate(*a))
    keys = OTHER_LAYOUT | {"eval_interval": 2, "eval_steps": 2, "enable_checkpointing": False}
    assert "eval metrics after step: 1, loss=" in train(tmp_path, steps=5, **keys).out
    # Synthetic data is one batch, for evaluation too.
    expected = {step: metric(whole)[step + 1] for step in (1, 3, 4)}
    assert metric(tmp_path, "eval/avg_loss") == pytest.approx(expected, rel=1e-5)
    assert max(metric(tmp_path, "perf/step_time_seconds").values()) < 1000
    assert not (tmp_path / "run/checkpoints").exists()
