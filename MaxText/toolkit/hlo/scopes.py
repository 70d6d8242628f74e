"""Turns JAX's name stacks into the scopes that a person gave them."""

import re

from MaxText.text.tables import size
from MaxText.toolkit.hlo.module import Collective, Module

HEAD_START = "head_start"
"""The scope of the short kernels that the schedule pass adds."""

_MACHINERY = frozenset({
    "", "while", "body", "cond", "shard_map", "checkpoint", "rematted_computation", "eval_jaxpr",
    "closed_call", "core_call", "custom_vjp_call", "custom_jvp_call", "pjit",
})  # fmt: skip
_MAX_MERGED = 2
OPTIMIZER_WORDS = frozenset({"opt", "optimizer", "adam", "mu", "nu", "momentum", "history"})


def scope(op_name: str) -> str:
    """`jit(step)/jvp(layer)/while/body/mlp/all_gather` is `layer/mlp/all_gather`."""
    path = re.sub(r"\bp?jit\([^()]*\)", "", op_name)
    while (bare := re.sub(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)", r"\1", path)) != path:
        path = bare
    # A combiner names its result `shared/(first:second:...)`.
    if merged := re.fullmatch(r"(|.*?/)\((.*:.*)\)", path):
        shared, parts = merged[1], merged[2].split(":")
        distinct = list(dict.fromkeys(filter(None, map(_named, parts))))
        shown = distinct[:_MAX_MERGED] + ["..."] * (len(distinct) > _MAX_MERGED)
        ending = f"({' + '.join(shown)})" if len(shown) > 1 else "".join(shown)
        return _named(f"{shared}/{ending}")
    return _named(path)


def _named(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in _MACHINERY)


def phase(op_name: str) -> str:
    """`forward`, `recompute`, `backward`, or empty outside the differentiated function."""
    if "transpose(" in op_name:
        recomputed = "/rematted_computation/" in op_name.partition("/(")[0] + "/"
        return "recompute" if recomputed else "backward"
    return "forward" if "jvp(" in op_name else ""


def located(op_name: str) -> str:
    return ": ".join(filter(None, (phase(op_name), scope(op_name))))


def described(collective: Collective) -> list[str]:
    return [f"{collective.kind}, {size(collective.bytes)}", located(collective.op_name)]


def is_microbatched(module: Module | None) -> bool:
    """Whether its microbatches have scopes of their own: slice0, slice1..."""
    collectives = module.collectives() if module else ()
    return any(re.search(r"\bslice1/", each.op_name) for each in collectives)


def layer_slices(op_name: str) -> int:
    """How many of a layer's slices an op serves: more than one if it was merged."""
    return len(set(re.findall(r"\bslice\d+/", op_name))) if in_layer(op_name) else 0


def in_layer(op_name: str) -> bool:
    return bool(re.search(r"\blayer\b", op_name))


def filled_share(op_name: str) -> float:
    """Of a matmul's rows, the share that is not zero padding: 0.8 under a scope `filled_80`."""
    found = re.search(r"\bfilled_(\d\d?)\b", op_name)
    return int(found[1]) / 100 if found else 1


def is_optimizers(op_name: str) -> bool:
    """Of an op under such a scope, or of an argument that holds the optimizer's state."""
    words = re.findall("[a-z]+", scope(op_name).lower())
    return not phase(op_name) and not OPTIMIZER_WORDS.isdisjoint(words)
