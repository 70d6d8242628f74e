"""Our forward attention kernel for Hopper. A block keeps a tile of queries, and goes back through
the tiles of keys that they see, for one head after another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.ops import attention_tiles as tiles
from MaxText.ops.attention_tiles import (
    HALF,
    HEAD_DIM,
    LOG2_E,
    TILE,
    Grid,
    Ring,
    Sight,
    Turns,
    indices,
    of_head,
    shared,
    spread,
)
from MaxText.toolkit import declare_flops

_LEAST_BLOCKS = 500


@partial(jax.jit, static_argnums=(2, 3))  # so that all layers share one lowering
def forward(qkv: tuple, sight: Sight, scale: float, usual_keys: float) -> tuple:
    """The context, and log2 of each softmax's sum: [rows, heads, queries]."""
    q, k, _ = qkv
    (rows, length, heads, _), grid = q.shape, Grid.of(q, k, q.shape[1], _LEAST_BLOCKS)
    matrices = [tiles.as_matrix(x) for x in qkv]
    types = [
        jax.ShapeDtypeStruct(matrices[0].shape, q.dtype),
        jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
    ]
    rings = [Ring.of(shared(slots, TILE, HEAD_DIM)) for slots in (1, 2, 3)]
    kernel = partial(_kernel, grid, scale * LOG2_E)
    launch = tiles.launch(
        kernel, "flash_attention_forward", types, grid, [rings, shared(TILE, HEAD_DIM)]
    )
    with declare_flops(round(4 * q.size * usual_keys)):
        context, log_sums = launch(matrices, sight)
    return context.reshape(q.shape), log_sums


def _kernel(
    grid: Grid, scale: float, qkv: list, sight: Any, context: Any, log_sums: Any, *scratch: Any
) -> tuple[Callable, Callable]:
    (queries, keys, values), staging = scratch
    row, tile, first_head, kv_head = grid.place()
    first = (grid.tiles - 1 - tile) * TILE  # the longest blocks start first
    position, token = sight.positions[first], row * grid.tiles * TILE + first
    steps = lax.div(position - sight.starts[row, first] + 2 * TILE - 1, TILE)

    def fetch() -> None:
        @pl.loop(0, grid.share)
        def _(head: jax.Array) -> None:
            queries.fill(head, of_head(qkv[0], first_head + head, token, TILE))

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                key = row * sight.ends.shape[1] + position - step * TILE
                keys.fill(head * steps + step, of_head(qkv[1], kv_head, key, TILE))
                values.fill(head * steps + step, of_head(qkv[2], kv_head, key, TILE))

        queries.drain(grid.share)
        keys.drain(grid.share * steps)
        values.drain(grid.share * steps)

    def compute(warpgroup: jax.Array, turn: Turns) -> None:
        half, own = pl.ds(warpgroup * HALF, HALF), pl.ds(first + warpgroup * HALF, HALF)
        starts = tiles.vector(sight.starts.at[row, own], 0) - position
        latest_start = sight.starts[row, own.start + HALF - 1]
        unmasked = jnp.maximum(lax.div(position + TILE - latest_start, TILE), 1)

        def attend(head: jax.Array, total: Any) -> None:
            [q], done = queries.wait(head), head * steps

            def scores(step: Any, earlier_weights: jax.Array | None = None) -> jax.Array:
                """Also starts to add the earlier step's weighted values, and does not wait."""

                def into(product: Any) -> jax.Array:
                    [k] = keys.wait(done + step)
                    with turn:
                        plgpu.wgmma(product, q.at[half], k.transpose((1, 0)))
                        if adds := earlier_weights is not None:
                            plgpu.wgmma(total, earlier_weights, *values.at(done + step - 1))
                    return plgpu.wgmma_accumulator_load(product, wait_n=int(adds))

                found = pl.run_scoped(into, plgpu.ACC((HALF, TILE)))
                keys.free(done + step)
                return found

            def from_starts(x: jax.Array, step: Any) -> jax.Array:
                return jnp.where(indices(1, x) >= spread(starts + step * TILE, 0, x), x, -jnp.inf)

            def later_step(masked: bool, step: jax.Array, carry: tuple) -> tuple:
                weights, earlier_top, sums = carry
                x = scores(step, weights)
                x = from_starts(x, step) if masked else x
                top = jnp.maximum(earlier_top, x.max(axis=1) * scale)
                weights, fade = jnp.exp2(x * scale - spread(top, 0, x)), jnp.exp2(earlier_top - top)
                sums = sums * fade + weights.sum(axis=1)
                # With no branch here, ptxas would wait for `total` before the softmax.
                values.wait(done + step)
                so_far = total[...]
                values.free(done + step - 1)
                total[...] = so_far * spread(fade, 0, so_far)
                return weights.astype(q.dtype), top, sums

            x = from_starts(scores(0), 0)
            x = jnp.where(indices(1, x) <= indices(0, x) + half.start, x, -jnp.inf)
            top = x.max(axis=1) * scale
            weights = jnp.exp2(x * scale - spread(top, 0, x))
            carry = weights.astype(q.dtype), top, weights.sum(axis=1)
            values.wait(done)
            carry = lax.fori_loop(1, unmasked, partial(later_step, False), carry)
            weights, top, sums = lax.fori_loop(unmasked, steps, partial(later_step, True), carry)
            queries.free(head)
            plgpu.wgmma(total, weights, *values.at(done + steps - 1))
            log_sums[row, first_head + head, own] = top + jnp.log(sums) * LOG2_E
            result = total[...]
            values.free(done + steps - 1)
            target = of_head(context, first_head + head, token + half.start, HALF)
            tiles.store(result * spread(1 / sums, 0, result), staging.at[half], target)

        @pl.loop(0, grid.share)
        def _(head: jax.Array) -> None:
            pl.run_scoped(partial(attend, head), plgpu.ACC((HALF, HEAD_DIM)))

    return fetch, compute
