"""`remat_policy=auto`."""

import math
import re
from unittest import mock

import pytest

from MaxText.search import remat
from MaxText.search.first_program import first_program
from MaxText.text.tables import GIB
from MaxText.training.residuals import residuals
from MaxText.tuning.compiler import target_of
from tests.commands import metric, train
from tests.support import default_flags, h100_job, needs_gpu_compiler, tiny_job

EVERYTHING = ("context", "out_proj", "qkv_proj", "mlpwi_0", "mlpwi_1")


def saved_us(job):
    return {each.key: remat.saved_us(each, job, target_of(job)) for each in residuals(job)}


def kept(choice):
    return tuple(key for key in EVERYTHING if choice and key in choice[0].keys)


def test_more_room_never_saves_less_time_and_fallbacks_shrink():
    job = tiny_job("1x2", ici_tensor_parallelism=2)
    target, savings = target_of(job), saved_us(job)
    values = {each.key: each.values for each in residuals(job)}
    best = (next(remat.choices(job, target, room), None) for room in range(-1000, 100_000, 4000))
    times = [sum(savings[key] for key in kept(change)) for change in best]
    assert times == sorted(times) and times[0] == 0 and len(set(times)) > 5
    choices = [*map(kept, remat.choices(job, target, math.inf))]
    sizes = [sum(values[key] for key in keys) for keys in choices]
    assert choices[0] == EVERYTHING and sizes == sorted(set(sizes), reverse=True)


def test_a_slower_wire_raises_the_worth_of_what_saves_a_collective(tmp_path):
    slow = tmp_path / "slow.yml"
    slow.write_text("format: 1\nextends: h100\nwithin_domain: {latency_us: 9, gbytes_per_s: 0.01}")
    usual, over_slow, across_hosts = (
        saved_us(tiny_job("1x2", ici_tensor_parallelism=2)),
        saved_us(tiny_job("1x2", ici_tensor_parallelism=2, cluster=slow)),
        saved_us(tiny_job("2x1", dcn_tensor_parallelism=2)),
    )
    assert min(over_slow["out_proj"], across_hosts["out_proj"]) > 3 * usual["out_proj"]
    assert over_slow["context"] == usual["context"]


@needs_gpu_compiler
def test_it_keeps_more_with_a_larger_budget_and_fits():
    def chosen(budget):
        keys = {"model_name": "llama3.2-1b", "vocab_size": 1024, "max_target_length": 4096}
        keys |= {"per_device_batch_size": 4, "ici_tensor_parallelism": 2, "overlap": "none"}
        job = h100_job("1x2", **keys, remat_policy="auto", memory_budget_gib=budget)
        first = first_program(job, 1, default_flags(), None)
        remat = first.compiler.job.config.remat
        kept = {key for key in EVERYTHING if getattr(remat, key) == "device"}
        return kept, first.program.needed_bytes / GIB

    (few, small), (every, large) = chosen(15), chosen(40)
    assert "context" in few and few < every == set(EVERYTHING)
    assert small <= 15 < large <= 40


@needs_gpu_compiler
@pytest.mark.parametrize(("lost_share", "compiles"), [(0, 2), (0.9, 3), (2, 3)])
def test_a_choice_that_loses_its_overlap_gives_way_to_a_smaller_one(
    monkeypatch, lost_share, compiles
):
    """To keep everything loses that share of its gain. It may still beat keeping nothing."""
    counts = []

    def predict(compiler):
        own = [key for key in EVERYTHING if getattr(compiler.job.config.remat, key) == "device"]
        counts.append(len(own))
        gain = saved_ms.get(tuple(own), 0) * (1 - lost_share * (len(own) == len(EVERYTHING)))
        program = mock.Mock(needed_bytes=0, schedule_digest=str(own), collectives=list)
        times = {"step_ms": 1000 - 0.99 * gain, "comm_ms": 0, "exposed_ms": 0}
        return mock.Mock(program=program, compiler=compiler, **times)

    def compiler(job, _, flags):
        return mock.Mock(
            job=job,
            budget=math.inf,
            aim=math.inf,
            target=target_of(job),
            lack_on_the_host=lambda _: None,
        )

    monkeypatch.setattr(remat, "predict", predict)
    monkeypatch.setattr(remat, "StepCompiler", compiler)
    job = h100_job("1x2", model_name="llama3.2-1b", ici_tensor_parallelism=2, remat_policy="auto")
    saved_ms = {kept(each): each[1] for each in remat.choices(job, target_of(job), math.inf)}
    chosen = remat.keep_what_fits(compiler(job, 1, None), 1)[0].job.config.remat
    count = sum(getattr(chosen, key) == "device" for key in EVERYTHING)
    assert (len(counts), count) == (compiles, counts[-1])
    assert (count == len(EVERYTHING)) == (not lost_share)


def test_train_names_the_choice_and_the_losses_are_the_same(tmp_path):
    def run(name, **keys):
        out = train(tmp_path / name, steps=3, enable_checkpointing=False, **keys).out
        return out, metric(tmp_path / name)

    out, losses = run("auto", remat_policy="auto")
    keys = dict(re.findall(r"(\w+)=(\w+)", re.search("auto chose: (.*)", out)[1]))
    assert keys == {"remat_policy": "custom", **dict.fromkeys(EVERYTHING, "device")}
    assert run("named", **keys)[1] == losses
    assert run("full")[1] == pytest.approx(losses, rel=1e-5)


def test_when_nothing_fits_the_budget_is_an_error(tmp_path):
    result = train(tmp_path, remat_policy="auto", memory_budget_gib=1e-4, status=2)
    assert "no residual fits" in result.out and "the budget is 0.0001 GiB" in result.err
