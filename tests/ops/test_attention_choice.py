"""Which attention kernel runs, with and without Transformer Engine."""

from unittest import mock

import jax
import pytest

from MaxText.config.schema import ComputeConfig
from MaxText.errors import UserError
from MaxText.ops import attention
from MaxText.ops.transformer_engine import is_installed
from MaxText.toolkit import resolve_flags
from MaxText.training.job import under_flags
from tests.support import h100_job, needs_gpu_compiler


def choose(capability="8.0", head_dim=128, length=4096, deterministic=False, **keys):
    device = mock.Mock(platform="gpu", compute_capability=capability, device_kind="an A100")
    shape = {"head_dim": head_dim, "length": length, "gathers_keys": False}
    return attention.choose_kernel(
        ComputeConfig(**keys), device, deterministic=deterministic, **shape
    )


def chosen(backend="gpu", installed=True, failure=None, **keys):
    attention._transformer_engine_runs.cache_clear()
    with (
        mock.patch("jax.default_backend", return_value=backend),
        mock.patch.object(attention, "is_installed", return_value=installed),
        mock.patch.object(attention, "load_attention", side_effect=failure),
    ):
        try:
            return choose(**keys)
        finally:
            attention._transformer_engine_runs.cache_clear()


def test_autoselected_takes_the_fastest_kernel_that_can_run():
    assert chosen() == "cudnn_flash_te"
    assert chosen(installed=False) == chosen(backend="cpu") == "cudnn_flash_jax"
    assert chosen(attention="cudnn_flash_jax") == "cudnn_flash_jax"
    assert chosen(dtype="float32") == "dot_product"


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ({"capability": "8.0"}, "needs a Hopper GPU.*an A100"),
        ({"head_dim": 64}, "needs head_dim=128.*has 64"),
        ({"length": 1000}, "tiles of 128 tokens, not 1000"),
        ({"deterministic": True}, "no fixed order"),
        ({"dtype": "float32"}, "dtype=bfloat16"),
    ],
)
def test_our_own_kernels_run_where_they_can_and_are_refused_elsewhere(obstacle, reason):
    hopper = {"capability": "9.0"}
    assert chosen(**hopper) == chosen(**hopper, attention="mosaic_flash") == "mosaic_flash"
    assert chosen(**hopper, fused_kernels=False) == "cudnn_flash_te"
    assert chosen(**hopper | obstacle) != "mosaic_flash"
    with pytest.raises(UserError, match=reason):
        chosen(**hopper | obstacle, attention="mosaic_flash")


@needs_gpu_compiler
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
@pytest.mark.parametrize(
    ("tuning", "step", "kernel"),
    [
        ("", "", "mosaic_flash"),
        ("--xla_gpu_deterministic_ops", "", "cudnn_flash_jax"),
        ("", "--xla_gpu_exclude_nondeterministic_ops=True", "cudnn_flash_jax"),
        ("--xla_gpu_deterministic_ops=true", "--xla_gpu_deterministic_ops=false", "mosaic_flash"),
    ],
)
def test_a_flag_for_deterministic_kernels_rules_ours_out(tuning, step, kernel):
    job = h100_job("1x1", model_name="llama3-8b", max_target_length=1024)
    flags = resolve_flags(tuning_flags=tuning, compile_xla_flags=step, environ={})
    assert under_flags(job, flags).attention == kernel


def test_a_broken_transformer_engine_is_passed_over_aloud_unless_it_was_asked_for():
    broken = UserError("It cannot be loaded: no JAX extension")
    with mock.patch.object(attention.log, "warning") as warning:
        assert chosen(failure=broken) == "cudnn_flash_jax"
    assert "no JAX extension" in warning.call_args.args[0]
    with pytest.raises(UserError, match="no JAX extension"):
        chosen(failure=broken, attention="cudnn_flash_te")


@pytest.mark.skipif(is_installed(), reason="has it")
def test_without_transformer_engine_the_error_gives_both_ways_out():
    with pytest.raises(UserError, match=r"(?s)pip install.*attention=cudnn_flash_jax"):
        choose(attention="cudnn_flash_te")
