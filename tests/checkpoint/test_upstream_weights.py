"""Upstream MaxText's checkpoints load, and train as they do there."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.checkpoint.hugging_face_models import our_logits, plain_logits, read_tensors, write_model
from tests.commands import command, metric, train


@pytest.mark.parametrize(
    "mesh",
    [
        {"per_device_batch_size": 8},
        {"per_device_batch_size": 1, "topology": "2x4", "ici_tensor_parallelism": 2},
    ],
    ids=["one device", "data x fsdp x tensor"],
)
def test_losses_and_gradient_norms_are_upstreams_own(shared_data, tmp_path, mesh):
    oracle = shared_data / "upstream_oracle"
    expected = json.loads((oracle / "expected.json").read_text())
    keys = dict(override.split("=") for override in expected["overrides"])
    keys |= {"dataset_type": "files", "train_files": oracle / "tokens.jsonl"}
    keys |= {"load_parameters_path": oracle / "checkpoint", "data_cache_dir": tmp_path / "cache"}
    train(tmp_path, base=keys, enable_checkpointing=False, **mesh)
    for name in ("loss", "raw_grad_norm"):
        ours = list(metric(tmp_path, f"learning/{name}").values())
        print(name, np.abs(np.divide(ours, expected[name]) - 1).max())
        assert ours == pytest.approx(expected[name], rel=1e-3)


def write_upstream(folder, source, *, scan_axis, adjacent_pairs, **options):
    """The model in a Hugging Face folder, as upstream would have stored it."""
    tensors = {k.removesuffix(".weight"): v for k, v in read_tensors(source).items()}

    def layer(index):
        def own(name):
            return tensors[f"model.layers.{index}.{name}"]

        def heads(name, rotated=True):
            kernel = own(f"self_attn.{name}").T.reshape(32, -1, 128)
            if rotated and adjacent_pairs:
                return np.stack(np.split(kernel, 2, axis=-1), axis=-1).reshape(kernel.shape)
            return kernel

        return {
            "pre_self_attention_layer_norm.scale": own("input_layernorm"),
            "post_self_attention_layer_norm.scale": own("post_attention_layernorm"),
            "self_attention.query.kernel": heads("q_proj") * np.float32(128**-0.5),
            "self_attention.key.kernel": heads("k_proj"),
            "self_attention.value.kernel": heads("v_proj", rotated=False),
            "self_attention.out.kernel": own("self_attn.o_proj").T.reshape(-1, 128, 32),
        } | mlp(own)

    def mlp(own):
        if "model.layers.0.mlp.up_proj" in tensors:
            names = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}
            return {f"mlp.{theirs}.kernel": own(f"mlp.{name}").T for theirs, name in names.items()}
        router = own("block_sparse_moe.gate")
        return {"MoeBlock_0.gate.kernel": router.T} | {
            f"MoeBlock_0.{theirs}": np.stack(
                [own(f"block_sparse_moe.experts.{i}.{name}").T for i in range(len(router))]
            )
            for theirs, name in {"wi_0": "w1", "wi_1": "w3", "wo": "w2"}.items()
        }

    decoder = {"decoder_norm.scale": tensors["model.norm"]}
    decoder["logits_dense.kernel"] = tensors["lm_head"].T
    if scan_axis is None:
        decoder |= {"layers_0": layer(0), "layers_1": layer(1)}
    else:
        decoder["layers"] = {k: np.stack([v, layer(1)[k]], scan_axis) for k, v in layer(0).items()}
    params = {"decoder": decoder, "token_embedder.embedding": tensors["model.embed_tokens"]}
    handler = ocp.PyTreeCheckpointHandler(**options)
    ocp.Checkpointer(handler).save(folder / "items", {"params": {"params": params}, "step": 3})
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"), "float32", rms_norm_eps=1e-5)


@pytest.mark.parametrize(
    ("scan_axis", "options"), [(1, {"use_zarr3": True}), (0, {}), (None, {"use_ocdbt": False})]
)
def test_every_layout_exports_the_same_model(source, tmp_path, scan_axis, options):
    step = write_upstream(
        tmp_path / "3", source, scan_axis=scan_axis, adjacent_pairs=False, **options
    )
    command("convert", step / "items", tmp_path / "exported", "rope_max_timescale=500")
    np.testing.assert_allclose(plain_logits(tmp_path / "exported"), plain_logits(source), atol=1e-4)


def test_llama31s_adjacent_pairs_are_moved_apart_in_shards_that_cut_heads(source, tmp_path):
    step = write_upstream(tmp_path / "3", source, scan_axis=1, adjacent_pairs=True)
    keys = {"model_name": "llama3.1-8b", "rope_max_timescale": 500, "rope_use_scale": False}
    keys |= {"base_emb_dim": 32, "base_mlp_dim": 48, "base_num_decoder_layers": 2}
    keys |= {"base_num_query_heads": 4, "base_num_kv_heads": 2, "vocab_size": 259}
    logits = our_logits(step, topology="1x4", ici_tensor_parallelism=4, **keys)
    np.testing.assert_allclose(logits, plain_logits(source), atol=1e-4)


@pytest.mark.parametrize(
    "sign", ["rope_max_timescale=500000", "rope_scaling_factor=8", "vocabulary"]
)
def test_weights_that_may_be_llama31s_need_a_name(source, tmp_path, monkeypatch, sign):
    step = write_upstream(tmp_path / "3", source, scan_axis=1, adjacent_pairs=True)
    convert = ["convert", step, tmp_path / "exported"]
    if sign == "vocabulary":
        monkeypatch.setattr("MaxText.checkpoint.adopt._LLAMA3_VOCABULARY", 259)
    else:
        convert.append(sign)
    assert "such as llama3.1-8b or llama3-8b" in command(*convert, status=2).err
    command(*convert, "model_name=default")


def test_a_far_larger_vocabulary_is_no_sign_of_llama31(source, tmp_path, monkeypatch):
    step = write_upstream(tmp_path / "3", source, scan_axis=1, adjacent_pairs=False)
    monkeypatch.setattr("MaxText.checkpoint.adopt._LLAMA3_VOCABULARY", 200)
    monkeypatch.setattr("MaxText.checkpoint.adopt._MOST_ADDED_TOKENS", 8)
    assert "but Llama 3.1" in command("convert", step, tmp_path / "exported").out


def test_upstreams_own_run_folder_is_neither_resumed_nor_overwritten(source, tmp_path):
    step = write_upstream(tmp_path / "run/checkpoints/3", source, scan_axis=1, adjacent_pairs=False)
    assert f"load_parameters_path={step}" in train(tmp_path, status=2).err
    out = command("convert", tmp_path / "run", tmp_path / "exported").out
    assert "do not record RoPE" in out and "Tokenizer: none" in out
    assert "but Llama 3.1" in out and "Context: not recorded" in out
