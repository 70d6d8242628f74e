"""Adapters are saved without their base, resumed, exported, merged and loaded from PEFT."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from MaxText.checkpoint.convert import to_peft
from MaxText.checkpoint.find import open_stored
from MaxText.config.load import load_config
from MaxText.config.schema import ModelConfig
from tests.checkpoint.hugging_face_models import (
    assert_same_bits,
    our_logits,
    plain_logits,
    read_tensors,
    write_model,
)
from tests.commands import ROOT, command, metric, train

RUN = {"run_name": "run", "max_target_length": 16, "per_device_batch_size": 2, "steps": 4}
RUN |= {"dataset_type": "synthetic", "learning_rate": 0.02, "learning_rate_schedule_steps": 99}
RUN |= {"warmup_steps_fraction": 0}
LORA = RUN | {"lora.enable_lora": True, "lora.lora_rank": 4, "lora_alpha": 8}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = write_model(folder / "base")
    said = train(folder, base=LORA, load_parameters_path=base).out
    assert "rank 4, alpha 8, on" in said
    command("convert", folder / "run", folder / "adapter")
    return folder


def test_it_starts_at_the_bases_loss_and_learns(run, tmp_path):
    train(tmp_path, base=RUN, load_parameters_path=run / "base", steps=1)
    assert metric(run)[0] == metric(tmp_path)[0]
    assert metric(run)[3] < metric(run)[0] - 0.5


def test_a_checkpoint_holds_adapters_and_names_its_base(run):
    record = json.loads((run / "run/checkpoints/3/about/record.json").read_text())
    assert record["base"]["path"] == str(run / "base")
    assert {len(part) for part in record["checksums"].values()} == {14}
    assert all(".adapter." in name for part in record["checksums"].values() for name in part)


def test_a_resumed_run_is_the_uninterrupted_one_though_its_base_has_moved(run, tmp_path):
    base = shutil.copytree(run / "base", tmp_path / "base")
    train(tmp_path, base=LORA, load_parameters_path=base, steps=2)
    moved = base.rename(tmp_path / "moved")
    assert "lora_restore_path=" in train(tmp_path, base=LORA, status=2).err
    other = write_model(tmp_path / "other", extra={"model.norm.weight": np.ones(32, "float32")})
    assert "other weights" in train(tmp_path, base=LORA, load_parameters_path=other, status=2).err
    train(tmp_path, base=LORA, load_parameters_path=moved)
    assert metric(tmp_path) == metric(run)


def test_a_base_that_is_held_in_fp8_is_named_as_it_is_stored_and_resumes(run, tmp_path):
    keys = LORA | {"quantization": "fp8", "load_parameters_path": run / "base"}
    assert "frozen in FP8" in train(tmp_path / "whole", base=keys, checkpoint_period=1).out
    for steps in 2, 4:
        train(tmp_path, base=keys, steps=steps)
    assert metric(tmp_path) == metric(tmp_path / "whole")
    assert metric(tmp_path) == pytest.approx(metric(run), rel=0.03)
    records = (folder / "run/checkpoints/3/about/record.json" for folder in (run, tmp_path))
    wide, narrow = (json.loads(each.read_text())["base"] for each in records)
    assert narrow == wide


def test_the_checkpoint_its_adapter_and_the_merged_model_agree(run, tmp_path):
    """With the sums that PEFT's documentation gives."""
    tensors, adapter = read_tensors(run / "base"), read_tensors(run / "adapter")
    assert len(adapter) == 2 * 2 * 7
    for name in tensors:
        a, b = (f"base_model.model.{name.removesuffix('weight')}lora_{x}.weight" for x in "AB")
        tensors[name] = tensors[name].astype("float32")
        tensors[name] += 8 / 4 * adapter[b] @ adapter[a] if a in adapter else 0
    expected = plain_logits(write_model(tmp_path / "by hand", extra=tensors))
    assert np.abs(expected - plain_logits(run / "base")).max() > 0.5

    command("convert", run / "run", tmp_path / "merged", "--merge")
    np.testing.assert_allclose(plain_logits(tmp_path / "merged"), expected, atol=1e-4)
    np.testing.assert_allclose(our_logits(run / "run"), expected, atol=1e-4)
    mesh = {"topology": "1x4", "ici_tensor_parallelism": 2, "scan_layers": False}
    np.testing.assert_allclose(our_logits(run / "adapter", **mesh), expected, atol=1e-4)
    command("convert", run / "adapter", "--merge", tmp_path / "again")
    assert_same_bits(tmp_path / "merged", tmp_path / "again")


def test_an_export_names_the_settings_that_an_adapter_cannot_record(run, tmp_path):
    assert "cannot record" not in command("convert", run / "run", tmp_path / "same").out
    said = command("convert", run / "run", tmp_path / "longer", "rope_max_timescale=7").out
    assert "with rope_max_timescale=7.0, which its base lacks" in said


def changed_adapter(run, folder, keep="", **changes):
    shutil.copytree(run / "adapter", folder)
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    save_file({name: values for name, values in load_file(file).items() if keep in name}, file)
    return folder


def test_a_peft_adapter_brings_its_settings(run, tmp_path):
    changes = {"use_rslora": True, "base_model_name_or_path": "/gone", "lora_dropout": 0.1}
    adapter = changed_adapter(run, tmp_path / "adapter", keep="v_proj", **changes)
    paths = {"load_parameters_path": run / "base", "lora_restore_path": adapter}
    said = train(tmp_path, base=RUN, **paths, steps=1).out
    assert "rank 4, alpha 16, on v_proj;" in said and "lora_dropout=0.1" in said


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"peft_type": "IA3"}, {}, "peft_type=IA3"),
        ({"r": 8}, {}, "has shape"),
        ({"keep": "layers.0"}, {}, "it has no model.layers.1"),
        ({"base_model_name_or_path": None}, {}, "load_parameters_path=BASE"),
        ({}, {"lora_rank": 8}, "has 4"),
        ({}, {"lora_module_path": "q_proj"}, "all the linears"),
        ({}, {"enable_lora": False}, "--merge"),
    ],
)
def test_adapters_that_would_give_other_logits_are_refused(run, tmp_path, changes, keys, message):
    adapter = changed_adapter(run, tmp_path / "adapter", **changes)
    assert message in train(tmp_path, base=RUN, load_parameters_path=adapter, **keys, status=2).err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "load_parameters_path"),
        ({"lora_module_path": "c_attn"}, "layers.self_attn.q_proj"),
        ({"lora_module_path": "(q"}, "regular expression"),
        ({"lora_rank": 0}, "lora_rank=16"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    assert message in train(tmp_path, enable_lora=True, **keys, status=2).err


def test_upstreams_nested_keys(tmp_path):
    (file := tmp_path / "sft.yml").write_text(
        "lora:\n  enable_lora: True\n  lora_rank: 8\n  lora_alpha: 0.0\n  lora_weight_qtype: null\n"
    )
    lora = load_config([str(file), "lora.lora_rank=32"], {}).config.lora
    assert (lora.enable_lora, lora.lora_rank, lora.scale) == (True, 32, 1)


@pytest.mark.parametrize("name", ["llama", "gemma3_with_vision"])
def test_what_peft_saved_gives_its_logits_and_is_written_back_alike(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/models/references.tar.xz", filter="data")
    shutil.unpack_archive(ROOT / "tests/fine_tuning/peft_references.tar.xz", "peft", filter="data")
    theirs = tmp_path / "peft" / name
    logits = our_logits(theirs, np.arange(8) * 7)[:, :32]
    np.testing.assert_allclose(logits, np.load(theirs / "logits.npy"), atol=1e-4)

    stored = open_stored(str(theirs))
    to_peft(stored, ModelConfig(**stored.model), None, "ours", None)
    of_text = {key: x for key, x in read_tensors(theirs).items() if "vision_tower" not in key}
    np.testing.assert_equal(read_tensors(tmp_path / "ours"), of_text)
