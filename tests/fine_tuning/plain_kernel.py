"""What ops/adapter_kernel.py computes, in plain JAX. tests/gpu/check_adapters.py compares them."""

import jax.numpy as jnp

from MaxText.ops import adapter_kernel, fp8
from MaxText.ops.adapter_kernel import Results
from MaxText.training.job import Job


def run(what, dtype, operands, scales):
    inputs, lefts, rights = operands
    terms = jnp.einsum(
        "ntr,nfr->ntf", lefts, rights[: len(lefts)], preferred_element_type="float32"
    )
    results = jnp.stack(what.function(*(jnp.stack(inputs) + terms)))
    stored, rounded = results[: len(what.stored)], results.astype(lefts.dtype)
    return Results(
        [fp8.cast(x, scale, dtype) for x, scale in zip(stored, scales, strict=True)],
        fp8.largest_magnitude(stored, axis=(1, 2)),
        rounded[: len(stored)] @ rights[jnp.array(what.stored)],
        rounded.mT @ lefts if what.with_lefts else None,
    )


def run_again(what, operands, scales, matrices, needed):
    again = run(what, matrices[0].dtype, operands, scales).matrices
    return [jnp.where(needed, new, old) for new, old in zip(again, matrices, strict=True)]


def stand_in(monkeypatch):
    """So that the code around the kernel runs on a CPU, at any size."""
    monkeypatch.setattr(Job, "fused_kernels", True)
    monkeypatch.setattr(adapter_kernel, "takes", lambda *sizes: True)
    monkeypatch.setattr(adapter_kernel, "run", run)
    monkeypatch.setattr(adapter_kernel, "run_again", run_again)
