"""From a training command to a job on GPUs that are not there."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import jax

from MaxText import jax_private
from MaxText.config.load import Loaded, load_config
from MaxText.config.schema import ClusterConfig, Config, DataConfig
from MaxText.errors import UserError
from MaxText.text.tables import GIB
from MaxText.toolkit import Flags, Target, Topology, resolve_flags
from MaxText.training.job import Job, under_flags
from MaxText.tuning.compiler import memory_budget
from MaxText.tuning.folder import Tuning, read_tuning, tuned_job

_A3_GPU, _A3_GPUS_A_HOST = "h100", 8
_ASSUMED_DOCUMENTS_A_ROW = 32
_NO_KEYS: Mapping[str, object] = MappingProxyType({})


@dataclass(frozen=True)
class Request:
    arguments: tuple[str, ...]
    imposed: Mapping[str, object]
    job: Job
    flags: Flags
    tuning: Tuning | None
    notes: tuple[str, ...]

    def changed(self, keys: Mapping[str, object]) -> "Request":
        """As if the user had set these keys."""
        return read_request(self.arguments, {**self.imposed, **keys})


class Setup(NamedTuple):
    """A request before its keys are fitted to the devices."""

    config: Config
    target: Target
    flags: Flags
    tuning: Tuning | None
    notes: list[str]


def read_request(arguments: Sequence[str], imposed: Mapping[str, object] = _NO_KEYS) -> Request:
    """Opens no GPU, training data or checkpoint, and writes nothing.

    `imposed` keys beat the command line, and the variables that would beat that.
    """
    config, target, flags, tuning, notes = read_setup(arguments, imposed)
    stated = [*arguments, *_words(imposed)]
    job, overridden = tuned_job(config, tuning, stated, target.devices(), target.topology)
    job = under_flags(job, flags)
    notes += [*_assumptions(job, memory_budget(job, flags) / GIB), *overridden]
    return Request(tuple(arguments), imposed, job, flags, tuning, tuple(notes))


def read_setup(arguments: Sequence[str], imposed: Mapping[str, object] = _NO_KEYS) -> Setup:
    notes, keys = [], {**imposed, "rehearse": "false"}
    asked = _load(arguments, keys).config.compute.attention
    if (attention := planned_attention(asked)) != asked:
        keys["attention"] = attention
        notes.append(
            f"attention={asked} cannot be compiled without a GPU. It is planned as "
            f"{attention}, which also runs cuDNN's kernels."
        )
    loaded = _load(arguments, keys)
    config, compiler = loaded.config, loaded.config.compiler
    target = _target(config.cluster)
    tuning = read_tuning(compiler.tuning) if compiler.tuning else None
    flags = resolve_flags(
        compiler.xla_flags,
        tuning_flags=tuning.xla_flags if tuning else "",
        compile_xla_flags=compiler.compile_xla_flags,
    )
    _stay_off_gpus(flags)
    return Setup(config, target, flags, tuning, [*notes, *loaded.notes, *flags.notes])


def planned_attention(asked: str) -> str:
    return "cudnn_flash_jax" if asked == "cudnn_flash_te" else asked


def planned_segments(data: DataConfig) -> int:
    """The documents in the fullest row, which `train` finds by packing the data."""
    is_unpacked = data.dataset_type == "synthetic" and data.max_segments_per_seq == -1
    return 1 if is_unpacked else packed_segments(data)


def packed_segments(data: DataConfig) -> int:
    """The same if the data were real files, whatever `dataset_type` says."""
    if not data.packing:
        return 1
    if data.max_segments_per_seq == -1:
        return min(_ASSUMED_DOCUMENTS_A_ROW, data.max_target_length)
    return min(data.max_segments_per_seq, data.max_target_length)


def _load(arguments: Sequence[str], keys: Mapping[str, object]) -> Loaded:
    beaten = {f"m_{key}" for key in keys}
    environ = {name: value for name, value in os.environ.items() if name.lower() not in beaten}
    return load_config([*arguments, *_words(keys)], environ)


def _words(keys: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def _assumptions(job: Job, budget_gib: float) -> Iterator[str]:
    config = job.config
    if (asked := config.compiler.memory_budget_gib) and asked > budget_gib:
        yield f"memory_budget_gib={asked:g} is more than JAX's pool, so the pool is the budget."
    if (slots := planned_segments(config.data)) > 1:
        yield (
            f"The data is not read. Memory is for up to {slots} documents a row, which "
            f"max_segments_per_seq={slots} ensures, and attention is timed for one, its slowest."
        )
    elif (slots := packed_segments(config.data)) > 1 and job.attention != "mosaic_flash":
        yield (
            "Synthetic rows hold one document. Real ones are packed, which needs more memory: add "
            f"max_segments_per_seq={slots} to plan for that."
        )
    if config.checkpoints.load_parameters_path or config.checkpoints.load_full_state_path:
        yield "The checkpoint is not read. The model is that of model_name and the base_* keys."


def _target(config: ClusterConfig) -> Target:
    hosts = config.compile_topology_num_slices
    if not config.compile_topology:
        if hosts != -1:
            raise UserError(f"compile_topology_num_slices={hosts} needs compile_topology=a3.")
        if not config.topology:
            raise UserError(
                "plan needs the cluster to plan for. Add its NVLink domains x the GPUs in each, "
                "such as topology=32x8."
            )
        return Target.load(config.topology, config.target_gpu or "h100", config.cluster)
    topology = Topology(max(hosts, 1), _A3_GPUS_A_HOST)
    if config.topology not in (None, topology) or config.target_gpu.lower() not in ("", _A3_GPU):
        raise UserError(
            f"compile_topology=a3 means topology={topology} target_gpu={_A3_GPU} here, and those "
            "keys say otherwise. Remove one or the other."
        )
    return Target.load(topology, _A3_GPU, config.cluster)


def _stay_off_gpus(flags: Flags) -> None:
    if not jax_private.backend_has_started():
        flags.apply()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        jax.config.update("jax_platforms", "cpu")
