"""A config fitted to a set of devices: every choice made, and every size checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from MaxText.config.limits import MOST_SCORES_ON_A_CPU
from MaxText.config.schema import Config, DataConfig
from MaxText.errors import UserError
from MaxText.models.decoder import family_named
from MaxText.models.lora import adapter_parameters
from MaxText.models.parameters import is_named, parameters
from MaxText.ops.attention import KernelName, choose_kernel
from MaxText.ops.fp8 import BLOCK
from MaxText.ops.mosaic import kernels_run
from MaxText.ops.recipe import Recipe, choose_recipe
from MaxText.parallel.context import RowSplit, choose_split
from MaxText.parallel.mesh import (
    CONTEXT,
    EXPERT,
    PIPELINE,
    TENSOR,
    MeshShape,
    build_mesh,
    resolve_shape,
)
from MaxText.parallel.overlap import Overlap, choose_overlap
from MaxText.parallel.stages import Stages, choose_stages
from MaxText.toolkit import Flags, Topology
from MaxText.training import sizes

_DETERMINISM = "xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"


@dataclass(frozen=True)
class Job:
    config: Config
    topology: Topology
    shape: MeshShape
    mesh: Mesh
    stages: Stages | None
    split: RowSplit
    overlap: Overlap
    attention: KernelName
    recipe: Recipe | None
    global_rows: int
    """Rows in one optimizer step, with gradient accumulation."""

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def device_kind(self) -> str:
        return self.mesh.devices.flat[0].device_kind

    @property
    def fused_kernels(self) -> bool:
        return kernels_run(self.config.compute, self.mesh.devices.flat[0])

    @property
    def scan_unroll(self) -> int:
        """TP's collectives at either end of an iteration have no cover, so fewer of them pay."""
        config = self.config
        if config.compute.scan_unroll != -1:
            return config.compute.scan_unroll
        layers = config.model.base_num_decoder_layers
        pairs = layers % 2 == 0 and layers > 2
        pairs &= config.compute.scan_layers and config.remat.remat_every_n_layers == 1
        return 2 if pairs and self.platform == "gpu" and self.shape[TENSOR] > 1 else 1

    @property
    def tokens_per_device(self) -> float:
        return self.global_rows * self.config.data.max_target_length / self.topology.devices


def make_job(config: Config, devices: Sequence[jax.Device], topology: Topology) -> Job:
    """`devices` are listed domain by domain. They may be a compiler's stand-ins for real ones."""
    shape = resolve_shape(config.mesh, topology)
    sizes.check_weights(config.model, shape)
    _check_patterns(config)
    if devices[0].platform == "cpu":
        _check_scores(config)
    _check_layer_cycle(config)
    layer_types = family_named(config.model.family).layer_types(config.model)
    stages, split = choose_stages(config, shape[PIPELINE], layer_types), choose_split(config, shape)
    passes = config.data.gradient_accumulation_steps
    microbatches = stages.microbatches if stages else passes
    group_rows = _rows_per_group(config.data, shape, microbatches // passes)
    overlap = choose_overlap(
        config.mesh,
        rows=group_rows,
        length=config.data.max_target_length // split.devices,
        tensor=shape[TENSOR],
        expert=shape[EXPERT],
        context=split.devices,
        drops=config.model.has_experts and config.compute.capacity_factor > 0,
    )
    for tokens in set(overlap.tokens):
        _check_slice(config, tokens, shape)
    recipe = choose_recipe(config.compute, devices[0], frozen=config.lora.enable_lora)
    if recipe and recipe.blocks:
        sizes.check_blocks(config, shape, overlap)
    groups = topology.devices // shape.row_devices // shape[PIPELINE]
    return Job(
        config=config,
        topology=topology,
        shape=shape,
        mesh=build_mesh(shape, devices),
        stages=stages,
        split=split,
        overlap=overlap,
        attention=_attention(config, devices[0], split, deterministic=False),
        recipe=recipe,
        global_rows=group_rows * groups * microbatches,
    )


def under_flags(job: Job, flags: Flags) -> Job:
    """XLA's flags for deterministic kernels reach cuDNN's attention, but not ours."""
    asked = (flags.effective.get(name, "").lower() in ("true", "1") for name in _DETERMINISM)
    if job.attention != "mosaic_flash" or not any(asked):
        return job
    device = job.mesh.devices.flat[0]
    return replace(job, attention=_attention(job.config, device, job.split, deterministic=True))


def _attention(
    config: Config, device: jax.Device, split: RowSplit, *, deterministic: bool
) -> KernelName:
    return choose_kernel(
        config.compute,
        device,
        head_dim=config.model.head_dim,
        length=config.data.max_target_length // (split.chunks if split.gathers_keys else 1),
        gathers_keys=split.gathers_keys,
        deterministic=deterministic,
    )


def _check_patterns(config: Config) -> None:
    model, mask = config.model, config.optimizer.adamw_mask
    every = [*adapter_parameters(model, config.lora).values(), *parameters(model).values()]
    names = dict.fromkeys(each.name for each in every)
    if mask and not any(is_named(mask, name, model) for name in names):
        raise UserError(f"adamw_mask={mask} matches none of the weights: {', '.join(names)}.")


def _check_scores(config: Config) -> None:
    length, rows = config.data.max_target_length, config.data.per_device_batch_size
    if (scores := rows * config.model.base_num_query_heads * length**2) > MOST_SCORES_ON_A_CPU:
        raise UserError(
            f"With max_target_length={length}, attention has {scores:,.0f} scores on each device, "
            f"and the limit on CPUs is {MOST_SCORES_ON_A_CPU:,}.\nUse shorter rows, or GPUs."
        )


def _check_layer_cycle(config: Config) -> None:
    layers, every = config.model.base_num_decoder_layers, config.remat.remat_every_n_layers
    if config.compute.scan_layers and layers % every:
        raise UserError(
            f"remat_every_n_layers={every} does not divide the {layers} layers, as a loop over "
            "them needs.\nUse a divisor, or scan_layers=false."
        )
    if (unroll := config.compute.scan_unroll) > 1 and layers % (every * unroll):
        raise UserError(
            f"scan_unroll={unroll} puts {every * unroll} layers in an iteration, which does not "
            f"divide the {layers} layers.\nUse a divisor of {layers // every}, or leave it out."
        )


def _rows_per_group(data: DataConfig, shape: MeshShape, microbatches: int) -> int:
    devices = shape.row_devices
    scale = devices * shape[PIPELINE] / microbatches
    rows, pipelined = data.per_device_batch_size * scale, shape[PIPELINE] > 1
    # A third of a row has no exact decimal.
    if round(rows) < 1 or not math.isclose(rows, round(rows), abs_tol=0.005):
        raise UserError(
            f"per_device_batch_size={data.per_device_batch_size:g} gives {rows:g} rows to each "
            f"{'context- and ' * (shape[CONTEXT] > 1)}tensor-parallel group of {devices}"
            f"{f' in each of {microbatches} pipeline microbatches' * pipelined}, and that "
            "must be a whole number.\n"
            f"Use a multiple of {1 / scale:g}, such as {math.ceil(rows) / scale:g}."
        )
    return round(rows)


def _check_slice(config: Config, tokens: int, shape: MeshShape) -> None:
    tensor, unit = shape[TENSOR], shape.row_devices
    length, tiles = config.data.max_target_length, config.compute.num_vocab_tiling
    size = f"With max_target_length={length} a slice of the batch has {tokens} tokens"
    if tokens % tensor:
        raise UserError(
            f"{size}, which the tensor axis of {tensor} devices does not divide.\n"
            f"Use a length that is a multiple of {unit}, such as {length + -length % unit}."
        )
    in_blocks = config.compute.quantize_logits_proj and "mxfp8" in config.compute.quantization
    if tiles > 0 and in_blocks and tokens % (tiles * BLOCK):
        raise UserError(
            f"{size}, and num_vocab_tiling={tiles} does not cut them into whole blocks of {BLOCK}."
            "\nUse -1 to have it chosen."
        )
    if tiles > 0 and tokens % tiles:
        raise UserError(
            f"{size}, which num_vocab_tiling={tiles} does not divide.\n"
            "Use a divisor, or -1 to have it chosen."
        )
