"""XLA's own failures end a command in a few lines."""

import jax.numpy as jnp

from MaxText.cli.status import exit_status
from tests.commands import command
from tests.support import needs_gpu_compiler


@needs_gpu_compiler
def test_flags_that_xla_cannot_compile_with():
    job = ["gpu/llama3_8b.yml", "base_num_decoder_layers=1", "topology=1x8"]
    flags = "compile_xla_flags=--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=true"
    said = command("plan", *job, flags, status=1).err
    first, cause, *more, advice = said.partition("error: ")[2].splitlines()
    assert first == "XLA has failed." and "No supported config" in cause
    assert max(map(len, [cause, *more])) < 310 and "compile_xla_flags" in advice


def test_running_out_of_memory(capsys):
    assert exit_status(lambda: jnp.ones(2**50).block_until_ready()) == 1
    assert "lower memory_budget_gib" in capsys.readouterr().err
