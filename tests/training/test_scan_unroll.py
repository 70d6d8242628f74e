"""How many layers a loop's iteration has changes neither the state nor what is recomputed."""

import jax
import numpy as np
import pytest

from MaxText.data.sources import open_source
from MaxText.training.feed import Feed
from MaxText.training.master_weights import split
from MaxText.training.state import initial_state
from MaxText.training.step import lower_step
from tests.support import TINY, h100_job, needs_gpu_compiler, tiny_job

KEYS = {"topology": "1x4", "ici_tensor_parallelism": 2, "base_num_decoder_layers": 4}
MODELS = {
    "experts, offloaded": {"num_experts": 4, "num_experts_per_tok": 2}
    | {"load_balance_loss_weight": 0.1, "remat_policy": "qkv_proj_offloaded"},
    "delayed scaling": {"quantization": "te_fp8_delayedscaling", "overlap": "none"},
}


@pytest.mark.parametrize("model", MODELS)
def test_moments_amaxes_and_metrics_are_the_same(model):
    jobs = [tiny_job(**KEYS, **MODELS[model], scan_unroll=layers) for layers in (1, 2)]
    config = jobs[0].config
    source = open_source(config.data, config.model.vocab_size, jobs[0].global_rows)
    state = split(initial_state(jobs[0]), config.compute)
    batch = Feed(jobs[0], source).batch(0, following=0)

    def one_step(job):
        step = lower_step(job, source.max_segments).compile()
        after, metrics = step(jax.device_put(state, may_alias=False), batch, np.float32(0))
        return jax.device_get(jax.tree.leaves((after.adam.mu, after.amax_history, metrics)))

    for single, paired in zip(*map(one_step, jobs), strict=True):
        assert np.linalg.norm(paired - single) <= 1e-5 * np.linalg.norm(single)


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("keys", "recomputed"), [({"scan_unroll": 2}, 2), ({"remat_every_n_layers": 2}, 1)]
)
def test_a_loop_of_one_iteration_still_recomputes(keys, recomputed):
    """XLA's GPU compiler drops such a loop, and would then reuse the forward pass's values."""
    options = {"xla_gpu_dot_merger_threshold_mb": 0}
    text = lower_step(h100_job("1x1", **TINY | keys), 1).compile(options).as_text()
    again = [line for line in text.splitlines() if "$matmul" in line and "/rematted_comp" in line]
    assert sum("/mlp/" in line for line in again) == 2 * recomputed  # gate and up
