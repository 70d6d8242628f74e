"""Windows on every axis, and exports of weights that began here."""

import json

import numpy as np
import pytest

from MaxText.checkpoint.convert import to_checkpoint
from MaxText.checkpoint.hugging_face_config import exported_config
from MaxText.checkpoint.native import Record, open_checkpoint
from MaxText.checkpoint.stored import Stored
from MaxText.config.load import load_config
from MaxText.config.schema import ModelConfig
from MaxText.errors import UserError
from MaxText.models.parameters import flops_per_token
from MaxText.toolkit.hlo import work
from MaxText.training.residuals import residuals
from MaxText.tuning.compiler import StepCompiler
from tests.checkpoint.hugging_face_models import MISTRAL, our_logits
from tests.commands import command
from tests.models.test_own_family import assert_near, gradients, random_weights
from tests.support import default_flags, h100_job, needs_gpu_compiler, scheduled, tiny_job

GEMMA = {"decoder_block": "gemma3", "sliding_window_size": 3, "attention_pattern": "LG"}
GEMMA |= {"local_rope_max_timescale": 50, "vocab_size": 288}


def model_named(name, *keys):
    return load_config([f"model_name={name}", *keys], {}).config.model


def test_a_window_is_counted_as_the_keys_that_it_sees():
    def attention(*keys):
        model = model_named("gemma3-12b", *keys)
        return (flops_per_token(model, 8192) - flops_per_token(model, 0)) / (3 * 4 * 16 * 256)

    assert attention("sliding_window_size=0") == attention("sliding_window_size=9999") == 48 * 4096
    seen = np.minimum(np.arange(8192) + 0.5, 1024).mean()
    assert attention() == 8 * 4096 + 40 * seen


@needs_gpu_compiler
def test_cudnn_is_given_the_window_and_priced_by_it():
    keys = GEMMA | {"sliding_window_size": 512, "base_num_decoder_layers": 1, "base_emb_dim": 128}
    keys |= {"attention": "cudnn_flash_jax"}
    job = h100_job("1x1", **keys, base_mlp_dim=128, per_device_batch_size=1, remat_policy="none")
    ops = scheduled(StepCompiler(job, 1, default_flags())).ops()
    flops = sorted(work.attention_flops(op) for op in ops if work.is_attention(op))
    assert flops == [2 * matmuls * 2048 * 16 * 128 * (512 - 64) for matmuls in (2, 5)]


def test_windowed_and_full_layers_share_a_pipeline_and_split_rows():
    model = GEMMA | {"base_num_decoder_layers": 5}
    mesh = {"topology": "2x2", "dcn_pipeline_parallelism": 2, "ici_context_parallelism": 2}
    mesh |= {"context_parallel_strategy": "all_gather", "per_device_batch_size": 1}
    found = gradients(**model, **mesh, overlap="none", remat_policy="minimal_with_context")
    assert_near(found, gradients(**model, remat_policy="none"), 1e-5)


def test_what_goes_into_the_norms_of_queries_and_keys_is_kept():
    [qkv] = (each for each in residuals(tiny_job(decoder_block="qwen3")) if each.key == "qkv_proj")
    assert (qkv.values, qkv.matmul_flops) == (96, 2 * 32 * 96)


class Random(Stored):
    def weights(self, model):
        return random_weights(model)


@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window_size": 3, "rope_scaling_type": "yarn", "rope_scaling_factor": 2},
        {"decoder_block": "qwen2", "logits_via_embedding": True},
        {"decoder_block": "qwen3", "query_scale": 2},
        GEMMA | {"query_scale": 2, "logits_via_embedding": True},
    ],
    ids=["mistral", "qwen2", "qwen3", "gemma3"],
)
def test_an_export_of_our_own_weights_means_the_same(tmp_path, keys):
    model = tiny_job(**keys, base_num_decoder_layers=1).config.model
    to_checkpoint(Random(path="", model={}), model, None, str(tmp_path / "ours"), None)
    command("convert", tmp_path / "ours", tmp_path / "exported")
    ours, exported = (our_logits(tmp_path / name) for name in ("ours", "exported"))
    np.testing.assert_allclose(exported, ours, atol=1e-5)


def test_a_scale_that_transformers_cannot_state_is_not_exported():
    assert exported_config(model_named("gemma3-27b"), {}, "")["query_pre_attn_scalar"] == 168
    with pytest.raises(UserError, match="only whole numbers"):
        exported_config(model_named("gemma3-27b", "query_scale=0.9"), {}, "")


def test_a_mistral_saved_before_the_windows_key_has_its_window(tmp_path):
    record = Record(step=None, model=ModelConfig(), hugging_face_config=MISTRAL).to_json()
    assert "sliding_window_size" not in json.loads(record)["model"]
    (tmp_path / "about").mkdir()
    (tmp_path / "about/record.json").write_text(record)
    assert open_checkpoint(tmp_path).model["sliding_window_size"] == MISTRAL["sliding_window"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_name": "gemma2-9b"}, "not a known model.*gemma3-12b.*qwen3-8b"),
        (GEMMA | {"attention_pattern": "LS"}, "letters such as LLG"),
        (GEMMA | {"sliding_window_size": 0}, "needs a window"),
        (GEMMA | {"decoder_block": "llama2"}, "attention_pattern=LG.* is for qwen2, qwen3, gemma3"),
        (GEMMA | {"num_experts": 2}, "num_experts=2.* is for mixtral, qwen3_moe"),
        ({"decoder_block": "qwen3_moe"}, "needs num_experts above 1"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        tiny_job(**keys)
