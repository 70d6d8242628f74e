"""What the real XLA:GPU compiler makes of the step, for H100s that are not there."""

import functools
from collections import Counter
from typing import get_args

import jax
import pytest

from MaxText.config.schema.model import RematPolicy
from MaxText.toolkit import Profile
from MaxText.toolkit.hlo import work
from MaxText.toolkit.hlo.scopes import layer_slices, phase
from MaxText.toolkit.profile import costed_ops, free_ops
from MaxText.toolkit.schedule import hook
from MaxText.tuning.compiler import StepCompiler, derived_options
from tests import support
from tests.support import default_flags, h100_job, needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.skipif(not hook.AVAILABLE, reason="needs jax 0.11.2")]

TP8 = {"model_name": "llama3-8b", "base_num_decoder_layers": 4, "vocab_size": 8192}
TP8 |= {"ici_tensor_parallelism": 8, "per_device_batch_size": 1, "max_target_length": 1536}
DOCUMENTS_IN_A_ROW = 4
LARGE_THRESHOLDS = " ".join(
    f"--xla_gpu_{kind}_combine_threshold_bytes={512 * 2**20}"
    for kind in ("all_gather", "reduce_scatter", "all_reduce")
)


def compiler(overlap, flags, **keys):
    job = h100_job("1x8", **TP8 | {"scan_unroll": 1} | keys, overlap=overlap)
    return StepCompiler(job, DOCUMENTS_IN_A_ROW, default_flags(flags))


@functools.cache
def program(overlap, flags, **keys):
    return compiler(overlap, flags, **keys).compile(check=False)


def compiled(overlap, flags="", **keys):
    return program(overlap, flags, **keys).module


def scheduled(overlap, flags="", **keys):
    return support.scheduled(compiler(overlap, flags, **keys))


def ops(module):
    return [op for sequence in module.sequences().values() for op in sequence]


def activation_collectives(module):
    return [each for each in module.collectives() if each.bytes > 2**20]


def is_covered(collective):
    return any(op.is_gemm for op in collective.between)


@pytest.mark.parametrize("flags", ["", LARGE_THRESHOLDS], ids=["default", "512 MiB thresholds"])
def test_microbatches_put_a_gemm_beside_most_collectives(flags):
    collectives = activation_collectives((scheduled if flags else compiled)("microbatch", flags))
    in_layers = [each for each in collectives if layer_slices(each.op_name)]
    forward = [each for each in in_layers if phase(each.op_name) == "forward"]
    assert [(each.pieces, layer_slices(each.op_name)) for each in forward] == [(1, 1)] * 8
    assert sum(map(is_covered, forward)) >= 4
    assert sum(map(is_covered, in_layers)) > 0.65 * len(in_layers)
    assert sum(map(is_covered, collectives)) > 0.5 * len(collectives)


def test_without_them_no_forward_collective_has_one():
    collectives = activation_collectives(compiled("none", remat_policy="full"))
    forward = [each for each in collectives if phase(each.op_name) == "forward"]
    assert len(forward) == 6  # the embedding's, a layer's four, and the loss's
    assert all(each.done and not is_covered(each) for each in forward)


def test_xla_finds_every_op_in_our_profile_and_compiles_the_same_ops():
    first = program("none", "", remat_policy="full")
    costs = dict.fromkeys([*costed_ops(first.module), *free_ops(first.module)], 100.0)
    strict = compiler("none", "--xla_gpu_pgle_accuracy_checker=PGLE_STRICTNESS_LEVEL_ERROR")
    assert strict.compile(Profile(first.fingerprint, costs)).fingerprint == first.fingerprint
    del costs[first.module.collectives()[-1].start.scheduling_name]
    with pytest.raises(jax.errors.JaxRuntimeError, match="1 missing instruction"):
        strict.compile(Profile(first.fingerprint, costs))


@pytest.mark.parametrize("keys", [{}, {"attention": "cudnn_flash_jax"}], ids=["ours", "cuDNN's"])
def test_packed_rows_reach_flash_attention_with_no_mask_of_length_squared(keys):
    every = [op for each in compiled("microbatch", **keys).computations for op in each.instructions]
    assert sum(map(work.is_attention, every)) == 2 * 3  # with the recomputation
    assert max(array.dimensions.count(1536) for op in every for _, array in op.shape.arrays()) == 1


def test_one_kernel_updates_each_matrix_with_its_moments():
    module = compiled("microbatch")
    state = {op.op_name: op for op in module.entry.instructions if op.opcode == "parameter"}
    matrices = [name.removeprefix("state.low_bits.") for name in state if ".low_bits." in name]
    assert len(matrices) == 9
    for matrix in matrices:
        [kernel] = state[f"state.low_bits.{matrix}"].users
        assert kernel.opcode == "fusion"
        assert state[f"state.adam.mu.{matrix}"].users == [kernel]
        assert state[f"state.adam.nu.{matrix}"].users == [kernel]
        written = [each.dtype for _, each in kernel.shape.arrays() if len(each.dimensions) > 1]
        assert Counter(written) == {"f32": 2, "u16": 2}  # one matrix's moments and halves


def test_the_optimizer_reads_no_array_of_zeros():
    entry = compiled("microbatch").entry.instructions
    fills = [op for op in entry if op.opcode == "fusion" and not op.operands and op.bytes > 2**20]
    arrays = [user for op in fills for user in op.users if user.opcode == "get-tuple-element"]
    readers = [user for op in fills + arrays for user in op.users if user.launches_kernel]
    assert any("embed" in op.op_name for op in readers)  # its gradient is summed into some
    assert not [op.name for op in readers if "optimizer" in op.op_name]


# A layer's matmuls that the backward pass repeats; whether it repeats attention; and whether it
# repeats the attention block's reduce-scatter. The MLP's down projection is never needed.
REPEATS = {
    "full": (4, True, True),
    "save_dispatch": (4, True, True),  # with no experts, it is `full`
    "save_out_proj": (3, True, False),
    "save_qkv_proj": (3, True, True),
    "save_dot_except_mlp": (2, True, False),
    "save_dot_with_context_except_mlp": (2, False, False),
    "save_dot_except_mlpwi": (2, True, False),
    "minimal": (0, True, False),
    "minimal_with_context": (0, False, False),
    "qkv_proj_offloaded": (3, True, True),
    "minimal_offloaded": (0, True, False),
    "custom": (2, False, False),
    "none": (0, False, False),
}
CUSTOM = {"context": "offload", "out_proj": "offload", "mlpwi_0": "device"}


def layer_work(module):
    """Matmuls, attention forwards and reduce-scatters, in both passes through the loop's body."""
    inside = [op for op in ops(module) if layer_slices(op.op_name)]
    attention = [each for op in inside for each in (op, *op.wrapped()) if work.is_attention(each)]
    return (
        sum(op.is_gemm for op in inside),
        sum(not work.is_attention_backward(op) for op in attention),
        sum(
            each.kind == "reduce-scatter" and each.start in inside for each in module.collectives()
        ),
    )


def work_with(repeats):
    matmuls, attention, scatter = repeats
    return 3 * 5 + matmuls, 1 + attention, 4 + scatter


@pytest.mark.parametrize("policy", [name for name in get_args(RematPolicy) if name != "auto"])
def test_no_policy_repeats_what_it_keeps(policy):
    module = scheduled("none", remat_policy=policy, **CUSTOM if policy == "custom" else {})
    assert layer_work(module) == work_with(REPEATS[policy])
    on_host = any(each.on_host for op in ops(module) for _, each in op.shape.arrays())
    assert on_host == (policy == "custom" or policy.endswith("offloaded"))


def test_of_every_two_layers_one_is_recomputed_in_each_slice():
    layers = zip(work_with(REPEATS["full"]), work_with(REPEATS["none"]), strict=True)
    expected = tuple(2 * sum(pair) for pair in layers)
    assert layer_work(scheduled("microbatch", remat_every_n_layers=2)) == expected


def test_by_default_an_iteration_has_two_layers_and_covers_the_collectives_between_them():
    module = scheduled("microbatch", scan_unroll=-1)
    assert layer_work(module) == tuple(4 * each for each in work_with(REPEATS["full"]))

    def hidden_ends(module):
        """Of the scatters that end a layer's forward pass, in one iteration."""
        forward = [each for each in module.collectives() if phase(each.op_name) == "forward"]
        return [is_covered(each) for each in forward if "mlp/reduce_scatter" in each.op_name]

    assert hidden_ends(compiled("microbatch")) == [True, False]
    assert hidden_ends(module) == [True, True, True, False]


def test_the_executable_has_the_work_that_was_scheduled():
    assert layer_work(compiled("none", remat_policy="full")) == work_with(REPEATS["full"])


@pytest.mark.parametrize(
    ("model", "flags", "is_off"),
    [
        ("llama3-8b", "", False),
        ("gemma3-1b", "", True),
        ("mixtral-tiny", "", True),
        ("mixtral-tiny", "--xla_gpu_enable_pipelined_reduce_scatter=true", False),
    ],
)
def test_reduce_scatters_are_not_put_off_where_that_copies_gradients(model, flags, is_off):
    options = derived_options(h100_job("1x8", model_name=model))
    line = default_flags(flags).as_xla_flags(options)
    assert ("pipelined_reduce_scatter=false" in line) == is_off
