"""Each cause, on the smallest trace that shows it."""

import contextlib
import re

import pytest

from MaxText.config.keys import FIELDS
from MaxText.parallel import collectives
from MaxText.toolkit import Compiler, resolve_flags
from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.report.causes import Cause
from MaxText.training.step import lower_step
from tests.support import TINY, h100_job, needs_gpu_compiler, scheduled_hlo
from tests.toolkit.builders import (
    FSDP,
    Hlo,
    Kernel,
    half_hidden,
    nccl,
    replay,
    report_of,
    write_trace,
)


@pytest.fixture
def diagnose(tmp_path):
    """Gives {(axis, cause): ms} and all the remedies as one string."""

    def diagnose(hlo, step):
        trace = write_trace(tmp_path, hlo, step)
        findings = report_of(trace).causes
        for each in report_of(trace, remedies=None).causes:  # as for any other program
            assert each.remedy and not set(re.findall(r"(\w+)=", each.remedy)) & FIELDS.keys()
        blamed = {(each.axis, Cause(each.cause)): round(each.exposed_ms, 6) for each in findings}
        return blamed, " ".join(each.remedy for each in findings)

    return diagnose


def chain(hlo, source="x", **fields):
    hlo.start("gather", "all-gather", hlo.gemm("first", source), **fields)
    hlo.op("cast", "fusion", source)
    hlo.gemm("last", hlo.done("gather"))
    return [
        Kernel("first", 0, 1000),
        nccl("gather", 1000, 3000),
        Kernel("cast", 1000, 1600),
        Kernel("last", 3000, 4000),
    ]


def test_nothing_independent_even_beside_a_cast(diagnose):
    hlo = Hlo()
    blamed, remedy = diagnose(hlo, chain(hlo))
    assert blamed == {("tensor", Cause.NOTHING_INDEPENDENT): 1.4}
    assert "overlap=microbatch" in remedy


def test_another_program_is_advised_in_the_terms_of_jax(diagnose):
    hlo = Hlo(argument="params['w']")
    _, remedy = diagnose(hlo, chain(hlo))
    assert remedy.startswith("two microbatches") and "overlap=" not in remedy


def test_fsdp_in_a_loop_is_told_to_pipeline_and_not_to_microbatch(diagnose):
    hlo = Hlo()
    body = Hlo("body", hlo)
    step = chain(body, "body.input", groups=FSDP)
    hlo.loop("loop", body, "x")
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("fsdp", Cause.NOTHING_INDEPENDENT): 1.4}
    assert "--xla_gpu_enable_pipelined_all_gather=true" in remedy
    assert "microbatch" not in remedy


def test_shorter_cover_because_there_is_little_work(diagnose):
    blamed, remedy = diagnose(*half_hidden())
    assert blamed == {("tensor", Cause.SHORT_COVER): 1.0}
    assert remedy.startswith("overlap=microbatch")


def test_a_slow_wire_is_not_mistaken_for_a_lack_of_independent_work(diagnose):
    hlo, step = half_hidden(op_name="layer/slice1/all_gather")
    step[1], step[3] = nccl("gather", 1000, 51_000), Kernel("last", 51_000, 52_000)
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("tensor", Cause.SHORT_COVER): 49.0}
    assert "ici_tensor_parallelism" in remedy


@pytest.mark.parametrize(("in_loop", "key"), [(False, "pgle=true"), (True, "scan_layers=false")])
def test_shorter_cover_because_the_schedule_left_work_unused(diagnose, in_loop, key):
    hlo = Hlo()
    inner, source = (Hlo("body", hlo), "body.input") if in_loop else (hlo, "x")
    inner.start("gather", "all-gather", source)
    inner.gemm("last", inner.done("gather"))
    inner.gemm("spare", source)
    if in_loop:
        hlo.loop("loop", inner, "x")
    step = [nccl("gather", 0, 2000), Kernel("last", 2000, 3000), Kernel("spare", 3000, 6000)]
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("tensor", Cause.SHORT_COVER): 2.0}
    assert remedy.startswith(key)


def merged_pair(hlo, **fields):
    hlo.start("pair", "reduce-scatter", hlo.gemm("a", "x"), hlo.gemm("b", "x"), **fields)
    done = hlo.done("pair")
    parts = [hlo.op(f"part{at}", "get-tuple-element", done, tuple_index=at) for at in (0, 1)]
    return parts, [Kernel("a", 0, 1000), Kernel("b", 1000, 2000), nccl("pair", 2000, 3000)]


def test_merging_is_blamed_for_the_merged_collective_and_the_neighbour_it_ties(diagnose):
    hlo = Hlo()
    (first, second), step = merged_pair(hlo)
    hlo.start("single", "all-gather", first)
    hlo.gemm("c", hlo.done("single"), second)
    blamed, remedy = diagnose(hlo, [*step, nccl("single", 3000, 3500), Kernel("c", 3500, 4000)])
    assert blamed == {("tensor", Cause.MERGED): 1.5}
    assert remedy == 'compile_xla_flags="--xla_gpu_reduce_scatter_combine_threshold_bytes=1024"'


@pytest.mark.parametrize(
    ("op_name", "cause", "advice"),
    [
        ("layer/(k/all_gather:v/all_gather)", Cause.NOTHING_INDEPENDENT, "overlap=microbatch"),
        ("layer/(slice0/all_gather:slice1/all_gather)", Cause.MERGED, "dot_merger_threshold_mb=0"),
    ],
)
def test_a_pair_between_shared_matmuls_is_merged_only_if_it_was_two_slices(
    diagnose, op_name, cause, advice
):
    hlo = Hlo()
    both = hlo.gemm("first", "x")
    halves = [hlo.op(name, "bitcast", both) for name in ("top", "bottom")]
    hlo.start("pair", "all-gather", *halves, op_name=op_name)
    hlo.gemm("last", hlo.done("pair"))
    step = [Kernel("first", 0, 1000), nccl("pair", 1000, 2000), Kernel("last", 2000, 3000)]
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("tensor", cause): 1.0}
    assert advice in remedy


def test_started_late_behind_a_gemm(diagnose):
    hlo, _ = half_hidden()
    step = [
        Kernel("first", 0, 1000),
        nccl("gather", 3900, 5900),
        Kernel("cover", 1000, 4000),
        Kernel("last", 5900, 7000),
    ]
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("tensor", Cause.LATE): 1.9}
    assert "--xla_gpu_enable_highest_priority_async_stream=true" in remedy


@pytest.mark.parametrize(
    ("fields", "key"), [({"groups": FSDP}, "xla_flags=multi_stream"), ({}, "pgle=true")]
)
def test_queued_while_its_cover_went_by(diagnose, fields, key):
    hlo = Hlo()
    hlo.start("long", "all-gather", "x", **fields)
    hlo.start("short", "all-gather", "x")
    hlo.gemm("cover", "x")
    hlo.gemm("last", hlo.done("short"), hlo.done("long"))
    step = [
        nccl("long", 0, 4000),
        nccl("short", 4000, 5000),
        Kernel("cover", 0, 4000),
        Kernel("last", 5000, 6000),
    ]
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("tensor", Cause.QUEUED): 1.0}
    assert remedy.startswith(key)


def test_the_head_of_a_queue_is_blamed_for_stalling_its_own_cover(diagnose):
    hlo = Hlo()
    hlo.start("prefetch", "all-gather", "x", groups=FSDP)
    hlo.start("tokens", "all-gather", "x")
    hlo.gemm("cover", hlo.done("tokens"))
    hlo.gemm("next", hlo.done("prefetch"), "cover")
    step = [
        nccl("prefetch", 0, 4000),
        nccl("tokens", 4000, 5000),
        Kernel("cover", 5000, 10_000),
        Kernel("next", 10_000, 11_000),
    ]
    blamed, remedy = diagnose(hlo, step)
    assert blamed == {("fsdp", Cause.QUEUED): 4.0, ("tensor", Cause.NOTHING_INDEPENDENT): 1.0}
    assert "xla_flags=multi_stream" in remedy


def test_waiting_for_anothers_result_is_not_queueing(diagnose):
    hlo = Hlo()
    hlo.start("weights", "all-gather", "x", groups=FSDP)
    hlo.start("tokens", "all-gather", hlo.done("weights"))
    hlo.gemm("last", hlo.done("tokens"))
    hlo.gemm("spare", "x")
    step = [
        nccl("weights", 0, 1000),
        nccl("tokens", 1000, 2000),
        Kernel("last", 2000, 3000),
        Kernel("spare", 3000, 9000),
    ]
    blamed, _ = diagnose(hlo, step)
    assert blamed == {("fsdp", Cause.SHORT_COVER): 1.0, ("tensor", Cause.SHORT_COVER): 1.0}


def test_no_cause_is_guessed_without_the_hlo(diagnose):
    blamed, _ = diagnose(None, half_hidden()[1])
    assert blamed == {("unknown group", Cause.UNKNOWN): 1.0}


def our_models_layer_collectives(tmp_path, overlap):
    """As XLA schedules them for H100s with 512 MiB thresholds, on an ideal timeline."""
    keys = {"ici_tensor_parallelism": 2, "attention": "dot_product", "dtype": "bfloat16"}
    keys |= {"base_emb_dim": 256, "max_target_length": 128, "overlap": overlap}
    options = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_dot_merger_threshold_mb": 0,
        "xla_gpu_all_gather_combine_threshold_bytes": 2**29,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**29,
    }
    job, flags = h100_job("1x2", **TINY | keys), resolve_flags("none", environ={})
    compiler = Compiler(lower_step(job, 1), job.mesh, flags=flags, max_moves=0, options=options)
    data = scheduled_hlo(compiler)
    report = report_of(write_trace(tmp_path, data, replay(Module.parse(data)), mesh={"tensor": 2}))
    return [row for row in report.collectives if "layer" in row.place]


@needs_gpu_compiler
def test_our_plain_models_forward_collectives_have_nothing_independent(tmp_path):
    rows = our_models_layer_collectives(tmp_path, "none")
    forward = [(row.axis, Cause(row.cause)) for row in rows if row.phase == "forward"]
    assert forward == [("tensor", Cause.NOTHING_INDEPENDENT)] * 4


@needs_gpu_compiler
def test_our_microbatches_without_their_combiner_keys_blame_the_combiner(tmp_path, monkeypatch):
    monkeypatch.setattr(collectives, "set_xla_metadata", lambda **_: contextlib.nullcontext())
    rows = our_models_layer_collectives(tmp_path, "microbatch")
    assert {row.cause for row in rows if row.phase == "forward"} == {Cause.MERGED.value}
