"""Context parallelism changes no result, wherever documents fall, and its exchanges have cover."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from MaxText.errors import UserError
from MaxText.ops.attention import dot_product_attention
from MaxText.ops.context_attention import attention_over
from MaxText.parallel.context import RowSplit
from MaxText.toolkit.hlo import work
from MaxText.training.residuals import residuals
from tests.support import h100_job, needs_gpu_compiler, scheduled, tiny_job
from tests.training.test_equivalence import assert_matches_one_device, gpu_compiler

LENGTH, DEVICES = 32, 4
ALL_GATHER = {"context_parallel_strategy": "all_gather"}
# In chunks of 4: documents that end at an edge, span several, or are one token, and padding.
DOCUMENTS = [[32], [4, 8, 20], [3, 2, 1, 19, 7], [13, 6], [1] * 5, []]


def results(attend, inputs):
    *qkv, cotangent = inputs
    context, backward = jax.vjp(lambda *qkv: attend(*qkv, 0.5), *qkv)
    return context, *backward(cotangent)


def within_sight(qkv, sight, scale, usual_keys):
    """For our kernels. The forward one reads `starts` and the backward one `ends`."""
    keys, at = jnp.arange(qkv[1].shape[1]), sight.positions[:, None]
    by_query = (keys <= at) & (keys >= sight.starts[:, :, None])
    by_key = (keys <= at) & (at < sight.ends[:, None])
    context = jax.nn.dot_product_attention(*qkv, mask=by_query[:, None], scale=scale)
    return jnp.where((by_query == by_key).all(), context, jnp.nan)


@pytest.mark.parametrize(
    ("strategy", "heads", "kv_heads", "most", "window"),
    [
        ("ulysses", 8, 8, 5, 0),
        ("ulysses", 8, 2, 5, 6),
        ("ulysses", 24, 6, 5, 0),
        ("ulysses", 4, 1, 5, 0),
        ("all_gather", 6, 2, 5, 0),
        ("all_gather", 6, 2, 5, 3),
        ("all_gather", 2, 2, 1, 14),
        ("all_gather", 2, 2, 1, 0),
    ],
)
def test_attention_is_that_of_whole_rows(strategy, heads, kv_heads, most, window):
    assert_is_that_of_whole_rows("dot_product", strategy, heads, kv_heads, most, window)


@pytest.mark.parametrize("window", [0, 7])
def test_our_kernels_are_told_which_gathered_keys_each_query_sees(monkeypatch, window):
    monkeypatch.setattr("MaxText.ops.mosaic_attention._attend", within_sight)
    assert_is_that_of_whole_rows("mosaic_flash", "all_gather", 6, 2, 5, window)


def assert_is_that_of_whole_rows(kernel, strategy, heads, kv_heads, most, window):
    rows = [row for row in DOCUMENTS if len(row) <= most]
    ids = [np.repeat(np.arange(len(row)) + 1, row) for row in rows]
    ids = jnp.array([np.pad(row, (0, LENGTH - len(row))) for row in ids], "int32")
    random, real = np.random.default_rng(0), (ids > 0)[:, :, None, None]
    inputs = [
        random.normal(size=(*ids.shape, count, 4)).astype("f4")
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    inputs[3] *= real  # padding has no target
    split = RowSplit(DEVICES, strategy, head_groups=2)

    def on_device():
        attend = attention_over(ids, window, kernel=kernel, max_segments=most, split=split)
        own = split.own(jnp.arange(LENGTH)[None])[0]
        return own[None], results(attend, [jnp.asarray(x)[:, own] for x in inputs])

    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("context",))
    spec = PartitionSpec(None, "context")
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(), out_specs=spec, check_vma=False)
    (order,), found = jax.device_get(jax.jit(run)())
    assert sorted(order) == list(range(LENGTH))
    if strategy == "all_gather":  # a token's position is the number of keys that it sees
        assert len(set(order.reshape(DEVICES, -1).sum(axis=1))) == 1
    expected = jax.jit(partial(results, dot_product_attention(ids, most, window)))(inputs)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got[:, np.argsort(order)] * real, wanted * real, atol=2e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"ici_context_parallelism": 2, "ici_tensor_parallelism": 2, "remat_policy": "minimal"},
        {"ici_context_parallelism": 4, "dcn_fsdp_parallelism": 2, "remat_policy": "none"}
        | {"per_device_batch_size": 0.25, "gradient_accumulation_steps": 8},
        {"dcn_context_parallelism": 2, "ici_tensor_parallelism": 2, **ALL_GATHER}
        | {"remat_policy": "custom", "context": "offload"},
        {"dcn_context_parallelism": 2, "ici_context_parallelism": 2, "ici_tensor_parallelism": 2}
        | {"per_device_batch_size": 1 / 8, "gradient_accumulation_steps": 16, **ALL_GATHER},
    ],
    ids=["ulysses, tp and data", "ulysses on one row", "all_gather and fsdp", "slices of a row"],
)
def test_loss_and_gradients_are_one_devices(keys):
    assert_matches_one_device("untied", topology="2x4", **keys)


@pytest.mark.parametrize(
    ("asked", "tensor", "said"),
    [
        ("auto", 1, "ulysses (auto: the context axis of 4 divides the 4 query heads)"),
        ("usp", 2, "all_gather (usp: the context axis of 4 does not divide the 2 query heads that"),
        ("ring", 1, "all_gather (in place of ring"),
    ],
)
def test_the_strategy_that_runs_is_named(asked, tensor, said):
    keys = {"ici_context_parallelism": 4, "dcn_tensor_parallelism": tensor}
    job = tiny_job(topology="2x4", **keys, base_num_query_heads=4, context_parallel_strategy=asked)
    assert str(job.split).startswith(said)


def test_across_domains_kv_heads_are_gathered_rather_than_repeated():
    strategies = [
        tiny_job(topology="4x1", dcn_context_parallelism=4, base_num_kv_heads=heads).split.strategy
        for heads in (2, 4)
    ]
    assert strategies == ["all_gather", "ulysses"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"context_parallel_strategy": "ulysses", "base_num_query_heads": 6}, "divide the 6 query"),
        ({**ALL_GATHER, "max_target_length": 20}, "(?s)into 8 equal chunks.*such as 24"),
        ({"per_device_batch_size": 0.1}, "(?s)0.4 rows to each context- and.*multiple of 0.25"),
        ({"base_emb_dim": 30}, "base_emb_dim=30 cannot .* 4 devices of the fsdp and context"),
        ({"num_experts": 4, "capacity_factor": 1}, "the context axis splits rows"),
    ],
)
def test_what_cannot_work_is_refused_with_the_numbers(keys, message):
    with pytest.raises(UserError, match=message):
        tiny_job(topology="1x4", ici_context_parallelism=4, **keys)


def test_keeping_qkv_saves_their_exchange():
    job = tiny_job(topology="1x2", ici_context_parallelism=2)
    [qkv] = (each for each in residuals(job) if each.key == "qkv_proj")
    assert qkv.values == (8 + 2 + 2) * 8
    assert qkv.exchanged == {"context": pytest.approx(qkv.values * 4 / 2)}


@needs_gpu_compiler
@pytest.mark.parametrize("strategy", ["ulysses", "all_gather"])
def test_on_h100s_a_device_has_its_share_of_attention_and_exchanges_beside_it(strategy):
    job = h100_job(
        "4x1",
        model_name="llama3.1-8b",
        base_num_decoder_layers=1,
        vocab_size=1024,
        max_target_length=65536,
        per_device_batch_size=0.25,
        dcn_context_parallelism=4,
        context_parallel_strategy=strategy,
        remat_policy="minimal_with_context",
    )
    module = scheduled(gpu_compiler(job))
    ops = [each for op in module.entry.instructions for each in (op, *op.wrapped())]
    whole_row = 7 * 65536**2 * 4096  # two matmuls forward and five backward, each half masked
    assert sum(map(work.attention_flops, filter(work.is_attention, ops))) == whole_row / 4
    exchanges = [each for each in module.collectives() if "attention" in each.start.op_name]
    beside = [op for each in exchanges for op in each.between]
    assert any(work.is_attention(each) for op in beside for each in (op, *op.wrapped()))
    # Kept residuals are not exchanged again. The keys are gathered again, as they are not kept.
    assert len(exchanges) == {"ulysses": 8 + 2 + 8, "all_gather": 4 + 4 + 4}[strategy]
