"""The training step. Every command gets it from `lower_step`, so all see the same program."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from MaxText import jax_private
from MaxText.data.batch import Batch
from MaxText.models.decoder import Decoder
from MaxText.models.frozen import cast_once
from MaxText.models.lora import trained
from MaxText.models.parameters import overlaid
from MaxText.models.quantize import Amaxes
from MaxText.ops.cross_entropy import Loss
from MaxText.parallel import weights
from MaxText.parallel.collectives import all_reduce
from MaxText.parallel.mesh import BATCH_AXES, TOKEN_AXES
from MaxText.training import optimizer
from MaxText.training.accumulated import accumulated_gradients
from MaxText.training.delayed_scaling import expected_amaxes, remember
from MaxText.training.forward import make_forward
from MaxText.training.job import Job
from MaxText.training.master_weights import RunningState, join, split
from MaxText.training.optimizer import TrainState
from MaxText.training.pipelined import pipelined_gradients
from MaxText.training.preferences import against_reference, pair_count
from MaxText.training.state import abstract_state

BATCH_SPEC = PartitionSpec(BATCH_AXES)


class StepMetrics(NamedTuple):
    loss: Any
    z_loss: Any
    total_weights: Any
    raw_grad_norm: Any
    grad_norm: Any
    param_norm: Any
    step_skipped: Any = None
    moe_lb_loss: Any = None
    moe_dropped_fraction: Any = None
    dpo_reward_accuracy: Any = None
    dpo_reward_margin: Any = None
    lm_loss: Any = None
    """Where the loss is not made of it."""


def abstract_batch(job: Job) -> Batch:
    shape = job.global_rows, job.config.data.max_target_length
    field = jax.ShapeDtypeStruct(shape, "int32", sharding=NamedSharding(job.mesh, BATCH_SPEC))
    return Batch(field, field, field, field)


def running_state(job: Job, state: TrainState, *, consume: bool = True) -> RunningState:
    """As the step takes it. `consume` frees each array as soon as it is converted."""
    model = cast_once(state.model, job.recipe, job.mesh, consume=consume)
    return split(state._replace(model=model), job.config.compute, consume=consume)


def abstract_running_state(job: Job) -> RunningState:
    shapes = jax.eval_shape(partial(running_state, job, consume=False), abstract_state(job))
    return weights.placed(shapes, job.mesh)


def lower_step(job: Job, max_segments: int) -> jax.stages.Lowered:
    """(state, batch, learning rate) -> (state, metrics), from shapes alone. Donates the state."""
    config, compute = job.config, job.config.compute

    def train_step(
        state: RunningState, batch: Batch, learning_rate: jax.Array
    ) -> tuple[RunningState, StepMetrics]:
        history = state.amax_history
        loss, targets, gradients, seen = loss_and_gradients(
            job, max_segments, state.model, batch, expected_amaxes(job, history), state.reference
        )
        with jax.named_scope("optimizer"), jax.default_matmul_precision(compute.matmul_precision):
            whole = join(state)
            part = whole._replace(model=trained(whole.model))
            part, update = optimizer.update(config, part, gradients, learning_rate, loss.total)
            model = overlaid(whole.model, part.model)
            state = split(part._replace(model=model, amax_history=remember(history, seen)), compute)
        metrics = StepMetrics(loss.total, loss.z_loss, targets, *update)
        if pairs := loss.preferences:
            metrics = metrics._replace(
                dpo_reward_accuracy=pairs.accuracy,
                dpo_reward_margin=pairs.margin,
                lm_loss=pairs.lm_loss,
            )
        if experts := loss.balance:
            dropped = experts.dropped / jnp.maximum(experts.items, 1)
            metrics = metrics._replace(moe_lb_loss=experts.loss, moe_dropped_fraction=dropped)
        return state, metrics

    state, everywhere = abstract_running_state(job), PartitionSpec()
    specs = weights.partition_specs(state)
    # Collectives and their transposes are all written out, so JAX need not infer any.
    on_each_device = jax.shard_map(
        train_step,
        mesh=job.mesh,
        in_specs=(specs, BATCH_SPEC, everywhere),
        out_specs=(specs, everywhere),
        check_vma=False,
    )
    rate = jax.ShapeDtypeStruct((), "float32", sharding=NamedSharding(job.mesh, everywhere))
    with jax_private.scans_without_zero_fills():
        return jax.jit(on_each_device, donate_argnums=0).lower(state, abstract_batch(job), rate)


def loss_and_gradients(
    job: Job,
    max_segments: int,
    model: Decoder,
    batch: Batch,
    expected: Amaxes | None = None,
    reference: Decoder | None = None,
) -> tuple[Loss, jax.Array, Decoder, Amaxes | None]:
    """Under `shard_map`: the global mean loss, the number of targets, a share of the trained
    weights' gradients, and for delayed scaling the amaxes that this device saw."""
    compute, forward = job.config.compute, make_forward(job, max_segments)
    targets = all_reduce(jnp.sum(batch.targets >= 0), *BATCH_AXES)
    token_weight = 1 / jnp.maximum(targets, 1)
    if reference is not None:
        token_weight = 1 / jnp.maximum(all_reduce(pair_count(batch), *BATCH_AXES), 1)
        reference = overlaid(model, reference)
        forward, batch = against_reference(job, max_segments, reference, batch, expected)
    model = weights.working_copy(model, compute.dtype)
    differentiate = pipelined_gradients if job.stages else accumulated_gradients
    with jax.default_matmul_precision(compute.matmul_precision):
        gradients, seen, loss = differentiate(job, forward, model, batch, token_weight, expected)
    loss = jax.tree.map(lambda term: all_reduce(jnp.sum(term), *TOKEN_AXES), loss)
    gradients = weights.finish_gradients(
        trained(gradients),
        replicas_summed=forward.runner.sum_replicas,
        sum_in_fp32=forward.runner.sum_in_fp32,
    )
    return loss, targets, gradients, seen
