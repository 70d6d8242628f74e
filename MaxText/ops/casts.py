"""Casts the results of an elementwise function to FP8, with one scale for each.

FP8 tensor cores contract both operands' minor dimension, so a matrix that takes part in two
products is needed row by row, and column by column. XLA makes a pass over memory for each of
those, and one for the amax. On Hopper a kernel makes one pass for all three.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.ops import cast_kernel, fp8
from MaxText.ops.fp8 import E4M3, E5M2, Cast
from MaxText.ops.quantized import Quantized, quantize
from MaxText.ops.recipe import Recipe

_SAMPLED_ROWS = 64  # one in this many
_MARGINS = {E4M3: 8, E5M2: 256}  # of a guess over the sample's amax


def cast_results(
    function: Callable,
    inputs: Sequence[jax.Array],
    casts: Sequence[Cast],
    amaxes: Sequence[jax.Array | None],
    recipe: Recipe,
) -> tuple[list[Quantized], list[jax.Array]]:
    """`function` of the inputs in float32, cast, and the amax of each result that is watched.

    A result is scaled by its entry of `amaxes`. Where that is None, it must be watched, and its
    amax is guessed from a few rows. Only if the guess proves too low is it cast a second time.
    """
    casts, guessed = tuple(casts), [n for n, amax in enumerate(amaxes) if amax is None]
    scales = [
        fp8.scale_for(
            guessed_amax(function, inputs, n, each.dtype) if amax is None else amax, each.dtype
        )
        for n, (each, amax) in enumerate(zip(casts, amaxes, strict=True))
    ]
    watched, guesses = [n for n, each in enumerate(casts) if each.watched], jnp.stack(scales)

    if fused := _kernel_takes(inputs[0], recipe):
        matrices, found = cast_kernel.cast(function, casts, inputs, guesses)
        seen = list(found)
    else:
        results = function(*(x.astype("float32") for x in inputs))
        seen = [fp8.largest_magnitude(results[n]) for n in watched]
    for n in guessed:
        scales[n] = jnp.maximum(scales[n], fp8.scale_for(seen[watched.index(n)], casts[n].dtype))

    if not fused:
        plain = (fp8.cast(results[n], scales[n], each.dtype) for n, each in enumerate(casts))
        return [Quantized((x,), (s,), recipe) for x, s in zip(plain, scales, strict=True)], seen
    if guessed:
        final = jnp.stack(scales)
        needed = jnp.any(final != guesses)
        matrices = cast_kernel.cast_again(function, casts, inputs, final, matrices, needed)
    rest = iter(matrices)
    return [
        Quantized(tuple(next(rest) for _ in each.transposed), (scale,), recipe, each.transposed)
        for each, scale in zip(casts, scales, strict=True)
    ], seen


def guessed_amax(
    function: Callable, inputs: Sequence[jax.Array], result: int, dtype: Any
) -> jax.Array:
    samples = function(*(x[::_SAMPLED_ROWS].astype("float32") for x in inputs))
    return _MARGINS[dtype] * fp8.largest_magnitude(samples[result])


def in_both_layouts(
    x: jax.Array, recipe: Recipe, *, is_gradient: bool, amax: jax.Array
) -> Quantized:
    """As `quantize`. A trained matrix needs its gradient's two layouts together, so they are made
    in one pass. Others are needed in different passes, and either may be dropped as unused."""
    if not _kernel_takes(x, recipe):
        return quantize(x, recipe, is_gradient=is_gradient, amax=amax)
    dtype = E5M2 if is_gradient else E4M3
    scale, together = fp8.scale_for(amax, dtype), is_gradient and not recipe.frozen
    apart = Cast(dtype, by_columns=False), Cast(dtype, by_rows=False)
    passes = (_cast_once(x, each, scale) for each in ([Cast(dtype)] if together else apart))
    return Quantized(tuple(chain(*passes)), (scale,), recipe, (False, True))


def with_columns(x: Quantized) -> Quantized:
    """Adds the layout by columns to a matrix held by rows. XLA would too, but more slowly."""
    rows = x.values[0]
    if x.transposed or not _kernel_takes(rows, x.recipe):
        return x
    [columns] = _cast_once(rows, Cast(rows.dtype, by_rows=False), jnp.float32(1))
    return Quantized((rows, columns), x.scales, x.recipe, (False, True))


def _kernel_takes(x: jax.Array, recipe: Recipe) -> bool:
    tiled = x.ndim == 2 and not any(size % cast_kernel.TILE for size in x.shape)
    return recipe.fused and tiled and x.dtype.itemsize <= 2  # a tile's row is 128 bytes at most


def _cast_once(x: jax.Array, cast: Cast, scale: jax.Array) -> list[jax.Array]:
    return cast_kernel.cast(_unchanged, (cast,), [x], scale[None])[0]


def _unchanged(x: jax.Array) -> tuple[jax.Array]:
    return (x,)
