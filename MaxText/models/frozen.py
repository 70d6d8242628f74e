"""Frozen matrices in FP8 are cast once, and the casts then take their place in the model."""

import math
from functools import partial

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from MaxText.models.decoder import Decoder
from MaxText.models.quantize import linears, whole_amaxes
from MaxText.ops import fp8
from MaxText.ops.recipe import Recipe
from MaxText.parallel.mesh import SHARDING_AXES, TENSOR
from MaxText.parallel.weights import Placement


def cast_once(model: Decoder, recipe: Recipe | None, mesh: Mesh, *, consume: bool) -> Decoder:
    """To the bits that each step would cast them to. `consume` frees each matrix on the way."""
    if not (recipe and recipe.casts_once):
        return model
    model = jax.tree.map(lambda weight: weight, model)
    scales = _scales(model, NamedSharding(mesh, Placement().spec(0)))
    for site, linear in linears(model).items():
        wide, placement = linear.kernel.get_value(), linear.kernel.placement
        rows = _cast(wide, scales[site], NamedSharding(mesh, placement.spec(wide.ndim)))
        if consume:
            rows.block_until_ready()
            wide.delete()
        linear.kernel, linear.scale = nnx.Param(rows, placement=placement), nnx.Param(scales[site])
        if _is_never_gathered(placement, rows.shape[-1], mesh):
            turned = Placement(placement.axes[::-1])
            columns = _transposed(rows, NamedSharding(mesh, turned.spec(rows.ndim)))
            linear.columns = nnx.Param(columns, placement=turned)
    return model


def _is_never_gathered(placement: Placement, features: int, mesh: Mesh) -> bool:
    """One that is gathered crosses the wire in one layout, and is transposed on arrival."""
    shards = math.prod(mesh.shape[axis] for axis in SHARDING_AXES)
    whole_heads = features // mesh.shape[TENSOR] >= placement.block
    return shards == 1 and whole_heads and len(placement.axes) == 2


@partial(jax.jit, static_argnums=1)
def _scales(model: Decoder, sharding: NamedSharding) -> dict:
    amaxes = whole_amaxes(linears(model), ())
    scales = {site: fp8.scale_for(amax, fp8.E4M3) for site, amax in amaxes.items()}
    return jax.lax.with_sharding_constraint(scales, sharding)


@partial(jax.jit, static_argnums=2)
def _cast(kernel: jax.Array, scale: jax.Array, sharding: NamedSharding) -> jax.Array:
    by_layer = jax.lax.broadcast_in_dim(scale, kernel.shape, range(scale.ndim))
    return jax.lax.with_sharding_constraint(fp8.cast(kernel, by_layer, fp8.E4M3), sharding)


@partial(jax.jit, static_argnums=1)
def _transposed(rows: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(rows.mT, sharding)
