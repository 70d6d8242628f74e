"""The training state's shapes, its shardings, and its first values."""

import math
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding

from MaxText.checkpoint.on_devices import from_leaves_by_key, leaves_by_key, read_onto_mesh
from MaxText.checkpoint.stored import Weight, in_memory
from MaxText.models.decoder import Decoder, build
from MaxText.models.lora import adapter_parameters, first_values, trained, with_adapters
from MaxText.models.parameters import overlaid, parameters_of
from MaxText.parallel.mesh import TENSOR
from MaxText.parallel.weights import Tree, placed, working_copy
from MaxText.training import optimizer
from MaxText.training.delayed_scaling import empty_history
from MaxText.training.job import Job
from MaxText.training.optimizer import TrainState


def _untrained_state(job: Job, model: Decoder) -> TrainState:
    state = optimizer.start(job.config.optimizer, trained(model))
    reference = (
        working_copy(state.model, job.config.compute.dtype) if job.config.data.use_dpo else None
    )
    return state._replace(model=model, amax_history=empty_history(job, model), reference=reference)


def _fresh_model(job: Job, *, stacked: bool) -> Decoder:
    """Frozen weights are held as a step uses them. Adapters are left at zero."""
    config, compute = job.config, job.config.compute
    model = build(config.model, stacked=stacked, vocabulary_shares=job.shape[TENSOR])
    model = with_adapters(model, config.model, config.lora)
    stored = jax.tree.map(lambda weight: weight.astype(compute.weight_dtype), trained(model))
    return overlaid(working_copy(model, compute.dtype), stored)


def fresh_adapters(job: Job) -> dict[str, Weight]:
    model, lora = job.config.model, job.config.lora
    found = adapter_parameters(model, lora).items()
    return {key: in_memory(first_values(each, model.init_weights_seed)) for key, each in found}


def abstract_state(job: Job) -> TrainState:
    """Shapes, types and shardings, with nothing allocated."""
    stacked = job.config.compute.scan_layers
    shapes = jax.eval_shape(lambda: _untrained_state(job, _fresh_model(job, stacked=stacked)))
    return placed(shapes, job.mesh)


def loading_bytes(job: Job) -> float:
    """On each device: the state, and its largest array again at half the size."""
    arrays = jax.tree.leaves(abstract_state(job))
    sizes = [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays]
    return sum(sizes) + max(sizes) / 2


def initial_state(job: Job) -> TrainState:
    """Each device makes only its own share. The values are the same on any mesh.

    Layers are made stacked, since XLA would compile a generator for each unrolled layer's weights.
    """
    state = abstract_state(job)
    stacked = partial(_fresh_model, job, stacked=True)
    shardings = _shardings(placed(jax.eval_shape(stacked), job.mesh))
    model = jax.jit(stacked, out_shardings=shardings)()
    if not job.config.compute.scan_layers:
        model = _unstacked(model, state.model)
    if job.config.lora.enable_lora:
        model = overlaid(model, read_onto_mesh(fresh_adapters(job), trained(state.model)))
    return state_for(job, model)


def _unstacked(model: Decoder, template: Decoder) -> Decoder:
    """Frees each stack as it goes, so that no second copy of the model is needed."""
    stacks = zip(parameters_of(model), jax.tree.leaves(model), strict=True)
    by_key = {each.key: (each.layers, stack) for each, stack in stacks}
    arrays = {}
    for key, wanted in leaves_by_key(template).items():
        count, stack = len(by_key[key][0]), by_key[key][1]
        arrays[key] = [_layer_of(stack, n, wanted[n].sharding) for n in range(count)] or [stack]
        if count:
            jax.block_until_ready(arrays[key])
            stack.delete()
    return from_leaves_by_key(arrays, template)


@partial(jax.jit, static_argnums=2)
def _layer_of(stack: jax.Array, index: int, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(stack[index], sharding)


def state_for(job: Job, model: Decoder) -> TrainState:
    """The weights, in the types that the job holds them in, with a fresh optimizer."""
    template = abstract_state(job)
    model = in_types_of(template.model, model)
    the_rest = jax.jit(
        lambda model: _untrained_state(job, model)[1:], out_shardings=_shardings(template[1:])
    )
    return TrainState(model, *the_rest(model))


def in_types_of(template: Tree, model: Tree) -> Tree:
    """Copies only the weights that change."""
    return jax.tree.map(lambda like, weight: weight.astype(like.dtype), template, model)


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)
