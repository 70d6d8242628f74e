"""A mixture of experts: where each token goes, and the loss that keeps their loads even."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.config.schema import ModelConfig
from MaxText.models.layers import SwiGLU
from MaxText.ops.dispatch import Dropless, WithCapacity
from MaxText.ops.quantized_linear import Kernel
from MaxText.ops.routed_swiglu import routed_swiglu
from MaxText.ops.slots import ROUTES
from MaxText.parallel.collectives import all_reduce
from MaxText.parallel.mesh import CONTEXT
from MaxText.parallel.slices import Tokens
from MaxText.parallel.tensor import AlreadyGathered, TensorAxis


class Choices(NamedTuple):
    experts: jax.Array
    """[tokens, choices]. Padding has the number of experts, which is none of them."""
    weights: jax.Array
    """[tokens, choices]"""
    probabilities: jax.Array
    """[tokens, experts]"""


class Router(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width, self.choices = config.base_emb_dim, config.num_experts_per_tok
        values = width**-0.5 * rngs.params.normal((width, config.num_experts))
        self.kernel, self.normalize = nnx.Param(values), config.normalize_expert_weights

    def __call__(self, x: jax.Array, real: jax.Array, tensor: TensorAxis) -> Choices:
        """A share of the tokens -> the choices of them all. Those not `real` are padding."""
        kernel, count = self.kernel[...].astype(x.dtype), self.kernel.shape[1]
        logits = tensor.gather(_logits(x, kernel))
        # Recomputed, the logits could round otherwise, and send a token's gradient elsewhere.
        logits = checkpoint_name(logits, ROUTES)
        best = checkpoint_name(_largest(jax.lax.stop_gradient(logits), self.choices), ROUTES)
        theirs = jnp.sum(jax.nn.one_hot(best, count) * logits[:, None], axis=-1)
        real, among = real.reshape(-1, 1), theirs if self.normalize else logits
        return Choices(
            experts=jnp.where(real, best, count),
            weights=jnp.exp(theirs - jax.nn.logsumexp(among, axis=-1, keepdims=True)),
            probabilities=real * jax.nn.softmax(logits),
        )


@jax.custom_jvp
def _logits(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """In float32, so that few tie. Their gradient is narrowed, or its matmuls would be wide."""
    return jnp.dot(x, kernel, preferred_element_type=jnp.float32)


_logits.defjvps(
    lambda dx, _, x, kernel: (dx @ kernel).astype("float32"),
    lambda d_kernel, _, x, kernel: (x @ d_kernel).astype("float32"),
)


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """The indices that `lax.top_k` gives. On a GPU that sorts every row, which takes longer."""
    found = []
    for _ in range(count):
        found.append(logits.argmax(axis=1, keepdims=True))
        logits = jnp.where(jnp.arange(logits.shape[1]) == found[-1], -jnp.inf, logits)
    return jnp.concatenate(found, axis=1)


class Load(NamedTuple):
    """What a slice asked of a layer's experts. Leading dimensions are layers."""

    chosen: jax.Array
    """[tokens, experts]: 1 where the token chose the expert."""
    probabilities: jax.Array
    dropped: jax.Array


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.count = config.num_experts
        self.router = Router(config, rngs)
        self.experts = SwiGLU(config, rngs, experts=self.count)

    def __call__(self, x: jax.Array, tokens: Tokens) -> jax.Array:
        with tokens.tensor.scope("router") as here:
            choices = self.router(x, tokens.real, here)
            by_row = choices.experts.reshape(*tokens.real.shape, -1)
            dispatch = (
                WithCapacity(by_row, self.count, tokens.capacity_factor)
                if tokens.capacity_factor > 0
                else Dropless(by_row, self.count, tokens.fused, here.name)
            )
            chosen = jax.nn.one_hot(choices.experts, self.count).sum(axis=1)
            tokens.loads.append(Load(chosen, choices.probabilities, dispatch.dropped))
        with tokens.tensor.scope("dispatch") as here:
            weights = checkpoint_name(dispatch.send(choices.weights.reshape(-1, 1)), ROUTES)
            arrived = dispatch.send(here.gather(x))
            arrived = arrived if arrived is x else checkpoint_name(arrived, "dispatch")
        with jax.named_scope("experts"):
            if isinstance(dispatch, Dropless):
                kernels, queue = self._kernels(), dispatch.queue
                results = routed_swiglu(arrived, weights, kernels, queue, dispatch.buffer)
            else:
                # Weighted here and not at home, no gradient needs the results or their way back.
                products = AlreadyGathered("experts")
                with jax.named_scope(f"filled_{dispatch.percent_filled}"):  # for predictions
                    hidden = weights * self.experts.hidden(arrived, products)
                    results = self.experts.output(hidden.astype(x.dtype), products)
        with tokens.tensor.scope("combine") as here:
            return here.sum_and_scatter(dispatch.bring_back(results))

    def _kernels(self) -> list[Kernel]:
        linears = self.experts.gate_proj, self.experts.up_proj, self.experts.down_proj
        return [
            each.operand() if each.quantized else Kernel(each.kernel[...], None, None)
            for each in linears
        ]


class Balance(NamedTuple):
    """Sums over rows."""

    loss: jax.Array
    items: jax.Array
    """Tokens times their choices, in all layers."""
    dropped: jax.Array


def balance(slices: Sequence[Load], real: jax.Array, row_weight: float) -> Balance:
    """For a row and a layer, the loss is the number of experts times the sum, over them, of the
    share of tokens that chose one times its mean probability. `real` is [rows, length]."""
    count = slices[0].chosen.shape[-1]
    tokens = jnp.maximum(all_reduce(real.sum(axis=1, keepdims=True), CONTEXT), 1)

    def by_row(parts: list[jax.Array]) -> jax.Array:
        return jnp.concatenate(parts, axis=-2).reshape(-1, *real.shape, count).sum(axis=2)

    chosen = by_row([each.chosen for each in slices])
    probable = by_row([each.probabilities for each in slices])
    by_layer = count * jnp.sum(
        all_reduce(chosen, CONTEXT) / tokens * probable / tokens, axis=(1, 2)
    )
    dropped = jnp.stack([each.dropped for each in slices]).sum(dtype="float32")
    return Balance(row_weight * by_layer.mean(), chosen.sum(), dropped)
