"""What a run says about itself before it compiles."""

import jax

from MaxText.checkpoint.find import keeps_checkpoints
from MaxText.config.schema import Config, LoraConfig
from MaxText.data.batch import EvalSource, Source
from MaxText.models.lora import targets, trained_count
from MaxText.models.parameters import parameter_count
from MaxText.ops.dispatch import capacity
from MaxText.training.job import Job
from MaxText.training.output import Output
from MaxText.training.start import Start


def summary(start: Start, source: Source, eval_source: EvalSource | None, output: Output) -> str:
    job = start.job
    config, model, compute = job.config, job.config.model, job.config.compute
    size, length = _abbreviated(parameter_count(model)), config.data.max_target_length
    devices = f"{job.topology.devices} x {job.device_kind} as {job.topology}, jax {jax.__version__}"
    if config.cluster.rehearse:
        devices += (
            f"\n{'':10}REHEARSED: one GPU plays rank 0 over the emulated {config.cluster.cluster} "
            "wire. Times mean something, and values do not."
        )
    lines = {
        "model": f"{model.model_name}, {size} parameters in {model.base_num_decoder_layers} layers",
        "experts": _experts(job) if model.has_experts else _idle_expert_keys(config),
        "LoRA": _lora(job),
        "DPO": config.data.use_dpo
        and f"beta {config.optimizer.dpo_beta:g}, against the model as the run began",
        "devices": devices,
        "mesh": job.shape,
        "pipeline": job.stages,
        "context": job.split.devices > 1 and job.split,
        "overlap": job.overlap,
        "compute": f"{compute.dtype} over {compute.weight_dtype} weights, "
        f"{job.attention} attention, {_layers(job)}, remat_policy={config.remat.remat_policy}",
        "matmuls": job.recipe
        and f"{job.recipe}{'; the output head too' if compute.quantize_logits_proj else ''}",
        "batch": f"{job.global_rows} rows x {length} = {job.global_rows * length:,} tokens a step",
        "data": source.describe(),
        "a chat": source.example and f"{source.example}\n{'':10}What is trained on is in «».",
        "eval": eval_source
        and f"every {config.data.eval_interval} steps, {eval_source.describe()}",
        "start": start,
        "output": output.folder,
        "saves": _saves(config, output),
    }
    return "\n".join(f"{name + ':':10}{text}" for name, text in lines.items() if text)


def _abbreviated(count: int) -> str:
    return f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _lora(job: Job) -> str:
    model, lora = job.config.model, job.config.lora
    if not lora.enable_lora:
        idle = [key for key, value in lora if value and value != getattr(LoraConfig(), key)]
        return f"off, so these have no effect: {', '.join(idle)}. Set enable_lora=true." * any(idle)
    names = dict.fromkeys(name.rpartition(".")[2] for name in targets(model, lora))
    return (
        f"rank {lora.lora_rank}, alpha {lora.alpha:g}, on {' '.join(names)}; "
        f"{_abbreviated(trained_count(model, lora))} parameters are trained, and the rest are "
        f"frozen in {'FP8' if job.recipe and job.recipe.casts_once else job.config.compute.dtype}"
    )


def _layers(job: Job) -> str:
    if job.stages:
        return "pipelined"
    if not job.config.compute.scan_layers:
        return "unrolled"
    return "scanned" if job.scan_unroll == 1 else f"scanned with scan_unroll={job.scan_unroll}"


def _experts(job: Job) -> str:
    config = job.config
    model, factor = config.model, config.compute.capacity_factor
    choices, count = model.num_experts_per_tok, model.num_experts
    room = capacity(config.data.max_target_length, choices, count, factor)
    dropping = f"each takes {room} tokens of a row, and drops the rest"
    lone = "With one choice its weight is always 1, so the router learns only to balance the load."
    dense = (
        "The grouped GEMM is for bfloat16 on Hopper, with fused_kernels. Here each expert "
        "multiplies every row, so a capacity_factor above 0 is much faster."
    )
    notes = [lone] * (choices == 1)
    notes += [dense] * (factor <= 0 and job.platform == "gpu" and not job.fused_kernels)
    return (
        f"{choices} of {count} for each token, {_abbreviated(parameter_count(model, active=True))} "
        f"parameters active; {dropping if factor > 0 else 'no token is dropped'}"
    ) + "".join(f"\n{'':10}{note}" for note in notes)


def _idle_expert_keys(config: Config) -> str:
    given = {
        "num_experts_per_tok": config.model.num_experts_per_tok > 1,
        "capacity_factor": config.compute.capacity_factor > 0,
        "load_balance_loss_weight": config.optimizer.load_balance_loss_weight > 0,
    }
    idle = ", ".join(key for key in given if given[key])
    return idle and f"none, so these have no effect: {idle}. Set num_experts."


def _saves(config: Config, output: Output) -> str:
    if not keeps_checkpoints(config):
        return "no checkpoints: the weights are not kept"
    keep = config.checkpoints.max_num_checkpoints_to_keep
    addition = "" if config.run.run_name else f" with run_name={output.folder.name}"
    return (
        f"every {config.checkpoints.checkpoint_period:,} steps, at the end and on SIGTERM"
        f"{f', keeping {keep}' if keep else ''}. To resume, repeat the command{addition}"
    )
