"""Checkpoints of format 1, as release de3ce15 wrote them, resume as they did there.

tests/released/checkpoints.tar.xz holds step 1 of the two runs below, and EXPECTED what the release
then logged for step 2. Never write it again with a later version.
"""

import json
import shutil

import pytest
from etils import epath

from MaxText.checkpoint.orbax_arrays import open_arrays
from tests.commands import ROOT, metric, train

SIZES = {"base_emb_dim": 8, "base_mlp_dim": 8, "base_num_query_heads": 2, "base_num_kv_heads": 1}
SIZES |= {"head_dim": 2, "vocab_size": 16}
RUNS = {
    "llama": {"quantization": "te_fp8_delayedscaling"},
    "mixtral": {"scan_layers": False, "num_experts": 2, "num_experts_per_tok": 2},
}
EXPECTED = {"llama": (2.922746, 15.946413), "mixtral": (2.992462, 17.057421)}


@pytest.mark.parametrize("family", RUNS)
def test_it_resumes_and_saves_under_the_same_names(tmp_path, family):
    shutil.unpack_archive(ROOT / "tests/released/checkpoints.tar.xz", tmp_path, filter="data")
    old, new = tmp_path / family, tmp_path / "run/checkpoints/2"
    out = train(tmp_path, **SIZES, **RUNS[family], load_full_state_path=old, steps=3).out
    assert " was " not in out
    found = metric(tmp_path)[2], metric(tmp_path, "learning/param_norm")[2]
    assert found == pytest.approx(EXPECTED[family], rel=1e-4)

    def contents(folder):
        record = json.loads((folder / "about/record.json").read_text())
        arrays = open_arrays(epath.Path(folder / "items"), "")
        sums = {part: set(record["checksums"][part]) for part in ("model", "adam_mu", "adam_nu")}
        return record["model"], sums, {n: each.shape for n, each in arrays.items()}

    assert contents(new) == contents(old)
