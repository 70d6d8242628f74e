"""Where a packed row's documents begin, for every attention kernel alike."""

import jax
import jax.numpy as jnp
from jax import lax


def document_begins(segment_ids: jax.Array) -> jax.Array:
    """Padding joins the document before it, which the causal mask keeps from seeing it."""
    return jnp.diff(segment_ids, prepend=-1) > 0


def document_starts(begins: jax.Array) -> jax.Array:
    """For each token, the position of its document's first."""
    return lax.cummax(jnp.where(begins, jnp.arange(begins.shape[1]), 0), axis=1)
