"""What our two attention kernels for Hopper share.

A block has three warpgroups. One fetches operands. Each of the other two computes for half of the
block's tile, and they take turns on the tensor cores, so that one's softmax is beside the other's
matmuls. Arrays reach a kernel as matrices, of [rows * tokens, heads * HEAD_DIM].
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.ops.mosaic import launcher, swizzled

HEAD_DIM = 128
TILE = 128
"""Tokens. The numbers of queries and keys, and the first query's position, are multiples of it."""
HALF = TILE // 2
LOG2_E = math.log2(math.e)
SMS = 132

_LAYOUT = plgpu.Layout.WGMMA
_SHARES_IN_A_BAND = 8


class Sight(NamedTuple):
    """Who sees whom, in positions among the keys. A query sees no key after its own position."""

    positions: jax.Array
    """[queries], consecutive."""
    starts: jax.Array
    """[rows, queries]: the first key that each sees. It never falls along a row."""
    ends: jax.Array
    """[rows, keys]: no query sees it from here on. It never falls, nor passes the last query."""


class Grid(NamedTuple):
    """A block takes one tile of one row, for a share of the query heads that have one KV head."""

    rows: int
    tiles: int
    heads: int
    group: int
    share: int

    @classmethod
    def of(cls, q: jax.Array, k: jax.Array, tokens: int, least_blocks: int) -> "Grid":
        """Shares are as large as leaves enough blocks to keep all SMs busy to the end."""
        (rows, _, heads, _), tiles = q.shape, tokens // TILE
        group, most = heads // k.shape[2], max(rows * tiles * heads // least_blocks, 1)
        return cls(rows, tiles, heads, group, max(n for n in range(1, most + 1) if group % n == 0))

    @property
    def shares(self) -> int:
        return self.heads // self.share

    def place(self) -> tuple[jax.Array, ...]:
        """This block's row, tile, first query head and KV head. A few shares go through their
        tiles together, so that their operands stay in the cache."""
        together = math.gcd(self.rows * self.shares, _SHARES_IN_A_BAND)
        band, within = divided(lax.axis_index("block"), together * self.tiles)
        tile, member = divided(within, together)
        row, share = divided(band * together + member, self.shares)
        return row, tile, share * self.share, lax.div(share * self.share, self.group)


class Ring(NamedTuple):
    """Slots of shared memory, which are filled, used and freed in the order of their steps."""

    buffers: Any
    filled: Any
    freed: Any

    @classmethod
    def of(cls, *buffers: Any) -> "Ring":
        """Each buffer has the slots as its first dimension."""
        barriers = (len(buffers), 2)
        slots = buffers[0].shape[0]
        return cls(buffers, *(plgpu.Barrier(num_arrivals=n, num_barriers=slots) for n in barriers))

    @property
    def slots(self) -> int:
        return self.buffers[0].shape[0]

    def fill(self, step: Any, *sources: Any) -> None:
        slot = lax.rem(step, self.slots)
        pl.when(step >= self.slots)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        for source, buffer in zip(sources, self.at(step), strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, self.filled.at[slot])

    def drain(self, steps: Any) -> None:
        pl.loop(0, jnp.minimum(steps, self.slots))(lambda n: plgpu.barrier_wait(self.freed.at[n]))

    def wait(self, step: Any) -> list:
        plgpu.barrier_wait(self.filled.at[lax.rem(step, self.slots)])
        return self.at(step)

    def at(self, step: Any) -> list:
        return [buffer.at[lax.rem(step, self.slots)] for buffer in self.buffers]

    def free(self, step: Any) -> None:
        plgpu.barrier_arrive(self.freed.at[lax.rem(step, self.slots)])


class Turns(NamedTuple):
    """`with` it, a computing warpgroup starts its matmuls. Both must take as many turns."""

    barriers: Any
    warpgroup: jax.Array

    def __enter__(self) -> None:
        plgpu.barrier_wait(self.barriers.at[self.warpgroup])

    def __exit__(self, *_: object) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - self.warpgroup])


def launch(kernel: Callable, name: str, out_type: Any, grid: Grid, scratch: list) -> Callable:
    """`kernel` takes its references, and gives the two functions that fetch and compute."""

    def by_role(*refs: Any) -> None:
        fetch, compute = kernel(*refs[:-1])
        turns = Turns(refs[-1], warpgroup := lax.axis_index("warpgroup"))

        def fetching() -> None:
            plgpu.set_max_registers(24, action="decrease")
            fetch()

        def computing() -> None:
            plgpu.set_max_registers(240, action="increase")
            pl.when(warpgroup == 1)(turns.__exit__)
            compute(warpgroup, turns)
            pl.when(warpgroup == 0)(turns.__enter__)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(warpgroup < 2, computing, fetching)

    return launcher(
        by_role,
        name,
        out_type,
        {"block": grid.rows * grid.shares * grid.tiles},
        own_barriers=True,
        num_threads=3,
        thread_name="warpgroup",
        scratch_types=[*scratch, plgpu.Barrier(num_barriers=2)],
    )


def shared(*shape: int, dtype: Any = "bfloat16") -> Any:
    dtype = jnp.dtype(dtype)
    return plgpu.SMEM(shape, dtype, transforms=swizzled(128 // dtype.itemsize, dtype))


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[2] * HEAD_DIM)


def of_head(matrix: Any, head: Any, token: Any, tokens: int) -> Any:
    return matrix.at[pl.ds(token, tokens), pl.ds(head * HEAD_DIM, HEAD_DIM)]


def store(values: jax.Array, staging: Any, target: Any, **options: Any) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staging[...] = values.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, target, **options)


def vector(ref: Any, axis: int) -> jax.Array:
    """Loads a value for each row (0) or column (1) of a matmul's result."""
    return plgpu.load(ref, layout=_LAYOUT.reduce(1 - axis), optimized=False)


def spread(values: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, (axis,)), _LAYOUT)


def indices(axis: int, like: jax.Array) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, axis, layout=_LAYOUT)


def divided(x: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of what is not negative, in fewer instructions."""
    return lax.div(x, by), lax.rem(x, by)
