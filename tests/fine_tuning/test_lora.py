"""Adapters give the loss and gradients of the matrices that they stand for, and cost no more."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from MaxText.config.load import with_keys
from MaxText.data.sources import open_source
from MaxText.models.frozen import cast_once
from MaxText.models.lora import targets, trained, training_flops
from MaxText.ops.quantized import quantize
from MaxText.parallel.weights import partition_specs
from MaxText.search.plan import make_plan
from MaxText.search.request import read_request
from MaxText.toolkit.hlo.work import gemm_flops
from MaxText.training.delayed_scaling import empty_history, expected_amaxes
from MaxText.training.state import abstract_state, initial_state
from MaxText.training.step import (
    BATCH_SPEC,
    abstract_running_state,
    loss_and_gradients,
    lower_step,
)
from MaxText.tuning.compiler import StepCompiler
from tests.fine_tuning import plain_kernel
from tests.support import default_flags, fp8_matmuls, h100_job, needs_gpu_compiler, tiny_job
from tests.training.test_equivalence import ROWS, by_name, fill

LORA = {"enable_lora": True, "lora_rank": 4, "lora_alpha": 12}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_INTO_BLOCK = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


def evaluate(job, arrays):
    source, model = open_source(job.config.data, 259, ROWS), fill(abstract_state(job).model, arrays)
    model = cast_once(model, job.recipe, job.mesh, consume=False)

    def on_device(model, batch):
        expected = expected_amaxes(job, empty_history(job, model))
        loss, _, gradients, _ = loss_and_gradients(job, 3, model, batch, expected)
        return loss.total, gradients

    run = jax.shard_map(
        on_device,
        mesh=job.mesh,
        in_specs=(partition_specs(model), BATCH_SPEC),
        out_specs=(PartitionSpec(), partition_specs(trained(model))),
        check_vma=False,
    )
    loss, gradients = jax.jit(run)(model, source.rows(0, range(ROWS)))
    return float(loss), by_name(gradients)


@functools.cache
def through_merged_matrices(**keys):
    """Weights with adapters, and their loss and gradients by the chain rule, from a plain step."""
    model = by_name(initial_state(tiny_job(**LORA, **keys)).model)
    merged, random = dict(model), np.random.default_rng(0)
    linears = [name.removesuffix("/adapter/a/value") for name in model if "/adapter/a/" in name]

    def turned(linear, matrices):
        return matrices.mT if linear.endswith(_INTO_BLOCK) else matrices

    for linear in linears:
        a, b = (f"{linear}/adapter/{each}/value" for each in "ab")
        model[b] = random.normal(0, 0.05, model[b].shape).astype("float32")
        kernel = f"{linear}/kernel/value"
        merged[kernel] = model[kernel] + turned(linear, 3 * model[b] @ model[a])
    plain = {key: value for key, value in keys.items() if not key.startswith("lora")}
    loss, of_merged = evaluate(tiny_job(per_device_batch_size=ROWS, **plain), merged)
    gradients = {}
    for linear in linears:
        a, b = (f"{linear}/adapter/{each}/value" for each in "ab")
        whole = 3 * turned(linear, of_merged[f"{linear}/kernel/value"])
        gradients |= {a: model[b].mT @ whole, b: whole @ model[a].mT}
    return model, loss, gradients


@pytest.mark.parametrize(
    ("model", "keys", "tolerance"),
    [
        ({}, {"ici_tensor_parallelism": 4, "overlap": "microbatch"}, 1e-5),
        (
            {"lora_module_path": "query|v_proj|mlp/wi_1"},
            {"ici_tensor_parallelism": 2, "overlap": "ring", "scan_layers": False}
            | {"remat_policy": "none", "gather_weights_once": True}
            | {"per_device_batch_size": 1, "gradient_accumulation_steps": 2},
            1e-5,
        ),
        (
            EXPERTS,
            {
                "dcn_pipeline_parallelism": 2,
                "ici_context_parallelism": 2,
                "ici_expert_parallelism": 2,
            },
            1e-5,
        ),
        ({}, {"ici_tensor_parallelism": 2, "quantization": "te_fp8_delayedscaling"}, 0.3),
        ({}, {"quantization": "fp8", "fused_kernels": False}, 0.3),
    ],
    ids=[
        "pooled KV heads",
        "some linears, ring, passes",
        "pipeline, context, experts",
        "fp8",
        "fp8 without the kernel",
    ],
)
def test_loss_and_gradients_are_those_of_merged_matrices(model, keys, tolerance, monkeypatch):
    weights, expected_loss, expected = through_merged_matrices(**model)
    if not model and keys.get("fused_kernels", True):
        plain_kernel.stand_in(monkeypatch)
    loss, gradients = evaluate(tiny_job("2x4", **LORA, **model, **keys), weights)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert gradients.keys() == expected.keys()
    assert len(expected) == 2 * {0: 7, 1: 3, 2: 4}[len(model)]
    for name, gradient in gradients.items():
        error = np.linalg.norm(gradient - expected[name]) / np.linalg.norm(expected[name])
        assert error < tolerance, name


@pytest.mark.parametrize("family", ["llama2", "qwen3", "gemma3"])
@pytest.mark.parametrize(
    "path",
    ["[q_proj,v_proj]", "q_proj, v_proj", "[qv]_pro[j]", "self_attention/(query|value)|qkv_proj"],
)
def test_the_ways_to_choose_linears(family, path):
    config = tiny_job(**LORA, decoder_block=family, lora_module_path=path).config
    assert targets(config.model, config.lora) == [f"layers.self_attn.{x}_proj" for x in "qv"]


def test_the_base_is_held_once_in_the_compute_type():
    state = abstract_running_state(tiny_job(**LORA, dtype="bfloat16"))
    for path, leaf in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path)
        if "adapter" in name:
            assert leaf.dtype == "float32"
        elif leaf.ndim:
            assert name.startswith(".model") and (leaf.dtype == "bfloat16") != ("scale" in name)


@pytest.mark.parametrize(("tensor", "layouts"), [(2, 1), (4, 2)], ids=["FSDP", "pooled KV heads"])
def test_in_fp8_the_base_is_held_as_the_casts_that_a_step_would_make(tensor, layouts):
    job = tiny_job("1x4", **LORA, quantization="fp8", ici_tensor_parallelism=tensor)
    model = fill(abstract_state(job).model, through_merged_matrices()[0])
    wide, held = model.layers, cast_once(model, job.recipe, job.mesh, consume=False).layers
    qkv = [getattr(wide.self_attn, f"{name}_proj").kernel[...] for name in "qkv"]
    for before, after, alike, count in (
        (wide.mlp.up_proj, held.mlp.up_proj, [wide.mlp.up_proj.kernel[...]], layouts),
        (wide.self_attn.q_proj, held.self_attn.q_proj, qkv, layouts),
        (wide.self_attn.k_proj, held.self_attn.k_proj, qkv, 1),
    ):
        cast = nnx.as_pure(after.held_cast(job.recipe))
        assert len(cast.values) == count
        for layer, matrix in enumerate(before.kernel[...]):
            expected = quantize(matrix, job.recipe, amax=max(abs(x[layer]).max() for x in alike))
            assert cast.scales[0][layer] == expected.scales[0]
            for found, bits in zip(
                cast.values, (expected.values[0], expected.T.values[0])[:count], strict=True
            ):
                assert np.asarray(found)[layer].tobytes() == bits.tobytes()


def test_no_gradient_of_the_base_is_scattered():
    def scatters(**lora):
        return (
            lower_step(tiny_job("1x4", ici_pipeline_parallelism=2, **lora), 3)
            .as_text()
            .count("reduce_scatter")
        )

    assert scatters(**LORA) == 0 < scatters()


@needs_gpu_compiler
def test_a_frozen_matrix_takes_two_matmuls():
    keys = {"model_name": "llama3.2-1b", "base_num_decoder_layers": 2, "vocab_size": 8192}
    keys |= {"max_target_length": 512, "per_device_batch_size": 1, "num_vocab_tiling": 2}
    keys |= {"scan_layers": False, "remat_policy": "minimal_with_context", "enable_lora": True}
    job = h100_job("1x1", **keys, quantization="fp8")
    module = StepCompiler(job, 1, default_flags()).compile(check=False).module
    ops = (op for each in module.computations for op in each.instructions)
    flops = sum(gemm_flops(op) for op in ops if op.is_gemm and not op.called_computations)
    wanted = 512 * training_flops(with_keys(job.config, max_target_length=0))  # less attention
    # The first layer's input needs no gradient.
    assert 0.96 < flops / wanted < 1.001
    assert len(fp8_matmuls(module)) == 2 * 2 * 5 - 1


@needs_gpu_compiler
def test_a_base_that_fits_only_once_it_is_cast_is_refused():
    words = "base.yml model_name=llama3-70b base_num_decoder_layers=16 vocab_size=1024 "
    words += "enable_lora=true quantization=fp8 topology=1x8 max_target_length=128 "
    words += "per_device_batch_size=1"
    plan = make_plan(read_request([*words.split(), "memory_budget_gib=3.4"]), 60)
    assert plan.needed_gib < 3.4 and not plan.fits and not plan.offers
    # 3.19 GiB of base, 0.46 of adapters with their moments, and 0.44 for the largest cast.
    reason = "loaded in bfloat16 and then cast, which needs 4.09 GiB"
    assert reason in plan.verdict() and reason in plan.compiler.objection(plan.program)
