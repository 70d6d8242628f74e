"""Our attention kernels, in JAX's interpreter, give what the reference does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.ops import attention_backward, attention_forward, attention_tiles
from MaxText.ops.attention import dot_product_attention
from MaxText.ops.mosaic_attention import attention_of_chunk

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


@pytest.fixture
def interpreter(monkeypatch):
    """It lacks operands in registers, stores to accumulators, and copies that add."""

    def assign(ref, values):
        jax.ref.set(ref, ..., values)

    def wgmma(total, a, b, real=plgpu.wgmma):
        if not isinstance(a, jax.Array):
            return real(total, a, b)
        return assign(total, total[...] + jnp.dot(a, b[...], preferred_element_type="float32"))

    def copy(source, target, predicate=True, reduction_op=None, real=plgpu.copy_smem_to_gmem):
        if not reduction_op:
            return real(source, target)
        return pl.when(predicate)(lambda: assign(target, target[...] + source[...]))

    monkeypatch.setattr("jax._src.pallas.mosaic_gpu.primitives.wgmma_accumulator_store", assign)
    monkeypatch.setattr(plgpu, "wgmma", wgmma)
    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", copy)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield


def test_a_chunk_of_a_packed_row_with_a_window(monkeypatch, interpreter):
    for kernel in attention_forward, attention_backward:  # so that a block takes both heads
        monkeypatch.setattr(kernel, "_LEAST_BLOCKS", 1)
    monkeypatch.setattr(attention_tiles, "SMS", 1)  # and blocks go in both directions
    ids, window, chunk = np.repeat([1, 2, 3], [70, 400, 170])[None], 290, slice(256, 512)
    q, k, v, seed = (
        jax.random.normal(jax.random.key(n), (1, 640, heads, 128), "bfloat16")
        for n, heads in enumerate([2, 1, 1, 2])
    )

    def ours(q, k, v):
        return attention_of_chunk(ids, window, chunk.start, 256, 1)(q[:, chunk], k, v, 0.1)

    def reference(*qkv):
        return dot_product_attention(ids, 3, window)(*qkv, 0.1)[:, chunk]

    def results(attend, dtype):
        context, pull_back = jax.vjp(attend, *(x.astype(dtype) for x in (q, k, v)))
        return context, *pull_back(seed[:, chunk].astype(dtype))

    run = jax.jit(results, static_argnums=(0, 1))
    for found, expected in zip(run(ours, "bfloat16"), run(reference, "float32"), strict=True):
        error = np.linalg.norm(np.asarray(found, "float32") - expected)
        assert error < 4e-3 * np.linalg.norm(expected)
