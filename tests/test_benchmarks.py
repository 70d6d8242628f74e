"""The benchmarks need a GPU to mean anything, but should not rot without one."""

import re
import subprocess
import sys

from tests.commands import ROOT, USERS_ENVIRON
from tests.support import TINY, arguments


def test_compare_times_and_traces_a_workload(tmp_path):
    keys = TINY | {"hardware": "cpu", "rehearse": "false", "base_num_decoder_layers": 1}
    keys |= {"topology": "1x2", "ici_expert_parallelism": 2, "num_experts": 2}
    variant = " ".join(arguments(**keys, overlap="none")[1:])
    options = ["--rounds=1", "--seconds=0.1", f"--output={tmp_path}"]
    command = [sys.executable, ROOT / "benchmarks/compare.py", "mixtral-4", variant, *options]
    result = subprocess.run(command, env=USERS_ENVIRON, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    _, _, median, _, exposed, *_ = result.stdout.splitlines()[-1].split("|")
    assert float(median) > 0
    assert re.search(r"expert [\d.]+ of .*all-to-all alone [\d.]+ of", exposed)
