"""What an op has to do, whatever runs it: its arithmetic, and the bytes that it moves."""

import json
import math
import re

from MaxText.toolkit.hlo.instructions import DECLARED_BYTES, DECLARED_FLOPS, Instruction

_SLICES = frozenset({"slice", "dynamic-slice", "gather"})
_UPDATES = frozenset({"dynamic-update-slice", "scatter"})
_VIEWS = frozenset({"bitcast", "reshape"})
_CUDNN_ATTENTION, _TE_ATTENTION = "__cudnn$fmha", "te_fused_attn"
_CACHED_BYTES = 2**25  # from a larger table, a row comes from memory each time that it is gathered


def gemm_flops(gemm: Instruction) -> int:
    if DECLARED_FLOPS in gemm.frontend_attributes:
        return int(gemm.frontend_attributes[DECLARED_FLOPS])
    _, result = next(gemm.shape.arrays())
    left = gemm.operands[0].shape
    contracted = gemm.proto.dot_dimension_numbers.lhs_contracting_dimensions
    if gemm.custom_call_target.startswith("__cublas"):
        numbers = json.loads(gemm.backend_config)["gemm_backend_config"]["dot_dimension_numbers"]
        contracted = map(int, numbers["lhs_contracting_dimensions"])
    elif gemm.custom_call_target:
        # Sizes of m*k, k*n and m*n multiply to the square of m*k*n.
        right = next(each.shape for each in gemm.operands[1:] if len(each.shape.dimensions) > 1)
        return 2 * math.isqrt(left.size * right.size * result.size)
    return 2 * result.size * math.prod(left.dimensions[axis] for axis in contracted)


def is_bare_gemm(op: Instruction) -> bool:
    """The matmul itself, and not a fusion around it."""
    return op.is_gemm and not op.called_computations


def is_attention(op: Instruction) -> bool:
    return op.is_own_attention or op.custom_call_target.startswith(
        (_CUDNN_ATTENTION, _TE_ATTENTION)
    )


def is_attention_backward(op: Instruction) -> bool:
    if op.is_own_attention:
        return "/flash_attention_backward" in op.op_name
    return is_attention(op) and "backward" in op.custom_call_target.lower()


def holds_every_sm(op: Instruction) -> bool:
    """Such a kernel takes each SM that falls free, so no collective can begin while it runs."""
    return op.is_gemm or any(map(is_attention, (op, *op.wrapped())))


def attention_flops(op: Instruction) -> int:
    """For rows of one document each. Shorter documents take less."""
    if DECLARED_FLOPS in op.frontend_attributes:
        return int(op.frontend_attributes[DECLARED_FLOPS])
    queries, keys = (each.shape for each in op.operands[:2])
    matmuls = 5 if is_attention_backward(op) else 2
    sees_all = re.search(rb'"mask_type":\s*"(NO_MASK|PADDING)"', op.backend_config)
    return (2 if sees_all else 1) * matmuls * queries.size * keys.dimensions[1]


def touched_bytes(op: Instruction) -> int:
    """Read and written in memory. Of a sliced or updated array, only that part counts."""
    for each in (op, *op.wrapped()):
        if each.opcode == "custom-call" and DECLARED_BYTES in each.frontend_attributes:
            return int(each.frontend_attributes[DECLARED_BYTES])
    if op.opcode == "fusion":
        body = op.called_computations[0]
        parameters = [each for each in body.instructions if each.opcode == "parameter"]
        return sum(map(_read_of, parameters)) + _written(body.root)
    read = sum(_read_by(op, operand) for operand in dict.fromkeys(op.operands))
    if op.opcode == "custom-call":
        return read + sum(each.bytes for _, each in op.shape.arrays() if each.dtype[1:] != "8")
    return read + _written(op)


def host_bytes(op: Instruction) -> int:
    """What an op copies between the device and the host."""
    shapes = [shape for each in (op, *op.operands) for _, shape in each.shape.arrays()]
    sizes = [shape.bytes for shape in shapes if shape.dimensions]
    return min(sizes) if any(shape.on_host for shape in shapes) else 0


def _read_of(value: Instruction) -> int:
    read = sum(_read_by(user, value) for user in value.users)
    is_table = all(user.opcode == "gather" and user.operands[0] is value for user in value.users)
    return read if is_table and value.bytes > _CACHED_BYTES else min(value.bytes, read)


def _read_by(user: Instruction, value: Instruction) -> int:
    if user.opcode in _VIEWS and user.users:
        return _read_of(user)
    if value is user.operands[0] and user.opcode in _SLICES:
        sliced_again = user.users and all(each.opcode in _SLICES | _VIEWS for each in user.users)
        return _read_of(user) if sliced_again else user.bytes
    if value is user.operands[0] and user.opcode in _UPDATES:
        return _written(user) if user.opcode == "scatter" else 0
    return value.bytes


def _written(result: Instruction) -> int:
    if result.opcode == "tuple" or result.opcode in _VIEWS:
        return sum(map(_written, result.operands))
    if result.opcode in _UPDATES:
        return result.operands[-1 if result.opcode == "scatter" else 1].bytes
    return result.bytes
