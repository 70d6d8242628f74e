"""On a Hopper GPU: the adapters' kernel matches plain JAX, alone and in a model."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec

sys.path[0] = str(Path(__file__).resolve().parents[2])

from MaxText.config.load import load_config  # noqa: E402
from MaxText.config.schema import ComputeConfig  # noqa: E402
from MaxText.data.sources import open_source  # noqa: E402
from MaxText.models.frozen import cast_once  # noqa: E402
from MaxText.ops import adapter_kernel  # noqa: E402
from MaxText.ops.adapted_swiglu import BACKWARD, FORWARD  # noqa: E402
from MaxText.ops.fp8 import E4M3, E5M2  # noqa: E402
from MaxText.ops.mosaic import kernels_run  # noqa: E402
from MaxText.toolkit import Topology  # noqa: E402
from MaxText.training.delayed_scaling import empty_history, expected_amaxes  # noqa: E402
from MaxText.training.job import make_job  # noqa: E402
from MaxText.training.state import abstract_state  # noqa: E402
from MaxText.training.step import abstract_running_state, loss_and_gradients  # noqa: E402
from tests.fine_tuning import plain_kernel  # noqa: E402
from tests.support import default_flags  # noqa: E402

MODEL = (
    "base.yml base_emb_dim=512 base_mlp_dim=1344 base_num_decoder_layers=2 base_num_query_heads=4 "
    "base_num_kv_heads=2 head_dim=128 vocab_size=512 max_target_length=512 dataset_type=synthetic "
    "per_device_batch_size=3 enable_lora=true"
)
VARIANTS = (
    "remat_policy=full lora_rank=8",
    "quantization=fp8 remat_policy=minimal_with_context scan_layers=false",
    "quantization=te_fp8_delayedscaling remat_policy=none lora_rank=32",
)
KERNELS = (
    (FORWARD, E4M3, 16, 1536),
    (FORWARD, jax.numpy.bfloat16, 24, 192),
    (BACKWARD, E5M2, 4, 192),
    (BACKWARD, jax.numpy.bfloat16, 32, 1536),
)


def errors(found, exact):
    pairs = zip(*map(jax.tree.leaves, jax.device_get((found, exact))), strict=True)
    pairs = ((x.astype("float32"), y.astype("float32")) for x, y in pairs)
    return np.array([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])


def compiled_kernel(what, dtype, rank, rows):
    """Gives what checks it."""
    random, count = np.random.default_rng(0), 2 + what.with_lefts

    def normal(deviation, *shape):
        return random.normal(0, deviation, shape).astype("bfloat16")

    inputs = [normal(1, rows, 192) for _ in range(count)]
    operands = inputs, normal(1, count, rows, rank), normal(0.1, 3, 192, rank)

    def results(module, operands, scales):
        found = module.run(what, dtype, operands, scales)
        if np.dtype(dtype).itemsize > 1:
            return found._replace(amaxes=None)
        again = partial(module.run_again, what, operands, 4 * scales, found.matrices)
        return found, again(scales[0] > 0), again(scales[0] < 0)

    scales = np.full(len(what.stored), 1 if np.dtype(dtype).itemsize > 1 else 0.5, "float32")
    programs = [
        jax.jit(partial(results, module)).lower(operands, scales).compile(OPTIONS)
        for module in (adapter_kernel, plain_kernel)
    ]

    def check():
        off = errors(*(program(operands, scales) for program in programs))
        print(f"{what.function.__name__}, {np.dtype(dtype)}, rank {rank}: off by {off.round(4)}")
        return off.max() < 0.01

    return check


def compiled_gradients(keys):
    job = make_job(load_config(f"{MODEL} {keys}".split()).config, jax.devices()[:1], Topology(1, 1))
    batch = open_source(job.config.data, 512, job.global_rows).rows(0, range(job.global_rows))

    def step(model, batch):
        expected = expected_amaxes(job, empty_history(job, model))
        return loss_and_gradients(job, 1, model, batch, expected)[2]

    whole, random = PartitionSpec(), np.random.default_rng(0)
    run = jax.shard_map(step, mesh=job.mesh, in_specs=whole, out_specs=whole, check_vma=False)
    program = jax.jit(run).lower(abstract_running_state(job).model, batch).compile(OPTIONS)
    assert ("adapted" in program.as_text()) == job.fused_kernels

    def values(path, like):
        name = jax.tree_util.keystr(path)
        deviation = 0.003 if "q_proj" in name else 0.03  # the scores' scale is folded into it
        drawn = random.normal("scale" in name, deviation, like.shape)
        return drawn.astype("bfloat16").astype(like.dtype)

    model = jax.tree.map_with_path(values, abstract_state(job).model)
    return lambda: program(cast_once(model, job.recipe, job.mesh, consume=False), batch)


def compiled_model(keys):
    """Roundings set two runs apart, so each is held against float32."""
    others = "fused_kernels=true", "fused_kernels=false", "quantization= dtype=float32"
    runs = [compiled_gradients(f"{keys} {other}") for other in others]

    def check():
        fused, plain, exact = (run() for run in runs)
        ours, theirs = errors(fused, exact), errors(plain, exact)
        print(f"{keys}: gradients are up to {ours.max():.3f} off, and plainly {theirs.max():.3f}")
        return (ours / theirs).max() < 1.15 and ours.max() < 0.25

    return check


def compiled_checks():
    with ThreadPoolExecutor() as pool:
        kernels = pool.map(compiled_kernel, *zip(*KERNELS, strict=True))
        models = pool.map(compiled_model, VARIANTS)
    return [*kernels, *models]


OPTIONS = default_flags().compile_options

if __name__ == "__main__":
    if not kernels_run(ComputeConfig(), jax.devices("gpu")[0]):
        print("This GPU does not run the kernel.")
    else:
        failed = [check for check in compiled_checks() if not check()]
        assert not failed
