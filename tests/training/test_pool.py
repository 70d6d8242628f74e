"""Holes in JAX's pool do not keep a step from running, and avoiding them changes no result."""

import functools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

from MaxText.data.sources import open_source
from MaxText.search.first_program import first_program
from MaxText.training import pool
from MaxText.training.loop import Trainer
from MaxText.training.output import Output
from MaxText.training.saving import Saver
from MaxText.training.state import initial_state
from tests.support import default_flags, tiny_job


def card(largest, in_use=20, reserved=71):
    gib = {"largest_free_block_bytes": largest, "bytes_in_use": in_use, "pool_bytes": reserved}
    stats = {key: int(value * 2**30) for key, value in (gib | {"bytes_limit": 71}).items()}
    return SimpleNamespace(memory_stats=lambda: stats)


CARDS = {
    "holes": (card(largest=48), True),
    "a hole that the next batch would cut": (card(largest=50), True),
    "holes in a pool that the card cut short": (card(largest=48, in_use=10, reserved=64), True),
    "room": (card(largest=50.5), False),
    "holes that count as in use": (card(largest=48, in_use=21.5), True),
    "compact already, with little to spare": (card(largest=50.01, in_use=20.93), False),
    "a pool that can still grow": (card(largest=1, in_use=2, reserved=4), False),
    "an allocator with no blocks": (card(largest=0), False),
    "a CPU": (SimpleNamespace(memory_stats=lambda: None), False),
}


@pytest.mark.parametrize("name", CARDS)
def test_only_holes_call_for_compacting(name):
    device, expected = CARDS[name]
    assert pool.needs_compacting(device, 50 * 2**30) == expected


def test_half_of_the_pool_is_the_limit_for_a_copy():
    cards = card(1, in_use=35), card(1, in_use=36), CARDS["a CPU"][0]
    assert [pool.is_half_full(each) for each in cards] == [False, True, False]


@functools.cache
def compiled():
    job = tiny_job("1x4", ici_tensor_parallelism=2, dtype="bfloat16", steps=4)
    source = open_source(job.config.data, job.config.model.vocab_size, job.global_rows)
    return job, source, first_program(job, source.max_segments, default_flags(), None).program


def new_trainer(folder, saver=None):
    job, source, _ = compiled()
    return Trainer(job, initial_state(job), source, Output(epath.Path(folder), ""), saver=saver)


def results(trainer):
    losses = [record.metrics.loss for record in trainer.run([compiled()[2]] * 4)]
    return losses, jax.device_get(jax.tree.leaves(trainer.state))


def test_compacting_frees_the_state_and_the_batches_and_changes_no_result(tmp_path, monkeypatch):
    expected, compact, rounds = results(new_trainer(tmp_path)), pool.compacted, []
    trainer = new_trainer(tmp_path)

    def compact_and_look(arrays):
        moved = compact(arrays)
        rounds.append((trainer._feed._ready.copy(), all(array.is_deleted() for array in arrays)))
        return moved

    monkeypatch.setattr(pool, "compacted", compact_and_look)
    monkeypatch.setattr(pool, "needs_compacting", lambda device, stretch_bytes: True)
    np.testing.assert_equal(results(trainer), expected)
    assert rounds == [({}, True)] * 4


@pytest.mark.parametrize("half_full", [False, True])
def test_a_save_frees_its_copies_and_moves_no_weight_if_it_can(half_full, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "is_half_full", lambda device: half_full)
    saver = mock.Mock(spec=Saver)
    expected, trainer = results(new_trainer(tmp_path)), new_trainer(tmp_path, saver)
    before = jax.tree.leaves(trainer.state)
    trainer._save(saver, 0)
    matrices = [x for x in jax.tree.leaves(saver.save.call_args.args[0].model) if x.ndim == 3]
    assert matrices and all(x.dtype == "float32" and x.is_deleted() for x in matrices)
    assert any(array.is_deleted() for array in before) == half_full
    np.testing.assert_equal(results(trainer), expected)
    assert saver.save.call_count == 5
