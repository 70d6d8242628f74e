"""DPO's loss and gradients are the paper's, on any mesh."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from MaxText.data.batch import to_batch
from MaxText.parallel.weights import partition_specs
from MaxText.training.sampling import logits_function
from MaxText.training.state import abstract_state, initial_state
from MaxText.training.step import BATCH_SPEC, loss_and_gradients
from tests.checkpoint.hugging_face_models import write_model
from tests.commands import metric, train
from tests.data.corpora import json_lines, write
from tests.support import tiny_job
from tests.training.test_equivalence import by_name, fill

BETA = 0.3
SIZES = [[(4, 5), (3, 4)], [(9, 7)], [], [(3, 3), (5, 3)]]
"""By row, of each pair's documents. The first two tokens of each are its prompt."""


def rows():
    random = np.random.default_rng(0)

    def document(size):
        ids = random.integers(259, size=size)
        return np.concatenate([~ids[:2], ids[2:], [-1]])

    return [[document(size) for pair in row for size in pair] for row in SIZES]


@functools.cache
def by_the_paper():
    """Equation 7, from whole logits of one document at a time."""
    job, random = tiny_job(remat_policy="none"), np.random.default_rng(1)
    reference = initial_state(job).model
    model = jax.tree.map(lambda w: w * random.normal(1, 0.1, w.shape).astype("float32"), reference)
    stored = [np.pad(each, (0, 17 - len(each)), "edge") for row in rows() for each in row]
    logits = logits_function(job)

    def likelihood(weights, ids):
        scores = logits(weights, jnp.maximum(ids, ~ids)[:-1], jnp.arange(16))
        return jnp.sum(jax.nn.one_hot(ids[1:], 259) * jax.nn.log_softmax(scores))

    def loss(model):
        ratios = jax.lax.map(
            lambda ids: likelihood(model, ids) - likelihood(reference, ids), np.array(stored)
        )
        margins = BETA * (ratios[0::2] - ratios[1::2])
        return -jax.nn.log_sigmoid(margins).mean(), margins

    (value, margins), gradients = jax.value_and_grad(loss, has_aux=True)(model)
    return by_name(model), by_name(reference), float(value), np.array(margins), by_name(gradients)


@pytest.mark.parametrize(
    "keys",
    [
        {"topology": "1x2", "ici_tensor_parallelism": 2, "overlap": "microbatch"}
        | {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "num_vocab_tiling": 2},
        {"topology": "1x8", "ici_pipeline_parallelism": 2, "ici_context_parallelism": 2}
        | {"per_device_batch_size": 0.5},
    ],
    ids=["tp, slices, passes, tiles", "pipeline, context, fsdp"],
)
def test_loss_and_gradients_are_the_papers(keys):
    model, reference, expected_loss, margins, expected = by_the_paper()
    job = tiny_job(**keys, use_dpo=True, dpo_beta=BETA)
    specs = partition_specs(template := abstract_state(job).model)

    def on_device(model, reference, batch):
        loss, _, gradients, _ = loss_and_gradients(job, 4, model, batch, None, reference)
        return loss, gradients

    places = {"in_specs": (specs, specs, BATCH_SPEC), "out_specs": (PartitionSpec(), specs)}
    run = jax.jit(jax.shard_map(on_device, mesh=job.mesh, **places, check_vma=False))
    loss, gradients = run(fill(template, model), fill(template, reference), to_batch(rows(), 16))
    loss = jax.tree.map(float, loss)
    assert loss.total == pytest.approx(expected_loss, rel=1e-5)
    assert loss.preferences.margin == pytest.approx(margins.mean(), abs=1e-5)
    assert 0 < loss.preferences.accuracy == pytest.approx((margins > 0).mean())
    for name, gradient in by_name(gradients).items():
        error = np.linalg.norm(gradient - expected[name]) / np.linalg.norm(expected[name])
        assert error < 1e-4, name


@pytest.mark.parametrize("lora", [True, False], ids=["with LoRA and Muon", "all weights"])
def test_a_run_starts_at_log_two_learns_and_resumes(tmp_path, lora):
    pairs = ({"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(8))
    files = write(tmp_path / "pairs.jsonl", json_lines(pairs))
    base = {"run_name": "run", "load_parameters_path": write_model(tmp_path / "base")}
    base |= {"dataset_type": "files", "train_files": files, "max_target_length": 32}
    base |= {"per_device_batch_size": 2, "use_dpo": True, "enable_lora": lora, "warmup_steps": 0}
    base |= {"learning_rate": 0.01, "lr_schedule_type": "constant", "num_epoch": 2}
    base |= {"lora_module_path": "down_proj"}
    base |= (
        {"opt_type": "muon", "learning_rate": 0.1}
        if lora
        else {"eval_files": files, "eval_interval": 4}
    )
    assert "num_epoch=2 gives steps=4" in train(whole := tmp_path / "whole", base=base).out
    assert metric(whole)[0] == pytest.approx(math.log(2)) and metric(whole)[3] < 0.5
    assert metric(whole, "learning/dpo_reward_accuracy")[3] == 1
    if not lora:
        assert metric(whole, "eval/avg_loss")[3] < metric(whole)[3]
    train(tmp_path, base=base, num_epoch=1)
    assert "use_dpo is False" in train(tmp_path, base=base, use_dpo=False, status=2).err
    train(tmp_path, base=base)
    assert metric(tmp_path) == metric(whole)
