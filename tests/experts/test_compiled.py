"""What XLA's GPU compiler makes of a layer of Mixtral 8x7B, on eight H100s."""

import functools
import re
from collections import Counter

import jax.numpy as jnp
import pytest

from MaxText.ops.grouped_matmul import Groups
from MaxText.ops.quantized import quantize
from MaxText.toolkit import Target
from MaxText.toolkit.hlo import work
from MaxText.toolkit.hlo.scopes import phase, scope
from MaxText.toolkit.memory.estimate import MemoryEstimate
from MaxText.toolkit.timing.costs import Costs
from MaxText.tuning.compiler import StepCompiler
from tests.experts.test_kernel import products
from tests.ops.test_kernels_compiled import ops_of
from tests.support import default_flags, fp8_matmuls, h100_job, needs_gpu_compiler, scheduled

pytestmark = needs_gpu_compiler

KEYS = {"model_name": "mixtral-8x7b", "base_num_decoder_layers": 1, "scan_layers": False}
KEYS |= {"ici_expert_parallelism": 8, "max_target_length": 4096, "per_device_batch_size": 2}
CAPPED = {"capacity_factor": 1.25, "remat_policy": "save_dispatch"}
DROPLESS = {"overlap": "none", "remat_policy": "full"}


@functools.cache
def program(**keys):
    return StepCompiler(h100_job("1x8", **KEYS | keys), 1, default_flags()).compile(check=False)


def compiled(**keys):
    return program(**keys).module


def exchanges_of_tokens(module):
    around = (c for c in module.collectives() if re.search("mlp/(dispatch|combine)", c.op_name))
    return [c for c in around if c.bytes > 2**20]


def ops_in(module, name):
    ops = (op for sequence in module.sequences().values() for op in sequence)
    return [op for op in ops if f"mlp/{name}" in scope(op.op_name)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (CAPPED, {"forward": 4, "backward": 4}),
        (DROPLESS, {"forward": 2, "recompute": 1, "backward": 2}),
    ],
    ids=["kept, in two slices", "recomputed"],
)
def test_only_a_dispatch_that_is_not_kept_is_repeated(keys, expected):
    assert Counter(phase(c.op_name) for c in exchanges_of_tokens(compiled(**keys))) == expected


def test_exchanges_have_matmuls_beside_them():
    exchanges = exchanges_of_tokens(compiled(**CAPPED))
    assert sum(any(op.is_gemm for op in each.between) for each in exchanges) >= 7


def test_the_empty_slots_of_capped_experts_are_priced_as_drawing_less_power():
    module, target = compiled(**CAPPED), Target.load("1x8")
    costs = Costs(module, target.gpu, target.cluster, target.topology, range(8))

    def energy_a_flop(part):
        matmuls = [op for op in module.ops() if op.is_gemm and f"/{part}/" in op.op_name]
        return sum(map(costs.energy, matmuls)) / sum(map(work.gemm_flops, matmuls))

    assert energy_a_flop("experts") / energy_a_flop("attention") == pytest.approx(0.8 + 0.2 * 0.55)


def test_no_kernel_ties_the_slices_dispatches_together():
    for op in ops_in(compiled(**CAPPED), "dispatch"):
        inputs = " ".join(operand.op_name for operand in op.operands)
        assert not ("slice0/mlp" in inputs and "slice1/mlp" in inputs), op


@pytest.mark.parametrize("keys", [CAPPED, DROPLESS], ids=["capped", "dropless"])
def test_tokens_move_by_gathers_alone(keys):
    parts = ("dispatch", "combine") if keys is CAPPED else ("experts",)
    ops = [op for part in parts for op in ops_in(compiled(**keys), part)]
    inside = [inner for op in ops for inner in (op, *op.wrapped()) if inner.shape.dtype != "s32"]
    opcodes = {op.opcode for op in inside}
    assert "gather" in opcodes and "scatter" not in opcodes
    assert keys is DROPLESS or not any(op.is_gemm for op in ops)


def test_dropless_matmuls_are_grouped_and_priced_by_the_routed_tokens():
    module = compiled(**DROPLESS)
    ops = (op for op in ops_in(module, "experts") if "overflow" not in op.op_name)
    matmuls = [op for op in ops if op.is_gemm]
    for op in matmuls:
        assert "mosaic" in op.custom_call_target
    count = 3 + 2 + 6  # the down projection is not recomputed
    each = 2 * (2 * 8192) * 4096 * 14336
    assert sum(map(work.gemm_flops, matmuls)) == pytest.approx(count * each, rel=0.01)
    loops = [op for op in module.ops() if op.opcode == "while" and "overflow" in op.op_name]
    assert [loop.trip_count for loop in loops] == [0, 0]  # forward and backward


@pytest.mark.parametrize("keys", [CAPPED, DROPLESS], ids=["capped", "dropless"])
def test_the_memory_estimate_is_within_5_percent_of_the_compilers(keys):
    estimate = MemoryEstimate(compiled(**keys)).peak
    assert estimate == pytest.approx(program(**keys).peak_bytes, rel=0.05)


def test_the_grouped_matmul_takes_fp8():
    recipe = h100_job("1x1", quantization="fp8").recipe

    def narrow(*operands):
        groups = Groups(jnp.array([128, 128]), 256, fused=True, groups_axis=1)
        return products(groups, *(quantize(x, recipe) for x in operands))

    ops = ops_of(narrow, (256, 128), (2, 128, 128), (256, 128))
    assert [op.operands[0].shape.dtype for op in ops if op.is_gemm] == ["f8e4m3fn"] * 3


def test_experts_multiply_in_fp8():
    job = h100_job("1x8", **KEYS | CAPPED, quantization="fp8", overlap="none", num_experts=16)
    matmuls = fp8_matmuls(scheduled(StepCompiler(job, 1, default_flags())))
    assert all(x.shape.dtype.startswith("f8") for op in matmuls for x in op.operands[:2])
    assert sum("mlp/experts" in scope(op.op_name) for op in matmuls) == 3 + 2 + 6
