"""Whole runs with experts, eight-bit experts, and what is refused."""

from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

from MaxText.config.load import load_config
from MaxText.data.sources import open_source
from MaxText.data.tokenizer import load_tokenizer
from MaxText.errors import UserError
from MaxText.models.parameters import flops_per_token, parameter_count
from MaxText.search.first_program import first_program
from MaxText.training.loop import Trainer
from MaxText.training.output import Output
from MaxText.training.start import Start
from MaxText.training.state import initial_state
from MaxText.training.summary import summary
from tests.commands import command, metric, train
from tests.experts.plain import KEYS
from tests.support import arguments, default_flags, settle, tiny_job
from tests.training.test_flat_memory import SLACK, WARM_UP, memory

EP2 = KEYS | {"topology": "1x2", "ici_expert_parallelism": 2, "per_device_batch_size": 2}
EP2 |= {"base_num_decoder_layers": 1, "capacity_factor": 1}


def losses_and_memory(folder, policy, *stretches):
    """Each step's loss, and the memory after each stretch of steps."""
    keys = {"overlap": "none", "max_target_length": 64, "steps": 200, "learning_rate": 1e-3}
    job = tiny_job(**EP2, **keys, remat_policy=policy)
    source = open_source(job.config.data, job.config.model.vocab_size, job.global_rows)
    program = first_program(job, source.max_segments, default_flags(), None).program
    trainer = Trainer(job, initial_state(job), source, Output(epath.Path(folder), ""))
    losses, readings = [], []
    for steps in stretches:
        losses += [float(record.metrics.loss) for record in trainer.run([program] * steps)]
        settle(trainer)
        readings.append((*memory(), sum(array.nbytes for array in jax.live_arrays())))
    return losses, readings


def test_recomputation_leaks_nothing_and_changes_no_loss(tmp_path):
    losses, (early, warm, late) = losses_and_memory(tmp_path, "full", 3, WARM_UP - 3, 200 - WARM_UP)
    assert (late[0], late[2]) == (early[0], early[2])
    assert late[1] < warm[1] + 2 * SLACK  # one leaked exchange a step would be over 10 MiB
    assert len(losses) == 200 and losses[-1] < losses[0]
    keeping_all, _ = losses_and_memory(tmp_path, "none", WARM_UP)
    np.testing.assert_allclose(losses[:WARM_UP], keeping_all, rtol=1e-4)


def test_a_run_logs_its_experts_and_leaves_weights_to_sample_from(tmp_path):
    said = train(tmp_path, **EP2, steps=2, eval_interval=2).out
    assert "2 of 4 for each token" in said and "each takes 8 tokens of a row" in said
    assert "overlap:  microbatch" in said
    loss, lm_loss, balance, dropped = (
        metric(tmp_path, f"learning/{name}")[0]
        for name in ("loss", "lm_loss", "moe_lb_loss", "moe_dropped_fraction")
    )
    assert loss == pytest.approx(lm_loss + balance) and 0.19 < balance < 0.3 and 0 < dropped < 0.5
    load_tokenizer("").save(tmp_path / "bytes")
    keys = {"load_parameters_path": tmp_path / "run", "tokenizer_path": tmp_path / "bytes"}
    keys |= {"prompt": "ab", "max_new_tokens": 2}
    assert len(command("generate", *arguments(**keys)).out.strip()) >= len("ab")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_experts": 4}, "the router learns only to balance the load"),
        ({"num_experts_per_tok": 2, "capacity_factor": 1}, "no effect: num_experts_per_tok, capa"),
    ],
)
def test_the_summary_points_out_a_key_that_was_forgotten(tmp_path, keys, words):
    def said(**keys):
        output = Output(epath.Path(tmp_path), "")
        return summary(Start(tiny_job(**keys)), mock.Mock(), None, output)

    assert words in said(**keys)
    assert words not in said() + said(num_experts=4, num_experts_per_tok=2)


def test_flops_count_the_experts_that_a_token_chooses():
    model = load_config(["model_name=mixtral-8x7b"], {}).config.model
    assert parameter_count(model, active=True) == 12_879_925_248
    multiplied = 12_879_925_248 - 32000 * 4096 - 65 * 4096  # not the embedding or the norms
    assert flops_per_token(model, 0) == 6 * multiplied


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_experts": 3}, "num_experts=3 cannot be split evenly over the expert axis of 2"),
        ({"num_experts": 1}, "num_experts=1 cannot be split"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok=5 .* more than there are"),
        ({"capacity_factor": 0}, "capacity_factor=0 .* above 0, or -1"),
        ({"sparse_matmul": True}, "sparse_matmul=True .* drops none. Use sparse_matmul=false"),
        ({"ragged_buffer_factor": 2}, "dropped by capacity_factor alone"),
        ({"capacity_factor": "inf"}, "capacity_factor"),
        ({"base_emb_dim": 33, "topology": "1x4"}, "base_emb_dim=33 .* fsdp and expert axes"),
        ({"per_device_batch_size": 1, "overlap": "microbatch"}, "per_device_batch_size=2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=message):
        tiny_job(**EP2 | keys)
