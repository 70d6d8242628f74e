"""A family from outside the package trains, saves, resumes, converts and plans as ours do."""

import functools
import json
import sys

import jax
import numpy as np
import pytest

from MaxText.checkpoint.native import Record
from MaxText.checkpoint.on_devices import leaves_by_key, read_onto_mesh
from MaxText.checkpoint.stored import Weight
from MaxText.data.sources import open_source
from MaxText.errors import UserError
from MaxText.models.parameters import flops_per_token, parameter_count, parameters
from MaxText.training.delayed_scaling import empty_history, expected_amaxes
from MaxText.training.residuals import residuals
from MaxText.training.state import abstract_state
from MaxText.training.step import loss_and_gradients
from tests.checkpoint.hugging_face_models import assert_same_bits, read_tensors
from tests.commands import command, metric, train
from tests.support import TINY, arguments, needs_gpu_compiler, run_on_mesh, tiny_job

# Twice a pattern of two, and one left over.
TOY = {"decoder_block": "tests.models.toy:Toy", "base_num_decoder_layers": 5, "vocab_size": 288}
TWO_LAYERS = {"base_num_decoder_layers": 2}
DENSE_FIRST = TOY | {"decoder_block": "tests.models.toy:DenseFirst", "base_num_decoder_layers": 4}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "load_balance_loss_weight": 0.1}
# Two devices share each KV head.
MESH = {"topology": "1x8", "ici_tensor_parallelism": 4, "per_device_batch_size": 0.5}
FP8 = TWO_LAYERS | {"quantization": "te_fp8_delayedscaling"}
SAVED = TOY | {"base_num_decoder_layers": 4}
ROWS = 4


def random_weights(model):
    random, weights = np.random.default_rng(0), {}
    for key, each in parameters(model).items():
        shape = (len(each.layers), *each.shape) if each.layers else each.shape
        values = random.normal(0, 0.2, shape).astype("float32")
        weights[key] = Weight(shape, values.dtype, values.__getitem__)
    return weights


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert np.linalg.norm(found[key] - values) < tolerance * np.linalg.norm(values), key


@functools.cache
def gradients(**keys):
    """And the loss, for weights that are all random, biases and norms too."""
    job = tiny_job(**{"per_device_batch_size": ROWS} | keys)
    weights, template = random_weights(job.config.model), abstract_state(job).model
    source = open_source(job.config.data, TOY["vocab_size"], ROWS)

    def on_device(model, batch):
        expected = expected_amaxes(job, empty_history(job, model))
        loss, _, found, _ = loss_and_gradients(job, source.max_segments, model, batch, expected)
        return loss.total, found

    loss, found = run_on_mesh(
        job, on_device, read_onto_mesh(weights, template), source.rows(0, range(ROWS))
    )
    by_key = {"loss": loss, **leaves_by_key(found)}
    return {key: np.ravel(jax.device_get(each)) for key, each in by_key.items()}


@pytest.mark.parametrize(
    ("model", "keys", "tolerance"),
    [
        (TOY, {"overlap": "microbatch", "remat_policy": "minimal_offloaded"}, 1e-5),
        (DENSE_FIRST | EXPERTS, {"overlap": "ring", "scan_unroll": 2}, 1e-5),
        # A value on the edge between two roundings may fall either way. Devices that shared a KV
        # head would each round their part of its gradient.
        (
            TOY | FP8,
            {"topology": "1x4", "ici_tensor_parallelism": 2, "per_device_batch_size": 1},
            1e-2,
        ),
    ],
    ids=["slices", "a ring, and experts after a dense layer", "fp8"],
)
def test_gradients_in_loops_on_a_mesh_are_one_devices_unrolled(model, keys, tolerance):
    expected = gradients(**model, scan_layers=False, remat_policy="none")
    found = gradients(**model, **MESH | {"overlap": "none"} | keys)
    assert any(key.endswith(".bias") for key in found)
    assert_near(found, expected, tolerance)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    train(folder, **SAVED, **MESH, overlap="none", steps=4, checkpoint_period=1)
    return folder


def test_it_resumes_unrolled_on_one_device_and_then_in_loops_again(run, tmp_path):
    checkpoint = run / "run/checkpoints/1"
    train(tmp_path, **SAVED, scan_layers=False, load_full_state_path=checkpoint, steps=3)
    assert "resuming at step 3" in train(tmp_path, **SAVED, **MESH, overlap="none", steps=4).out
    assert metric(tmp_path) == pytest.approx({step: metric(run)[step] for step in (2, 3)}, rel=1e-5)


def test_its_table_takes_it_to_hugging_face_and_back(run, tmp_path):
    family = f"decoder_block={TOY['decoder_block']}"
    command("convert", run / "run", first := tmp_path / "first", family)
    tensors = read_tensors(first)
    assert tensors["model.layers.2.mlp.up_proj.weight"].shape == (48, 32)
    assert tensors["model.layers.3.mlp.up_proj.weight"].shape == (72, 32)
    assert tensors["model.layers.3.mlp.down_proj.bias"].any()
    assert "model_type=toy" in command("convert", first, tmp_path / "ours", status=2).err
    command("convert", first, tmp_path / "ours", family)
    command("convert", tmp_path / "ours", tmp_path / "second", family)
    assert_same_bits(first, tmp_path / "second")


def test_a_record_imports_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    record = json.loads((run / "run/checkpoints/3/about/record.json").read_text())
    record["model"]["decoder_block"] = "planted:Toy"
    (about := tmp_path / "3/about").mkdir(parents=True)
    (about / "record.json").write_text(Record(**record).to_json())
    for error in (
        command("convert", about.parent, tmp_path / "out", status=2).err,
        train(tmp_path, load_parameters_path=about.parent, status=2).err,
        train(tmp_path, **SAVED, load_full_state_path=about.parent, status=2).err,
    ):
        assert "give decoder_block=planted:Toy" in error
    assert "planted" not in sys.modules


@needs_gpu_compiler
def test_it_is_planned():
    keys = TINY | TOY | TWO_LAYERS | MESH | {"dtype": "bfloat16", "overlap": "none"}
    plan = json.loads(command("plan", *arguments(**keys), "--json").out)
    assert plan["step_ms"] > plan["exposed_ms"] > 0


def test_its_arithmetic_and_residuals_are_derived():
    job = tiny_job(**TOY)
    attention, narrow, wide = 32 * (64 + 16 + 16 + 64), 3 * 32 * 48, 2 * 32 * 72
    matrices = 5 * attention + 3 * narrow + 2 * wide + 288 * 32
    vectors = 3 * (2 * 32 + 96 + 48 + 48 + 32) + 2 * (32 + 72 + 32) + 32
    assert parameter_count(job.config.model) == matrices + vectors
    assert flops_per_token(job.config.model, 16) == 6 * (matrices + 5 * 16 * 64)
    [down] = (each for each in residuals(job) if each.key == "mlpwo")
    assert (down.values, down.matmul_flops) == pytest.approx((3 / 5 * 32, 3 / 5 * 2 * 32 * 48))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_mlp_dim": 44}, r"size 66 of layers.mlp.down_proj \(from base_mlp_dim=44\).* as 2"),
        ({"decoder_block": "gemma"}, "not supported. The families are llama2, mixtral"),
        ({"decoder_block": "tests.models.toy:Absent"}, "cannot be imported.*Absent"),
        ({"decoder_block": "tests.models.toy:Wide"}, "must be a subclass"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        tiny_job(**TOY | MESH | keys)


@pytest.mark.parametrize("name", ["llama2", "Mixtral"])
def test_upstreams_two_names_leave_the_choice_to_num_experts(name):
    for experts, family in (1, "Llama"), (2, "Mixtral"):
        model = abstract_state(tiny_job(decoder_block=name, num_experts=experts)).model
        assert type(model).__name__ == family
