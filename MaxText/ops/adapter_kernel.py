"""A Mosaic GPU kernel for Hopper: elementwise arithmetic, and the thin matmuls on both sides of it.

An adapter's matmuls take no time but that of reading or writing a wide matrix, so here they share
one pass. adapted_swiglu.py calls it. Where it cannot run, each linear applies its own adapter.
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
from MaxText.toolkit import declare_bytes

TILE = 64

_LARGEST_RANK, _RANK_STEP = 32, 16  # what registers hold, and what an instruction sums over
_TILES_IN_A_BLOCK, _STAGES = 8, 2  # the fastest on an H100


class Pass(NamedTuple):
    """`function` takes each input plus `lefts[n] @ rights[n].T`."""

    function: Callable
    stored: tuple[int, ...]
    """Its first results are stored. For each, the number of the right factor to multiply it by."""
    with_lefts: bool
    """Whether each result is also transposed, and multiplied by the left factor of its number."""


class Results(NamedTuple):
    matrices: Any
    """The stored results. In eight bits they are divided by their scales."""
    amaxes: Any
    """Of those, and found only in eight bits."""
    times_rights: Any
    """[stored results, rows, rank]"""
    times_lefts: Any
    """[results, columns, rank]"""


def takes(rows: int, columns: int, rank: int) -> bool:
    return rows % TILE == columns % TILE == 0 and rank <= _LARGEST_RANK


@partial(jax.jit, static_argnums=(0, 1))  # so that all layers share one lowering
def run(what: Pass, dtype: Any, operands: tuple, scales: jax.Array) -> Results:
    """`operands` are the inputs, the left factors and the right ones."""
    inputs, lefts, rights = _padded(*operands)
    (rows, columns), count, rank = inputs[0].shape, len(what.stored), lefts.shape[2]
    grid, shaped = _grid(inputs[0]), jax.ShapeDtypeStruct
    types = Results(
        [shaped((rows, columns), dtype)] * count,
        shaped((count, *grid.values()), "float32"),
        shaped((grid["column"], count, rows, rank), lefts.dtype),
        shaped((grid["row"], len(lefts), columns, rank), "float32") if what.with_lefts else None,
    )

    def kernel(factors: Any, sources: list, targets: Results) -> None:
        _run_block(what, factors, sources, targets)

    launch = launcher(kernel, "adapted", [types], grid)
    [parts] = launch(1 / scales, [rights, *inputs, *[lefts.mT] * what.with_lefts, lefts])

    def summed(terms: jax.Array) -> jax.Array:
        return terms.sum(axis=0, dtype="float32")[..., : operands[1].shape[2]].astype(lefts.dtype)

    return Results(
        parts.matrices,
        parts.amaxes.max(axis=(1, 2)),
        summed(parts.times_rights),
        summed(parts.times_lefts) if what.with_lefts else None,
    )


@partial(jax.jit, static_argnums=0)
def run_again(
    what: Pass, operands: tuple, scales: jax.Array, matrices: list[jax.Array], needed: jax.Array
) -> list[jax.Array]:
    """Overwrites the matrices, if that is needed. `lax.cond` would wait for the host."""
    inputs, lefts, rights = _padded(*operands)

    def kernel(needed: Any, factors: Any, sources: list, targets: list) -> None:
        @pl.when(needed[0] != 0)
        def _() -> None:
            _run_block(what, factors, sources, Results(targets, None, None, None))

    def overwrite(targets: list) -> None:
        launch = launcher(kernel, "adapted_again", (), _grid(inputs[0]))
        launch(needed.astype("int32")[None], 1 / scales, [rights, *inputs, lefts], targets)

    with declare_bytes(0):  # it is seldom needed
        return pl.run_state(overwrite)(matrices)


def _padded(inputs: Sequence[jax.Array], *factors: jax.Array) -> tuple:
    more = [(0, 0), (0, 0), (0, -factors[0].shape[2] % _RANK_STEP)]
    return inputs, *(jnp.pad(each, more) for each in factors)


def _grid(x: Any) -> dict[str, int]:
    down, across = (size // TILE for size in x.shape)
    return {"row": down // math.gcd(down, _TILES_IN_A_BLOCK), "column": across}


def _plus_product(start: jax.Array, left: Any, right: Any) -> jax.Array:
    return pl.run_state(lambda total: plgpu.wgmma(total, left, right))(plgpu.ACC.init(start))


def _layout(columns: int, dtype: Any) -> tuple:
    return swizzled(math.gcd(columns, TILE), dtype)


def _run_block(what: Pass, factors: Any, sources: list, targets: Results) -> None:
    """A few tiles, one below the other, which all need the same rows of the right factors."""
    rights, *others = sources
    count, _, rank = rights.shape

    def with_own(own: Any, arrived: Any) -> None:
        rows = pl.ds(lax.axis_index("column") * TILE, TILE)
        plgpu.copy_gmem_to_smem(rights.at[:, rows], own, arrived)
        plgpu.barrier_wait(arrived)
        _run_tiles(what, factors, own, others, targets)

    shared = plgpu.SMEM((count, TILE, rank), rights.dtype, transforms=_layout(rank, rights.dtype))
    pl.run_scoped(with_own, shared, plgpu.Barrier())


def _run_tiles(what: Pass, factors: Any, rights: Any, sources: list, targets: Results) -> None:
    """The targets get this block's terms of each sum, unless it only writes the matrices again."""
    inputs, lefts = [ref for ref in sources if ref.ndim == 2], sources[-1]
    count, stored, rank = len(inputs), len(what.stored), rights.shape[2]
    steps = inputs[0].shape[0] // TILE // _grid(inputs[0])["row"]
    row, column = lax.axis_index("row"), lax.axis_index("column")
    own_factors, narrow = (
        [factors[n] for n in range(stored)],
        targets.matrices[0].dtype.itemsize == 1,
    )
    first_time, with_lefts = targets.times_rights is not None, targets.times_lefts is not None

    def spec(ref: Any, shape: tuple, place: Callable) -> plgpu.BlockSpec:
        layout = _layout(shape[-1], ref.dtype)
        return plgpu.BlockSpec(shape, lambda step: place(row * steps + step), transforms=layout)

    def wide(refs: Sequence) -> list[plgpu.BlockSpec]:
        return [spec(ref, (TILE, TILE), lambda down: (down, column)) for ref in refs]

    turned = [spec(lefts, (count, rank, TILE), lambda down: (0, 0, down))] * with_lefts
    in_specs = [*wide(inputs), *turned, spec(lefts, (count, TILE, rank), lambda down: (0, down, 0))]
    zeros = plgpu.layout_cast(jnp.zeros((TILE, rank), "float32"), plgpu.Layout.WGMMA)

    def tile(step: tuple, *arguments: Any) -> tuple:
        *refs, (amaxes, sums) = arguments
        tiles, (*turned, lefts), written = refs[:count], refs[count:-stored], refs[-stored:]
        loaded = (plgpu.load(ref, layout=plgpu.Layout.WGMMA).astype("float32") for ref in tiles)
        results = what.function(
            *(
                _plus_product(x, lefts.at[n], rights.at[n].transpose((1, 0)))
                for n, x in enumerate(loaded)
            )
        )
        for ref, x, factor in zip(written, results, own_factors, strict=False):
            ref[...] = (x * factor if narrow else x).astype(ref.dtype)  # the instruction saturates
        amaxes = list(map(jnp.maximum, amaxes, (abs(x).max(axis=1) for x in results)))
        results = [x.astype(lefts.dtype) for x in results]
        if with_lefts:  # only shared memory can be transposed, so they take the inputs' place
            for ref, x in zip(tiles, results, strict=True):
                ref[...] = x
            plgpu.commit_smem()
        rows = pl.ds((row * steps + step[0]) * TILE, TILE)
        for n, number in enumerate(what.stored if first_time else ()):
            product = _plus_product(zeros, results[n], rights.at[number])
            targets.times_rights[column, n, rows] = product.astype(lefts.dtype)
        return amaxes, [
            _plus_product(old, tiles[n].transpose((1, 0)), turned[0].at[n].transpose((1, 0)))
            for n, old in enumerate(sums)
        ]

    by_row = plgpu.layout_cast(jnp.zeros(TILE, "float32"), plgpu.Layout.WGMMA.reduce(1))
    amaxes, sums = plgpu.emit_pipeline(
        tile,
        grid=(steps,),
        in_specs=in_specs,
        out_specs=wide(targets.matrices),
        max_concurrent_steps=_STAGES,
        init_carry=([by_row] * (stored * (first_time and narrow)), [zeros] * (count * with_lefts)),
    )(*sources, *targets.matrices)
    for n, amax in enumerate(amaxes):
        targets.amaxes[n, row, column] = amax.max()
    for n, total in enumerate(sums):
        targets.times_lefts[row, n, pl.ds(column * TILE, TILE)] = total
