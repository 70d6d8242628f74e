"""The buffers of one computation: who defines each, and who needs it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from MaxText.toolkit.hlo import work
from MaxText.toolkit.hlo.instructions import Index
from MaxText.toolkit.hlo.module import Computation, Instruction, Module, Shape
from MaxText.toolkit.memory.in_place import forced_aliases, reusable_operands

_VIEWS = frozenset({"tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency"})
_STARTS_WITH_OPERANDS = frozenset({"async-start", "all-gather-start", "collective-permute-start"})


@dataclass(eq=False)
class Buffer:
    bytes: int
    defined_by: Instruction
    shape: Shape
    index: Index = ()
    """Its path within that op's result."""
    users: set[Instruction] = field(default_factory=set)
    """Those that read or update it, through any views. Without any, its op frees it at once."""
    outlives: bool = False
    """Never freed within the computation: the program's arguments and results."""
    heirs: set[Instruction] = field(default_factory=set)
    """The users that write their result over it, if they are the last."""

    @property
    def is_argument(self) -> bool:
        return self.defined_by.opcode == "parameter"


_Contents = dict[Index, Buffer]


def find_buffers(module: Module, computation: Computation, add_workspaces: bool) -> list[Buffer]:
    """Only what adds to memory: a loop's state and a call's result are the caller's buffers."""
    buffers: list[Buffer] = []
    contents: dict[Instruction, _Contents] = {}
    for op in computation.instructions:
        contents[op] = held = _inherited(op, contents)
        for index, shape in op.shape.arrays():
            if index not in held:
                size = 0 if shape.on_host or op.opcode == "constant" else shape.bytes
                held[index] = Buffer(size, op, shape, index)
                buffers.append(held[index])
        if op.opcode not in _VIEWS:
            for operand in op.operands:
                for buffer in contents[operand].values():
                    buffer.users.add(op)
        if add_workspaces and (size := missing_workspace(op)):
            buffers.append(Buffer(size, op, Shape("u8", (size,), bytes=size)))

    results = contents[computation.root]
    arguments = {buffer for buffer in buffers if buffer.is_argument}
    if computation is module.entry:
        borrowed = {results[index] for index in module.donations} - arguments
    else:
        borrowed = arguments | set(results.values())
    for buffer in (*arguments, *results.values()):
        buffer.outlives = True
    buffers = [buffer for buffer in buffers if buffer.bytes and buffer not in borrowed]
    _name_heirs(contents, set(buffers))
    return buffers


def _inherited(op: Instruction, contents: dict[Instruction, _Contents]) -> _Contents:
    """The parts of an op's result that are its operands' buffers."""
    operands = [contents[operand] for operand in op.operands]
    if op.opcode == "tuple":
        return _tuple_of(operands)
    if op.opcode == "get-tuple-element":
        return _element(operands[0], op.proto.tuple_index)
    if op.opcode in _VIEWS or op.opcode in ("while", "async-update", "all-reduce-done"):
        return dict(operands[0])
    if op.opcode.endswith("-done"):
        return _element(operands[0], 0 if op.opcode == "copy-done" else 1)
    held = {index: operands[number][path] for index, (number, path) in forced_aliases(op).items()}
    # A start holds on to its operands until the done.
    if op.opcode in _STARTS_WITH_OPERANDS:
        as_tuple = op.shape.elements[0].dtype == "tuple"
        held |= _tuple_of([_tuple_of(operands) if as_tuple else operands[0]])
    elif op.opcode == "copy-start":
        held |= _tuple_of([{}, operands[0]])
    return held


def _tuple_of(elements: list[_Contents]) -> _Contents:
    return {
        (position, *index): buffer
        for position, element in enumerate(elements)
        for index, buffer in element.items()
    }


def _element(contents: _Contents, position: int) -> _Contents:
    return {index[1:]: buffer for index, buffer in contents.items() if index[0] == position}


def _name_heirs(contents: dict[Instruction, _Contents], counted: Collection[Buffer]) -> None:
    """Each result is offered one operand, whatever the order: that likeliest to be finished."""
    for op, held in contents.items():
        for index, result in held.items():
            if result.defined_by is op and result in counted:
                operands = (contents[each].get(()) for each in reusable_operands(op, index))
                free = [b for b in operands if b and not b.outlives and op not in b.heirs]
                if free := [buffer for buffer in free if buffer in counted]:
                    min(free, key=lambda buffer: len(buffer.users)).heirs.add(op)


def missing_workspace(op: Instruction) -> int:
    """cuDNN sizes the attention backward's workspace only when there is a GPU to ask."""
    if op.is_own_attention or not work.is_attention_backward(op) or op.shape.elements[-1].bytes:
        return 0
    queries, keys = (operand.shape for operand in op.operands[:2])
    # The queries' gradient in fp32, and with grouped queries dK and dV for every query head.
    groups = queries.dimensions[2] // keys.dimensions[2]
    gradients = 4 * (queries.size + (groups > 1) * groups * keys.size)
    row_sums = 4 * queries.size // queries.dimensions[-1]
    # Each of a packed row's slots is given room for a whole row.
    slots = re.search(rb'"max_seg_per_batch":\s*"?(\d+)', op.backend_config)
    return (gradients + row_sums) * max(int(slots[1]) if slots else 1, 1)
