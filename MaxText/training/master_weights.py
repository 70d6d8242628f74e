"""Float32 master weights, held as the bfloat16 that matmuls use and the 16 low bits it lacks.

The step then needs no cast and no second copy of the weights, and no bit of a number is lost.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from MaxText.config.schema import ComputeConfig
from MaxText.models.decoder import Decoder
from MaxText.parallel.weights import Amax, map_weights
from MaxText.training.optimizer import TrainState
from MaxText.training.spikes import Spikes

_ROUNDING = 0x8000  # half of a bfloat16's last place
_NAN = 0x7FC00000


class RunningState(NamedTuple):
    """A TrainState as the step takes it."""

    model: Decoder
    low_bits: Decoder
    """With None for each weight that `model` holds whole."""
    adam: optax.ScaleByAdamState
    amax_history: dict[str, Amax] | None = None
    spikes: Spikes | None = None
    reference: Decoder | None = None


@jax.jit
def _split(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Both parts are cut from the sum. Given a float's own low bits to store, CUDA 13.0's ptxas
    # converts its value to an integer instead, and small updates are lost.
    bits = lax.bitcast_convert_type(weight, jnp.uint32)
    # A GPU's NaN is all ones after the sign, which rounding would carry into -0.0.
    bits = lax.select(weight != weight, lax.full_like(bits, _NAN), bits) + _ROUNDING
    nearest = (bits >> 16).astype(jnp.uint16)
    return lax.bitcast_convert_type(nearest, jnp.bfloat16), bits.astype(jnp.uint16)


@jax.jit
def _join(high: jax.Array, low: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(high, jnp.uint16).astype(jnp.uint32) << 16 | low
    return lax.bitcast_convert_type(bits - _ROUNDING, jnp.float32)


def split(state: TrainState, compute: ComputeConfig, *, consume: bool = False) -> RunningState:
    """`consume` frees each array as soon as it is converted, so no more memory is needed."""
    worth_it = (compute.weight_dtype, compute.dtype) == ("float32", "bfloat16")
    wanted = map_weights(  # a frozen matrix is bfloat16 already
        lambda w, placement: worth_it and bool(placement.axes) and w.dtype == "float32", state.model
    )
    arrays, structure = jax.tree.flatten(state.model)
    pairs = [
        _converted(_split, consume, array) if is_split else (array, None)
        for array, is_split in zip(arrays, jax.tree.leaves(wanted), strict=True)
    ]
    high, low = (jax.tree.unflatten(structure, part) for part in zip(*pairs, strict=True))
    return RunningState(high, low, *state[1:])


def join(state: RunningState, *, consume: bool = False) -> TrainState:
    model = jax.tree.map(
        lambda high, low: high if low is None else _converted(_join, consume, high, low),
        state.model,
        state.low_bits,
    )
    return TrainState(model, *state[2:])


def free_joined(whole: TrainState, state: RunningState) -> None:
    """Frees the weights that `join` made of `state`, and none that the two share."""
    jax.tree.map(lambda weight, low: low is None or weight.delete(), whole.model, state.low_bits)


def _converted(function: Any, consume: bool, *arrays: jax.Array) -> Any:
    result = function(*arrays)
    if consume:
        for array in arrays:
            array.delete()
    return result
