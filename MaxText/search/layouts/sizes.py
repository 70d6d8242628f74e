"""What arithmetic needs to know of a model. All of it is read from the family's own code."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.models.parameters import abstract_model, parameters
from MaxText.parallel.mesh import EXPERT
from MaxText.parallel.remat import LAYER_INPUT, Policy
from MaxText.search.layouts.layout import Layout
from MaxText.search.request import packed_segments
from MaxText.training.job import Job
from MaxText.training.residuals import LayerWork, layer_work
from MaxText.training.state import abstract_state

Cycle = tuple[Policy | None, ...]


class Kept(NamedTuple):
    """By the average layer under a policy, for one token of a tensor-parallel group."""

    on_device: Counter
    on_host: Counter
    """These two are values, by name."""
    spared: Counter
    """The work that the backward pass need not repeat."""
    is_everything: bool
    """Unnamed values too, as under `remat_policy=none`."""


@dataclass(eq=False)
class Sizes:
    """`job` is the model with its precision and optimizer, on one device."""

    job: Job

    def __post_init__(self) -> None:
        config, state = self.job.config, abstract_state(self.job)
        model, recipe = config.model, self.job.recipe
        self.layers, self.width = model.base_num_decoder_layers, model.base_emb_dim
        self.period = abstract_model(model).layout.groups[0].period
        """After how many layers their types repeat."""
        self.own_attention = self.job.attention == "mosaic_flash"
        self.pays_for_packing = packed_segments(config.data) > 1 and not self.own_attention
        self.is_fp8 = bool(recipe and recipe.native)

        in_layers = [each for each in parameters(model).values() if each.layers]
        experts = sum(each.size for each in in_layers if EXPERT in each.placement.axes)
        self.expert_weights = experts / self.layers
        self.other_weights = (sum(each.size for each in in_layers) - experts) / self.layers
        """These two are of the average layer."""
        self.table = model.vocab_size * self.width
        self.tables = 1 if model.logits_via_embedding else 2

        self.state_bytes = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(state))
        self.trained = _count(state.adam.mu)
        self.trained_share = self.trained / _count(state.model)
        self.value_bytes = jnp.dtype(config.compute.dtype).itemsize
        self.gathered_bytes = 1 if recipe else self.value_bytes
        self.scattered_bytes = 4 if config.compute.grad_reduce_in_fp32 else self.value_bytes
        self.sum_bytes = jnp.dtype(config.compute.grad_dtype).itemsize

    @cache  # noqa: B019
    def work(self, tensor: int, expert: int) -> LayerWork:
        return layer_work(self.job.config, tensor, expert)

    @cache  # noqa: B019
    def kept(self, tensor: int, expert: int, cycle: Cycle) -> Kept:
        work = self.work(tensor, expert)
        kept = Kept(Counter(), Counter(), Counter(), is_everything=cycle == (None,))
        for policy in (each or Policy(tuple(work.values)) for each in cycle):
            for name in {LAYER_INPUT, *policy.on_device, *policy.on_host}:
                place = kept.on_host if name in policy.on_host else kept.on_device
                place.update({name: work.values[name] / len(cycle)})
            for each in work.residuals:
                if {*policy.on_device, *policy.on_host}.issuperset(each.names):
                    spared = {"matmul": each.matmul_flops, "attention": each.attention_flops}
                    spared |= each.exchanged
                    kept.spared.update({kind: n / len(cycle) for kind, n in spared.items()})
        return kept

    def layers_together(self, layout: Layout, cycle: Cycle) -> int:
        """In one iteration of the loop over layers, or all if there is none."""
        if layout.stages:
            return layout.stages.chunk_layers
        if layout.scan_unroll is None:
            return self.layers
        return math.lcm(self.period, layout.scan_unroll * len(cycle))


def _count(tree: Any) -> int:
    return sum(each.size for each in jax.tree.leaves(tree))
