"""Runs the pass inside XLA, for the compiles that ask for it."""

import hashlib
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax

from MaxText.toolkit.hardware.gpu import Gpu
from MaxText.toolkit.hardware.topology import Topology
from MaxText.toolkit.hardware.wire import Cluster
from MaxText.toolkit.hlo import protos
from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.memory.estimate import MemoryEstimate
from MaxText.toolkit.schedule import rewrite
from MaxText.toolkit.schedule.head_start import head_starts
from MaxText.toolkit.schedule.reorder import Reordering
from MaxText.toolkit.timing.costs import Costs

# Older versions register the hook, and never call it for CUDA.
AVAILABLE = jax.__version_info__ >= (0, 11, 2)

SOURCES = ("schedule", "hlo", "memory", "hardware", "timing/costs.py", "../jax_private.py")
"""Under toolkit/: the code that the order depends on."""

_current = threading.local()


@dataclass(frozen=True)
class SchedulePass:
    """Its result depends on these and the module alone, so every rank gets the same order."""

    module_name: str
    """The hook also sees single fusions, while they are autotuned."""
    gpu: Gpu
    cluster: Cluster
    topology: Topology
    device_ids: tuple[int, ...]
    measured: Mapping[str, float]
    budget: float
    max_moves: float
    fixed_streams: bool

    @property
    def cache_key(self) -> str:
        """JAX's compilation cache knows nothing of hooks, so this goes in as a compile option."""
        return hashlib.sha256(repr(self).encode() + _source_digest()).hexdigest()[:32]

    def apply(self, serialized: bytes) -> bytes | None:
        proto = protos.HloModule.FromString(serialized)
        if _letters(proto.name) != _letters(self.module_name) or self.max_moves == 0:
            return None
        rewrite.drop_remat_barriers(proto)
        module = Module(proto)
        costs = Costs(module, self.gpu, self.cluster, self.topology, self.device_ids, self.measured)
        memory = MemoryEstimate(module, add_workspaces=True)
        limits = len(self.device_ids), self.budget, self.max_moves, self.fixed_streams
        Reordering(module, costs, *limits).run(memory)
        starts = {each.start for each in module.collectives()}
        for name in module.sequences():
            order = memory.order(name)
            rewrite.set_order(proto, name, order, head_starts(order, starts, costs.of))
        return proto.SerializeToString()


def _letters(name: str) -> str:
    """XLA replaces some characters of the name that JAX gives a module."""
    return re.sub("[^A-Za-z0-9]", "", name)


@contextmanager
def scheduling(schedule_pass: SchedulePass) -> Iterator[None]:
    """XLA calls the hook on the thread that compiles, so threads can use different passes."""
    _register()
    _current.schedule_pass = schedule_pass
    try:
        yield
    finally:
        _current.schedule_pass = None


def _hook(serialized: bytes) -> bytes | None:
    schedule_pass = getattr(_current, "schedule_pass", None)
    return schedule_pass.apply(serialized) if schedule_pass else None


@cache
def _register() -> None:
    from jax.extend import xla

    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(_hook, name="overlap", stage=stage, platforms="cuda")


def source_files() -> list[Path]:
    paths = (Path(__file__).parents[1].joinpath(name).resolve() for name in SOURCES)
    return [file for path in paths for file in (sorted(path.glob("*.py")) or [path])]


@cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, source_files()))).digest()
