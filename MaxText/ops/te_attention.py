"""Transformer Engine's fused attention. It names its own residuals `context`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from MaxText.ops.documents import document_begins, document_starts
from MaxText.ops.transformer_engine import load_attention


def documents(segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's document, counted from 1 in its row, and its position in that."""
    index = jnp.arange(segment_ids.shape[1])
    begins = document_begins(segment_ids)
    return jnp.cumsum(begins, axis=1), index - document_starts(begins)


def te_attention(
    segment_ids: jax.Array, max_segments: int, window: int = 0
) -> Callable[..., jax.Array]:
    te, (rows, length) = load_attention(), segment_ids.shape
    if max_segments > 1:
        layout, mask = te.QKVLayout.THD_THD_THD, te.AttnMaskType.PADDING_CAUSAL_MASK
        sequences = te.SequenceDescriptor.from_segment_ids_and_pos(*documents(segment_ids))
    else:
        layout, mask = te.QKVLayout.BSHD_BSHD_BSHD, te.AttnMaskType.CAUSAL_MASK
        sequences = te.SequenceDescriptor.from_seqlens(jnp.full(rows, length, "int32"))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        return te.fused_attn(
            (q, k, v),
            bias=None,
            sequence_descriptor=sequences,
            seed=None,
            attn_bias_type=te.AttnBiasType.NO_BIAS,
            attn_mask_type=mask,
            qkv_layout=layout,
            softmax_type=te.AttnSoftmaxType.VANILLA_SOFTMAX,
            scaling_factor=scale,
            dropout_probability=0.0,
            is_training=True,
            max_segments_per_seq=max_segments,
            window_size=(window - 1, 0) if window else None,  # to the left, and the right
        )

    return attend
