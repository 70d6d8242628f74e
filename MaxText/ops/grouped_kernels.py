"""The Mosaic GPU kernel of a grouped matmul, for Hopper. A tile of rows is in one group.

A stack of matrices has a `layout`, such as "gkn": the order of its groups (g), the dimension that
is summed over (k) and the results' columns (n). In eight bits, k must come last in every operand.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.ops.mosaic import launcher, swizzled

TILE = 128
"""Rows. Each group is padded to a multiple of it."""

_HALF = 64  # of a tile's rows, for a warpgroup, and the columns that are stored at a time
_STEP_BYTES = 128  # of the summed dimension at a time
_BAND = 8  # tiles whose blocks run together, and so find each other's operands in the cache
_STAGES = 4
# A block takes a few tiles, so that it fetches for one while it stores another.
_MOST_TILES_IN_A_BLOCK, _STEPS_IN_A_BLOCK, _NEIGHBOURS, _SMS = 4, 128, 32, 132


class _Operands(NamedTuple):
    """Matrices of one shape. The first left one multiplies the first right one, and so on."""

    arrays: Sequence[jax.Array]
    summed_axis: int


class _Tile(NamedTuple):
    """Where it is in the result, and where its operands start: (summed dimension, the other)."""

    row: Any
    column: Any
    left: tuple[Any, Any]
    right: tuple[Any, Any]
    steps: Any


@partial(jax.jit, static_argnames="layout")  # so that all layers share one lowering
def rows_times_matrices(
    xs: Sequence[jax.Array],
    stacks: Sequence[jax.Array],
    sizes: jax.Array,
    scale: jax.Array | None = None,
    *,
    layout: str,
) -> jax.Array:
    """The sum, over the pairs, of each group's rows @ its matrix. Later rows give zeros."""
    step, wanted = _step(xs[0]), stacks[0].shape[layout.index("n")]
    multiples = [{"g": 1, "k": step, "n": _HALF}[each] for each in layout]
    xs, stacks = [_padded(x, 1, step) for x in xs], [_padded(each, *multiples) for each in stacks]
    groups, depth, width = (stacks[0].shape[layout.index(each)] for each in "gkn")
    tiles, columns = len(xs[0]) // TILE, math.gcd(width, 256)
    owners = jnp.sum(jnp.arange(tiles)[:, None] * TILE >= jnp.cumsum(sizes), axis=1, dtype="int32")

    def locate(owners: Any, number: jax.Array) -> _Tile:
        down, across = plgpu.planar_snake(number, (tiles, width // columns), 0, _BAND)
        group, row, column = owners[down], down * TILE, across * columns
        right = (group * depth, column) if "gk" in layout else (0, group * width + column)
        steps = (group < groups).astype("int32") * (depth // step)
        return _Tile(row, column, (0, row), right, steps)

    right = _Operands([as_matrix(each, layout) for each in stacks], int(layout.endswith("k")))
    shape, usual_steps = (len(xs[0]), width), len(xs) * depth // step
    result = _product(_Operands(xs, 1), right, owners, scale, locate, shape, columns, usual_steps)
    return result[:, :wanted]


@partial(jax.jit, static_argnames=("rows_axis", "groups_axis"))
def rows_times_rows(
    a: jax.Array,
    b: jax.Array,
    sizes: jax.Array,
    scale: jax.Array | None = None,
    *,
    rows_axis: int,
    groups_axis: int,
) -> jax.Array:
    """For each group, its rows of `a` transposed @ its rows of `b`, stacked on `groups_axis`, which
    is 0 or 1. With a `rows_axis` of 1, both are given transposed."""
    other, order, step = 1 - rows_axis, -1 if rows_axis else 1, _step(a)
    wanted = [slice(a.shape[other]), slice(b.shape[other])]
    a, b = _padded(a, *(1, TILE)[::order]), _padded(b, *(1, _HALF)[::order])
    groups, height, width = len(sizes), a.shape[other], b.shape[other]
    edges, columns = jnp.pad(jnp.cumsum(sizes), (1, 0)), math.gcd(width, 256)
    grid = height // TILE, width // columns

    def locate(edges: Any, number: jax.Array) -> _Tile:
        group, within = lax.div(number, math.prod(grid)), lax.rem(number, math.prod(grid))
        down, across = plgpu.planar_snake(within, grid, 0, _BAND)
        first, row, column = edges[group], down * TILE, across * columns
        place = (row, group * width + column) if groups_axis else (group * height + row, column)
        return _Tile(*place, (first, row), (first, column), lax.div(edges[group + 1] - first, step))

    shape = (height, groups * width) if groups_axis else (groups * height, width)
    left, right = _Operands([a], rows_axis), _Operands([b], rows_axis)
    usual_steps = a.shape[rows_axis] // (groups * step)
    result = _product(left, right, edges, scale, locate, shape, columns, usual_steps)
    stacked = (height, groups, width) if groups_axis else (groups, height, width)
    wanted.insert(groups_axis, slice(groups))
    return result.reshape(stacked)[tuple(wanted)]


def as_matrix(stack: jax.Array, layout: str) -> jax.Array:
    """With the groups' matrices one below the other, or side by side, as they lie in memory."""
    return stack.reshape(-1, stack.shape[2]) if layout[0] == "g" else stack.reshape(len(stack), -1)


def _step(x: Any) -> int:
    return _STEP_BYTES // x.dtype.itemsize


def _padded(x: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % each) for size, each in zip(x.shape, multiples, strict=True)])


def _product(
    left: _Operands,
    right: _Operands,
    table: jax.Array,
    scale: jax.Array | None,
    locate: Callable[[Any, jax.Array], _Tile],
    shape: tuple[int, int],
    columns: int,
    usual_steps: int,
) -> jax.Array:
    """Two warpgroups each multiply half of a tile's rows, while a third fetches the operands."""
    step, result = _step(left.arrays[0]), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    blocks, for_each_tile = _blocks(math.prod(shape) // (TILE * columns), usual_steps)
    sides = (left, TILE), (right, columns)

    def kernel(sources: list, table: Any, scales: list, target: Any, *scratch: Any) -> None:
        *stages, staging, filled, freed = scratch
        warpgroup = lax.axis_index("warpgroup")

        # `done` counts steps, over all of the block's tiles.
        def fetch(number: jax.Array, done: jax.Array) -> jax.Array:
            tile = locate(table, number)

            def one_step(pair: tuple, index: jax.Array, done: jax.Array) -> jax.Array:
                stage = lax.rem(done, _STAGES)
                pl.when(done >= _STAGES)(lambda: plgpu.barrier_wait(freed.at[stage]))
                starts = tile.left, tile.right
                for ref, own, (summed, kept), (side, size) in zip(
                    pair, stages, starts, sides, strict=True
                ):
                    window = pl.ds(summed + index * step, step), pl.ds(kept, size)
                    part = ref.at[window[:: -1 if side.summed_axis else 1]]
                    plgpu.copy_gmem_to_smem(part, own.at[stage], filled.at[stage])
                return done + 1

            for pair in zip(*sources, strict=True):
                done = lax.fori_loop(0, tile.steps, partial(one_step, pair), done)
            return done

        def multiply(number: jax.Array, done: jax.Array) -> jax.Array:
            tile, half = locate(table, number), pl.ds(warpgroup * _HALF, _HALF)
            stop = done + tile.steps * len(left.arrays)

            def free_the_step_before(now: jax.Array) -> None:
                stage = lax.rem(now + _STAGES - 1, _STAGES)
                pl.when(now > done)(lambda: plgpu.barrier_arrive(freed.at[stage]))

            def into(total: Any) -> None:
                @pl.loop(done, stop)
                def _(now: jax.Array) -> None:
                    stage = lax.rem(now, _STAGES)
                    a, b = (each.at[stage] for each in stages)
                    a = a.at[half] if left.summed_axis else a.at[:, half].transpose((1, 0))
                    plgpu.barrier_wait(filled.at[stage])
                    plgpu.wgmma(total, a, b.transpose((1, 0)) if right.summed_axis else b)
                    plgpu.wgmma_wait(1)
                    free_the_step_before(now)

                values = total[...]
                free_the_step_before(stop)
                values = (values * scales[0][0] if scales else values).astype(result.dtype)
                rows = pl.ds(tile.row + warpgroup * _HALF, _HALF)
                for count, start in enumerate(range(0, columns, _HALF)):
                    slot = staging.at[warpgroup, count % 2]
                    plgpu.wait_smem_to_gmem(int(columns > _HALF), wait_read_only=True)
                    slot[...] = values[:, start : start + _HALF]
                    plgpu.commit_smem()
                    place = target.at[rows, pl.ds(tile.column + start, _HALF)]
                    plgpu.copy_smem_to_gmem(slot, place)

            pl.run_scoped(into, plgpu.ACC((_HALF, columns), jnp.float32))
            return stop

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            used = jnp.minimum(for_each_tile(fetch), _STAGES)
            pl.loop(0, used)(lambda stage: plgpu.barrier_wait(freed.at[stage]))

        @pl.when(warpgroup < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            for_each_tile(multiply)
            plgpu.wait_smem_to_gmem(0)

    def shared(shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=swizzled(_STEP_BYTES // dtype.itemsize, dtype))

    scratch = [
        shared((_STAGES, *(step, size)[:: -1 if side.summed_axis else 1]), side.arrays[0].dtype)
        for side, size in sides
    ]
    scratch += [shared((2, 2, _HALF, _HALF), result.dtype)]
    scratch += [plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)] * 2
    threads: dict = {"num_threads": 3, "thread_name": "warpgroup", "scratch_types": scratch}
    launch = launcher(kernel, "grouped_gemm", result, {"block": blocks}, **threads)
    scales = [] if scale is None else [scale.astype("float32")[None]]
    return launch([list(left.arrays), list(right.arrays)], table, scales)


def _blocks(tiles: int, usual_steps: int) -> tuple[int, Callable]:
    """How many there are, and what folds a function over the numbers of one's tiles.

    Neighbours take neighbouring tiles in turn. The last blocks have one each, so that all SMs end
    together, and those are the first tiles, since the last may be empty.
    """
    each = min(max(_STEPS_IN_A_BLOCK // max(usual_steps, 1), 1), _MOST_TILES_IN_A_BLOCK)
    long = max(tiles - _SMS * each, 0) // (each * _NEIGHBOURS) * _NEIGHBOURS

    def for_each_tile(function: Callable) -> jax.Array:
        block = lax.axis_index("block")
        before = jnp.minimum(block - lax.rem(block, _NEIGHBOURS), long)  # in earlier long runs
        first = tiles - 1 - block - before * (each - 1)
        count = 1 + (block < long).astype("int32") * (each - 1)
        return lax.fori_loop(
            0, count, lambda turn, done: function(first - turn * _NEIGHBOURS, done), jnp.int32(0)
        )

    return tiles - long * (each - 1), for_each_tile
