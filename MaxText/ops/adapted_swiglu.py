"""SwiGLU with an adapter on each of its frozen matrices, around the kernel of adapter_kernel.py.

`lefts` is [2, tokens, rank]: the input times A of the gate and of up. `rights` is [3, features,
rank]: B of those two, and A of the down projection, transposed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.ops import adapter_kernel, fp8, quantized_linear
from MaxText.ops.adapter_kernel import Pass, Results
from MaxText.ops.casts import guessed_amax, with_columns
from MaxText.ops.fp8 import E4M3, E5M2
from MaxText.ops.quantized import Quantized
from MaxText.ops.quantized_linear import AMAX, Kernel
from MaxText.ops.recipe import Recipe
from MaxText.parallel.tensor import TensorAxis

FORWARD = Pass(quantized_linear.hidden_values, stored=(2,), with_lefts=False)
BACKWARD = Pass(quantized_linear.gradients_and_hidden, stored=(0, 1), with_lefts=True)


@jax.custom_vjp
def adapted_hidden(
    gate: jax.Array, up: jax.Array, lefts: jax.Array, rights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From the frozen matrices' products: the hidden values, and those times the last factor."""
    results = adapter_kernel.run(FORWARD, gate.dtype, ((gate, up), lefts, rights), jnp.ones(1))
    return results.matrices[0], results.times_rights[0]


def _hidden_backward(inputs: tuple, gradients: tuple) -> tuple:
    operands = _backward_operands(inputs, *gradients)
    results = adapter_kernel.run(BACKWARD, inputs[0].dtype, operands, jnp.ones(2))
    return *results.matrices, results.times_rights, results.times_lefts


adapted_hidden.defvjp(lambda *inputs: (adapted_hidden.fun(*inputs), inputs), _hidden_backward)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def adapted_swiglu(
    share: jax.Array,
    bound: jax.Array | None,
    kernels: list[Kernel],
    factors: tuple[jax.Array, jax.Array],
    tensor: TensorAxis,
) -> tuple[jax.Array, jax.Array]:
    """As `quantized_linear.swiglu`, with the second result of `adapted_hidden`."""
    return _forward(share, bound, kernels, factors, tensor)[0]


def _forward(
    share: jax.Array,
    bound: jax.Array | None,
    kernels: list[Kernel],
    factors: tuple[jax.Array, jax.Array],
    tensor: TensorAxis,
) -> tuple:
    *inward, down = kernels
    gate, up, saved = quantized_linear.gate_and_up(share, bound, inward, tensor)
    expected = [down.expected.input if down.expected else None]
    [hidden], results = _cast(FORWARD, E4M3, ((gate, up), *factors), expected, down.narrow.recipe)
    product = tensor.sum_and_scatter(hidden @ down.narrow.T)
    amax = checkpoint_name(results.amaxes[0], AMAX)
    residuals = saved, (gate, up, *factors), amax, down._replace(wide=None)
    return (product, results.times_rights[0]), residuals


def _backward(tensor: TensorAxis, residuals: tuple, gradients: tuple) -> tuple:
    (saved, inputs, amax, down), (gradient, d_low) = residuals, gradients
    g, g_amax = quantized_linear.gathered_gradient(gradient, down, tensor)
    operands = _backward_operands(inputs, g @ with_columns(down.narrow), d_low)
    expected = [each.expected.gradient if each.expected else None for each in saved[-1]]
    gs, results = _cast(BACKWARD, E5M2, operands, expected, down.narrow.recipe)
    d_share, _, d_inward = quantized_linear.gather_matmul_gradients(
        tensor, saved, gs, list(results.amaxes)
    )
    d_kernels = [*d_inward, quantized_linear.cotangent(amax, down, None, g_amax)]
    return d_share, None, d_kernels, (results.times_rights, results.times_lefts)


adapted_swiglu.defvjp(_forward, _backward)


def _backward_operands(inputs: tuple, d_hidden: jax.Array, d_low: jax.Array) -> tuple:
    gate, up, lefts, rights = inputs
    return (gate, up, d_hidden), jnp.concatenate([lefts, d_low[None]]), rights


def _cast(
    what: Pass, dtype: Any, operands: tuple, expected: Sequence[jax.Array | None], recipe: Recipe
) -> tuple[list[Quantized], Results]:
    """As `cast_results`. A guess leaves the adapters out."""
    amaxes = [
        guessed_amax(what.function, operands[0], n, dtype) if amax is None else amax
        for n, amax in enumerate(expected)
    ]
    scales = guesses = fp8.scale_for(jnp.stack(amaxes), dtype)
    results = adapter_kernel.run(what, dtype, operands, guesses)
    matrices = results.matrices
    if expected[0] is None:
        scales = jnp.maximum(guesses, fp8.scale_for(results.amaxes, dtype))
        needed = jnp.any(scales != guesses)
        matrices = adapter_kernel.run_again(what, operands, scales, matrices, needed)
    return [Quantized((x,), (s,), recipe) for x, s in zip(matrices, scales, strict=True)], results
