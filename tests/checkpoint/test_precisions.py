"""Checkpoints hold delayed scaling's history, and move between precisions."""

import shutil

import pytest
from etils import epath

from MaxText.checkpoint.native import open_checkpoint
from MaxText.errors import UserError
from tests.commands import metric, train

DELAYED = {"quantization": "te_fp8_delayedscaling", "checkpoint_period": 1}


def steps_in_history(folder, step):
    history = open_checkpoint(epath.Path(folder / f"run/checkpoints/{step}")).history(
        "amax_history"
    )
    return history and int(history["down_proj.gradient"].all(axis=1).sum())


def test_delayed_scaling_resumes_exactly_and_precision_may_change(tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    assert "delayed scaling, EMULATED" in train(whole, steps=4, **DELAYED).out
    shutil.copytree(whole, stopped)
    for step in "23":
        shutil.rmtree(stopped / "run/checkpoints" / step)
    train(stopped, steps=4, **DELAYED)
    assert metric(stopped) == metric(whole)
    assert steps_in_history(stopped, 3) == 4
    saved = open_checkpoint(epath.Path(stopped / "run/checkpoints/3"))
    saved.record.checksums["amax_history"]["down_proj.gradient"] += 1
    with pytest.raises(UserError, match=r"values of amax_history\.down_proj\.gradient are not"):
        saved.history("amax_history")

    for step in "23":
        shutil.rmtree(stopped / "run/checkpoints" / step)
    train(stopped, steps=3)
    assert not steps_in_history(stopped, 2)
    train(stopped, steps=4, **DELAYED)
    assert steps_in_history(stopped, 3) == 1
    assert metric(stopped) == pytest.approx(metric(whole), rel=1e-2)
