"""The toolkit's compiler, as a job's keys set it up."""

import math

from MaxText.models.parameters import abstract_model
from MaxText.ops.quantized import FP8_SCOPE
from MaxText.parallel.mesh import SHARDING_AXES
from MaxText.text.tables import GIB, told_apart
from MaxText.toolkit import Compiler, Flags, Program, Target
from MaxText.training.job import Job, under_flags
from MaxText.training.state import loading_bytes
from MaxText.training.step import lower_step

_LARGEST_BUCKET = 32 * 2**20


class StepCompiler(Compiler):
    memory_advice = (
        "Keep less with remat_policy=full or auto, lower per_device_batch_size, or shard more. "
        "`plan`, with the same arguments and a topology, lists changes that fit."
    )

    def __init__(self, job: Job, max_segments: int, flags: Flags) -> None:
        self.job, config = under_flags(job, flags), job.config.compiler
        super().__init__(
            lower_step(self.job, max_segments),
            job.mesh,
            target_of(job),
            flags=flags,
            memory_budget_gib=config.memory_budget_gib,
            reschedule=config.scheduler != "xla",
            max_moves=math.inf if config.scheduler_max_moves == -1 else config.scheduler_max_moves,
            options=derived_options(job),
        )

    def objection(self, program: Program) -> str | None:
        reason = super().objection(program) or widened_matmuls(program)
        return reason or lack_while_loading(self.job, self.budget)


def lack_while_loading(job: Job, budget: float) -> str | None:
    """A frozen base that steps hold in FP8 is first loaded in `dtype`."""
    if not (job.recipe and job.recipe.casts_once) or (size := loading_bytes(job)) <= budget:
        return None
    needed, room = told_apart(size / GIB, budget / GIB)
    return (
        f"The base is loaded in {job.config.compute.dtype} and then cast, which needs {needed} GiB "
        f"on each device, and the budget is {room}. Shard it over more GPUs."
    )


def target_of(job: Job) -> Target:
    return Target.of(
        job.mesh, job.topology, job.config.cluster.target_gpu, job.config.cluster.cluster
    )


def memory_budget(job: Job, flags: Flags) -> float:
    at_most_gib = job.config.compiler.memory_budget_gib
    return target_of(job).memory_budget(job.mesh, flags.environment, at_most_gib)


def derived_options(job: Job) -> dict[str, int]:
    """XLA's options that follow from the job. Any flag overrides them."""
    unpipelined = {"xla_gpu_enable_pipelined_reduce_scatter": False}
    return combine_thresholds(job) | (unpipelined if _scatters_at_once(job) else {})


def _scatters_at_once(job: Job) -> bool:
    """XLA puts a loop's reduce-scatters off to the next iteration. That hides an iteration's last
    one, but copies the gradients of experts, and those of a long iteration, twice."""
    model, remat = job.config.model, job.config.remat
    period = abstract_model(model).layout.groups[0].period
    together = math.lcm(period, job.scan_unroll * remat.remat_every_n_layers)
    return job.config.compute.scan_layers and (model.has_experts or together > 2)


def combine_thresholds(job: Job) -> dict[str, int]:
    """Small weights travel together, to share the latency, in buckets of under half a layer.

    XLA's own thresholds merge the gradients of several layers, which can then only be sent after
    the last of them. It measures results, so a reduce-scatter's threshold is for one shard.
    """
    config = job.config
    matrix = config.model.base_emb_dim * config.model.base_mlp_dim // job.mesh.shape["tensor"]
    bucket = min(2 * matrix * (2 if config.compute.dtype == "bfloat16" else 4), _LARGEST_BUCKET)
    shards = math.prod(job.shape[axis] for axis in SHARDING_AXES)
    return {
        "xla_gpu_all_gather_combine_threshold_bytes": bucket,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": bucket // shards,
        "xla_gpu_all_reduce_combine_threshold_bytes": bucket,
    }


def widened_matmuls(program: Program) -> str | None:
    """XLA makes an FP8 matmul by matching a pattern, and silently runs a wide one if that fails."""
    matmuls = [each for each in program.matmuls() if FP8_SCOPE in each.scope]
    wide = [each for each in matmuls if not all(x.startswith("f8") for x in each.operands)]
    if not wide:
        return None
    return (
        f"{len(wide)} of {len(matmuls)} FP8 matmuls were compiled with wider operands, such as "
        f"{wide[0].operands[0]} in {wide[0].scope}.\n"
        "Try xla_flags=default with no XLA_FLAGS, or leave `quantization` out."
    )
