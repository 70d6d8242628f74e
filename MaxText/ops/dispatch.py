"""Takes tokens to the devices that hold their experts, and brings the results back.

An item is one token's choice of one expert. `experts` is int32 [rows, length, choices], with the
number of experts for padding.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from MaxText.ops.fp8 import BLOCK
from MaxText.ops.routed_swiglu import Buffer, Queue
from MaxText.ops.slots import ROUTES, Slots, queue_up
from MaxText.parallel.collectives import all_gather, all_to_all, reduce_scatter
from MaxText.parallel.mesh import CONTEXT, EXPERT, FSDP, PIPELINE


def capacity(length: int, choices: int, count: int, factor: float) -> int:
    """The most tokens of one row that one expert takes."""
    return min(max(int(math.ceil(length * choices / count) * factor), 1), length)


class WithCapacity:
    """Each expert takes a row's earliest tokens, so no mesh or slicing changes which it drops."""

    def __init__(self, experts: jax.Array, count: int, factor: float) -> None:
        rows, length, choices = experts.shape
        room, experts = capacity(length, choices, count, factor), experts.reshape(rows, -1)
        places, sizes = queue_up(experts, count)
        each = rows * room + -(rows * room) % BLOCK  # as eight-bit matmuls need
        wanted = experts * each + jnp.arange(rows)[:, None] * room + places
        slots = Slots.assign(wanted, (experts < count) & (places < room), count * each)
        self._slots = checkpoint_name(slots, ROUTES)
        self._count, self._tokens = count, rows * length
        self.dropped = jnp.sum(jnp.maximum(sizes - room, 0))
        self.percent_filled = min(100 * experts.size // (count * each), 100)
        """Of the slots, if the load is even."""

    def send(self, x: jax.Array) -> jax.Array:
        """[tokens or items, width] -> [this device's experts, slots, width], zero where empty"""
        buffer = self._slots.spread(x).reshape(self._count, -1, x.shape[1])
        return all_to_all(buffer, EXPERT, split=0, join=1)

    def bring_back(self, results: jax.Array) -> jax.Array:
        """The transpose of `send`: [tokens, width], summed over each token's experts."""
        buffer = all_to_all(results, EXPERT, split=1, join=0)
        return self._slots.collect(buffer.reshape(-1, buffer.shape[2]), self._tokens)


class Dropless:
    """Every device of the expert axis gets every token, once, and picks out its own items.

    Exchanges have fixed sizes, and all tokens may choose one device, so none could send less.
    """

    def __init__(self, experts: jax.Array, count: int, fused: bool, key: str) -> None:
        devices, choices = lax.axis_size(EXPERT), experts.shape[2]
        local, self._key, self.dropped = count // devices, key, jnp.int32(0)
        # Each is sent the choices in its own numbering. A rehearsal, which gets back what it sent,
        # then has an even load, and not that of its own experts over and over.
        numbered = experts.reshape(1, -1, choices) - local * jnp.arange(devices)[:, None, None]
        arrived = all_to_all(numbered.reshape(-1, choices), EXPERT)
        # A pipeline's stage gathers its weights beforehand.
        gathers = lax.axis_size((FSDP, CONTEXT)) > 1 and lax.axis_size(PIPELINE) == 1
        most = len(arrived) * min(choices, local)
        self.buffer = Buffer.of(local, experts.size, most, fused=fused, groups_axis=int(gathers))
        self.queue = Queue.of(arrived, local, self.buffer)

    def send(self, x: jax.Array) -> jax.Array:
        """[tokens or items, width] -> those of all the devices"""
        return all_gather(x, EXPERT, key=f"{self._key}/dispatch")

    def bring_back(self, results: jax.Array) -> jax.Array:
        return reduce_scatter(results, EXPERT, key=f"{self._key}/combine")
