"""Hugging Face models come in unchanged, and go out meaning the same."""

import json

import numpy as np
import pytest

from MaxText.checkpoint import on_devices, safetensors_files
from MaxText.checkpoint.find import open_stored
from MaxText.checkpoint.hugging_face_config import read_config
from MaxText.cli import generate
from MaxText.config.load import load_config, with_keys
from MaxText.config.schema import Config
from MaxText.data.tokenizer import load_tokenizer
from tests.checkpoint.hugging_face_models import (
    CONFIG,
    LLAMA3_ROPE,
    MISTRAL,
    assert_same_bits,
    our_logits,
    plain_logits,
    read_tensors,
    write_model,
)
from tests.commands import command, metric, train

NO_SIZES = {"run_name": "run", "max_target_length": 32, "dtype": "float32", "steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("keys", "share"),
    [({}, 1), ({"topology": "1x8", "ici_tensor_parallelism": 4, "scan_layers": False}, 1 / 8)],
    ids=["one device", "shards that cut KV heads"],
)
def test_logits_from_weights_that_are_read_a_shard_at_a_time(model, monkeypatch, keys, share):
    shares, read = [], on_devices._read_padded

    def noting_the_share(weight, region):
        block = read(weight, region)
        if block.ndim == 3:
            shares.append(block.size / np.prod(weight.shape))
        return block

    monkeypatch.setattr(on_devices, "_read_padded", noting_the_share)
    np.testing.assert_allclose(our_logits(model, **keys), plain_logits(model), atol=1e-4)
    assert set(shares) == {share}


@pytest.mark.parametrize(
    ("dtype", "changes"),
    [
        ("bfloat16", {"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE}),
        ("float16", MISTRAL),
        ("float32", {}),
    ],
)
def test_import_then_export_is_exact(tmp_path, monkeypatch, dtype, changes):
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 100_000)
    source = write_model(tmp_path / "source", dtype, **changes)
    command("convert", source, tmp_path / "ours")
    command("convert", tmp_path / "ours", back := tmp_path / "back")
    assert_same_bits(source, back)
    assert json.loads((back / "config.json").read_text()).items() >= (CONFIG | changes).items()
    index = json.loads((back / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(index.values()) == {file.name for file in back.glob("*.safetensors")}
    assert len({file.stat().st_mode for file in back.iterdir()}) == 1
    assert load_tokenizer(str(back)).encode("é") == [195, 169]


def test_an_export_folds_the_scales_of_fresh_weights(tmp_path):
    train(tmp_path, steps=1, logits_via_embedding=True)
    command("convert", tmp_path / "run", exported := tmp_path / "exported")
    np.testing.assert_allclose(plain_logits(exported), our_logits(tmp_path / "run"), atol=1e-4)
    assert json.loads((exported / "config.json").read_text())["max_position_embeddings"] == 16
    command("convert", tmp_path / "run", tmp_path / "narrow", "weight_dtype=bfloat16")
    assert {t.dtype.name for t in read_tensors(tmp_path / "narrow").values()} == {"bfloat16"}


def test_fine_tune_export_and_generate(tmp_path):
    stale = {"_name_or_path": "/somewhere", "use_auth_token": "secret", "auto_map": {"A": "b.C"}}
    model = write_model(tmp_path / "model", max_position_embeddings=8, **stale)
    (model / "generation_config.json").write_text('{"eos_token_id": 258, "top_p": 0.9}')
    (model / "chat_template.jinja").write_text("{{ messages }}")
    (data := tmp_path / "data.jsonl").write_text('{"text": "one two three"}\n' * 16)
    keys = {"dataset_type": "files", "train_files": data, "data_cache_dir": tmp_path / "cache"}
    keys |= {"per_device_batch_size": 2, "learning_rate": 0.01, "steps": 60}
    train(tmp_path, base=NO_SIZES, load_parameters_path=model, **keys)
    assert metric(tmp_path)[0] > 4 and metric(tmp_path)[59] < 0.5
    assert "secret" not in (tmp_path / "run/checkpoints/59/about/record.json").read_text()
    command("convert", tmp_path / "run", exported := tmp_path / "exported")
    config = json.loads((exported / "config.json").read_text())
    assert config["max_position_embeddings"] == 32 and not config.keys() & stale.keys()
    generation = json.loads((exported / "generation_config.json").read_text())
    assert generation == {"bos_token_id": 256, "eos_token_id": [258, 257], "top_p": 0.9}
    assert (exported / "chat_template.jinja").read_text() == "{{ messages }}"
    for path in ("run", "exported"):
        keys = [f"load_parameters_path={tmp_path / path}", "prompt=one ", "dtype=float32"]
        assert command("generate", *keys).out == "one two three\n"
    stops = {"eos_token_id": [257, ord("w")]}
    (tmp_path / "exported/generation_config.json").write_text(json.dumps(stops))
    assert command("generate", *keys).out == "one t\n"
    assert command("generate", *keys, "decode_sampling_temperature=9").out != "one two three\n"

    # Without its tokenizer, the run would otherwise go on with bytes.
    tokenizer = tmp_path / "run/checkpoints/59/about/tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes()[:-1])
    assert "tokenizer.json is not the file" in train(tmp_path, base=NO_SIZES, status=2).err
    tokenizer.unlink()
    assert "tokenizer.json cannot be read" in train(tmp_path, base=NO_SIZES, status=2).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "attention_bias=True"),
        (
            {"model_type": "gpt2"},
            "model_type=gpt2 (supported: llama, mistral, mixtral, qwen2, qwen3",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "truncate": False}}, "truncate=False"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 2}}, "high_freq_factor=2"),
        ({"rope_scaling": LLAMA3_ROPE, "original_max_position_embeddings": 64}, "embeddings=64"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one set of RoPE's"),
        ({"is_causal": False}, "is_causal=False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config="),
        (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, "only some layers"),
        (MISTRAL | {"sliding_window": "wide"}, "impossible size"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": 3}, "it has no model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 64}, "layers.mlp.down_proj has shape (32, 48)"),
        ({"extra": {"model.layers.0.mlp.up_proj.bias": np.ones(48, "float32")}}, "up_proj.bias"),
        ({"dtype": "int8"}, "has type I8"),
    ],
)
def test_what_the_model_cannot_represent_is_refused_by_name(tmp_path, changes, message):
    folder = write_model(tmp_path / "model", **changes)
    result = train(tmp_path, base=NO_SIZES, load_parameters_path=folder, status=2)
    assert message in result.err and "Compiling" not in result.out


def test_a_mistral_that_states_no_window_has_one():
    assert read_config(CONFIG | {"model_type": "mistral"}, "")[0]["sliding_window_size"] == 4096


def test_a_conflicting_size_is_named_with_its_origin(model, tmp_path):
    keys = {"load_parameters_path": model, "model_name": "llama3-8b", "head_dim": 64}
    error = train(tmp_path, base=NO_SIZES, status=2, **keys).err
    assert f"head_dim=64 (command line), and {model} has 128" in error
    assert "base_emb_dim=4096" in error and "llama3-8b.yml" in error


def test_a_copy_of_upstreams_defaults_chooses_no_size(tmp_path):
    (file := tmp_path / "base.yml").write_text("base_emb_dim: 2048\nbase_mlp_dim: 7168\n")
    assert set(load_config([str(file), "head_dim=128"], {}).chosen) == {"head_dim"}


def test_configs_of_transformers_4_and_5_agree():
    old = CONFIG | {"rope_scaling": LLAMA3_ROPE}
    new = CONFIG | {"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500}}
    assert read_config(old, "")[0] == read_config(new, "")[0]
    assert read_config(new, "")[0]["rope_scaling_factor"] == 32


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_dropout": 0.1},
        {"output_router_logits": True},
        {"auto_map": {"AutoModelForCausalLM": "own.Model"}},
        {"rope_theta": 7, "rope_parameters": {"rope_theta": 500}},
    ],
)
def test_what_is_not_applied_is_noted(changes):
    assert read_config(CONFIG, "")[2] == []
    [note] = read_config(CONFIG | changes, "")[2]
    assert "{}={}, and".format(*next(iter(changes.items()))) in note


@pytest.mark.parametrize("prompt", ["a", "<s>a", " <s>a"])
def test_a_prompt_has_one_bos(model, tmp_path, prompt):
    (tmp_path / "tokenizer.json").write_bytes((model / "tokenizer.json").read_bytes())
    config = with_keys(Config(), prompt=prompt, tokenizer_path=str(tmp_path))
    assert generate._tokenized_prompt(config, open_stored(str(model)))[1] == [256, ord("a")]


def test_a_hub_name_is_fetched(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: str(model))
    assert "Tokenizer: maker/model" in command("convert", "maker/model", tmp_path / "ours").out


def test_mistakes_lose_nothing(model, tmp_path):
    assert "exists already" in command("convert", model, model, status=2).err
    assert "no use for steps" in command("convert", model, tmp_path, "steps=1", status=2).err
    assert "There is no folder" in command("convert", tmp_path / "typo", tmp_path, status=2).err
    assert "no weights to sample" in command("generate", "prompt=a", status=2).err
    error = train(tmp_path, base=NO_SIZES, load_full_state_path=model, status=2).err
    assert "Use load_parameters_path" in error

    shard = next(write_model(cut := tmp_path / "cut").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} cannot be read" in command("convert", cut, tmp_path / "out", status=2).err
    assert [entry.name for entry in tmp_path.iterdir()] == ["cut"]
