"""A compiled step."""

import hashlib
import re
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from MaxText import jax_private
from MaxText.toolkit.hlo.instructions import DECLARED_BYTES, DECLARED_FLOPS, DECLARED_TRIP_COUNT
from MaxText.toolkit.hlo.module import Instruction, Module
from MaxText.toolkit.hlo.scopes import HEAD_START, located
from MaxText.toolkit.memory.buffers import missing_workspace
from MaxText.toolkit.memory.estimate import MemoryEstimate


class Matmul(NamedTuple):
    scope: str
    operands: list[str]
    """The shapes of the two matrices, such as `bf16[4096,1024]`."""


class Transfer(NamedTuple):
    kind: str
    in_loop: bool
    result_bytes: list[int]
    """Several, if a combiner has merged it."""


@dataclass(frozen=True, eq=False)
class Program:
    """Call it as you would the jitted function."""

    compiled: jax.stages.Compiled
    flags: Mapping[str, str] = field(default_factory=dict)
    """XLA's, as it was compiled with them."""
    profiled: bool = False
    """Whether its scheduler had measured costs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.compiled(*args, **kwargs)

    @cached_property
    def module(self) -> Module:
        return Module.parse(jax_private.serialized_hlo(self.compiled))

    @cached_property
    def fingerprint(self) -> str:
        """Equal when every op's name means the same op, whatever the schedule.

        XLA's own fingerprint also covers the autotuner's picks, which differ from run to run.
        """
        lines = sorted(_identity(op) for op in self.module.ops() if _in_any_schedule(op))
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]

    @cached_property
    def schedule_digest(self) -> str:
        """Equal for the same ops in the same order.

        It ignores names, whose numbers shift whenever a pass makes an op and drops it again.
        """
        digest = hashlib.sha256()
        for order in self.module.sequences().values():
            positions = {op: position for position, op in enumerate(order)}
            for op in order:
                operands = [positions.get(operand) for operand in op.operands]
                digest.update(f"{op.opcode} {op.shape} {op.op_name} {operands}\n".encode())
        return digest.hexdigest()[:16]

    @cached_property
    def collective_order(self) -> int:
        """A checksum. Processes whose programs differ in it would wait for each other for ever."""
        order = [
            (each.start.name, each.kind, each.bytes, each.op_name, each.groups)
            for each in self.module.collectives()
        ]
        return zlib.crc32(repr(order).encode())

    @cached_property
    def peak_bytes(self) -> int:
        """What the compiler set aside on each device."""
        memory: Any = self.compiled.memory_analysis()
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.argument_size_in_bytes + self.temp_bytes + outputs

    @cached_property
    def temp_bytes(self) -> int:
        """The part of that which lasts only while it runs, and is one allocation."""
        memory: Any = self.compiled.memory_analysis()
        return memory.temp_size_in_bytes

    @cached_property
    def host_bytes(self) -> int:
        """What each device offloads."""
        memory: Any = self.compiled.memory_analysis()
        return memory.host_temp_size_in_bytes

    @cached_property
    def memory(self) -> MemoryEstimate:
        return MemoryEstimate(self.module, add_workspaces=True)

    @cached_property
    def needed_bytes(self) -> int:
        """With cuDNN's workspaces, which the compiler leaves out when it has no GPU to ask."""
        if not any(map(missing_workspace, self.module.ops())):
            return self.peak_bytes
        # They may move the peak, so what XLA saves at its own peak cannot be counted on.
        gaps = self.peak_bytes - MemoryEstimate(self.module, add_workspaces=False).peak
        return self.memory.peak + max(gaps, 0)

    def matmuls(self) -> list[Matmul]:
        ops = (op for each in self.module.computations for op in each.instructions)
        return [
            Matmul(located(op.op_name), [str(each.shape) for each in op.operands[:2]])
            for op in ops
            if op.is_gemm and not op.called_computations
        ]

    def collectives(self) -> list[Transfer]:
        return [
            Transfer(each.kind, each.computation is not self.module.entry, each.result_bytes)
            for each in self.module.collectives()
        ]


def declare_flops(flops: int) -> AbstractContextManager:
    """For a matmul kernel of your own, whose shapes do not say how much it computes."""
    return set_xla_metadata(**{DECLARED_FLOPS: flops})


def declare_bytes(size: int) -> AbstractContextManager:
    """For a kernel of your own that does not read and write each of its arrays once."""
    return set_xla_metadata(**{DECLARED_BYTES: size})


def declare_trip_count(count: int) -> AbstractContextManager:
    """For a loop whose length depends on the data: how many iterations it usually has."""
    return set_xla_metadata(**{DECLARED_TRIP_COUNT: count})


def _identity(op: Instruction) -> str:
    # A library call's workspace, an array of bytes, follows the algorithm that was picked.
    shape = re.sub(r"[su]8\[\d+\]", "", str(op.shape))
    return f"{op.scheduling_name} {shape} {op.op_name}"


def _in_any_schedule(op: Instruction) -> bool:
    return op.launches_kernel and op.opcode != "copy" and op.op_name != HEAD_START
