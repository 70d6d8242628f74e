"""Our own flash attention, for Hopper. Its plain twin is `dot_product_attention`.

Documents, windows and chunks of a row are all told to the kernels as the range of keys that each
query sees. They skip the tiles outside it, so a packed row takes no more memory than another.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.ops.attention_backward import backward
from MaxText.ops.attention_forward import forward
from MaxText.ops.attention_tiles import Sight
from MaxText.ops.documents import document_begins, document_starts
from MaxText.ops.window import seen_keys


def mosaic_attention(
    segment_ids: jax.Array, max_segments: int, window: int = 0
) -> Callable[..., jax.Array]:
    length = segment_ids.shape[1]
    return attention_of_chunk(segment_ids, window, 0, length, seen_keys(length, window))


def attention_of_chunk(
    segment_ids: jax.Array, window: int, first: jax.Array | int, size: int, usual_keys: float
) -> Callable[..., jax.Array]:
    """For `size` queries from position `first`, and keys for all of `segment_ids`. Predictions
    take a query to see `usual_keys`."""
    length, begins = segment_ids.shape[1], document_begins(segment_ids)
    index, reach = jnp.arange(length), window or length
    starts = document_starts(begins)
    ends = jnp.where(jnp.roll(begins, -1, axis=1), index + 1, length)
    ends = lax.cummin(ends, axis=1, reverse=True)
    sight = Sight(
        first + jnp.arange(size),
        lax.dynamic_slice_in_dim(jnp.maximum(starts, index - reach + 1), first, size, axis=1),
        jnp.minimum(ends, jnp.minimum(index + reach, first + size)),
    )
    return lambda q, k, v, scale: _attend((q, k, v), sight, scale, usual_keys)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _attend(qkv: tuple, sight: Sight, scale: float, usual_keys: float) -> jax.Array:
    return _forward(qkv, sight, scale, usual_keys)[0]


def _forward(qkv: tuple, sight: Sight, scale: float, usual_keys: float) -> tuple:
    results = checkpoint_name(forward(qkv, sight, scale, usual_keys), "context")
    return results[0], (qkv, sight, results)


def _backward(scale: float, usual_keys: float, saved: tuple, gradient: jax.Array) -> tuple:
    return backward(*saved, gradient, scale, usual_keys), None


_attend.defvjp(_forward, _backward)
