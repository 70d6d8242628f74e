"""Keeps a stretch of JAX's memory pool free for the step.

A step's temporaries are one allocation. To make, load or save the state leaves holes between its
arrays, of about twice the largest, so a step that fits the pool may still find no room.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

_FOR_SMALL_ARRAYS = 64 * 2**20
"""Batches and metrics take a hole if there is one, and otherwise cut the stretch in two."""


def is_half_full(device: jax.Device) -> bool:
    """If not, there is room for a copy of all that it holds."""
    memory = device.memory_stats() or {}
    return 2 * memory.get("bytes_in_use", 0) > memory.get("bytes_limit", math.inf)


def needs_compacting(device: jax.Device, stretch_bytes: int) -> bool:
    """Allocators that have no holes report no free block."""
    memory = device.memory_stats() or {}
    if not (largest := memory.get("largest_free_block_bytes")):
        return False
    if memory["bytes_limit"] - memory["pool_bytes"] >= stretch_bytes:  # a pool that grows
        return False
    # Ask for a margin only if compacting is sure to give one, or it would precede every step. It
    # may give more than is free, as an array keeps the rest of a hole that it nearly fills.
    spare = memory["pool_bytes"] - memory["bytes_in_use"] - stretch_bytes
    margin = _FOR_SMALL_ARRAYS if spare >= 2 * _FOR_SMALL_ARRAYS else 0
    return largest < stretch_bytes + margin


def compacted(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The same values side by side, by way of the host. It frees the arrays, and needs no peer."""
    devices = arrays[0].sharding.addressable_devices
    on_the_host = [
        {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
        for array in arrays
    ]
    for array in arrays:
        array.delete()
    spacers = [jax.device_put(np.zeros(_FOR_SMALL_ARRAYS, "uint8"), each) for each in devices]
    moved = [_on_devices(shards, like) for shards, like in zip(on_the_host, arrays, strict=True)]
    for spacer in jax.block_until_ready(spacers):
        spacer.delete()
    return moved


def _on_devices(shards: dict[jax.Device, np.ndarray], like: jax.Array) -> jax.Array:
    # One array at a time, since XLA pins host memory for every copy in flight.
    own = jax.block_until_ready(jax.device_put([*shards.values()], [*shards]))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, own)
