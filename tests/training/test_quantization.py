"""Eight-bit matmuls: near the wide ones, the same on any mesh, and really narrow on a GPU."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.data.sources import open_source
from MaxText.errors import UserError
from MaxText.models.quantize import quantizer
from MaxText.ops.quantized import quantize
from MaxText.parallel import weights
from MaxText.toolkit import Program
from MaxText.training.delayed_scaling import empty_history, expected_amaxes, remember
from MaxText.training.state import abstract_state, initial_state
from MaxText.training.step import BATCH_SPEC, loss_and_gradients
from MaxText.tuning.compiler import widened_matmuls
from tests.support import TINY, fp8_matmuls, h100_job, needs_gpu_compiler, scheduled, tiny_job
from tests.training.test_equivalence import by_name, fill, gpu_compiler

ROWS = 4
MODEL = {
    "base_emb_dim": 64,
    "base_mlp_dim": 64,
    "base_num_decoder_layers": 1,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 32,
    "max_target_length": 128,
}
MESH = {"topology": "1x4", "ici_tensor_parallelism": 2, "per_device_batch_size": 1}
TWO_PASSES = {"per_device_batch_size": 0.5, "gradient_accumulation_steps": 2}
DELAYED = "te_fp8_delayedscaling"


@functools.cache
def first_weights():
    return by_name(initial_state(tiny_job(**MODEL)).model)


def on_devices(job, function, out_specs, *batch):
    template = abstract_state(job).model
    in_specs = (weights.partition_specs(template), *[BATCH_SPEC] * len(batch))
    run = jax.shard_map(
        function, mesh=job.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(run)(fill(template, first_weights()), *batch)


@functools.cache
def step(**keys):
    """The loss, the gradients, and any amaxes after one step."""
    job = tiny_job(**MODEL | {"per_device_batch_size": ROWS} | keys)
    source = open_source(job.config.data, TINY["vocab_size"], ROWS)

    def run(model, batch):
        history = empty_history(job, model)
        loss, _, gradients, seen = loss_and_gradients(
            job, source.max_segments, model, batch, expected_amaxes(job, history)
        )
        return loss.total, gradients, expected_amaxes(job, remember(history, seen))

    specs = PartitionSpec(), weights.partition_specs(abstract_state(job).model), PartitionSpec()
    loss, gradients, amaxes = on_devices(job, run, specs, source.rows(0, range(ROWS)))
    return float(loss), by_name(gradients), jax.device_get(amaxes)


def worst_error(found, expected):
    return max(np.linalg.norm(found[k] - v) / np.linalg.norm(v) for k, v in expected.items())


@pytest.mark.parametrize(
    "keys",
    [
        {"quantization": "fp8"},
        {"quantization": "mxfp8"},
        {"quantization": DELAYED},
        {"quantization": "fp8", "quantize_logits_proj": True, "num_vocab_tiling": 2},
    ],
    ids=["fp8", "mxfp8", "delayed, with no history yet", "head"],
)
def test_gradients_are_rounded_and_no_worse(keys):
    (loss, gradients, _), (wide_loss, wide, _) = step(**keys), step()
    assert loss == pytest.approx(wide_loss, rel=3e-3)
    assert 0.03 < worst_error(gradients, wide) < 0.2


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("fp8", {"overlap": "microbatch", "remat_policy": "save_qkv_proj"}),
        ("fp8", {"overlap": "ring", "remat_policy": "none", "scan_layers": False}),
        ("mxfp8", {"overlap": "microbatch", "remat_policy": "minimal_offloaded"} | TWO_PASSES),
        ("mxfp8", {"overlap": "ring"}),
        ("fp8", {"gather_weights_once": True, "scan_layers": False} | TWO_PASSES),
        (DELAYED, {"overlap": "microbatch", "scan_layers": False} | TWO_PASSES),
    ],
)
def test_any_mesh_and_overlap_gives_the_result_of_one_device(recipe, keys):
    """Only a value that sits on the edge between two roundings, or that underflows, may differ."""
    expected_loss, expected, expected_amaxes = step(quantization=recipe)
    loss, gradients, amaxes = step(quantization=recipe, **MESH | keys)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert worst_error(gradients, expected) < 1e-2
    assert (amaxes is not None) == (recipe == DELAYED)
    # Summed over slices, passes or devices, they would be several times as large.
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-2), amaxes, expected_amaxes)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_weights_are_cast_to_the_same_bits_on_any_mesh(recipe):
    def casts(**keys):
        # With one KV head, the tensor axis gathers its matrix too.
        one_head = {"base_num_kv_heads": 1, "head_dim": 64}
        job = tiny_job(**MODEL | one_head, quantization=recipe, scan_layers=False, **keys)

        def run(model):
            layer = quantizer(model, job.recipe)(model, None).layers[0]
            cast = weights.gather(layer.self_attn.k_proj, sum_replicas=False).operand().narrow
            return cast.values, cast.scales

        return [
            np.asarray(x).tobytes() for x in jax.tree.leaves(on_devices(job, run, PartitionSpec()))
        ]

    assert casts(**MESH) == casts()


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({"base_mlp_dim": 96}, "base_mlp_dim is 96, or 48 for each of 2"),
        ({"max_target_length": 32}, "slice is 32, or 16 for each of 2"),
        ({"quantize_logits_proj": True}, "vocab_size is 272, or 136"),
    ],
)
def test_a_block_may_not_straddle_devices(keys, numbers):
    with pytest.raises(UserError, match=numbers):
        tiny_job(**MODEL | MESH | keys, quantization="mxfp8")


ON_H100S = MODEL | {
    "base_emb_dim": 256,
    "base_mlp_dim": 512,
    "vocab_size": 1024,
    "ici_tensor_parallelism": 2,
    "per_device_batch_size": 1,
    "scan_layers": False,
    "remat_policy": "none",
}


@needs_gpu_compiler
def test_on_an_h100_matmuls_and_gathers_are_narrow_and_slices_stay_apart():
    job = h100_job("1x4", **ON_H100S, quantization="fp8", scheduler="xla")
    module = gpu_compiler(job).compile().module
    matmuls = fp8_matmuls(module)
    assert len(matmuls) == 2 * 5 * 3  # slices x (QKV, O, gate, up, down) x directions
    assert {op.custom_call_target for op in matmuls} == {"__cublas$lt$matmul$f8"}
    assert all((b'"HIGHEST"' in op.backend_config) == op.is_backward for op in matmuls)
    assert all(x.shape.dtype.startswith("f8") for op in matmuls for x in op.operands[:2])

    in_layer = [each for each in module.collectives() if "layer" in each.op_name]
    assert not [each for each in in_layer if "slice0" in each.op_name and "slice1" in each.op_name]
    gathered = [x.shape for each in in_layer if each.kind == "all-gather" for x in each.op.operands]
    # A norm's result has a bound, so only gradients need a collective for their scale.
    assert sum(x.size == 1 for x in gathered) == 2 * 2  # slices x blocks
    amax, embedding = 1, 512 * 128  # the latter may share a collective with the first weights
    assert {x.dtype for x in gathered if x.size not in (amax, embedding)} == {"f8e4m3fn", "f8e5m2"}


@needs_gpu_compiler
@pytest.mark.parametrize(("tokens", "fast"), [(32768, True), (65536, False)])
def test_fast_accumulation_stops_at_long_sums(tokens, fast):
    job = h100_job("1x1", **TINY, quantization="fp8", fp8_fast_accumulation=True)

    def weight_gradient(x, g):
        return quantize(x, job.recipe).T @ quantize(g, job.recipe, is_gradient=True)

    x = jax.ShapeDtypeStruct((tokens, 64), "bfloat16")
    assert ("HIGHEST" not in jax.jit(weight_gradient).lower(x, x).as_text()) == fast


@pytest.mark.parametrize("quantization", ["", "mxfp8"])
def test_fast_accumulation_is_refused_without_fp8(quantization):
    with pytest.raises(UserError, match="needs FP8's matmuls"):
        tiny_job(quantization=quantization, fp8_fast_accumulation=True)


@needs_gpu_compiler
def test_matmuls_are_narrow_with_two_layers_in_an_iteration_and_no_fsdp():
    keys = {"base_num_decoder_layers": 4, "scan_layers": True, "scan_unroll": 2}
    keys |= {"ici_tensor_parallelism": 1, "quantization": "fp8", "fused_kernels": False}
    matmuls = fp8_matmuls(scheduled(gpu_compiler(h100_job("1x1", **ON_H100S | keys))))
    assert {op.custom_call_target for op in matmuls} == {"__cublas$lt$matmul$f8"}


@needs_gpu_compiler
def test_a_matmul_that_xla_widens_is_noticed():
    job = h100_job("1x1", quantization="fp8")

    def product(x):  # cuBLASLt multiplies no two E5M2 matrices
        narrow = quantize(x, job.recipe, is_gradient=True)
        return narrow @ narrow.T

    x = jax.ShapeDtypeStruct(
        (256, 256), "bfloat16", sharding=NamedSharding(job.mesh, PartitionSpec())
    )
    program = Program(jax.jit(product).lower(x).compile({"xla_gpu_enable_triton_gemm": False}))
    assert "1 of 1 FP8 matmuls were compiled with wider" in widened_matmuls(program)
