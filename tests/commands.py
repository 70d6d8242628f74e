"""Runs the commands on tiny models: in this process, or in real ones that can be killed."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax

from MaxText.cli.main import main
from tests.support import TINY, arguments

ROOT = Path(__file__).resolve().parent.parent
USERS_ENVIRON = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_FLAGS"))}
"""Without what conftest.py sets."""
RUN = TINY | {"run_name": "run", "learning_rate": 0.01, "learning_rate_schedule_steps": 100_000}
RUN |= {"warmup_steps_fraction": 0, "per_device_batch_size": 4}


@dataclass
class Result:
    status: int
    out: str
    err: str


def command(*argv, status=0):
    """Runs on the first of the test's devices, as many as `topology` asks for."""

    def devices(config):
        return jax.devices()[: config.topology.devices if config.topology else 1]

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("MaxText.runtime.backend._devices", devices),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        result = Result(main([str(each) for each in argv]), out.getvalue(), err.getvalue())
    assert result.status == status, result.err
    return result


def run_arguments(folder, base, keys):
    places = {"base_output_directory": folder, "metrics_file": folder / "metrics.jsonl"}
    return arguments(**base | places | keys)


def train(folder, *, status=0, base=RUN, **keys):
    return command("train", *run_arguments(folder, base, keys), status=status)


def metric(folder, name="learning/loss"):
    """By step. A step that was written twice is a failure."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    pairs = [(int(line["step"]), line[name]) for line in lines if name in line]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def entries(folder):
    return sorted(entry.name for entry in (folder / "run" / "checkpoints").iterdir())


class Process(subprocess.Popen):
    """A real run, which does not outlive its `with` block."""

    def __init__(self, folder, environ=None, script="MaxText/train.py", **keys):
        self.log = folder / f"{time.monotonic_ns()}.log"
        argv = [sys.executable, ROOT / script, *run_arguments(folder, RUN, keys)]
        environ = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | (environ or {})
        with self.log.open("w") as log:
            super().__init__(argv, env=environ, stdout=log, stderr=log)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    @property
    def said(self):
        return self.log.read_text()

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.002)


@contextlib.contextmanager
def two_processes(folder, peer_environ=None, **keys):
    """They find each other on loopback, through upstream's variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "JAX_COORDINATOR_IP": "127.0.0.1",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "NNODES": "2",
    }
    with (
        Process(folder, job | {"NODE_RANK": "0"}, **keys) as leader,
        Process(folder, job | {"NODE_RANK": "1"} | (peer_environ or {}), **keys) as peer,
    ):
        yield leader, peer
