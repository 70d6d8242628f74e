"""On one GPU: processes over real NCCL train with microbatches, as TP2 and as TP2 x FSDP2 on two
streams, and recompile. Others train with a ring and host offloading, in FP8, and with weights that
are gathered once for two passes.

Their loss must fall and follow that of one CPU in float32, which shares no kernel with them. XLA's
own checker must find every op in the profile, and a second run must be able to use it. Times mean
nothing here: the processes share a GPU.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KEYS = (
    "demo.yml hardware=gpu topology= dcn_fsdp_parallelism=1 dtype=bfloat16 head_dim=64 "
    "base_num_decoder_layers=6 max_target_length=512 steps=20 learning_rate=1e-3 "
    "learning_rate_schedule_steps=20 enable_tensorboard=false jax_cache_dir= "
    "enable_checkpointing=false"
)
ONE = "hardware=cpu dtype=float32 ici_tensor_parallelism=1 per_device_batch_size=8"
TP2 = "ici_tensor_parallelism=2 per_device_batch_size=4 overlap=microbatch"
TP2_FSDP2 = "ici_tensor_parallelism=2 dcn_fsdp_parallelism=2 per_device_batch_size=2"
RING = "overlap=ring remat_policy=minimal_offloaded pgle=false steps=5"
FP8 = "quantization=fp8 remat_policy=minimal_with_context pgle=false steps=8"
ONCE = (
    "ici_tensor_parallelism=1 per_device_batch_size=2 gradient_accumulation_steps=2 steps=8 "
    "scan_layers=false gather_weights_once=true grad_reduce_in_fp32=true pgle=false"
)
STRICT = "compile_xla_flags=--xla_gpu_pgle_accuracy_checker=PGLE_STRICTNESS_LEVEL_ERROR"


def start(folder, name, processes, keys, script=ROOT / "MaxText/train.py", environ=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}
    cluster = {
        "JAX_COORDINATOR_IP": "127.0.0.1",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_LOCAL_DEVICE_IDS": "0",
        "NNODES": str(processes),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    output = f"base_output_directory={folder} run_name={name} metrics_file={folder}/{name}.jsonl"
    return [
        subprocess.Popen(
            [sys.executable, script, *f"{KEYS} {keys} {output}".split()],
            # NCCL lets two ranks share a GPU only if it takes them for different hosts.
            env=os.environ
            | shared
            | (environ or {})
            | (cluster if processes > 1 else {})
            | {"NODE_RANK": str(rank), "NCCL_HOSTID": f"host{rank}"}
            | {"JAX_PARTITION_INDEX": str(rank // 2)},
            stdout=(folder / f"{name}.{rank}.log").open("w"),
            stderr=subprocess.STDOUT,
        )
        for rank in range(processes)
    ]


def finish(folder, name, processes):
    try:
        statuses = [process.wait(timeout=300) for process in processes]
    finally:
        logs = [(folder / f"{name}.{rank}.log").read_text() for rank in range(len(processes))]
        for rank, (process, log) in enumerate(zip(processes, logs, strict=True)):
            if rank == 0 or process.poll() != 0:
                print(f"--- {name}, rank {rank}", re.sub("completed step.*\n", "", log), sep="\n")
    assert not any(statuses), statuses
    rows = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return logs[0], [row["learning/loss"] for row in rows if "learning/loss" in row]


@contextmanager
def ending(runs):
    try:
        yield
    finally:
        for process in (process for processes in runs.values() for process in processes):
            process.kill()


def in_a_folder(main):
    """The one on the command line, or a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        main(folder)


def check_run(log, losses, expected):
    assert re.search(r"costs for (\d+) of \1 collectives and (\d+) of \2 other ops", log)
    assert "Keeping the" in log
    assert losses[-1] < 0.75 * losses[0]
    check_losses(losses, expected)


def check_losses(losses, expected):
    worst = max(abs(a - b) / b for a, b in zip(losses, expected, strict=True))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; one CPU ends at {expected[-1]:.3f}")
    print(f"the largest difference at any step is {worst:.2%}")
    assert worst < 0.02


def main(folder):
    runs = {
        "one": start(folder, "one", 1, ONE),
        "two": start(folder, "two", 2, f"{TP2} {STRICT}"),
        "four": start(folder, "four", 4, f"{TP2_FSDP2} {STRICT}"),
        "ring": start(folder, "ring", 4, f"{TP2_FSDP2} {RING}"),
        "fp8": start(folder, "fp8", 2, f"{TP2} {FP8}"),
        "once": start(folder, "once", 2, ONCE),
    }
    with ending(runs):
        _, expected = finish(folder, "one", runs["one"])
        check_run(*finish(folder, "two", runs["two"]), expected)
        runs["again"] = start(folder, "again", 2, f"{TP2} steps=3 tuning={folder}/two")
        assert "using the measured profile" in finish(folder, "again", runs["again"])[0]
        check_run(*finish(folder, "four", runs["four"]), expected)
        assert "SCALE_UP_FABRIC" in (folder / "four/tuning/step.hlo.txt").read_text()
        check_losses(finish(folder, "ring", runs["ring"])[1], expected[:5])
        for name in "fp8", "once":
            check_losses(finish(folder, name, runs[name])[1], expected[:8])


if __name__ == "__main__":
    in_a_folder(main)
