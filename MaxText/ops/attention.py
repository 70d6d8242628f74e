"""Causal attention within each document of a packed row, by one of several kernels."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.config.schema import ComputeConfig
from MaxText.errors import UserError
from MaxText.ops.attention_tiles import HEAD_DIM, TILE
from MaxText.ops.cudnn_attention import cudnn_attention
from MaxText.ops.mosaic import can_run_on, kernels_run
from MaxText.ops.mosaic_attention import mosaic_attention
from MaxText.ops.te_attention import te_attention
from MaxText.ops.transformer_engine import is_installed, load_attention

log = logging.getLogger(__name__)

KernelName = Literal["mosaic_flash", "cudnn_flash_jax", "cudnn_flash_te", "dot_product"]


class Attend(Protocol):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        """Each is [rows, length, heads, head_dim]; k and v may have fewer heads than q.

        What the backward pass needs besides the arguments is named `context`, for remat policies.
        """


def dot_product_attention(segment_ids: jax.Array, max_segments: int, window: int = 0) -> Attend:
    """The reference. It builds the whole length x length matrix of scores."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
        rows, length, kv_heads, head_dim = k.shape
        visible = jnp.tri(length, dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
        if window:
            visible &= ~jnp.tri(length, k=-window, dtype=bool)
        grouped = q.reshape(rows, length, kv_heads, -1, head_dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores * scale, -jnp.inf))
        context = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
        return checkpoint_name(context.reshape(q.shape), "context")

    return attend


# A kernel reads a slice's segment ids, their most in a row and a window (see window.py) once, and
# returns the function that every layer of a type calls.
KERNELS: dict[KernelName, Callable[[jax.Array, int, int], Attend]] = {
    "mosaic_flash": mosaic_attention,
    "cudnn_flash_jax": cudnn_attention,
    "cudnn_flash_te": te_attention,
    "dot_product": dot_product_attention,
}


def choose_kernel(
    config: ComputeConfig,
    device: jax.Device,
    *,
    head_dim: int,
    length: int,
    gathers_keys: bool,
    deterministic: bool,
) -> KernelName:
    """`length` is that of a row, or with gathered keys of a chunk."""
    platform, obstacle = device.platform, _obstacle_to_ours(device, head_dim, length, deterministic)
    if config.attention == "autoselected" and not obstacle and kernels_run(config, device):
        return "mosaic_flash"
    cudnn_possible = platform == "gpu" and config.dtype == "bfloat16"
    if config.attention == "dot_product":
        return "dot_product"
    if config.attention == "autoselected" and not cudnn_possible:
        return "dot_product"
    if not cudnn_possible:
        raise UserError(
            f"attention={config.attention} needs a GPU and dtype=bfloat16, and this run has a "
            f"{platform.upper()} and dtype={config.dtype}. Use attention=autoselected."
        )
    if config.attention == "mosaic_flash":
        if obstacle:
            raise UserError(f"attention=mosaic_flash {obstacle}. Use attention=autoselected.")
        return "mosaic_flash"
    if head_dim % 8 or head_dim > 256:
        raise UserError(
            f"cuDNN's attention needs a head_dim that is a multiple of 8 up to 256, not {head_dim}."
            " Change it, or use attention=dot_product."
        )
    if config.attention == "cudnn_flash_te" and gathers_keys:
        raise UserError(
            "attention=cudnn_flash_te does not give the softmax statistics that context "
            "parallelism's all_gather needs.\nUse attention=cudnn_flash_jax, or "
            "context_parallel_strategy=ulysses if the heads allow it."
        )
    if config.attention == "cudnn_flash_te":
        load_attention()
        return "cudnn_flash_te"
    if config.attention == "autoselected" and not gathers_keys and _transformer_engine_runs():
        return "cudnn_flash_te"
    return "cudnn_flash_jax"


def _obstacle_to_ours(
    device: jax.Device, head_dim: int, length: int, deterministic: bool
) -> str | None:
    if not can_run_on(device):
        found = f"{device.device_kind} and jax {jax.__version__}"
        return f"needs a Hopper GPU and jax 0.11.2 or later, and this run has {found}"
    if head_dim != HEAD_DIM:
        return f"needs head_dim={HEAD_DIM}, and this model has {head_dim}"
    if length % TILE:
        return f"takes rows, or a context axis's chunks, in tiles of {TILE} tokens, not {length}"
    if deterministic:
        return "sums gradients in no fixed order, and an XLA flag asks for deterministic kernels"
    return None


@cache
def _transformer_engine_runs() -> bool:
    """Its kernel is the faster, but it cannot even be traced where GPUs are only planned for."""
    if jax.default_backend() != "gpu" or not is_installed():
        return False
    try:
        load_attention()
    except UserError as error:
        log.warning(f"attention=autoselected takes cudnn_flash_jax. {str(error).splitlines()[0]}")
        return False
    return True
