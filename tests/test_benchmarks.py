"""The benchmarks need a GPU to mean anything, but should not rot without one."""

import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.commands import ROOT, USERS_ENVIRON
from tests.support import TINY, arguments


def test_compare_times_and_traces_a_workload(tmp_path):
    keys = TINY | {"hardware": "cpu", "rehearse": "false", "base_num_decoder_layers": 1}
    keys |= {"topology": "1x4", "ici_tensor_parallelism": 2}
    keys |= {"ici_expert_parallelism": 2, "num_experts": 2}
    variant = " ".join(arguments(**keys, overlap="none")[1:])
    options = ["--rounds=1", "--seconds=0.1", f"--output={tmp_path}"]
    command = [sys.executable, ROOT / "benchmarks/compare.py", "mixtral-4", variant, *options]
    environ = USERS_ENVIRON | {"XLA_FLAGS": os.environ["XLA_FLAGS"]}
    result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    _, _, median, _, exposed, *_ = result.stdout.splitlines()[-1].split("|")
    assert float(median) > 0 and "tensor" in exposed
    assert re.search(r"expert [\d.]+ of .*all-to-all alone [\d.]+ of", exposed)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """run.py's main, on a pretended card, with a trainer that fails with overlap=none."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script = runpy.run_path(str(ROOT / "benchmarks/run.py"))
    (tmp_path / "train.py").write_text(_TRAINER)
    for name, candidate in script["CANDIDATES"]["mixtral-4"].items():
        script["CANDIDATES"]["mixtral-4"][name] = candidate._replace(script=tmp_path / "train.py")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho A card")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def main(*words):
        monkeypatch.setattr(sys, "argv", ["run.py", *words, f"--output={tmp_path / 'out'}"])
        with pytest.raises(SystemExit) as end:
            script["main"]()
        return end.value.code

    return main


_TRAINER = """
import sys
keys = dict(word.split("=") for word in sys.argv[2:])
assert keys.get("overlap") != "none"
with open(keys["metrics_file"], "w") as file:
    for step in range(int(keys["steps"])):
        file.write('{"perf/step_time_seconds": %d, "perf/per_device_tokens": 42000}\\n' % step)
"""


def test_a_candidate_that_fails_takes_no_other_times_with_it(run, capsys):
    assert run("mixtral-4", "steps=23") == 1
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| ours | 21000.0 | 20000.0-22000.0 |  | 2,000 |",
        "| no-overlap | failed | | | |",
        "| dropless | 21000.0 | 20000.0-22000.0 |  | 2,000 |",
    ]


def test_too_few_steps_are_refused_before_any_run(run, tmp_path, capsys):
    assert run("mixtral-4", "steps=20") == 2
    assert "leaves none to time" in capsys.readouterr().err and not (tmp_path / "out").exists()
