"""The locale does not stop a command, and XLA's false alarms do not reach its user."""

import os
import subprocess
import sys

from tests.commands import ROOT, Process, entries
from tests.support import TINY, arguments, needs_gpu_compiler

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_paths_that_are_not_ascii_work_under_the_c_locale(tmp_path):
    (folder := tmp_path / "données 数据").mkdir()
    (data := folder / "été.txt").write_text("Un été à Paris. " * 50, encoding="utf-8")
    keys = {"dataset_type": "files", "train_files": data, "data_cache_dir": folder, "steps": 1}
    with Process(folder, ASCII, **keys) as process:
        assert process.wait(180) == 0, process.said
    assert entries(folder) == ["0"] and "données 数据" in process.said


@needs_gpu_compiler
def test_a_plan_that_does_not_fit_has_no_error_in_a_calculation(tmp_path):
    (target := tmp_path / "small.txtpb").write_text(
        (ROOT / "clusters/gpus/h100.txtpb")
        .read_text()
        .replace("device_memory_size: ", "device_memory_size: 100000 # ")
    )
    (gpu := tmp_path / "small.yml").write_text(f"format: 1\nextends: h100\nxla_target: {target}")
    keys = arguments(**TINY | {"topology": "1x1", "target_gpu": gpu})
    argv = [sys.executable, ROOT / "tools/plan.py", *keys, "--time-limit", "0.1"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0 and "Compiling the step" in result.stderr, result.stderr
    assert "calculation" not in result.stderr


def test_the_last_words_of_a_library_that_aborts_get_through():
    code = """
import os, resource
from MaxText.text.noise import without_false_alarms
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with without_false_alarms():
    os.write(2, b"E This indicates an error in the calculation!\\nE real\\nF last words")
    os.abort()
"""
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True)
    assert result.returncode < 0 and result.stderr == b"E real\nF last words"
