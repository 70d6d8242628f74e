"""`tune --search`, and `train` with the layout that it leaves."""

import json
import os
from unittest import mock

import jax
import pytest
from etils import epath

from MaxText.config.load import load_config
from MaxText.errors import UserError
from MaxText.search.candidate import Predicted
from MaxText.search.tune import predictor
from MaxText.toolkit import Topology, resolve_flags
from MaxText.tuning.folder import read_tuning, tuned_job, write_settings
from tests.commands import RUN, command, metric, train
from tests.support import TINY, arguments, needs_gpu_compiler, tiny_job

JOB = RUN | {"topology": "1x2", "base_num_decoder_layers": 1, "scan_layers": False}
JOB |= {"per_device_batch_size": 0.5, "max_segments_per_seq": 1, "remat_policy": "none"}
LAYOUT = {"ici_tensor_parallelism": 2, "per_device_batch_size": 1, "scan_layers": False}
LAYOUT |= {"gradient_accumulation_steps": 2, "remat_policy": "custom", "context": "device"}

_RIVAL_S_CLOCK_RUNS_SLOW = """
import sys
if "MaxText.cli.tune_on_devices" in sys.orig_argv:
    from MaxText.search.tune import measuring, race
    race.LEAST_ROUNDS = race.MOST_ROUNDS = 2
    time = measuring.Measuring._time

    def timed(self, entrant, steps):
        time(self, entrant, steps)
        return 1 if entrant.candidate.changes else 100

    measuring.Measuring._time = timed
"""


@needs_gpu_compiler
def test_layouts_race_and_train_takes_the_winner_s_mesh(tmp_path):
    """One row for two devices makes no job until the search has chosen a mesh."""

    def predict(given, candidate, seconds):
        figures = {"comm_ms": 0, "exposed_ms": 0, "needed_bytes": 1, "sizes": {}, "in_loops": []}
        is_favoured = candidate.keys.get("ici_tensor_parallelism") == 2
        return Predicted(step_ms=1 if is_favoured else 2, program=candidate.name, **figures)

    jax.devices()  # or the command would start JAX in its own way
    words = "tune", *arguments(**JOB, base_output_directory=tmp_path), "--search"
    with mock.patch.object(predictor, "predict_apart", predict):
        out = command(*words).out
    assert "The untuned layout is " in out and "The winner is TP2" in out
    assert read_tuning(str(tmp_path / "run")).source == "predicted"

    (tmp_path / "sitecustomize.py").write_text(_RIVAL_S_CLOCK_RUNS_SLOW)
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)):
        command(*words, "hardware=cpu", "--finalists", 1, "--time-limit", 3000)
    tuning = read_tuning(str(tmp_path / "run"))
    assert (tuning.source, tuning.layout.keys["ici_tensor_parallelism"]) == ("measured on CPUs", 2)

    short = {"base": JOB, "steps": 2, "enable_checkpointing": False}
    out = train(tmp_path / "tuned", **short, tuning=tmp_path / "run").out
    assert "tensor 2 (ici 2 x dcn 1)" in out and "another job" not in out
    assert len(metric(tmp_path / "tuned")) == 2


@pytest.fixture
def folder(tmp_path):
    job, flags = tiny_job("1x2", **LAYOUT), resolve_flags("default", environ={})
    write_settings(epath.Path(tmp_path), job, flags, "rehearsed", with_layout=True)
    return tmp_path


def job_from(folder, words, topology="1x2"):
    config, topology = load_config(words, {}).config, Topology.parse(topology)
    devices = jax.devices()[: topology.devices]
    job, notes = tuned_job(config, read_tuning(str(folder)), words, devices, topology)
    return job, " ".join(notes)


def test_the_layout_beats_a_file_and_the_batch_s_two_keys(folder):
    file = folder / "run.yml"
    file.write_text("base_config: base.yml\nici_data_parallelism: 2\nremat_policy: minimal\n")
    job, notes = job_from(folder, [str(file), *arguments(**TINY)[1:]])
    assert job.config == tiny_job("1x2", **LAYOUT).config and "Dropped" not in notes


@pytest.mark.parametrize(
    ("keys", "topology", "tensor", "policy", "note"),
    [
        ({"remat_policy": "full"}, "1x2", 2, "full", "remat_policy=full (command line) overrides"),
        ({"ici_tensor_parallelism": 1}, "1x2", 1, "full", "(command line) contradicts its mesh"),
        (
            {"per_device_batch_size": 4},
            "1x2",
            1,
            "full",
            "4 rows a step on 1x2, and this job has 8",
        ),
        ({"per_device_batch_size": 1}, "2x2", 1, "full", "this job has 4 on 2x2"),
        ({"max_target_length": 15}, "1x2", 1, "full", "Dropped the layout (tuning). With max_"),
    ],
)
def test_the_layout_gives_way_and_says_why(folder, keys, topology, tensor, policy, note):
    job, notes = job_from(folder, arguments(**TINY | keys), topology)
    assert (job.shape["tensor"], job.config.remat.remat_policy) == (tensor, policy)
    assert note in notes


def test_only_a_folder_with_a_layout_has_format_2(folder):
    def written():
        return json.loads((folder / "tuning.json").read_text())

    assert written()["format"] == 2
    write_settings(epath.Path(folder), tiny_job(), resolve_flags("default", environ={}), "measured")
    assert written()["format"] == 1 and "layout" not in written()


@pytest.mark.parametrize("keys", [{"learning_rate": 1}, {"scan_layers": "perhaps"}])
def test_a_layout_holds_only_a_layout_s_keys_and_values(folder, keys):
    manifest = json.loads((folder / "tuning.json").read_text())
    manifest["layout"]["keys"] |= keys
    (folder / "tuning.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"is damaged: .*{next(iter(keys))}"):
        read_tuning(str(folder))
