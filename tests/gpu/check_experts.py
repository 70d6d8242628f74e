"""On one GPU: the grouped matmul matches its twin. Then two processes train with EP2 over
real NCCL, where `remat_policy=full` must leave memory flat and the losses as they are without it,
and as on one CPU in float32, which shares no kernel with them.
"""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path[0] = str(Path(__file__).resolve().parents[2])

from MaxText.cli.main import main as command  # noqa: E402
from MaxText.config.schema import ComputeConfig  # noqa: E402
from MaxText.ops.grouped_kernels import TILE  # noqa: E402
from MaxText.ops.grouped_matmul import Groups  # noqa: E402
from MaxText.ops.mosaic import kernels_run  # noqa: E402
from MaxText.ops.recipe import Recipe  # noqa: E402
from MaxText.ops.routed_swiglu import Buffer  # noqa: E402
from MaxText.training.loop import Trainer  # noqa: E402
from tests.experts.test_kernel import errors_of_the_kernel  # noqa: E402
from tests.experts.test_rounds import arguments, plain, routed, worst_error  # noqa: E402
from tests.gpu.check_nccl import ending, finish, start  # noqa: E402
from tests.support import settle  # noqa: E402

EP2 = (
    "num_experts=4 num_experts_per_tok=2 load_balance_loss_weight=0.01 ici_expert_parallelism=2 "
    "ici_tensor_parallelism=1 per_device_batch_size=2 base_num_decoder_layers=2 steps=200 "
    "max_target_length=128 learning_rate=3e-4 learning_rate_schedule_steps=200 pgle=false"
)
RUNS = {
    "full": "remat_policy=full",
    "none": "remat_policy=none",
    # With room for all, so that cuBLAS checks our kernels.
    "capped": "remat_policy=full capacity_factor=2 steps=30",
}
ALONE = "hardware=cpu dtype=float32 ici_expert_parallelism=1 per_device_batch_size=4"


def check_grouped_matmul(tiles, width, hidden, groups_axis):
    groups, rows = Groups(jnp.array(tiles) * TILE, 0, True, groups_axis), (sum(tiles) + 3) * TILE
    shapes = (rows, width), (len(tiles), width, hidden), (rows, hidden)
    for narrow in False, True:
        errors = errors_of_the_kernel(groups, shapes, narrow)
        off = ", ".join(f"{part} {error:.1e}" for part, error in errors.items())
        print(f"{width} x {hidden} in {'FP8' if narrow else 'bfloat16'} is off by: {off}")
        assert max(errors.values()) < (2e-2 if narrow else 5e-3)  # FP8's sums keep fewer bits


def check_rounds():
    inputs = arguments(tokens=3000, width=256, hidden=128, dtype="bfloat16")
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(plain)(*inputs)
    for recipe, most in (None, 1e-2), (Recipe("bfloat16", native=True, fused=True), 0.15):
        buffer = Buffer(16 * TILE, True, 0, fused=True, groups_axis=0)
        error = worst_error(jax.jit(partial(routed, buffer, recipe))(*inputs)[0], expected)
        print(f"three rounds in {recipe or 'bfloat16'} are off by {error:.1e}")
        assert error < most


KERNEL_CHECKS = [
    partial(check_grouped_matmul, [9, 0, 15, 1, 12, 11, 20, 12] * 2, 2048, 768, 1),
    partial(check_grouped_matmul, [9, 0, 128, 1], 4096, 1792, 0),
    partial(check_grouped_matmul, [9, 0, 31, 1], 200, 48, 0),  # which no tile divides
    check_rounds,
]


def check_training(folder):
    runs = {name: start(folder, name, 2, f"{EP2} {keys}", __file__) for name, keys in RUNS.items()}
    runs["alone"] = start(folder, "alone", 1, f"{EP2} {ALONE}")
    with ending(runs):
        results = {name: finish(folder, name, processes) for name, processes in runs.items()}
    _, expected = results.pop("alone")
    readings = []
    for name, (log, losses) in results.items():
        arrays, sizes = np.array(re.findall(r"in use: (\d+) arrays, (\d+) bytes", log), int).T
        worst = np.abs(np.subtract(losses, expected[: len(losses)])).max() / losses[0]
        print(f"{name}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, off by {worst:.2%} of the first")
        readings.append((name, worst, arrays, sizes))
    apart = np.abs(np.subtract(results["full"][1], results["none"][1])).max() / expected[0]
    print(f"with and without recomputation, they are {apart:.2%} apart")
    assert apart < 0.005
    assert expected[-1] < 0.75 * expected[0]
    for name, worst, arrays, sizes in readings:
        assert worst < 0.01, name  # without the backward exchanges, 30 steps are 1.7% off
        assert arrays[1] == arrays[0], name
        # The allocator may hand a batch a chunk that is larger than it asked for.
        assert sizes[0] > 0 and abs(sizes[1] - sizes[0]) < 2**16, name


def finish_with_readings(trainer, program):
    for steps in (3, trainer.steps_left - 3):
        trainer.run([program] * steps)
        settle(trainer)
        in_use = (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        print(f"memory in use: {len(jax.live_arrays())} arrays, {in_use} bytes", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:  # one of the processes that train
        Trainer.finish = finish_with_readings
        sys.exit(command(["train", *sys.argv[1:]]))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if kernels_run(ComputeConfig(), jax.devices()[0]):
        for check in KERNEL_CHECKS:
            check()
    with tempfile.TemporaryDirectory() as scratch:
        check_training(Path(scratch))
