"""Embedding lookup in one device's share of the vocabulary."""

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint


def lookup(table: jax.Array, slices: list[jax.Array]) -> list[jax.Array]:
    """The table's rows for each slice's ids, and zeros for ids outside it.

    The slices come together so that their gradients are summed in one table.
    """
    return _take_each(table, [jnp.where(ids < 0, len(table), ids) for ids in slices])


@jax.custom_vjp
def _take_each(table: jax.Array, slices: list[jax.Array]) -> list[jax.Array]:
    table = _by_rows(table)
    return [_take(table, ids) for ids in slices]


def _backward(saved: tuple[jax.Array, list[jax.Array]], gradients: list[jax.Array]) -> tuple:
    """Sums in float32: in bfloat16 a frequent token's sum would soon stop growing."""
    table, slices = saved
    ids = jnp.concatenate(slices)
    (vocabulary, width), tokens = table.shape, len(ids)

    def sum_into(slots: list[jax.Array], count: int) -> jax.Array:
        sums = jnp.zeros((count, width), "float32")
        for own, gradient in zip(slots, gradients, strict=True):
            sums = sums.at[own].add(gradient.astype("float32"), mode="drop")
        return sums.astype(table.dtype)

    if vocabulary <= 2 * tokens:
        return _by_rows(sum_into(slices, vocabulary)), None
    # Most rows are unused, so sum each id at its first occurrence and spread the sums out after.
    first = jnp.full(vocabulary, tokens).at[ids].min(jnp.arange(tokens), mode="drop")
    sums = sum_into([_take(first, own, outside=tokens) for own in slices], tokens)
    return _by_rows(_take(sums, first)), None


_take_each.defvjp(lambda table, slices: (_take_each(table, slices), (table, slices)), _backward)


def _take(table: jax.Array, ids: jax.Array, outside: int = 0) -> jax.Array:
    return table.at[ids].get(mode="fill", fill_value=outside)


def _by_rows(table: jax.Array) -> jax.Array:
    """FSDP's collectives hold the table by columns. Transposing costs less than strided rows."""
    return with_layout_constraint(table, Layout(major_to_minor=(0, 1)))
