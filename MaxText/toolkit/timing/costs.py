"""How long each op of a step takes when it runs alone: as measured, or else by a roofline."""

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, Self, cast

from MaxText.toolkit.hardware.gpu import Gpu
from MaxText.toolkit.hardware.topology import Topology
from MaxText.toolkit.hardware.wire import Cluster, Group, Kind
from MaxText.toolkit.hlo import work
from MaxText.toolkit.hlo.module import Collective, Instruction, Module
from MaxText.toolkit.hlo.scopes import filled_share

_PRICED_AS = {
    "collective-permute": "permute",
    "collective-broadcast": "all-gather",
    "ragged-all-to-all": "all-to-all",
}

# These describe Hopper's library kernels. They were fitted to single kernels in traces.
_IDLE_IN_LAST_WAVE = 0.4  # of the SMs, as a GEMM ends
_GEMM_TILE = 128 * 256
_BETWEEN_TILES_US = 2.5  # in a Mosaic GEMM, which multiplies nothing while it stores a tile
_EXACT_FP8_SUMS = 0.925  # of the rate with fast accumulation
_ATTENTION_TAIL_US = {False: 50, True: 150}  # forward and backward
_ATTENTION_BACKWARD_PASSES = 3.3  # over its arrays, in the kernels around cuDNN's main one
_ATTENTION_POWER, _MEMORY_POWER, _ZEROS_POWER = 0.55, 0.8, 0.55  # of a GEMM's


class Costs:
    """`device_ids` gives each partition's rank. `measured` is microseconds by scheduling name."""

    def __init__(
        self,
        module: Module,
        gpu: Gpu,
        cluster: Cluster,
        topology: Topology,
        device_ids: Sequence[int],
        measured: Mapping[str, float] = MappingProxyType({}),
    ) -> None:
        self._module = module
        self._gpu, self._cluster, self._topology = gpu, cluster, topology
        self._device_ids, self._measured = device_ids, measured
        self._collectives = {each.start: each for each in module.collectives()}
        self._known: dict[Instruction, float] = {}
        self._clock = 1.0

    def at_load(self, load: float) -> Self:
        """For a step that draws this share of the power of unbroken GEMMs, at their clock.

        The GPU raises its clock until it is at its power limit, and power goes with the cube.
        """
        faster = copy.copy(self)
        faster._known, faster._clock = {}, max(load, self._gpu.clock_boost**-3) ** (-1 / 3)
        return faster

    def energy(self, op: Instruction) -> float:
        """Of a kernel on the compute stream, as the microseconds of GEMM that take as much."""
        inside = (op, *op.wrapped())
        if op.is_gemm:
            power = _ZEROS_POWER + (1 - _ZEROS_POWER) * filled_share(op.op_name)
            return power * sum(self._gemm_us(each) for each in inside if work.is_bare_gemm(each))
        attends = any(map(work.is_attention, inside))
        return (_ATTENTION_POWER if attends else _MEMORY_POWER) * self.of(op)

    def of(self, op: Instruction) -> float:
        """Microseconds. A start costs the whole of its async op. Waits and loops cost nothing."""
        if op not in self._known:
            self._known[op] = self._cost(op) if op.launches_kernel else 0.0
        return self._known[op]

    def is_measured(self, op: Instruction) -> bool:
        return op.scheduling_name in self._measured

    def unpriced_targets(self) -> list[str]:
        """Library calls and kernels whose arithmetic is unknown, such as convolutions."""
        ops = (op for op in self._module.ops() if op.launches_kernel and not self.is_measured(op))
        unknown = (op for op in ops if not (op.is_gemm or work.is_attention(op)))
        return sorted({op.custom_call_target for op in unknown} - {""})

    def shared_path(self, op: Instruction) -> Literal["network", "host"] | None:
        """Of a transfer whose time varies with what other devices do."""
        if collective := self._collectives.get(op):
            return "network" if self._crosses_domains(collective) else None
        inside = op.called_computations[0].root if op.opcode == "async-start" else op
        return "host" if op.opcode.endswith("-start") and work.host_bytes(inside) else None

    def sm_share(self, collective: Collective) -> float:
        """The part of the GPU that a collective takes from the compute beside it."""
        crosses = self._crosses_domains(collective)
        link = self._cluster.across_domains if crosses else self._cluster.within_domain
        return link.lost_sms / self._gpu.sms

    def _cost(self, op: Instruction) -> float:
        if self.is_measured(op):
            return self._measured[op.scheduling_name]
        if collective := self._collectives.get(op):
            kind = cast(Kind, _PRICED_AS.get(collective.kind, collective.kind))
            among = self._ranks(collective), self._topology
            return self._cluster.time_beside_compute_us(kind, collective.bytes, *among)
        if op.opcode == "async-start":
            op = op.called_computations[0].root
        gpu = self._gpu
        memory_us = work.touched_bytes(op) / gpu.hbm_gbytes_per_s / 1e3
        if op.opcode == "copy-start":
            memory_us = 2 * op.operands[0].bytes / gpu.hbm_gbytes_per_s / 1e3
        host_us = work.host_bytes(op) / gpu.host_gbytes_per_s / 1e3
        arithmetic_us = sum(map(self._arithmetic_us, (op, *op.wrapped())))
        return gpu.kernel_us + max(arithmetic_us, memory_us, host_us)

    def _arithmetic_us(self, op: Instruction) -> float:
        if work.is_attention(op):
            return self._attention_us(op)
        if not work.is_bare_gemm(op):
            return 0.0
        busy = self._gemm_us(op)
        waves = next(op.shape.arrays())[1].size / _GEMM_TILE / self._gpu.sms
        busy += _BETWEEN_TILES_US * waves * ("mosaic" in op.custom_call_target)
        return busy * (1 + _IDLE_IN_LAST_WAVE / max(waves, _IDLE_IN_LAST_WAVE)) / self._clock

    def _attention_us(self, op: Instruction) -> float:
        gpu, backward = self._gpu, work.is_attention_backward(op)
        own = op.is_own_attention
        busy = work.attention_flops(op) / gpu.attention_tflops(backward=backward, own=own) / 1e6
        traffic = (backward and not own) * _ATTENTION_BACKWARD_PASSES * work.touched_bytes(op)
        tail = min(busy, _ATTENTION_TAIL_US[backward])
        return (busy + tail) / self._clock + traffic / gpu.hbm_gbytes_per_s / 1e3

    def _gemm_us(self, gemm: Instruction) -> float:
        dtype, gpu = gemm.operands[0].shape.dtype, self._gpu
        tflops = gpu.bf16_tflops if dtype in ("bf16", "f16") else gpu.fp32_tflops
        if dtype.startswith(("f8", "s8")):
            tflops = gpu.fp8_tflops * (_EXACT_FP8_SUMS if b"HIGHEST" in gemm.backend_config else 1)
        return work.gemm_flops(gemm) / tflops / 1e6

    def _crosses_domains(self, collective: Collective) -> bool:
        return Group.of(self._ranks(collective), self._topology).crosses_domains

    def _ranks(self, collective: Collective) -> list[int]:
        partitions = max(collective.groups, key=len, default=range(len(self._device_ids)))
        return [self._device_ids[each] for each in partitions]
