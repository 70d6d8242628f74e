"""Processes find each other, train as one, and stop together."""

import re
import signal

import pytest

from MaxText.config.schema import ClusterConfig
from MaxText.errors import UserError
from MaxText.runtime.launchers import Membership, find_membership, idle_nodes
from tests.commands import entries, metric, train, two_processes

SLURM = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "11", "SLURM_LOCALID": "3"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
HOST = {"JAX_COORDINATOR_IP": "first"}
TWO_NODES = {"SLURM_STEP_NUM_NODES": "2"}
JAX = {"JAX_COORDINATOR_ADDRESS": "first:9", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "2"}
PMI = {"PMI_SIZE": "16", "PMI_RANK": "11"}
HYDRA = PMI | {"MPI_LOCALRANKID": "3", "MPI_LOCALNRANKS": "8"}
TORCH = {"WORLD_SIZE": "16", "RANK": "11", "MASTER_ADDR": "first", "MASTER_PORT": "29500"}
TORCHRUN = TORCH | {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}
TASK_A_NODE = TWO_NODES | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
FLUX = {"FLUX_JOB_SIZE": "16", "FLUX_TASK_RANK": "11", "FLUX_TASK_LOCAL_ID": "3"}
MVAPICH = {name.replace("OMPI", "MV2"): value for name, value in OPEN_MPI.items()}
SKYPILOT = {"SKYPILOT_NUM_NODES": "4", "SKYPILOT_NODE_RANK": "2"}
AWS_BATCH = {"AWS_BATCH_JOB_NUM_NODES": "4", "AWS_BATCH_JOB_NODE_INDEX": "2"}
ONE_OF_16 = (16, 11, "first:6002", "deactivate", 3)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        (HOST | {"NNODES": "1", "NODE_RANK": "0"}, None),
        (HOST | {"NNODES": "2", "NODE_RANK": "1"}, (2, 1, "first:6002", "deactivate", None)),
        (
            HOST | {"NNODES": "4", "JOB_COMPLETION_INDEX": "2", "JAX_COORDINATOR_PORT": "7"},
            (4, 2, "first:7", "deactivate", None),
        ),
        (SLURM | TWO_NODES, (16, 11, None, "slurm", 3)),
        (SLURM | TWO_NODES | {"CUDA_VISIBLE_DEVICES": "5"}, (16, 11, None, "slurm", None)),
        (SLURM | {"SLURM_STEP_NUM_NODES": "16"}, (16, 11, None, "slurm", None)),
        (OPEN_MPI | SLURM | {"OMPI_MCA_orte_hnp_uri": "x"}, (4, 3, None, "ompi", 1)),
        (OPEN_MPI | HOST, (4, 3, "first:6002", "deactivate", 1)),
        (MVAPICH | HOST | PMI, (4, 3, "first:6002", "deactivate", 1)),
        (SKYPILOT | HOST, (4, 2, "first:6002", "deactivate", None)),
        (AWS_BATCH | HOST, (4, 2, "first:6002", "deactivate", None)),
        (JAX, (4, 2, "first:9", "deactivate", None)),
        (JAX | {"JAX_COORDINATOR_ADDRESS": "::1"}, (4, 2, "[::1]:6002", "deactivate", None)),
        (JAX | {"JAX_COORDINATOR_IP": "[::1]:7"}, (4, 2, "[::1]:7", "deactivate", None)),
        (
            JAX | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
            (4, 2, "first:9", "deactivate", None),
        ),
        (PMI | HOST, (16, 11, "first:6002", "deactivate", None)),
        (HYDRA | HOST | TASK_A_NODE, ONE_OF_16),
        (TORCH, (16, 11, "first:6002", "deactivate", None)),
        (TORCHRUN | TASK_A_NODE, ONE_OF_16),
        (FLUX | HOST | {"FLUX_JOB_NNODES": "2"}, ONE_OF_16),
        (HYDRA | SLURM | TWO_NODES, (16, 11, None, "slurm", 3)),
        (TORCH | {"RANK": "0"} | SLURM | TWO_NODES, (16, 11, None, "slurm", 3)),
        ({"RANK": "0", "JOB_COMPLETION_INDEX": "5", "NNODES": "", "WORLD_SIZE": ""}, None),
        ({"WORLD_SIZE": "8"}, None),
        ({"WORLD_SIZE": "1", "PMIX_RANK": "0"}, None),
    ],
)
def test_launchers(environ, expected):
    assert find_membership(ClusterConfig(), environ) == (expected and Membership(*expected))
    assert find_membership(ClusterConfig(skip_jax_distributed_system=True), environ) is None


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (HOST, "JAX_COORDINATOR_IP=first says that this is one process of a job"),
        ({"JAX_COORDINATOR_ADDRESS": "first:9"}, "Set both JAX_NUM_PROCESSES and JAX_PROCESS_ID"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK=0 says"),
        ({"WORLD_SIZE": "8", "PMIX_RANK": "0"}, "PMIX_RANK=0 says"),
        ({"NNODES": "4"}, "NNODES=4 says"),
        (JAX | {"JAX_PROCESS_ID": "$RANK"}, "JAX_PROCESS_ID must be a number"),
        (PMI, "PMI_SIZE=16 processes need JAX_COORDINATOR_IP"),
        ({"NNODES": "2", "NODE_RANK": "1"}, "NNODES=2 processes need JAX_COORDINATOR_IP"),
        (HOST | {"NNODES": "2", "NODE_RANK": "2"}, "NODE_RANK=2 must be below NNODES=2"),
        (SKYPILOT, "SKYPILOT_NUM_NODES=4 processes need JAX_COORDINATOR_IP"),
        (OPEN_MPI, "need JAX_COORDINATOR_IP"),
    ],
)
def test_an_incomplete_environment_is_named(environ, message):
    with pytest.raises(UserError, match=message):
        find_membership(ClusterConfig(), environ)


def test_no_launcher_is_an_error_if_one_was_asked_for_and_a_warning_on_many_nodes():
    with pytest.raises(UserError, match="found no cluster"):
        find_membership(ClusterConfig(hardware="gpu_multiprocess"), {})
    batch_script = {"SLURM_JOB_NUM_NODES": "2", "SLURM_PROCID": "0"}
    assert "alone in a Slurm job of 2 nodes" in idle_nodes(ClusterConfig(), batch_script)[0]
    assert not idle_nodes(ClusterConfig(), batch_script | TASK_A_NODE)
    assert "alone, with WORLD_SIZE=8" in idle_nodes(ClusterConfig(), {"WORLD_SIZE": "8"})[0]


def test_two_processes_are_preempted_then_lose_one_then_resume_as_one(tmp_path):
    (alone := tmp_path / "alone").mkdir()
    (data := tmp_path / "data.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    run = {"dataset_type": "files", "train_files": data, "data_cache_dir": tmp_path / "cache"}
    run |= {"learning_rate": 1e-4}
    job = run | {"topology": "2x1", "dcn_fsdp_parallelism": 2, "per_device_batch_size": 2}

    with two_processes(tmp_path, pgle=True, **job) as (leader, peer):
        leader.until(lambda: "Keeping the" in leader.said)  # they have chosen a program together
        peer.terminate()
        assert (leader.wait(60), peer.wait(60)) == (143, 143), leader.said
    assert re.search(r"costs for ([1-9]\d*) of \1 collectives", leader.said)
    [saved] = map(int, entries(tmp_path))
    assert f"Stopped by SIGTERM after step {saved}." in leader.said
    # Only C++ libraries, which have no switch for it, say anything in the peer.
    assert all("Gloo" in line or "SIGTERM" in line for line in peer.said.splitlines()), peer.said

    with two_processes(tmp_path, **job) as (leader, peer):
        leader.until(lambda: f"completed step: {saved + 3}," in leader.said)
        peer.kill()
        assert leader.wait(30) == 1
    assert "has lost a peer" in leader.said and "Traceback" not in leader.said
    two = metric(tmp_path)

    assert f"resuming at step {saved + 1}" in train(tmp_path, steps=saved + 4, **run).out
    train(alone, steps=saved + 4, **run)
    assert metric(tmp_path) == pytest.approx(metric(alone), rel=1e-4)
    assert {step: two[step] for step in metric(alone)} == pytest.approx(metric(alone), rel=1e-4)


def test_a_peer_that_falls_silent_ends_the_job_in_time(tmp_path):
    job = {"topology": "2x1", "dcn_fsdp_parallelism": 2, "per_device_batch_size": 2}
    with two_processes(tmp_path, peer_timeout_seconds=5, **job) as (leader, peer):
        leader.until(lambda: "Compiling the step..." in leader.said)
        peer.send_signal(signal.SIGSTOP)
        assert leader.wait(25) != 0
    assert "stopped sending heartbeats" in leader.said
