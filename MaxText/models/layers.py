"""The norm, the feed-forward block and the vocabulary that families share."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.config.schema import ModelConfig
from MaxText.models.linear import ColumnLinear, RowLinear, into_block, swiglu_as_one_op
from MaxText.ops.bounds import bounded
from MaxText.ops.lookup import lookup
from MaxText.parallel.mesh import SHARDING_AXES, TENSOR
from MaxText.parallel.slices import Tokens
from MaxText.parallel.tensor import TensorAxis
from MaxText.parallel.weights import Placement


class RMSNorm(nnx.Module):
    offset: ClassVar[float] = 0
    """Added to the stored scale."""

    def __init__(self, config: ModelConfig, width: int | None = None) -> None:
        self.scale = nnx.Param(jnp.ones(width or config.base_emb_dim) - self.offset)
        self.epsilon = config.normalization_layer_epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        with jax.named_scope("norm"):
            wide = x.astype("float32")
            normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.epsilon)
            scale = self.scale[...] + self.offset if self.offset else self.scale[...]
            # A row's whole length may lie in one value.
            bound = x.shape[-1] ** 0.5 * jnp.abs(scale).max()
            return bounded((normed * scale).astype(x.dtype), bound)


class GatedMlp(nnx.Module):
    activation: ClassVar[Callable[[jax.Array], jax.Array]]

    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, *, experts: int = 1, bias: bool = False
    ) -> None:
        width, hidden = config.base_emb_dim, config.base_mlp_dim
        options: dict = {"experts": experts, "bias": bias}
        self.gate_proj = ColumnLinear(width, hidden, rngs, std=width**-0.5, **options)
        self.up_proj = ColumnLinear(width, hidden, rngs, std=width**-0.5, **options)
        self.down_proj = RowLinear(width, hidden, rngs, std=hidden**-0.5, **options)

    def __call__(self, x: jax.Array, tokens: Tokens) -> jax.Array:
        return self.output(self.hidden(x, tokens.tensor).astype(x.dtype), tokens.tensor)

    def hidden(self, x: jax.Array, tensor: TensorAxis) -> jax.Array:
        gate, up = into_block(x, self.gate_proj, self.up_proj, tensor=tensor)
        gate, up = checkpoint_name(gate, "mlpwi_0"), checkpoint_name(up, "mlpwi_1")
        return type(self).activation(gate.astype("float32")) * up

    def output(self, hidden: jax.Array, tensor: TensorAxis) -> jax.Array:
        return checkpoint_name(self.down_proj(hidden, tensor), "mlpwo")


class SwiGLU(GatedMlp):
    activation = jax.nn.silu

    def __call__(self, x: jax.Array, tokens: Tokens) -> jax.Array:
        linears = self.gate_proj, self.up_proj, self.down_proj
        if (result := swiglu_as_one_op(x, *linears, tokens)) is not None:
            return checkpoint_name(result, "mlpwo")
        return super().__call__(x, tokens)


class GeGLU(GatedMlp):
    activation = jax.nn.gelu  # by tanh


class Vocabulary(nnx.Module):
    """A row for each token, then rows of zeros until the tensor axis divides them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, std: float) -> None:
        rows = std * rngs.params.normal((config.vocab_size, config.base_emb_dim))
        self.table = nnx.Param(rows, placement=Placement((TENSOR, SHARDING_AXES)))

    def pad(self, shares: int) -> None:
        # cuBLAS's fast kernels need a share that is a multiple of 8.
        rows = self.table[...]
        self.table.set_value(jnp.pad(rows, [(0, -len(rows) % (8 * shares)), (0, 0)]))

    def own_rows(self, slices: list[jax.Array], tensor: TensorAxis) -> list[jax.Array]:
        """For each slice, [tokens] -> [tokens, width], with zeros for other devices' ids."""
        table = self.table[...]
        return lookup(table, [ids - tensor.index * len(table) for ids in slices])
