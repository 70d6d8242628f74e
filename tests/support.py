"""Builds jobs for tests: on virtual CPU devices, or for H100s that are not there."""

import functools
import gc
import importlib.util
from unittest import mock

import jax
import pytest
from jax.sharding import PartitionSpec

from MaxText import jax_private
from MaxText.config.load import load_config
from MaxText.ops.quantized import FP8_SCOPE
from MaxText.parallel.weights import partition_specs
from MaxText.toolkit import Topology, resolve_flags
from MaxText.toolkit.hardware.gpu import compile_only_devices, load_gpu
from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.schedule.hook import SchedulePass
from MaxText.training.job import make_job
from MaxText.training.step import BATCH_SPEC

TINY = {
    "base_emb_dim": 32,
    "base_mlp_dim": 48,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 8,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "vocab_size": 259,
    "max_target_length": 16,
    "dtype": "float32",
    "matmul_precision": "highest",
    "dataset_type": "synthetic",
    "max_segments_per_seq": 3,
    "per_device_batch_size": 2,
}

needs_gpu_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs the `cuda` extra"
)


def arguments(**keys):
    return ["base.yml", *(f"{key}={value}" for key, value in keys.items())]


def tiny_job(topology="1x1", **keys):
    topology = Topology.parse(topology)
    config = load_config(arguments(**TINY | keys), {}).config
    return make_job(config, jax.devices()[: topology.devices], topology)


def run_on_mesh(job, function, model, batch):
    """`function(model, batch)` gives what all devices agree on, and their shares of gradients."""
    specs = partition_specs(model)
    run = jax.shard_map(
        function,
        mesh=job.mesh,
        in_specs=(specs, BATCH_SPEC),
        out_specs=(PartitionSpec(), specs),
        check_vma=False,
    )
    return jax.jit(run)(model, batch)


def h100_job(topology, **keys):
    topology = Topology.parse(topology)
    devices = compile_only_devices(load_gpu("h100"), topology)
    return make_job(load_config(arguments(**keys), {}).config, devices, topology)


@functools.cache
def default_flags(more=""):
    """The default preset, as options of one compile: it is too late to set XLA_FLAGS."""
    preset = resolve_flags("default", environ={}).environment["XLA_FLAGS"]
    return resolve_flags("default", compile_xla_flags=f"{preset} {more}", environ={})


def scheduled_hlo(compiler):
    """The ops for a GPU, in their final order. It stops XLA there, since making their kernels takes
    most of a compile. Without our schedule pass there is nowhere to stop."""
    found, apply = [], SchedulePass.apply

    def apply_and_stop(schedule_pass, serialized):
        found.append(apply(schedule_pass, serialized) or serialized)
        raise RuntimeError("that is far enough")

    try:
        with mock.patch.object(SchedulePass, "apply", apply_and_stop):
            return jax_private.serialized_hlo(compiler.compile(check=False).compiled)
    except jax.errors.JaxRuntimeError as error:
        if "far enough" not in str(error):
            raise
    return found[0]


def scheduled(compiler):
    return Module.parse(scheduled_hlo(compiler))


def fp8_matmuls(module):
    ops = (op for each in module.computations for op in each.instructions)
    return [
        op for op in ops if op.is_gemm and not op.called_computations and FP8_SCOPE in op.op_name
    ]


def settle(trainer):
    """After this, the live arrays are the state and one batch."""
    trainer._feed.batch(trainer.step, following=trainer.step)  # no batch is on its way
    trainer._watcher.submit(lambda: None).result()  # it has freed the last step's metrics
    gc.collect()
