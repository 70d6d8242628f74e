"""`TensorAxis.gather_matmul` and `matmul_scatter`, with all three matmuls in eight bits.

What is gathered is cast first, so it crosses the wire narrow. Partial sums cross it wide.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.ops.casts import cast_results, in_both_layouts, with_columns
from MaxText.ops.fp8 import E4M3, E5M2, Cast, largest_magnitude
from MaxText.ops.quantized import Quantized, quantize
from MaxText.parallel import ring
from MaxText.parallel.tensor import TensorAxis
from MaxText.parallel.weights import Amax

AMAX = "amax"
"""A residual for every remat policy to keep: four bytes that save a pass and a collective."""


class Kernel(NamedTuple):
    wide: Any
    """The matrix that receives the gradient. Nothing reads it, so its gather is dropped."""
    narrow: Any
    """The same, `Quantized`."""
    expected: Amax | None
    """For delayed scaling."""


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def gather_matmul(
    share: jax.Array, bound: jax.Array | None, kernels: list[Kernel], tensor: TensorAxis
) -> list[jax.Array]:
    """`bound` stands in for the amax of all the shares."""
    return _gather_matmul_forward(share, bound, kernels, tensor)[0]


def _gather_matmul_forward(
    share: jax.Array, bound: jax.Array | None, kernels: list[Kernel], tensor: TensorAxis
) -> tuple:
    expected, matrices = kernels[0].expected, [kernel.narrow for kernel in kernels]
    amax = _amax(share, kernels[0], across=tensor) if bound is None or expected else bound
    amax = checkpoint_name(amax, AMAX)
    # XLA makes this cast inside the kernel of the norm before it.
    x = quantize(share, matrices[0].recipe, amax=expected.input if expected else amax)
    if tensor.as_ring:
        products = list(ring.gather_matmul(x, matrices, tensor.gather_key))
    else:
        x = _gathered(x, tensor)
        products = [x @ with_columns(matrix) for matrix in matrices]
    return products, (x, amax, [kernel._replace(wide=None) for kernel in kernels])


def _gather_matmul_backward(tensor: TensorAxis, saved: tuple, gradients: Sequence) -> tuple:
    _, _, kernels = saved
    cast = partial(_cast_gradient, both_layouts=not tensor.as_ring)
    return gather_matmul_gradients(tensor, saved, *zip(*map(cast, gradients, kernels), strict=True))


def gather_matmul_gradients(
    tensor: TensorAxis, saved: tuple, gs: Sequence[Quantized], g_amaxes: Sequence[jax.Array]
) -> tuple:
    x, amax, kernels = saved
    matrices = [kernel.narrow for kernel in kernels]
    if tensor.as_ring:
        d_share, d_wides = ring.gather_matmul_backward(tensor.gather_key, (x, matrices), gs)
    else:
        terms = [g @ matrix.T for g, matrix in zip(gs, matrices, strict=True)]
        d_share = tensor.backward.sum_and_scatter(ring.total(terms))
        x = with_columns(x) if tensor.size > 1 else x
        d_wides = [x.T @ g for g in gs]
    return d_share, None, list(map(partial(cotangent, amax), kernels, d_wides, g_amaxes))


gather_matmul.defvjp(_gather_matmul_forward, _gather_matmul_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul_scatter(hidden: jax.Array, kernel: Kernel, tensor: TensorAxis) -> jax.Array:
    return _matmul_scatter_forward(hidden, kernel, tensor)[0]


def _matmul_scatter_forward(hidden: jax.Array, kernel: Kernel, tensor: TensorAxis) -> tuple:
    amax = checkpoint_name(_amax(hidden, kernel), AMAX)
    cast = quantize if tensor.as_ring else in_both_layouts
    scaled_by = kernel.expected.input if kernel.expected else amax
    x = cast(hidden, kernel.narrow.recipe, is_gradient=False, amax=scaled_by)
    if tensor.as_ring:
        share = ring.matmul_scatter(x, kernel.narrow, tensor.scatter_key)
    else:
        share = tensor.sum_and_scatter(x @ kernel.narrow.T)
    return share, (x, amax, kernel._replace(wide=None))


def _matmul_scatter_backward(tensor: TensorAxis, saved: tuple, gradient: jax.Array) -> tuple:
    x, amax, kernel = saved
    if tensor.as_ring:
        g, g_amax = _share_of_gradient(gradient, kernel, tensor)
        d_hidden, d_wide = ring.matmul_scatter_backward(tensor.scatter_key, (x, kernel.narrow), g)
    else:
        g, g_amax = gathered_gradient(gradient, kernel, tensor)
        d_hidden, d_wide = g @ with_columns(kernel.narrow), g.T @ x
    return d_hidden, cotangent(amax, kernel, d_wide, g_amax)


matmul_scatter.defvjp(_matmul_scatter_forward, _matmul_scatter_backward)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def swiglu(
    share: jax.Array, bound: jax.Array | None, kernels: list[Kernel], tensor: TensorAxis
) -> jax.Array:
    """The gate, up and down projections as one op, with one scale for a tensor and no ring.

    So neither the hidden values nor the gradients of the gate and up are ever stored wide.
    """
    return _swiglu_forward(share, bound, kernels, tensor)[0]


def _swiglu_forward(
    share: jax.Array, bound: jax.Array | None, kernels: list[Kernel], tensor: TensorAxis
) -> tuple:
    *inward, down = kernels
    gate, up, saved = gate_and_up(share, bound, inward, tensor)
    expected = down.expected.input if down.expected else None
    cast = Cast(E4M3, by_columns=False, watched=True)
    [hidden], [amax] = cast_results(
        hidden_values, (gate, up), [cast], [expected], down.narrow.recipe
    )
    scale, amax = checkpoint_name((hidden.scales[0], amax), AMAX)
    result = tensor.sum_and_scatter(hidden @ down.narrow.T)
    return result, (saved, gate, up, scale, amax, down._replace(wide=None))


def _swiglu_backward(tensor: TensorAxis, residuals: tuple, gradient: jax.Array) -> tuple:
    saved, gate, up, scale, amax, down = residuals
    _, _, inward = saved
    g, g_amax = gathered_gradient(gradient, down, tensor)
    expected = [each.expected.gradient if each.expected else None for each in inward]
    (*gs, hidden), g_amaxes = cast_results(
        gradients_and_hidden,
        (gate, up, g @ with_columns(down.narrow)),
        [Cast(E5M2, watched=True), Cast(E5M2, watched=True), Cast(E4M3, by_rows=False)],
        [*expected, scale * float(jnp.finfo(E4M3).max)],
        down.narrow.recipe,
    )
    d_share, _, d_inward = gather_matmul_gradients(tensor, saved, gs, g_amaxes)
    return d_share, None, [*d_inward, cotangent(amax, down, g.T @ hidden, g_amax)]


swiglu.defvjp(_swiglu_forward, _swiglu_backward)


def gate_and_up(
    share: jax.Array, bound: jax.Array | None, kernels: list[Kernel], tensor: TensorAxis
) -> tuple[jax.Array, jax.Array, tuple]:
    """And what `gather_matmul_gradients` needs."""
    (gate, up), saved = _gather_matmul_forward(share, bound, kernels, tensor)
    return checkpoint_name(gate, "mlpwi_0"), checkpoint_name(up, "mlpwi_1"), saved


def hidden_values(gate: jax.Array, up: jax.Array) -> tuple[jax.Array]:
    return (gate * jax.nn.sigmoid(gate) * up,)


def gradients_and_hidden(gate: jax.Array, up: jax.Array, d_hidden: jax.Array) -> tuple:
    sigmoid = jax.nn.sigmoid(gate)
    silu = gate * sigmoid
    return d_hidden * up * (sigmoid + silu * (1 - sigmoid)), d_hidden * silu, silu * up


def _gathered(x: Quantized, tensor: TensorAxis) -> Quantized:
    return ring.moved(tensor.gather, x)


def gathered_gradient(share: jax.Array, kernel: Kernel, tensor: TensorAxis) -> tuple:
    """Its cast, and its amax."""
    g, amax = _share_of_gradient(share, kernel, tensor)
    return with_columns(_gathered(g, tensor.backward)), amax


def _share_of_gradient(g: jax.Array, kernel: Kernel, tensor: TensorAxis) -> tuple:
    """Only the layout by rows can be gathered."""
    alone = tensor.size == 1 and not tensor.as_ring
    return _cast_gradient(g, kernel, across=tensor.backward, both_layouts=alone)


def _cast_gradient(
    g: jax.Array, kernel: Kernel, across: TensorAxis | None = None, *, both_layouts: bool
) -> tuple[Quantized, jax.Array]:
    seen, cast = _amax(g, kernel, across), in_both_layouts if both_layouts else quantize
    amax = kernel.expected.gradient if kernel.expected else seen
    return cast(g, kernel.narrow.recipe, is_gradient=True, amax=amax), seen


def _amax(x: jax.Array, kernel: Kernel, across: TensorAxis | None = None) -> jax.Array:
    """Shares that will be gathered need one scale. Those from earlier steps already agree."""
    # Row by row, XLA finds it inside a norm's kernel. All at once, it writes float32 for it first.
    own = jax.lax.optimization_barrier(largest_magnitude(x, axis=-1)).max()
    return across.largest(own) if across and not kernel.expected else own


def cotangent(amax: jax.Array, kernel: Kernel, d_wide: Any, g_amax: jax.Array) -> tuple:
    return Kernel(d_wide, None, Amax(amax, g_amax) if kernel.expected else None)
