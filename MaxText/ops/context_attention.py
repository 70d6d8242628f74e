"""Attention over rows that the context axis splits. Each function takes whole rows' segment ids,
and gives what a kernel gives, for this device's tokens."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.ops.attention import KERNELS, Attend, KernelName
from MaxText.ops.continued_attention import Continuation, continued_attention
from MaxText.ops.mosaic_attention import attention_of_chunk
from MaxText.parallel.collectives import all_gather, all_to_all
from MaxText.parallel.context import RowSplit
from MaxText.parallel.mesh import CONTEXT


def attention_over(
    segment_ids: jax.Array, window: int, *, kernel: KernelName, max_segments: int, split: RowSplit
) -> Attend:
    window = window if window < segment_ids.shape[1] else 0
    if split.gathers_keys and kernel == "mosaic_flash":
        return _in_one_call_a_chunk(segment_ids, split, window)
    if split.gathers_keys and window:
        return _within_window(segment_ids, kernel, max_segments, split, window)
    if split.gathers_keys:
        return _with_gathered_keys(segment_ids, kernel, max_segments, split)
    attend = KERNELS[kernel](segment_ids, max_segments, window)
    return attend if split.devices == 1 else partial(_ulysses, attend, split)


def _ulysses(
    attend: Attend, split: RowSplit, q: jax.Array, k: jax.Array, v: jax.Array, scale: float
) -> jax.Array:
    """Each device trades its tokens of all heads for all tokens of its heads."""
    (rows, length, _, head_dim), devices = q.shape, split.devices
    kv_heads = math.lcm(k.shape[2], devices)
    k, v = (jnp.repeat(x, kv_heads // x.shape[2], axis=2) for x in (k, v))
    # [rows, length, devices, a device's KV heads, the query heads of one, head_dim]
    grouped = [
        x.reshape(rows, length, devices, kv_heads // devices, -1, head_dim) for x in (q, k, v)
    ]
    even = [axis for axis in (3, 4) if grouped[0].shape[axis] % split.head_groups == 0]
    axis, groups = (even[0], split.head_groups) if even else (3, 1)

    def exchanged(x: jax.Array, name: str) -> list[jax.Array]:
        # Named again, so that a backward pass which keeps them needs no exchange.
        parts = jnp.split(x, min(groups, x.shape[axis]), axis)
        heads = (part.reshape(rows, length, -1, head_dim) for part in parts)
        arrived = [checkpoint_name(all_to_all(x, CONTEXT, split=2, join=1), name) for x in heads]
        return arrived * (groups // len(arrived))

    contexts = []
    for own_q, own_k, own_v in zip(
        *map(exchanged, grouped, ("query_proj", "key_proj", "value_proj")), strict=True
    ):
        context = all_to_all(attend(own_q, own_k, own_v, scale), CONTEXT, split=1, join=2)
        contexts.append(context.reshape(rows, length, devices, own_k.shape[2], -1, head_dim))
    return jnp.concatenate(contexts, axis).reshape(q.shape)


def _in_one_call_a_chunk(segment_ids: jax.Array, split: RowSplit, window: int) -> Attend:
    """With gathered keys, for our own kernels, whose queries may start anywhere among the keys."""
    length = segment_ids.shape[1]
    size, kernels = length // split.chunks, []
    for chunk, keys in zip(split.own_chunks(), (length // 2, length), strict=True):
        usual = min(keys - length // 4, window or length)  # for the average device
        kernels.append(attention_of_chunk(segment_ids[:, :keys], window, chunk * size, size, usual))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        chunks = zip(kernels, jnp.split(q, 2, axis=1), _before(k), _before(v), strict=True)
        return jnp.concatenate([own(*qkv, scale) for own, *qkv in chunks], axis=1)

    return attend


def _with_gathered_keys(
    segment_ids: jax.Array, kernel: KernelName, max_segments: int, split: RowSplit
) -> Attend:
    """Each device attends for its early and its late chunk, and fetches the keys before them."""
    size, packed = segment_ids.shape[1] // split.chunks, max_segments > 1
    continued = [
        Continuation.at(chunk * size, size, segment_ids, packed=packed)
        for chunk in split.own_chunks()
    ]
    # For the documents that begin inside a chunk.
    within = [
        KERNELS[kernel](ids, max_segments, 0) if packed else None
        for ids in jnp.split(split.own(segment_ids), 2, axis=1)
    ]
    # What the average device's chunks have before them, for predictions.
    usual = [(split.devices - 1) * size // 2, (3 * split.devices - 1) * size // 2]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        chunks = zip(*(jnp.split(x, 2, axis=1) for x in (q, k, v)), strict=True)
        earlier, contexts = list(zip(_before(k), _before(v), strict=True)), []
        for index, (q, k, v) in enumerate(chunks):
            context = continued_attention(
                (q, k, v),
                earlier[index],
                continued[index],
                scale=scale,
                flash=kernel != "dot_product",
                usual_keys=usual[index],
            )
            if others := within[index]:
                context = jnp.where(continued[index].holds(size), context, others(q, k, v, scale))
            contexts.append(context)
        return jnp.concatenate(contexts, axis=1)

    return attend


def _within_window(
    segment_ids: jax.Array, kernel: KernelName, max_segments: int, split: RowSplit, window: int
) -> Attend:
    """Each chunk is attended for inside a span of the row, which starts a window before it.

    cuDNN's masks need as many queries as keys, so the rest of the span has queries of zeros.
    """
    length = segment_ids.shape[1]
    size, reach = length // split.chunks, window + window % 2
    spans = []
    for chunk, available in zip(split.own_chunks(), (length // 2, length), strict=True):
        span, start = min(reach + size, available), jnp.maximum(chunk * size - reach, 0)
        ids = lax.dynamic_slice_in_dim(segment_ids, start, span, axis=1)
        own = KERNELS[kernel](ids, max_segments, window if window < span else 0)
        spans.append((own, span, start, chunk * size - start))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        contexts = []
        for (own, span, *offsets), queries, *earlier in zip(
            spans, jnp.split(q, 2, axis=1), _before(k), _before(v), strict=True
        ):
            # Offsets must be made inside any loop: see ring.py.
            (start, within), queries = lax.optimization_barrier((offsets, queries))
            keys, values = (lax.dynamic_slice_in_dim(x, start, span, axis=1) for x in earlier)
            zeros = jnp.zeros((len(q), span, *q.shape[2:]), q.dtype)
            placed = lax.dynamic_update_slice_in_dim(zeros, queries, within, axis=1)
            context = own(placed, keys, values, scale)
            contexts.append(lax.dynamic_slice_in_dim(context, within, size, axis=1))
        return jnp.concatenate(contexts, axis=1)

    return attend


def _before(x: jax.Array) -> list[jax.Array]:
    """The row's first half, and all of it. The first can be used while the rest arrives."""
    first, second = (
        all_gather(chunk[:, None], CONTEXT, key=f"keys{index}", dimension=1)
        for index, chunk in enumerate(jnp.split(x, 2, axis=1))
    )
    whole = jnp.concatenate([first, second[:, ::-1]], axis=1)
    return [each.reshape(len(x), -1, *x.shape[2:]) for each in (first, whole)]
