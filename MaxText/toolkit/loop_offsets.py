"""Keeps clear of a fault of XLA's (before jaxlib 0.12) in loops that offload to the host.

There it turns slices into copies at offsets that it works out beforehand, and takes any index that
the loop carries for the loop's counter. A pipelined collective carries one that runs the other way,
and the layers then silently get each other's gradients.
"""

import json
from collections.abc import Iterator

import jax

from MaxText.errors import UserError
from MaxText.toolkit.hlo.module import Instruction, Module
from MaxText.toolkit.hlo.scopes import located

_KINDS = ("all_gather", "all_reduce", "reduce_scatter")


def options_for_offloading(lowered: jax.stages.Lowered) -> dict[str, bool]:
    offloads = "pinned_host" in lowered.as_text()
    return {f"xla_gpu_enable_pipelined_{kind}": False for kind in _KINDS if offloads}


def refuse_guessed_offsets(module: Module) -> None:
    if copy := next(_guessed_copies(module), None):
        raise UserError(
            f"XLA has compiled {located(copy.op_name) or copy.name} with a guessed offset, which "
            "would give wrong results. It does so with host offloading and pipelining.\n"
            "Remove the --xla_gpu_enable_pipelined_* flags, or offload nothing."
        )


def _guessed_copies(module: Module) -> Iterator[Instruction]:
    loops = (op for order in module.sequences().values() for op in order if op.opcode == "while")
    for loop in loops:
        variables = json.loads(loop.backend_config or "{}").get("dynamic_variables", [])
        unknown = {int(each.get("tuple_index", 0)) for each in variables if "step" not in each}
        [state] = (
            op for op in loop.called_computations[0].instructions if op.opcode == "parameter"
        )
        indices = [op for op in state.users if op.proto.tuple_index in unknown]
        for index in indices:
            for user in index.users:
                if any(b"dynamic_slice_config" in op.backend_config for op in user.wrapped()):
                    yield user
                elif user.opcode != "tuple" and all(
                    not s.dimensions for _, s in user.shape.arrays()
                ):
                    indices.append(user)
