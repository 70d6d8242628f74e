"""On one GPU: a job that all but fills JAX's pool starts, saves, evaluates and resumes, with the
losses of one that has room. Without compacting its state, it runs out of memory."""

import os
import sys
from pathlib import Path

import jax.numpy as jnp

sys.path[0] = str(Path(__file__).resolve().parents[2])

from MaxText.cli.launch import Launch  # noqa: E402
from MaxText.cli.main import main as command  # noqa: E402
from MaxText.training import pool  # noqa: E402
from tests.gpu.check_nccl import ONE, check_losses, ending, finish, in_a_folder, start  # noqa: E402

KEYS = (
    f"{ONE} hardware=gpu dtype=bfloat16 base_emb_dim=2048 base_mlp_dim=8192 pgle=false "
    "base_num_decoder_layers=4 scan_layers=true learning_rate=1e-4 steps=8 eval_interval=3 "
    "dataset_type=synthetic enable_checkpointing=true checkpoint_period=3"
)
SPARE_BYTES = 160 * 2**20


def train_in_a_full_pool(argv):
    compile_step, ballast = Launch.compile, []

    def compile_and_fill(launch):
        first = compile_step(launch)
        free = launch.job.mesh.devices.flat[0].memory_stats()["largest_free_block_bytes"]
        ballast.append(jnp.zeros((free - first.program.needed_bytes - SPARE_BYTES) // 4))
        return first

    Launch.compile = compile_and_fill
    if os.environ.get("KEEP_HOLES"):
        pool.needs_compacting = lambda device, stretch_bytes: False
    return command(["train", *argv])


def main(folder):
    def run(name, keys="", script=__file__, **environ):
        environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
        return start(folder, name, 1, f"{KEYS} {keys}", script, environ)

    runs = {
        "roomy": run("roomy", script=Path(sys.path[0], "MaxText/train.py")),
        "full": run("full", "steps=5"),
        "holes": run("holes", KEEP_HOLES="1"),
    }
    with ending(runs):
        log, expected = finish(folder, "roomy", runs["roomy"])
        assert "Compacting" not in log
        assert finish(folder, "full", runs["full"])[0].count("Compacting the state, to make") >= 2
        runs["resumed"] = run("full")
        log, losses = finish(folder, "full", runs["resumed"])
        assert "resuming at step 5" in log and "Compacting" in log
        check_losses(losses, expected)
        assert runs["holes"][0].wait(timeout=100)
        assert "RESOURCE_EXHAUSTED" in (folder / "holes.0.log").read_text()


if __name__ == "__main__":
    if sys.argv[2:]:  # one of the processes that train
        sys.exit(train_in_a_full_pool(sys.argv[1:]))
    in_a_folder(main)
