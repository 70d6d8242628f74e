"""Shapes, instructions and computations: the parts of an HLO module. See module.py."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# XLA's PrimitiveType numbers. Those left out (tuple, token, opaque) hold no data of their own.
_DTYPES = {
    1: ("pred", 8), 2: ("s8", 8), 3: ("s16", 16), 4: ("s32", 32), 5: ("s64", 64), 6: ("u8", 8),
    7: ("u16", 16), 8: ("u32", 32), 9: ("u64", 64), 10: ("f16", 16), 11: ("f32", 32),
    12: ("f64", 64), 15: ("c64", 64), 16: ("bf16", 16), 18: ("c128", 128), 19: ("f8e5m2", 8),
    20: ("f8e4m3fn", 8), 21: ("s4", 4), 22: ("u4", 4), 23: ("f8e4m3b11fnuz", 8),
    24: ("f8e5m2fnuz", 8), 25: ("f8e4m3fnuz", 8), 26: ("s2", 2), 27: ("u2", 2), 28: ("f8e4m3", 8),
    29: ("f8e3m4", 8), 30: ("s1", 1), 31: ("u1", 1), 32: ("f4e2m1fn", 4), 33: ("f8e8m0fnu", 8),
    35: ("f6e3m2fn", 6), 36: ("f6e2m3fn", 6),
}  # fmt: skip
_TUPLE = 13
_HOST_MEMORY = 5

CONTROL_FLOW = frozenset({"while", "call", "conditional"})
_NO_KERNEL = CONTROL_FLOW | {
    "parameter", "tuple", "get-tuple-element", "bitcast", "constant", "opt-barrier", "after-all",
    "add-dependency", "async-update",
}  # fmt: skip
_NO_KERNEL_TARGETS = frozenset({"AllocateBuffer", "__nop"})
_GEMM_CALLS = ("__cublas$gemm", "__cublas$lt", "__cudnn$blockScaledDot", "te_gemm")
_DOTS = frozenset({"dot", "ragged-dot", "scaled-dot"})

DECLARED_FLOPS = "gemm_flops"
"""A frontend attribute of matmul kernels whose shapes do not say how much they compute."""
DECLARED_BYTES = "touched_bytes"
"""The same, of kernels whose shapes do not say how much they read and write."""
DECLARED_TRIP_COUNT = "usual_trip_count"
"""Of a loop whose length depends on the data."""
STAND_IN = "stand_in_for"
"""Before the name of a library call that could not be compiled without a GPU."""

Index = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    dtype: str
    dimensions: tuple[int, ...] = ()
    elements: tuple[Shape, ...] = ()
    """The members of a tuple."""
    bytes: int = 0
    """For a tuple, of all its members."""
    on_host: bool = False

    @classmethod
    def from_proto(cls, proto: Any) -> Shape:
        if proto.element_type == _TUPLE:
            elements = tuple(map(cls.from_proto, proto.tuple_shapes))
            return cls("tuple", elements=elements, bytes=sum(each.bytes for each in elements))
        dtype, bits = _DTYPES.get(proto.element_type, ("token", 0))
        dimensions = tuple(proto.dimensions)
        size = (math.prod(dimensions) * bits + 7) // 8
        return cls(dtype, dimensions, bytes=size, on_host=proto.layout.memory_space == _HOST_MEMORY)

    @property
    def size(self) -> int:
        """How many values an array holds."""
        return math.prod(self.dimensions)

    def arrays(self, index: Index = ()) -> Iterator[tuple[Index, Shape]]:
        """Each array, with its path through nested tuples."""
        if self.dtype != "tuple":
            yield index, self
        for position, element in enumerate(self.elements):
            yield from element.arrays((*index, position))

    def __str__(self) -> str:
        if self.dtype == "tuple":
            return f"({', '.join(map(str, self.elements))})"
        return f"{self.dtype}[{','.join(map(str, self.dimensions))}]"


@dataclass(eq=False, repr=False)
class Instruction:
    """Equal only to itself, and hashable."""

    name: str
    opcode: str
    proto: Any
    """The HloInstructionProto, with the fields that protos.py declares."""
    backend_config: bytes = b""
    """JSON, on GPUs."""
    operands: tuple[Instruction, ...] = ()
    control_predecessors: tuple[Instruction, ...] = ()
    called_computations: tuple[Computation, ...] = ()
    """For a while, the body and then the condition."""
    users: list[Instruction] = field(default_factory=list)

    @cached_property
    def shape(self) -> Shape:
        return Shape.from_proto(self.proto.shape)

    @property
    def bytes(self) -> int:
        return self.shape.bytes

    @cached_property
    def op_name(self) -> str:
        """JAX's name stack. A fused library call keeps it inside."""
        inside = [each.op_name for each in self.wrapped() if each.opcode == "custom-call"]
        return self.proto.metadata.op_name or (inside[0] if inside else "")

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.op_name

    @property
    def scheduling_name(self) -> str:
        """Its name when the scheduler ran. A collective is renamed if it then turns synchronous."""
        return self.proto.metadata.scheduling_name or self.name

    @cached_property
    def frontend_attributes(self) -> Mapping[str, str]:
        return {entry.key: entry.value for entry in self.proto.frontend_attributes.map}

    @property
    def custom_call_target(self) -> str:
        return self.proto.custom_call_target.removeprefix(STAND_IN)

    @property
    def is_own_attention(self) -> bool:
        is_mosaic = "mosaic" in self.custom_call_target and "/flash_attention_" in self.op_name
        return is_mosaic and DECLARED_FLOPS in self.frontend_attributes

    @cached_property
    def is_gemm(self) -> bool:
        """A library's matmul, a dot, or a fusion around one. Not attention."""
        target = self.custom_call_target
        if self.opcode in _DOTS or target.startswith(_GEMM_CALLS):
            return True
        if "triton" in target or "mosaic" in target:
            return DECLARED_FLOPS in self.frontend_attributes and not self.is_own_attention
        return any(inner.is_gemm for inner in self.wrapped())

    @property
    def trip_count(self) -> int | None:
        """For a loop whose length XLA knows, or whose usual length is declared."""
        if self.opcode == "while" and DECLARED_TRIP_COUNT in self.frontend_attributes:
            return int(self.frontend_attributes[DECLARED_TRIP_COUNT])
        found = re.search(rb'"known_trip_count":\s*{(?:"n":\s*"(\d+)")?', self.backend_config)
        return int(found[1] or 0) if found else None

    @property
    def launches_kernel(self) -> bool:
        return not (
            self.opcode in _NO_KERNEL
            or self.opcode.endswith("-done")
            or self.custom_call_target in _NO_KERNEL_TARGETS
        )

    def wrapped(self) -> Iterator[Instruction]:
        """The instructions inside a fusion or an async-start, at any depth."""
        if self.opcode in ("fusion", "async-start"):
            for computation in self.called_computations:
                for inner in computation.instructions:
                    yield inner
                    yield from inner.wrapped()

    def __repr__(self) -> str:
        return f"<{self.opcode} {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    name: str
    instructions: tuple[Instruction, ...]
    """In scheduled order. Without a schedule, in some order that puts operands first."""
    root: Instruction

    def __repr__(self) -> str:
        return f"<computation {self.name}>"
