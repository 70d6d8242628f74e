"""Costs and their replay. Times are in microseconds."""

import json
from dataclasses import replace

import pytest

from MaxText.toolkit import Topology
from MaxText.toolkit.hardware.cluster_file import load_cluster
from MaxText.toolkit.hardware.gpu import load_gpu
from MaxText.toolkit.report.build import Analysis
from MaxText.toolkit.timing.costs import Costs
from MaxText.toolkit.timing.matching import matched_costs
from MaxText.toolkit.timing.replay import replay
from MaxText.toolkit.trace.read import read_trace
from tests.toolkit.builders import BF16, FSDP, MESH, TENSOR, Hlo

# A million operations, or a thousand bytes, take a microsecond.
GPU = replace(load_gpu("h100"), bf16_tflops=1, hbm_gbytes_per_s=1, kernel_us=0, clock_boost=1)
CLUSTER, TOPOLOGY = load_cluster("h100"), Topology(2, 4)


def costs_of(module, measured=None, ranks=range(8)):
    return Costs(module, GPU, CLUSTER, TOPOLOGY, ranks, measured or {})


def cost(hlo, name, **options):
    module = hlo.parse()
    return costs_of(module, **options).of(module.find(name))


def played(hlo, measured, **options):
    module = hlo.parse()
    return replay(module, costs_of(module, measured), MESH, **options)


def matmul(hlo, name="gemm"):
    """One wave of tiles on 132 SMs."""
    numbers = {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["0"]}}
    config = json.dumps({"gemm_backend_config": numbers}).encode()
    left, right = (hlo.op(f"{name}.{n}", "bitcast", "x", size=(8000, n)) for n in (1536, 2816))
    hlo.gemm(name, left, right, size=(1536, 2816), backend_config=config)
    return hlo


MATMUL_US = 2 * 1536 * 8000 * 2816 / 1e6


def test_a_matmul_costs_its_arithmetic_and_the_idle_end_of_its_last_wave():
    assert cost(matmul(Hlo()), "gemm") == pytest.approx(1.4 * MATMUL_US)


@pytest.mark.parametrize(("load", "clock"), [(1, 1), (1.1**-3, 1.1), (0.1, 1.2), (0, 1.2)])
def test_the_clock_rises_with_the_power_to_spare(load, clock):
    module = matmul(Hlo()).parse()
    gpu = replace(GPU, hbm_gbytes_per_s=1e3, clock_boost=1.2)
    costs = Costs(module, gpu, CLUSTER, TOPOLOGY, range(8)).at_load(load)
    assert costs.of(module.find("gemm")) == pytest.approx(1.4 * MATMUL_US / clock)


def test_a_step_that_waits_runs_its_matmuls_faster():
    def matmul_us(wait_us):
        hlo = Hlo()
        hlo.start("gather", "all-gather", "x")
        hlo.done("gather")
        module, gpu = matmul(hlo).parse(), replace(GPU, hbm_gbytes_per_s=1e3, clock_boost=3)
        costs = Costs(module, gpu, CLUSTER, TOPOLOGY, range(8), {"gather-start": wait_us})
        return replay(module, costs, MESH).step_ms * 1e3 - wait_us

    assert matmul_us(6.6 * MATMUL_US) == pytest.approx(1.4 * MATMUL_US / 2)  # an eighth of the load


def test_a_queued_collective_cannot_begin_beside_a_matmul():
    hlo = Hlo()
    hlo.start("first", "all-gather", "x")
    hlo.start("second", "all-gather", "x")
    matmul(hlo).done("first")
    hlo.done("second")
    result = played(hlo, {"first-start": 1000, "second-start": 1000, "gemm": 5000})
    assert (result.step_ms, result.exposed_ms) == (6, 1)


def test_a_fusion_pays_only_for_the_slice_that_it_reads_and_updates():
    hlo, stack = Hlo(), (100, 1000)
    body = Hlo("fused", hlo)
    body.op("stack", "parameter", size=stack)
    body.op("row", "dynamic-slice", "stack", size=(1, 1000))
    body.op("negated", "negate", "row", size=(1, 1000))
    body.op("updated", "dynamic-update-slice", "stack", "negated", size=stack)
    hlo.op("fusion", "fusion", "x", size=stack, called_computation_ids=[body._close()])
    assert cost(hlo, "fusion") == pytest.approx(2 + 2)


@pytest.mark.parametrize(("rows", "rows_read"), [(100, 100), (100_000, 800_000)])
def test_a_gather_reads_rows_again_unless_their_table_stays_in_the_cache(rows, rows_read):
    hlo, result = Hlo(), (800_000, 1000)
    body = Hlo("fused", hlo)
    body.op("rows", "gather", body.op("table", "parameter", size=(rows, 1000)), size=result)
    hlo.op("fusion", "fusion", "x", size=result, called_computation_ids=[body._close()])
    assert cost(hlo, "fusion") == pytest.approx(2 * (rows_read + 800_000))


def test_a_mosaic_matmul_pauses_after_each_wave_of_tiles():
    hlo, flops = Hlo(), {"map": [{"key": "gemm_flops", "value": str(10**9)}]}
    kernel = {"custom_call_target": "mosaic_gpu_v2", "frontend_attributes": flops}
    hlo.op("gemm", "custom-call", "x", size=(4 * 1536, 2816), **kernel)
    module, gpu = hlo.parse(), replace(GPU, hbm_gbytes_per_s=1e3)
    costs = Costs(module, gpu, CLUSTER, TOPOLOGY, range(8))
    assert costs.of(module.find("gemm")) == pytest.approx((1000 + 4 * 2.5) * 1.1)


def test_a_copy_to_the_host_runs_at_the_speed_of_pcie():
    hlo = Hlo()
    on_host = {"element_type": BF16, "dimensions": [1024, 1024], "layout": {"memory_space": 5}}
    hlo.op("offload", "copy", "x", shape=on_host)
    module = hlo.parse()
    costs = Costs(module, load_gpu("h100"), CLUSTER, TOPOLOGY, range(8))
    assert costs.of(module.find("offload")) == pytest.approx(4 + 2**21 / 30e3)


@pytest.mark.parametrize("ranks", [range(8), [0, 2, 4, 6, 1, 3, 5, 7]])
def test_a_collective_is_priced_on_the_wire_between_its_ranks(ranks):
    hlo = Hlo()
    hlo.start("gather", "all-gather", "x")
    hlo.done("gather")
    expected = CLUSTER.time_us("all-gather", 2**21, ranks[:4], TOPOLOGY)
    assert cost(hlo, "gather-start", ranks=ranks) == expected
    assert cost(hlo, "gather-done", ranks=ranks) == 0


def half_hidden(hlo, operand="x"):
    hlo.start("gather", "all-gather", operand)
    hlo.op("work", "copy", operand, size=(250, 1000))
    hlo.done("gather")
    return hlo


def test_what_outlasts_the_work_beside_it_is_exposed():
    result = played(half_hidden(Hlo()), {"gather-start": 3000, "work": 1000})
    assert (result.step_ms, result.comm_ms, result.exposed_ms) == (3, 3, 2)
    assert result.exposed == [(1000, 3000)]


def test_modelled_compute_loses_sms_for_as_long_as_a_collective_runs():
    alone = cost(half_hidden(Hlo()), "work")
    result = played(half_hidden(Hlo()), {"gather-start": 132})
    assert result.step_ms * 1e3 == pytest.approx(alone + 24 + 12)


@pytest.mark.parametrize(
    ("stream_per_axis", "step_ms", "fsdp_exposed_ms"), [(False, 10, 5), (True, 5, 1)]
)
def test_on_one_stream_a_long_gather_stalls_the_other_axis(
    stream_per_axis, step_ms, fsdp_exposed_ms
):
    hlo = Hlo()
    hlo.start("weights", "all-gather", "x", groups=FSDP)
    hlo.start("tokens", "all-gather", "x", groups=TENSOR)
    hlo.op("work", "copy", hlo.done("tokens"))
    hlo.done("weights")
    measured = {"weights-start": 5000, "tokens-start": 1000, "work": 4000}
    result = played(hlo, measured, stream_per_axis=stream_per_axis)
    assert (result.step_ms, result.axes["fsdp"].exposed_ms) == (step_ms, fsdp_exposed_ms)
    assert result.axes["tensor"].exposed_ms == 1


@pytest.mark.parametrize(("max_bars", "bars"), [(0, 3), (1000, 100)])
def test_a_loop_counts_every_iteration(max_bars, bars):
    hlo = Hlo()
    body = half_hidden(Hlo("body", hlo), "body.input")
    config = b'{"known_trip_count":{"n":"50"}}'
    hlo.op("loop", "while", "x", called_computation_ids=[body._close()], backend_config=config)
    result = played(hlo, {"gather-start": 3000, "work": 1000}, max_bars=max_bars)
    assert (result.step_ms, result.comm_ms, result.axes["tensor"].exposed_ms) == (150, 150, 100)
    assert len(result.bars) == bars


def test_a_loop_of_unknown_length_is_named():
    hlo = Hlo()
    hlo.loop("loop", half_hidden(Hlo("body", hlo), "body.input"), "x")
    assert [op.name for op in played(hlo, {}).uncounted] == ["loop"]


def test_costs_follow_an_op_to_another_name():
    def module(first, second):
        hlo = Hlo()
        hlo.op(first, "copy", "x", op_name="mlp")
        hlo.op(second, "copy", "x", op_name="attention")
        return hlo.parse()

    assert matched_costs(module("a", "b"), {"a": 7}, module("b", "a")) == {"b": 7}


def test_the_model_predicts_a_real_405b_step(shared_data):
    trace = read_trace(shared_data / "traces" / "maxtext_405b_tp8_fsdp32.xplane.pb.xz")
    module, measured = trace.main_module, Analysis(trace, "").report
    costs = Costs(module, load_gpu("h100"), CLUSTER, Topology(32, 8), range(256))
    predicted = replay(module, costs, {"fsdp": 32, "tensor": 8})
    assert predicted.step_ms == pytest.approx(measured.step_ms, rel=0.05)
    for axis in ("fsdp", "tensor"):
        exposed = measured.axes[axis].exposed_ms
        assert predicted.axes[axis].exposed_ms == pytest.approx(exposed, rel=0.1)
