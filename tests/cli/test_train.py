"""What `train` prints and writes, and what stops it."""

import json
import math
import os
import re
import struct
import subprocess
import sys
import time

import pytest

from MaxText.text import progress
from MaxText.training import loop, metric_files
from tests.commands import ROOT, metric, train

STEPS = 12
UPSTREAM_KEYS = {
    "step",
    "run_name",
    *(f"learning/{name}" for name in ["loss", "lm_loss", "perplexity", "z_loss", "total_weights"]),
    *(f"learning/{name}" for name in ["grad_norm", "raw_grad_norm", "param_norm"]),
    "learning/current_learning_rate",
    "perf/step_time_seconds",
    *(f"perf/per_device_{unit}{per}" for unit in ["tflops", "tokens"] for per in ["", "_per_sec"]),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    keys = {"topology": "2x2", "ici_tensor_parallelism": 2, "dcn_fsdp_parallelism": 2}
    keys |= {"dataset_type": "builtin", "z_loss_multiplier": 1e-3, "warmup_steps_fraction": 0.25}
    keys |= {"learning_rate_schedule_steps": -1, "enable_checkpointing": False}
    out = train(folder, steps=STEPS, **keys).out
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return folder, out, lines


def test_the_summary_comes_first(run):
    folder, out, _ = run
    summary = dict(re.findall(r"^(\w+): +(.*)", out.partition("Compiling")[0], re.MULTILINE))
    assert summary["model"].endswith("0.04M parameters in 2 layers")
    assert summary["devices"].startswith("4 x cpu as 2x2")
    assert summary["mesh"] == "fsdp 2 (ici 1 x dcn 2), tensor 2 (ici 2 x dcn 1)"
    assert summary["overlap"] == "microbatch (auto: slices of 4 + 4 rows)"
    assert summary["batch"] == "16 rows x 16 = 256 tokens a step"
    assert "standard library" in summary["data"]
    assert summary["output"] == str(folder / "run")
    assert summary["saves"].startswith("no checkpoints")


def test_the_step_line_is_upstreams_with_mfu_and_memory(run):
    _, out, lines = run
    found = re.findall(
        r"^completed step: (\d+), seconds: [\d.]+, TFLOP/s/device: [\d.]+, Tokens/s/device: [\d.]+,"
        r" total_weights: \d+, loss: ([\d.]+), lm_loss: [\d.]+, perplexity: [\d.]+,"
        r" MFU: n/a, memory: [\d.]+ GiB$",
        out,
        re.MULTILINE,
    )
    assert found == [(str(step), f"{lines[step]['learning/loss']:.3f}") for step in range(STEPS)]


def test_the_metrics_file_has_upstreams_keys_and_they_agree(run):
    *_, lines = run
    for line in lines:
        assert line.keys() >= UPSTREAM_KEYS and line["run_name"] == "run"
        values = {key.rpartition("/")[2]: value for key, value in line.items()}
        assert values["z_loss"] > 0
        assert values["loss"] == pytest.approx(values["lm_loss"] + values["z_loss"])
        assert values["perplexity"] == pytest.approx(math.exp(values["lm_loss"]))
        assert values["grad_norm"] == pytest.approx(min(values["raw_grad_norm"], 1))
        assert values["per_device_tokens_per_sec"] * values["step_time_seconds"] == pytest.approx(
            64
        )
    rates = [line["learning/current_learning_rate"] for line in lines]
    assert (rates[0], rates[3], rates[-1]) == pytest.approx((0, 0.01, 0.001))
    assert lines[-1]["learning/loss"] < lines[0]["learning/loss"] - 1


def events(file):
    """Each record is a length, its checksum, an event, and the event's checksum."""
    data = file.read_bytes()
    while data:
        [length] = struct.unpack_from("<Q", data)
        yield metric_files.Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_tensorboard_gets_the_same_values(run):
    folder, _, lines = run
    [file] = (folder / "run/tensorboard/run").glob("events.out.tfevents.*")
    found = [
        {"step": event.step, **{value.tag: value.simple_value for value in event.summary.value}}
        for event in events(file)
        if event.HasField("summary")
    ]
    for values, line in zip(found, lines, strict=True):
        assert values == pytest.approx({key: line[key] for key in line.keys() - {"run_name"}})


def test_torch_is_not_imported_where_it_is_installed(tmp_path):
    (tmp_path / "torch.py").write_text("print('torch is being imported')\nraise SystemExit\n")
    code = "import MaxText.training.metrics; print('metrics are imported'); import torch"
    environ = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    out = subprocess.check_output([sys.executable, "-c", code], env=environ, text=True)
    assert out.splitlines() == ["metrics are imported", "torch is being imported"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_stops_the_run_unless_told_not_to(tmp_path, monkeypatch, value):
    def record(step, metrics, usual=loop.StepRecord, **rest):
        return usual(step, metrics=metrics._replace(loss=value) if step == 2 else metrics, **rest)

    monkeypatch.setattr(loop, "StepRecord", record)
    keys = {"steps": 6, "enable_checkpointing": False}
    assert f"The loss is {value} at step 2" in train(tmp_path, status=1, **keys).err
    assert list(metric(tmp_path)) == [0, 1, 2]
    train(tmp_path, **keys, **{f"abort_on_{value}_loss": False})
    assert len(metric(tmp_path)) == 6


def test_a_step_over_the_budget_is_refused_with_its_breakdown_before_any_weights(tmp_path):
    result = train(tmp_path, memory_budget_gib=1e-4, status=2)
    assert re.search(r"needs [\d.]+ GiB on each device, and the budget is 0.0001 GiB", result.err)
    for expected in ("parameters", "optimizer state", "Largest buffers", "remat_policy=full"):
        assert expected in result.err
    assert "first weights" not in result.out and "completed step" not in result.out


def test_the_devices_stay_a_step_ahead_of_what_the_host_reports(tmp_path, monkeypatch):
    order, rate, write = [], loop.learning_rate, loop.MetricsWriter.write
    monkeypatch.setattr(loop, "learning_rate", lambda *a: order.append(f"run {a[1]}") or rate(*a))
    monkeypatch.setattr(
        loop.MetricsWriter, "write", lambda *a: order.append(f"log {a[1].step}") or write(*a)
    )
    train(tmp_path, steps=3, enable_checkpointing=False)
    assert order == ["run 0", "run 1", "log 0", "run 2", "log 1", "log 2"]


def test_a_long_compile_says_that_it_is_still_running(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    deadline = time.monotonic() + 10
    with caplog.at_level("INFO", "MaxText"), progress.progress("Compiling"):
        while len(caplog.messages) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert re.search(
        r"Compiling\.{3};(Compiling: \d+ s so far;){2,}.*done in", ";".join(caplog.messages)
    )
