"""One small run on chats, and what is done with it: watching, resuming, evaluating and asking."""

import json
import math
import re
import sys

import pytest

from MaxText.cli import generate
from MaxText.data.tokenizer import load_tokenizer
from MaxText.text import progress
from tests.commands import RUN, command, metric, train
from tests.data.corpora import json_lines, write
from tests.fine_tuning.chat_cases import template_of, turns, write_tokenizer

ANSWERS = {"dogs": "the fox", "quick": "the fox", "the": "quick dogs"}
FIRST = 12


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    chats = json_lines({"messages": turns(*each)} for each in ANSWERS.items())
    files = write(folder / "chats.jsonl", chats)
    return RUN | {
        "dataset_type": "files",
        "train_files": files,
        "eval_files": files,
        "eval_interval": 100,
        "tokenizer_path": write_tokenizer(folder / "tokenizer", "gemma", template=""),
        "chat_template_path": write(folder / "gemma.jinja", template_of("gemma")),
        "vocab_size": 512,
        "max_target_length": 32,
        "steps": 24,
        "skip_step_on_spikes": True,
        "skip_step_interval": 4,
        "skip_step_scaling_factor": 0.5,
        "per_device_batch_size": 1,
        "packing": False,
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, keys):
    said = train(folder := tmp_path_factory.mktemp("run"), base=keys).out
    assert r"dogs<end_of_turn>\n<start_of_turn>model\n«the fox<end_of_turn>»\n" in said
    assert said.count("completed step: ") == 24
    return folder


def test_eval_gives_the_loss_that_the_run_gave(run, keys):
    given = f"load_parameters_path={run / 'run'}", f"eval_files={keys['eval_files']}"
    sizes = "dtype=float32", "max_target_length=32", "per_device_batch_size=1"
    found = json.loads(command("eval", *given, *sizes, "--json").out)
    assert found["loss"] == pytest.approx(metric(run, "eval/avg_loss")[23], rel=1e-4)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert found["targets"] == 3 * 3
    assert "eval_files=" in command("eval", given[0], status=2).err
    assert "load_parameters_path" in command("eval", given[1], status=2).err


def test_generate_answers_a_chat_with_the_runs_template_and_stops(run, keys, monkeypatch):
    asked, sample = [], generate.sample
    monkeypatch.setattr(generate, "sample", lambda *given: asked.append(given[2]) or sample(*given))
    settings = f"load_parameters_path={run / 'run'}", "use_chat_template=true", "max_new_tokens=8"
    answer = command("generate", *settings, "prompt=dogs", "system_prompt=", "dtype=float32").out
    text = "<bos><start_of_turn>user\ndogs<end_of_turn>\n<start_of_turn>model\n"
    assert asked == [load_tokenizer(str(keys["tokenizer_path"])).encode(text)]
    assert answer == "the fox\n"


def test_an_export_has_the_template_and_stops_at_its_marker(run, tmp_path):
    command("convert", run / "run", tmp_path / "exported")
    assert (tmp_path / "exported/chat_template.jinja").read_text() == template_of("gemma")
    stops = json.loads((tmp_path / "exported/generation_config.json").read_text())["eos_token_id"]
    assert stops == [1, 3]


def test_a_resumed_run_is_the_same_and_stays_one_run_in_wandb(run, keys, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    base = keys | {"enable_wandb": True, "wandb_project_name": "a-project"}
    try:
        train(tmp_path, base=base, steps=FIRST)
        said = train(tmp_path, base=base).out
    finally:
        wandb.teardown()
    skipped = metric(run, "learning/step_skipped")
    assert 0 < sum(skipped[step] for step in range(FIRST)) < FIRST
    assert metric(tmp_path) == metric(run) and "does not go on" not in said

    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    run_id = (tmp_path / "run/wandb_run_id").read_text().strip()
    assert [each.name for each in logs] == [f"run-{run_id}.wandb"] * 2
    for log, step in zip(sorted(logs), (0, 23), strict=True):
        assert b"a-project" in log.read_bytes()
        assert str(metric(run)[step]).encode() in log.read_bytes()


def test_wandb_without_its_package_is_refused(keys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "`wandb` extra" in train(tmp_path, base=keys, enable_wandb=True, status=2).err


def test_a_terminal_gets_a_bar_and_few_lines(run, keys, tmp_path, monkeypatch):
    shown, update = [], progress._bars.update
    monkeypatch.setattr("MaxText.training.metrics.on_terminal", lambda: True)
    monkeypatch.setattr(
        progress._bars, "update", lambda *a, **k: shown.append(k) or update(*a, **k)
    )
    said = train(tmp_path, base=keys, steps=5, log_period=3).out
    assert re.findall(r"completed step: (\d)", said) == ["0", "3", "4"]
    assert [each["description"] for each in shown] == [f"{n}/5" for n in range(1, 6)]
    form = rf"loss {metric(run)[4]:.3f}  lr 1.0e-02  grad [\d.]+  [\d,]+ tok/s  0:00:00 left"
    assert re.fullmatch(form, shown[-1]["status"]) and not progress._bars.tasks
