"""A tuning folder of format 1, as release de3ce15 wrote it.

tests/released/tuning.tar.xz is what `tune` wrote for KEYS, less its traces and its page. Never
write it again with a later version.
"""

import shutil

import jax
import pytest
from etils import epath

from MaxText.config.load import load_config
from MaxText.search.baseline import Baseline
from MaxText.search.tune.journal import Journal
from MaxText.toolkit import Program, Topology
from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.profile import costed_ops
from MaxText.training.job import make_job
from MaxText.tuning.folder import program_facts, read_tuning
from tests.commands import ROOT, train
from tests.support import arguments

KEYS = {"base_emb_dim": 16, "base_mlp_dim": 16, "base_num_decoder_layers": 2, "head_dim": 8}
KEYS |= {"base_num_query_heads": 2, "base_num_kv_heads": 2, "vocab_size": 64}
KEYS |= {"max_target_length": 16, "dataset_type": "synthetic", "per_device_batch_size": 1}
KEYS |= {"topology": "1x2", "ici_tensor_parallelism": 2}
STATED = {"overlap_slices": 2, "scan_unroll": 1}


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/tuning.tar.xz", tmp_path, filter="data")
    return epath.Path(tmp_path / "tuned")


@pytest.fixture
def baseline(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.11.2")
    words = arguments(**KEYS | STATED)
    job = make_job(load_config(words, {}).config, jax.devices()[:2], Topology(1, 2))
    return Baseline(job, "measured on CPUs", tuple(words), {})


def test_it_opens_whole_and_no_later_key_makes_it_another_job_s(folder, baseline):
    tuning = read_tuning(str(folder))
    assert tuning.differences(program_facts(baseline.job, baseline.flags)) == []
    program = Program(None)
    vars(program)["module"] = Module.parse((folder / "step.hlo.pb").read_bytes())
    assert program.fingerprint == tuning.profile.fingerprint
    assert tuning.profile.costs.keys() >= set(costed_ops(program.module))


def test_its_search_resumes(folder, baseline):
    journal = Journal.open(folder, baseline)
    assert len(journal.candidates) == 11 and journal.untuned.predicted and journal.untuned.profile


def test_train_takes_its_keys(folder, tmp_path):
    out = train(tmp_path, base=KEYS, tuning=folder, steps=1, enable_checkpointing=False).out
    assert "The tuning folder sets overlap_slices=2 scan_unroll=1" in out
    assert "completed step: 0" in out
