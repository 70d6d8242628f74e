"""What XLA's GPU compiler makes of our kernels, and what they are priced at."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from MaxText import jax_private
from MaxText.ops.casts import cast_results
from MaxText.ops.cudnn_attention import cudnn_attention
from MaxText.ops.fp8 import E4M3, Cast
from MaxText.ops.mosaic_attention import mosaic_attention
from MaxText.toolkit import Program
from MaxText.toolkit.hlo import work
from MaxText.toolkit.memory.buffers import missing_workspace
from tests.support import h100_job, needs_gpu_compiler

pytestmark = needs_gpu_compiler


def lowered(function, *shapes, dtype="bfloat16"):
    whole = NamedSharding(h100_job("1x1").mesh, PartitionSpec())
    return jax.jit(function).lower(
        *(jax.ShapeDtypeStruct(s, dtype, sharding=whole) for s in shapes)
    )


def ops_of(function, *shapes):
    return Program(lowered(function, *shapes).compile()).module.entry.instructions


def test_a_result_is_cast_in_both_layouts_by_one_pass_over_its_inputs():
    recipe, size = h100_job("1x1", quantization="fp8").recipe, 1024 * 512

    def cast(a, b):
        return cast_results(
            lambda a, b: (a * b,), (a, b), [Cast(E4M3, watched=True)], [None], recipe
        )

    moved = [
        work.touched_bytes(op) for op in ops_of(cast, *[(1024, 512)] * 2) if op.launches_kernel
    ]
    assert sum(moved) == pytest.approx((2 + 2 + 1 + 1) * size, rel=0.02)


@pytest.mark.parametrize("keys", [{"fused_kernels": False}, {"dtype": "float32"}])
def test_the_twins_run_where_the_kernels_cannot_or_are_turned_off(keys):
    job = h100_job("1x1", quantization="fp8", **keys)
    assert job.recipe.native and not job.recipe.fused and not job.fused_kernels


def test_buckets_of_documents_are_priced_as_one_document_a_row():
    def attend(q):
        return cudnn_attention(jnp.ones((1, 1024), "int32"), 16)(q, q, q, 1.0)

    calls = [op for op in ops_of(attend, (1, 1024, 2, 64)) if work.is_attention(op)]
    assert sorted(map(work.attention_flops, calls)) == [0, 2 * 1024**2 * 128]


def test_our_attention_is_priced_as_attention_and_needs_no_workspace():
    def gradient(q):
        attend = mosaic_attention(jnp.ones((1, 1024), "int32"), 16)
        return jax.grad(lambda q: attend(q, q, q, 1.0).sum())(q)

    ops = ops_of(gradient, (1, 1024, 2, 128))
    calls = [op for op in ops if work.is_attention(op)]
    priced = [(work.is_attention_backward(op), work.attention_flops(op)) for op in calls]
    assert priced == [(False, 2 * 1024**2 * 256), (True, 5 * 1024**2 * 256)]
    assert not any(op.is_gemm or missing_workspace(op) for op in ops)


def test_a_scan_stacks_its_results_in_memory_that_is_not_cleared():
    def text():
        return lowered(lambda xs: jax.lax.map(jnp.sin, xs), (4, 8)).as_text()

    with jax_private.scans_without_zero_fills():
        assert "AllocateBuffer" in text()
    assert "AllocateBuffer" not in text()
