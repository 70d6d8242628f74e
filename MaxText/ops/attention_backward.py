"""Our backward attention kernel for Hopper. A block keeps a tile of keys and values, and their
gradients. It goes through the queries that see them, of several heads, half a tile at a time.

Scores are transposed, so that each warpgroup has its own keys. The queries' gradient needs both
halves of the keys, so it comes a step late, and is added to a float32 array that all blocks share.
"""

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

_LEAST_BLOCKS = 250
_SLOTS = 3


@partial(jax.jit, static_argnums=(4, 5))  # so that all layers share one lowering
def backward(
    qkv: tuple, sight: Sight, results: tuple, gradient: jax.Array, scale: float, usual_keys: float
) -> tuple[jax.Array, ...]:
    """The gradients of the queries, keys and values. `results` are the forward kernel's."""
    (q, k, _), (context, log_sums) = qkv, results
    grid = Grid.of(q, k, k.shape[1], _LEAST_BLOCKS)
    means = jnp.sum(context.astype("float32") * gradient, axis=-1).swapaxes(1, 2)
    # Fused with the stacking, the sum would be taken by single threads.
    statistics = jnp.stack([log_sums, lax.optimization_barrier(means)], axis=2)
    matrices = [tiles.as_matrix(x) for x in (*qkv, gradient)]
    by_share = jax.ShapeDtypeStruct((len(matrices[1]), grid.shares * HEAD_DIM), k.dtype)
    by_query = shared(_SLOTS, HALF, HEAD_DIM)
    scratch = [
        Ring.of(*[shared(1, TILE, HEAD_DIM)] * 2),
        Ring.of(by_query, by_query, plgpu.SMEM((_SLOTS, 2, HALF), jnp.float32)),
        shared(2, TILE, HALF),
        plgpu.Barrier(num_arrivals=2),
        shared(2, HALF, HALF, dtype="float32"),
    ]
    kernel = partial(_kernel, grid, scale)
    launch = tiles.launch(kernel, "flash_attention_backward", [by_share] * 2, grid, scratch)
    # Plain zeros would be made once for all layers, kept, and copied for each.
    dq = jax.new_ref(tiles.as_matrix(gradient.astype("float32") * 0))
    with declare_flops(round(10 * q.size * usual_keys)):
        parts = launch(matrices, statistics, sight, dq)
    dk, dv = (x.reshape(*k.shape[:3], -1, HEAD_DIM).sum(axis=3) for x in parts)
    return (jax.freeze(dq) * scale).astype(q.dtype).reshape(q.shape), dk, dv


def _kernel(
    grid: Grid, scale: float, matrices: list, statistics: Any, sight: Any, *refs: Any
) -> tuple[Callable, Callable]:
    dq, dk, dv, kept, passing, dscores, dscores_written, staging = refs
    row, tile, first_head, kv_head = grid.place()
    first_key, first_query = tile * TILE, sight.positions[0]
    key_token, row_token = row * grid.tiles * TILE + first_key, row * sight.starts.shape[1]
    nearest = jnp.maximum(first_key, first_query)
    halves = lax.div(
        jnp.maximum(sight.ends[row, first_key + TILE - 1] - nearest + HALF - 1, 0), HALF
    )
    steps = halves * grid.share
    # A wave of blocks that start together ends staggered, and the next one the other way round.
    # So all are at the same queries, which stay in the cache.
    rising = lax.div(lax.axis_index("block"), tiles.SMS) & 1
    origin = nearest - first_query + (1 - rising) * (halves - 1) * HALF

    def query_and_head(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        passed, head = tiles.divided(step, grid.share)
        return origin + (2 * rising - 1) * passed * HALF, first_head + head

    def fetch() -> None:
        q, k, v, gradient = matrices
        kept.fill(0, *(of_head(x, kv_head, key_token, TILE) for x in (k, v)))

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            query, head = query_and_head(step)
            own = (of_head(x, head, row_token + query, HALF) for x in (q, gradient))
            passing.fill(step, *own, statistics.at[row, head, :, pl.ds(query, HALF)])

        passing.drain(steps)

    def compute(warpgroup: jax.Array, turn: Turns, dk_total: Any, dv_total: Any) -> None:
        own = pl.ds(first_key + warpgroup * HALF, HALF)
        ends, earliest_end = tiles.vector(sight.ends.at[row, own], 0), sight.ends[row, own.start]
        k, v = kept.wait(0)

        def half(step: jax.Array) -> Any:
            """It only seems to vary, or LLVM would keep every matmul's addresses, and spill."""
            return pl.ds((warpgroup + ((step + 1) >> 30)) * HALF, HALF)

        def masked(x: jax.Array, query: jax.Array) -> jax.Array:
            at = spread(tiles.vector(sight.positions.at[pl.ds(query, HALF)], 1), 1, x)
            seen = (at >= indices(0, x) + own.start) & (at < spread(ends, 0, x))
            return jnp.where(seen, x, -jnp.inf)

        def weights_and_dscores(step: jax.Array, scores: Any, dweights: Any) -> tuple:
            q, gradient, numbers = passing.wait(step)
            with turn:
                plgpu.wgmma(scores, k.at[half(step)], q.transpose((1, 0)))
                plgpu.wgmma(dweights, v.at[half(step)], gradient.transpose((1, 0)))
            log_sums = tiles.vector(numbers.at[0], 1)
            x = plgpu.wgmma_accumulator_load(scores, wait_n=1)
            x = x * (scale * LOG2_E) - spread(log_sums, 1, x)
            position = first_query + (query := query_and_head(step)[0])
            at_an_edge = (position < own.start + HALF) | (position + HALF > earliest_end)
            weights = jnp.exp2(lax.cond(at_an_edge, partial(masked, x, query), lambda: x))
            means = spread(tiles.vector(numbers.at[1], 1), 1, x)
            return weights.astype(q.dtype), (weights * (dweights[...] - means)).astype(q.dtype)

        def start_dq(step: jax.Array, product: Any) -> None:
            plgpu.wgmma(product, dscores.at[step & 1].transpose((1, 0)), k.at[:, half(step)])

        def add_dq(step: jax.Array, values: jax.Array) -> None:
            query, head = query_and_head(step)
            target = of_head(dq, head, row_token + query, HALF).at[:, half(step)]
            tiles.store(
                values, staging.at[warpgroup], target, predicate=step >= 0, reduction_op="add"
            )

        def gradients(step: jax.Array, weights: jax.Array, ds: jax.Array, product: Any) -> None:
            q, gradient, _ = passing.at(step)
            plgpu.barrier_wait(dscores_written)  # and the ones before them have been read
            with turn:
                start_dq(step - 1, product)
                dscores[step & 1, half(step)] = ds
                plgpu.wgmma(dv_total, weights, gradient)
                plgpu.wgmma(dk_total, ds, q)
            add_dq(step - 1, plgpu.wgmma_accumulator_load(product, wait_n=2))
            plgpu.barrier_arrive(dscores_written)
            plgpu.wgmma_wait(0)
            passing.free(step)

        def last_dq(product: Any) -> None:
            plgpu.barrier_wait(dscores_written)
            start_dq(steps - 1, product)
            add_dq(steps - 1, product[...])

        square = plgpu.ACC((HALF, HALF))
        plgpu.barrier_arrive(dscores_written)

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            found = pl.run_scoped(partial(weights_and_dscores, step), square, square)
            pl.run_scoped(partial(gradients, step, *found), square)

        pl.run_scoped(last_dq, square)
        for total, target in (dv_total[...], dv), (dk_total[...] * scale, dk):
            share, token = lax.div(first_head, grid.share), key_token + warpgroup * HALF
            tiles.store(total, v.at[half(steps)], of_head(target, share, token, HALF))

    totals = [plgpu.ACC((HALF, HEAD_DIM))] * 2
    return fetch, lambda *role: pl.run_scoped(partial(compute, *role), *totals)
