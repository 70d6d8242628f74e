"""A speed-up changes no result: every way to run the step gives the one-device gradients."""

import functools
from collections import Counter

import jax
import numpy as np
import pytest

from MaxText.data.sources import open_source
from MaxText.parallel.remat import POLICIES
from MaxText.toolkit import resolve_flags
from MaxText.training.state import abstract_state, initial_state
from MaxText.training.step import loss_and_gradients, lower_step
from MaxText.tuning.compiler import StepCompiler
from tests.support import TINY, h100_job, needs_gpu_compiler, run_on_mesh, scheduled, tiny_job

ROWS = 16
MESHES = {
    "tp2-fsdp4": {"topology": "2x4", "ici_tensor_parallelism": 2, "dcn_fsdp_parallelism": 2},
    "tp4-data2": {"topology": "2x4", "ici_tensor_sequence_parallelism": 4},
    "tp8": {"topology": "2x4", "ici_tensor_parallelism": 4, "dcn_tensor_parallelism": 2},
    "tp2-fsdp2-data2": {"topology": "2x4", "ici_tensor_parallelism": 2},
}
CUSTOM = {"decoder_layer_input": "offload", "mlpwi": "device", "context": "offload"}
MODELS = {"untied": {"z_loss_multiplier": 1e-2}, "tied": {"logits_via_embedding": True}}


def evaluate(job, model):
    """Loss and gradients for the stacked, unpadded `model`, with the gradients in that form."""
    source = open_source(job.config.data, TINY["vocab_size"], ROWS)
    assert job.global_rows == ROWS
    template = abstract_state(job).model

    def on_device(model, batch):
        loss, _, gradients, _ = loss_and_gradients(job, source.max_segments, model, batch)
        return loss.total, gradients

    loss, gradients = run_on_mesh(
        job, on_device, fill(template, model), source.rows(0, range(ROWS))
    )
    return float(loss), by_name(gradients)


def name_and_layer(path):
    """`layers[1].mlp...` of an unrolled model is layer 1 of `layers.mlp...`."""
    parts = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    layer = next((int(part) for part in parts if part.isdigit()), None)
    return "/".join(part for part in parts if not part.isdigit()), layer


def by_name(model):
    found = {}
    for path, array in jax.tree.leaves_with_path(model):
        name, layer = name_and_layer(path)
        array = np.asarray(array)
        if "table" in name:
            assert not array[TINY["vocab_size"] :].any(), "padding must stay zero"
            array = array[: TINY["vocab_size"]]
        if layer is not None:
            array = np.concatenate([found[name], array[None]]) if layer else array[None]
        found[name] = array
    return found


def fill(template, arrays):
    def value(path, leaf):
        name, layer = name_and_layer(path)
        array = arrays[name] if layer is None else arrays[name][layer]
        return np.pad(array, [(0, a - b) for a, b in zip(leaf.shape, array.shape, strict=True)])

    return jax.tree.map_with_path(value, template)


@functools.cache
def one_device(kind):
    job = tiny_job(per_device_batch_size=ROWS, remat_policy="none", **MODELS[kind])
    model = by_name(initial_state(job).model)
    return model, *evaluate(job, model)


def assert_matches_one_device(kind, **keys):
    assert_gives(tiny_job(**MODELS[kind], **keys), *one_device(kind))


def assert_gives(job, model, expected_loss, expected):
    loss, gradients = evaluate(job, model)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        error = np.linalg.norm(gradient - expected[name]) / np.linalg.norm(expected[name])
        assert error < 1e-5, name


# Each mesh meets each overlap mode and each scan setting. The policies that take paths of their own
# come twice, with opposite modes and settings. The others differ only in the names that they keep.
CROSSED = [
    ("tp2-fsdp4", "none", True, "none"),
    ("tp2-fsdp4", "microbatch", False, "minimal_offloaded"),
    ("tp4-data2", "none", False, "custom"),
    ("tp4-data2", "microbatch", True, "full"),
    ("tp8", "none", True, "minimal_with_context"),
    ("tp8", "microbatch", False, "none"),
    ("tp2-fsdp2-data2", "none", False, "full"),
    ("tp2-fsdp2-data2", "microbatch", True, "custom"),
]
TWO_PASSES = {"per_device_batch_size": 1, "gradient_accumulation_steps": 2}
TIED = {
    "no tensor axis": {"topology": "2x4", "remat_policy": "save_dispatch"},
    "uneven slices": {"topology": "1x4", "per_device_batch_size": 4, "overlap_slices": 3}
    | {"remat_policy": "save_dot_except_mlp"},
    "tiled loss": MESHES["tp8"] | {"num_vocab_tiling": 4, "remat_policy": "qkv_proj_offloaded"},
    "accumulation": MESHES["tp2-fsdp2-data2"]
    | TWO_PASSES
    | {"remat_policy": "save_dot_with_context_except_mlp"},
    "every other layer": MESHES["tp2-fsdp4"] | {"remat_every_n_layers": 2},
}


@pytest.mark.parametrize(("mesh", "overlap", "scan", "policy"), CROSSED)
def test_meshes_overlap_scanning_and_remat(mesh, overlap, scan, policy):
    keys = MESHES[mesh] | (CUSTOM if policy == "custom" else {})
    assert_matches_one_device(
        "untied", **keys, overlap=overlap, scan_layers=scan, remat_policy=policy
    )


@pytest.mark.parametrize("keys", TIED.values(), ids=TIED)
def test_other_ways_to_split_a_tied_model(keys):
    assert_matches_one_device("tied", **keys)


ONCE = {"gather_weights_once": True, "scan_layers": False}
FOUR_HEADS = {"topology": "2x4", "ici_tensor_parallelism": 4, "dcn_fsdp_parallelism": 2}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("untied", MESHES["tp2-fsdp2-data2"] | ONCE | {"grad_reduce_in_fp32": True}),
        ("tied", FOUR_HEADS | ONCE | TWO_PASSES),
    ],
    ids=["one pass", "two, with replicated heads"],
)
def test_weights_that_are_gathered_once(kind, keys):
    assert_matches_one_device(kind, **keys)


def weights_collectives(topology, **keys):
    """How many the step has of each kind and type, before XLA, and whether they are in a loop."""
    job = tiny_job(topology, dtype="bfloat16", base_num_decoder_layers=1, **keys)

    def within(op, looped):
        kind = op.name.removeprefix("stablehlo.")
        if kind in ("all_gather", "reduce_scatter", "all_reduce") and op.results[0].type.rank > 1:
            yield kind, str(op.results[0].type.element_type), looped
        if kind == "func.call":
            yield from within(functions[op.attributes["callee"].value], looped)
        for inner in (inner for region in op.regions for block in region for inner in block):
            yield from within(inner.operation, looped or kind == "while")

    module = lower_step(job, 1).compiler_ir()
    functions = {each.attributes["sym_name"].value: each.operation for each in module.body}
    return Counter(within(functions["main"], False))


def test_gathering_once_leaves_a_pass_only_the_sums_that_it_can_hide():
    assert weights_collectives("1x2", **ONCE | TWO_PASSES) == {
        ("all_gather", "bf16", False): 7 + 2,
        ("reduce_scatter", "bf16", True): 7 + 1,
        ("reduce_scatter", "f32", False): 1,  # the embedding
    }


@pytest.mark.parametrize("keys", [{}, TWO_PASSES | {"grad_dtype": "bfloat16"}], ids=["one", "two"])
def test_gradients_can_be_summed_in_float32_while_weights_travel_narrow(keys):
    found = weights_collectives("2x2", grad_reduce_in_fp32=True, **keys)
    expected = {("all_gather", "bf16"), ("reduce_scatter", "f32"), ("all_reduce", "f32")}
    assert {each[:2] for each in found} == expected


def test_first_weights_are_the_same_unrolled_and_on_any_mesh():
    job = tiny_job(**MESHES["tp2-fsdp2-data2"], scan_layers=False, **MODELS["untied"])
    state = initial_state(job)
    jax.tree.map(np.testing.assert_array_equal, by_name(state.model), one_device("untied")[0])
    for array, like in zip(*map(jax.tree.leaves, (state, abstract_state(job))), strict=True):
        assert array.sharding.is_equivalent_to(like.sharding, array.ndim)


def one_sequence(tensor):
    """Each tensor-parallel group takes one row at a time."""
    return {
        "overlap": "microbatch",
        "per_device_batch_size": 1 / tensor,
        "gradient_accumulation_steps": ROWS * tensor // 8,
    }


RING = {"overlap": "ring"}
RINGS_AND_TOKENS = {
    "ring": MESHES["tp2-fsdp4"] | RING | {"remat_policy": "none", "scan_layers": False},
    "ring with remat": MESHES["tp4-data2"] | RING | {"remat_policy": "save_qkv_proj"},
    "ring with accumulation": MESHES["tp2-fsdp2-data2"]
    | RING
    | TWO_PASSES
    | {"remat_policy": "save_out_proj"},
    "tokens": MESHES["tp4-data2"] | one_sequence(4) | {"remat_policy": "save_dot_except_mlpwi"},
    "tokens, unrolled": MESHES["tp8"]
    | one_sequence(8)
    | {"remat_policy": "minimal", "scan_layers": False},
}


@pytest.mark.parametrize("keys", RINGS_AND_TOKENS.values(), ids=RINGS_AND_TOKENS)
def test_rings_and_slices_of_one_sequence(keys):
    assert_matches_one_device("untied", **keys)


def test_these_cases_have_every_policy():
    others = (keys.get("remat_policy") for keys in (TIED | RINGS_AND_TOKENS).values())
    assert set(POLICIES) - {*others, *(policy for *_, policy in CROSSED)} == {"auto"}


def gpu_compiler(job):
    # The backend has started, so the preset's flags that matter here go in as options.
    options = "--xla_gpu_enable_triton_gemm=false --xla_gpu_dot_merger_threshold_mb=0"
    return StepCompiler(job, 1, resolve_flags("none", compile_xla_flags=options))


@needs_gpu_compiler
def test_a_rings_sends_have_matmuls_beside_them_on_an_h100():
    keys = {"base_emb_dim": 8192, "base_mlp_dim": 28672, "base_num_decoder_layers": 1}
    job = h100_job("1x2", **keys, ici_tensor_parallelism=2, overlap="ring", remat_policy="none")
    module = scheduled(gpu_compiler(job))
    sends = [each for each in module.collectives() if each.kind == "collective-permute"]
    assert len(sends) == 10  # a layer's four forward, their four transposes, and two inputs again
    assert all(any(op.is_gemm for op in each.between) for each in sends)
