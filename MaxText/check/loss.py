"""Whether a tiny model trains on the job's mesh as it does on one device."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from MaxText import processes
from MaxText.check.finding import Finding
from MaxText.config.load import with_keys
from MaxText.config.schema import Config, MeshConfig
from MaxText.data.synthetic import SyntheticSource
from MaxText.parallel.mesh import CONTEXT, EXPERT, PIPELINE, SHARDING_AXES, TENSOR
from MaxText.runtime.hosts import named_processes
from MaxText.toolkit import Flags, Topology
from MaxText.training.feed import Feed
from MaxText.training.job import Job, make_job
from MaxText.training.state import initial_state
from MaxText.training.step import running_state
from MaxText.tuning.compiler import StepCompiler

STEPS = 3
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
"""Relative to one device in float32, for the loss and for the gradients' norm."""
_LEARNING_RATE = 1e-3


def check_loss(job: Job, flags: Flags) -> Iterator[Finding]:
    """Float32 shows a small error, and the job's own type tries the kernels that it will use."""
    tiny, devices = tiny_config(job), Topology.in_order(job.mesh.devices.flat)
    expected = _train(_on_one_device(make_job(tiny, devices, job.topology)), flags)
    compute = job.config.compute
    configs = {"float32": tiny}
    if compute.dtype != "float32":
        configs[compute.dtype] = with_keys(
            tiny, dtype=compute.dtype, attention=compute.attention, matmul_precision="default"
        )
    for dtype, config in configs.items():
        on_mesh = make_job(config, devices, job.topology)
        found = _train(on_mesh, flags)
        errors = processes.decide(float(np.max(np.abs(found / expected - 1))), list)
        (first, _), (last, _) = found[0], found[-1]
        said = (
            f"in {dtype} with {on_mesh.attention}, {STEPS} steps go from {first:.4f} to {last:.4f}"
        )
        if wrong := [rank for rank, error in enumerate(errors) if not error <= TOLERANCES[dtype]]:
            yield Finding(
                "FAIL",
                f"{said}. The loss or the gradients' norm is {errors[wrong[0]]:.1e} away from that "
                f"of one device, in {named_processes(wrong)}.\nIf those are few, suspect their "
                "GPUs. If not, try xla_flags=default with no XLA_FLAGS or NCCL variables.",
            )
        else:
            yield Finding("PASS", f"{said}, within {max(errors):.1e} of one device")


def tiny_config(job: Job) -> Config:
    """The job's mesh, overlap and scheduler, with a small model that the mesh can split."""
    tensor, experts, context = (job.shape[axis] for axis in (TENSOR, EXPERT, CONTEXT))
    heads = math.lcm(2, tensor if job.split.gathers_keys else job.shape.row_devices)
    own_attention = job.attention == "mosaic_flash"
    config = Config(mesh=job.config.mesh, cluster=job.config.cluster, compiler=job.config.compiler)
    if experts > 1:  # each has room for all tokens, so that none is dropped on any mesh
        room = experts / 2 if context == 1 else -1
        config = with_keys(config, num_experts=experts, num_experts_per_tok=2, capacity_factor=room)
    config = with_keys(
        config,
        num_pipeline_microbatches=-1,
        num_pipeline_repeats=-1,
        num_layers_per_pipeline_stage=1,
    )
    if context > 1:
        config = with_keys(config, context_parallel_strategy=job.split.strategy)
    return with_keys(
        config,
        base_emb_dim=math.lcm(128, math.prod(job.shape[axis] for axis in SHARDING_AXES)),
        base_mlp_dim=math.lcm(256, tensor),
        base_num_decoder_layers=2 * job.shape[PIPELINE],
        base_num_query_heads=heads,
        base_num_kv_heads=heads,
        head_dim=128 if own_attention else 64,
        vocab_size=math.lcm(512, tensor),
        dtype="float32",
        matmul_precision="highest",
        dataset_type="synthetic",
        max_target_length=math.lcm(128, tensor) * (job.split.chunks if own_attention else context),
        per_device_batch_size=max(job.config.mesh.overlap_slices, 2) / job.shape.row_devices,
        memory_budget_gib=None,
    )


def _on_one_device(job: Job) -> Job:
    """Each process has its own, which takes the rows of the mesh's groups one after another."""
    groups = job.topology.devices // job.shape.row_devices
    config = with_keys(
        job.config.model_copy(update={"mesh": MeshConfig()}),
        per_device_batch_size=job.global_rows // groups,
        gradient_accumulation_steps=groups,
        scheduler="xla",
    )
    return make_job(config, jax.local_devices()[:1], Topology(1, 1))


def _train(job: Job, flags: Flags) -> np.ndarray:
    """The loss and the gradients' norm at each step."""
    source = SyntheticSource(job.config.data, job.config.model.vocab_size)
    compiler = StepCompiler(job, source.max_segments, flags)
    program = compiler.compile(check=job.topology.devices > 1)
    state = running_state(job, initial_state(job))
    batch, values = Feed(job, source).batch(0, following=0), []
    for _ in range(STEPS):
        state, metrics = program(state, batch, np.float32(_LEARNING_RATE))
        values.append(jax.device_get((metrics.loss, metrics.raw_grad_norm)))
    return np.array(values, float)
