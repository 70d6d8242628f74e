"""AdamW or Muon with clipping, on each device's share of the trained weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from MaxText.config.schema import Config, OptimizerConfig
from MaxText.models.decoder import Decoder
from MaxText.models.parameters import Parameter, is_named, only, overlaid, parameters_of
from MaxText.parallel.weights import Amax, global_norm
from MaxText.training import muon
from MaxText.training.spikes import Spikes, judge, none_yet


class TrainState(NamedTuple):
    """What a run carries from step to step."""

    model: Decoder
    adam: optax.ScaleByAdamState
    """Of the trained weights. Those that Muon takes have their momentum in `mu`, and no `nu`."""
    amax_history: dict[str, Amax] | None = None
    """For delayed scaling. The optimizer never sees it."""
    spikes: Spikes | None = None
    reference: Decoder | None = None
    """For DPO: the trained weights as they were at the start."""


class Update(NamedTuple):
    raw_grad_norm: jax.Array
    grad_norm: jax.Array
    """After clipping."""
    param_norm: jax.Array
    """Of the new weights."""
    skipped: jax.Array | None


def _adam(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.scale_by_adam(
        config.adam_b1, config.adam_b2, config.adam_eps, config.adam_eps_root
    )


def start(config: OptimizerConfig, model: Decoder) -> TrainState:
    adam = _adam(config).init(model)
    mu, nu = optax.tree.cast(adam.mu, config.mu_dtype), only(adam.nu, _by_adam(config))
    return TrainState(model, adam._replace(mu=mu, nu=nu), spikes=none_yet(config))


def update(
    whole: Config, state: TrainState, gradients: Decoder, learning_rate: jax.Array, loss: jax.Array
) -> tuple[TrainState, Update]:
    """`state` has the trained weights alone. The arithmetic is in float32, whatever types they and
    the moments are stored in."""
    config, stored = whole.optimizer, (state.model, state.adam)
    gradients = overlaid(gradients, _small_ones_apart(gradients))
    norm, threshold = global_norm(gradients), config.gradient_clipping_threshold
    clip = threshold / jnp.maximum(norm, threshold) if threshold else 1.0
    old, old_adam = _widen(stored)
    directions, adam = _directions(config, optax.tree.scale(clip, _widen(gradients)), old_adam)
    decays = jax.tree.unflatten(
        jax.tree.structure(old), map(partial(_decay, whole), parameters_of(old))
    )
    model = jax.tree.map(
        lambda w, direction, decay: w - learning_rate * (direction + decay * w),
        old,
        directions,
        decays,
    )
    skip, spikes = judge(config, state.spikes, loss, norm) if state.spikes else (None, None)
    if spikes:
        model, adam = optax.tree.where(skip, (old, old_adam), (model, adam))
    small = _small_ones_apart(model)
    model = overlaid(model, small)
    new_model, new_adam = jax.tree.map(lambda x, old: x.astype(old.dtype), (model, adam), stored)
    # Adding zero makes the norm read what the update reads, so that XLA does both in one kernel.
    # A constant would become an array of zeros in memory, shared with any sum that starts from one.
    zero, nu = 0 * learning_rate, overlaid(adam.mu, adam.nu)
    same = jax.tree.map(lambda w, a, b, c: w + zero * a * b * c, model, old, adam.mu, nu)
    new = state._replace(model=new_model, adam=new_adam, spikes=spikes)
    return new, Update(norm, norm * clip, global_norm(overlaid(same, small)), skip)


def _small_ones_apart(tree: Decoder) -> Decoder:
    """Those that every device holds whole, such as adapters. Without the barriers, XLA updates
    several in one kernel, and then copies each result into its place."""
    small = only(tree, lambda parameter: not parameter.placement.axes)
    return jax.tree.map(jax.lax.optimization_barrier, small)


def _by_adam(config: OptimizerConfig) -> Callable[[Parameter], bool]:
    return lambda parameter: not muon.takes(config, parameter)


def _directions(
    config: OptimizerConfig, gradients: Decoder, adam: optax.ScaleByAdamState
) -> tuple[Decoder, optax.ScaleByAdamState]:
    if config.opt_type == "adamw":
        return _adam(config).update(gradients, adam)
    theirs, mu = (only(each, _by_adam(config)) for each in (gradients, adam.mu))
    of_adam, new = _adam(config).update(theirs, adam._replace(mu=mu))
    theirs, mu = (only(each, partial(muon.takes, config)) for each in (gradients, adam.mu))
    of_muon, mu = muon.directions(config, theirs, mu, new.count)
    directions = overlaid(overlaid(gradients, of_adam), of_muon)
    return directions, new._replace(mu=overlaid(overlaid(adam.mu, new.mu), mu))


def _decay(whole: Config, parameter: Parameter) -> float:
    config = whole.optimizer
    if config.adamw_mask and is_named(config.adamw_mask, parameter.name, whole.model):
        return 0
    return config.muon_weight_decay if muon.takes(config, parameter) else config.adam_weight_decay


def _widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype("float32") if x.dtype == jnp.bfloat16 else x, tree)
