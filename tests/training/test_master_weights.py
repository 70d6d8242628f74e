"""Holding float32 matrices as bfloat16 and low bits loses no bit, and changes no result."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.data.sources import open_source
from MaxText.training import master_weights, step
from MaxText.training.feed import Feed
from MaxText.training.state import initial_state
from tests.support import h100_job, needs_gpu_compiler, tiny_job


def bits(array):
    return np.asarray(array).view(f"u{array.dtype.itemsize}")


def every_kind_of_value():
    """All signs, exponents and leading digits: zeros, subnormals, infinities and NaNs."""
    high = np.arange(2**16, dtype="uint32")[:, None] << 16
    return (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")).view("float32")


def test_every_number_comes_back_with_the_same_bits():
    values = every_kind_of_value()[~np.isnan(every_kind_of_value())]
    back = master_weights._join(*master_weights._split(values))
    np.testing.assert_array_equal(bits(back), bits(values))


def test_every_nan_is_one_to_the_matmuls_too():
    high, low = master_weights._split(every_kind_of_value()[np.isnan(every_kind_of_value())])
    assert jnp.isnan(high).all() and jnp.isnan(master_weights._join(high, low)).all()


def test_the_high_part_is_the_nearest_bfloat16():
    values = np.random.default_rng(0).normal(size=100_000).astype("float32")
    values = np.append(values[bits(values) & 0xFFFF != 0x8000], np.float32([0, np.inf, -np.inf]))
    np.testing.assert_array_equal(
        bits(master_weights._split(values)[0]), bits(values.astype(jnp.bfloat16))
    )


@needs_gpu_compiler
def test_no_kernel_stores_16_bits_straight_from_a_float(tmp_path):
    """CUDA 13.0's ptxas would store the float's value as an integer, which for a weight is 0."""
    device = jax.sharding.SingleDeviceSharding(h100_job("1x1").mesh.devices.item())
    weights = jax.ShapeDtypeStruct((127,), "float32", sharding=device)  # stored one at a time
    update = jax.jit(lambda weight, change: master_weights._split(weight - change))
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    update.lower(weights, weights).compile(dump | {"xla_backend_optimization_level": 3})
    [code] = (file.read_text() for file in tmp_path.glob("*.ptx"))
    stored = re.findall(r"st\.global\.b16\s+\[.*\], (%\w+);", code)
    floats = re.findall(r"\.f32\s+(%\w+),", code)
    assert len(stored) == 2 and floats
    assert not set(stored) & set(floats)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "count"),
    [("bfloat16", "float32", 9), ("float32", "float32", 0), ("bfloat16", "bfloat16", 0)],
)
def test_only_float32_matrices_under_bfloat16_are_split(dtype, weight_dtype, count):
    state = step.abstract_running_state(tiny_job(dtype=dtype, weight_dtype=weight_dtype))
    assert len(jax.tree.leaves(state.low_bits)) == count


def state_after_training(job, split):
    source = open_source(job.config.data, job.config.model.vocab_size, job.global_rows)
    batch = Feed(job, source).batch(0, following=0)
    # Without this XLA skips roundings to bfloat16, in other places in each of the two programs.
    run = step.lower_step(job, source.max_segments).compile({"xla_allow_excess_precision": False})
    state = split(initial_state(job), job.config.compute)
    for _ in range(5):
        state, metrics = run(state, batch, np.float32(1e-3))
    return master_weights.join(state), metrics.loss


def test_training_equals_the_update_of_whole_float32_weights_bit_for_bit(monkeypatch):
    def whole(state, compute, consume=False):
        return master_weights.RunningState(
            state.model, jax.tree.map(lambda _: None, state.model), state.adam
        )

    job = tiny_job("1x4", ici_tensor_parallelism=2, dtype="bfloat16")
    found = state_after_training(job, master_weights.split)
    monkeypatch.setattr(step, "split", whole)
    expected = state_after_training(job, whole)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(bits(a), bits(b))
