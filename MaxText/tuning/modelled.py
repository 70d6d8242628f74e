"""A job's compiled step, priced and played through on the GPU and the wire that it names."""

from collections.abc import Mapping
from types import MappingProxyType

from MaxText.analysis.hlo import Module
from MaxText.runtime.flags import Flags
from MaxText.runtime.wire import load_cluster
from MaxText.training.job import Job
from MaxText.tuning.budget import modelled_gpu
from MaxText.tuning.costs import Costs
from MaxText.tuning.replay import MULTI_STREAMING, Replay, replay


def step_costs(
    job: Job, module: Module, measured: Mapping[str, float] = MappingProxyType({})
) -> Costs:
    cluster, ranks = load_cluster(job.config.cluster.cluster), job.mesh.device_ids.ravel().tolist()
    return Costs(module, modelled_gpu(job), cluster, job.topology, ranks, measured)


def step_replay(job: Job, flags: Flags, module: Module, costs: Costs, max_bars: int = 0) -> Replay:
    per_axis = flags.effective.get(MULTI_STREAMING) == "true"
    return replay(module, costs, job.mesh.shape, stream_per_axis=per_axis, max_bars=max_bars)
