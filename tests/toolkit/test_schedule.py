"""The schedule pass, on a step that XLA's GPU compiler has scheduled for two hosts of H100s."""

import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from MaxText.toolkit import resolve_flags
from MaxText.toolkit.hlo.module import Module
from MaxText.toolkit.memory.estimate import MemoryEstimate
from MaxText.toolkit.program import HEAD_START
from MaxText.toolkit.schedule import hook
from MaxText.toolkit.schedule.greedy import Greedy, Streams
from MaxText.toolkit.schedule.head_start import head_starts
from MaxText.toolkit.schedule.reorder import Reordering
from MaxText.toolkit.schedule.tasks import Task, Tasks
from MaxText.toolkit.schedule.urgency import in_order_of_need, urgencies
from MaxText.toolkit.timing.costs import Costs
from MaxText.toolkit.timing.replay import replay
from MaxText.tuning.compiler import StepCompiler
from tests.support import h100_job, needs_gpu_compiler
from tests.toolkit.builders import Hlo

JOB = {
    "model_name": "llama3-70b",
    "base_num_decoder_layers": 2,
    "vocab_size": 32000,
    "max_target_length": 4096,
    "per_device_batch_size": 1,
    "ici_tensor_parallelism": 8,
    "dcn_fsdp_parallelism": 2,
    "weight_dtype": "bfloat16",
    "remat_policy": "save_qkv_proj",
    "scan_layers": False,
}


OFFLOADING = {
    "model_name": "llama3-70b",
    "base_num_decoder_layers": 3,
    "vocab_size": 1024,
    "max_target_length": 8192,
    "per_device_batch_size": 2,
    "dcn_fsdp_parallelism": 2,
    "remat_policy": "custom",
    "decoder_layer_input": "offload",
    "context": "device",
    "out_proj": "offload",
    "mlpwi_0": "offload",
    "mlpwi_1": "device",
    "scan_layers": False,
}


@pytest.fixture(scope="module")
def step():
    return compiled(JOB)


@pytest.fixture(scope="module")
def offloading():
    return compiled(OFFLOADING)


def compiled(keys):
    """The compiled program, the pass, and the module that XLA gave it."""
    if needs_gpu_compiler.args[0] or not hook.AVAILABLE:
        pytest.skip("needs the `cuda` extra and jax 0.11.2")
    preset = resolve_flags("default", environ={}).effective
    flags = resolve_flags(
        "none", compile_xla_flags=" ".join(f"--{k}={v}" for k, v in preset.items())
    )
    job, apply, calls = h100_job("2x8", **keys), hook.SchedulePass.apply, []

    def recorded(self, serialized):
        if result := apply(self, serialized):
            calls.append((self, serialized, result))
        return result

    compile_ = jax.stages.Lowered.compile
    with (
        mock.patch.object(hook.SchedulePass, "apply", recorded),
        mock.patch.object(
            jax.stages.Lowered, "compile", autospec=True, side_effect=compile_
        ) as spy,
    ):
        compiler = StepCompiler(job, 1, flags)
        program = compiler.compile()
    [(schedule_pass, given, returned)] = calls
    return SimpleNamespace(
        job=job,
        compiler=compiler,
        program=program,
        options=spy.call_args.args[1],
        schedule_pass=schedule_pass,
        given=given,
        returned=returned,
        xla=Module.parse(given),
    )


def rescheduled(step, **changes):
    return Module.parse(replace(step.schedule_pass, **changes).apply(step.given))


def costs_of(step, module, *measured):
    it = step.schedule_pass
    return Costs(module, it.gpu, it.cluster, it.topology, it.device_ids, *measured)


def played(step, module, *measured):
    return replay(module, costs_of(step, module, *measured), step.job.mesh.shape)


def peak(module):
    return MemoryEstimate(module, add_workspaces=True).peak


def kernels(module):
    return [op.name for op in module.entry.instructions if op.launches_kernel]


def test_the_executable_runs_in_the_order_that_the_pass_chose(step):
    chosen, compiled = kernels(Module.parse(step.returned)), kernels(step.program.module)
    common = set(chosen) & set(compiled)  # XLA's last passes wrap lone ops under new names
    assert len(common) > 0.7 * len(chosen)
    assert [op for op in compiled if op in common] == [op for op in chosen if op in common]
    assert [op for op in kernels(step.xla) if op in common] != [op for op in chosen if op in common]


def test_it_leaves_less_exposed_than_xla(step):
    before, after = played(step, step.xla), played(step, step.program.module)
    assert after.step_ms < before.step_ms
    assert after.axes["tensor"].exposed_ms < before.axes["tensor"].exposed_ms * 0.75
    assert after.axes["tensor"].exposed_ms < after.axes["tensor"].comm_ms / 4


def test_the_embeddings_gradient_is_summed_in_one_table_of_whole_rows(step):
    embed = [op for op in step.xla.entry.instructions if "jvp(embed)" in op.op_name]
    first, second = (op for op in embed if any(x.opcode == "scatter" for x in op.wrapped()))
    assert first in second.operands
    # XLA renames dimensions so that the last is the contiguous one.
    assert first.shape.dimensions == (32000 // 8, 8192)


def test_a_tight_budget_gives_up_overlap_to_get_under_xlas_own_peak(step):
    loose = Module.parse(step.returned)
    budget = min(peak(step.xla), peak(loose)) - 1
    tight = rescheduled(step, budget=budget)
    assert peak(tight) <= budget
    assert played(step, tight).step_ms > played(step, loose).step_ms


def test_what_unrolled_layers_offload_leaves_the_device(offloading):
    one_layer = 2 * 2 * 8192 * (2 * 8192 + 28672)
    assert offloading.program.host_bytes == pytest.approx(3 * one_layer, rel=0.01)


def test_an_order_that_is_as_fast_and_bears_late_transfers_is_preferred(offloading):
    fast_host = replace(offloading.schedule_pass.gpu, host_gbytes_per_s=49)  # so there is slack
    step = SimpleNamespace(**vars(offloading))
    step.schedule_pass = replace(step.schedule_pass, gpu=fast_host)

    def step_ms(module, lateness):
        costs = costs_of(step, module)
        late = filter(costs.shared_path, module.ops())
        measured = {op.scheduling_name: lateness * costs.of(op) for op in late}
        return played(step, module, measured).step_ms

    wary = rescheduled(step)
    with mock.patch("MaxText.toolkit.schedule.reorder._LATENESS", 1):
        trusting = rescheduled(step)
    assert step_ms(wary, 1) < 1.002 * step_ms(trusting, 1)
    assert step_ms(wary, 1.5) < 0.95 * step_ms(trusting, 1.5)


@pytest.mark.parametrize("gaps", [0.01, 0.05, 0.2])
def test_an_order_that_packing_takes_over_the_budget_is_not_tried_again(step, gaps):
    module, estimate = step.program.module, peak(step.program.module)
    packed = mock.Mock(
        module=module, memory=step.program.memory, needed_bytes=estimate * (1 + gaps)
    )
    step.compiler.budget = packed.needed_bytes - 1
    with mock.patch.object(step.compiler, "_compile_with", return_value=packed) as compile_with:
        step.compiler._compile_to_fit(step.compiler._schedule_pass(None), {})
    first, second = (call.args[0].budget for call in compile_with.call_args_list)
    assert first > estimate > second > 0.95 * estimate


@pytest.mark.parametrize("changes", [{}, {"budget": 1}, {"max_moves": 7}, {"max_moves": 200}])
def test_every_order_is_safe(step, changes):
    module = rescheduled(step, **changes)
    order = module.entry.instructions
    place = {op: number for number, op in enumerate(order)}
    assert set(kernels(step.xla)) <= set(kernels(module))
    for op in order:
        assert all(place[each] < place[op] for each in (*op.operands, *op.control_predecessors))

    # A donated argument is overwritten only after its last reader.
    arguments = {op.proto.parameter_number: op for op in order if op.opcode == "parameter"}
    assert module.donations
    for (output,), (argument,) in module.donations.items():
        writer = module.entry.root.operands[output]
        while writer.opcode in ("get-tuple-element", "bitcast"):
            writer = writer.operands[0]
        readers = [op for op in arguments[argument].users if op.launches_kernel]
        assert all(place[reader] <= place[writer] for reader in readers)

    # Two ranks that were both in collectives on different streams could wait for each other.
    for outer in module.collectives():
        for inner in module.collectives():
            if inner.start in outer.between and inner.stream != outer.stream:
                assert len(set(inner.groups[0]) & set(outer.groups[0])) <= 1


def test_every_rank_gets_the_same_order(step):
    assert step.schedule_pass.apply(step.given) == step.returned


def test_moves_are_limited(step):
    assert replace(step.schedule_pass, max_moves=0).apply(step.given) is None

    def moves(limit):
        costs = costs_of(step, step.xla)
        reordering = Reordering(step.xla, costs, 16, math.inf, limit, fixed_streams=True)
        reordering.run(MemoryEstimate(step.xla))
        return reordering.moves

    assert 0 < moves(20) <= 20 < moves(math.inf)


def test_the_pass_leaves_room_for_holes_in_the_pool(step):
    assert step.schedule_pass.budget == pytest.approx(0.98 * 59.25 * 2**30)  # JAX's own pool


def test_all_that_steers_the_pass_is_in_the_cache_key(step):
    changes = [{}, {"budget": 1}, {"max_moves": 3}, {"measured": {"a": 1}}, {"fixed_streams": 0}]
    assert len({replace(step.schedule_pass, **each).cache_key for each in changes}) == len(changes)
    assert f"no-{step.schedule_pass.cache_key}" in step.options["xla_disable_hlo_passes"]


def gather_beside(*kernel_times):
    hlo = Hlo()
    hlo.start("gather", "all-gather", "x")
    times = {hlo.gemm(f"gemm{n}", "x"): time for n, time in enumerate(kernel_times)}
    hlo.gemm("later", hlo.done("gather"))
    return hlo.parse(), times | {"gather-start": 100, "later": 1000}


@pytest.mark.parametrize(
    ("cover", "hurried"),
    [((500,), True), ((500, 60), True), ((500, 60, 60), False), ((5, 50), False), ((), False)],
)
def test_a_head_start_is_for_a_collective_that_cannot_afford_to_lose_the_race(cover, hurried):
    module, times = gather_beside(*cover)
    starts = {each.start for each in module.collectives()}
    found = head_starts(module.entry.instructions, starts, lambda op: times[op.name])
    assert [(a.name, b.name) for a, b in found.items()] == [("gemm0", "gather-start")] * hurried


def test_in_the_executable_no_wait_comes_between_a_head_start_and_its_kernel(step):
    order = step.program.module.entry.instructions
    acting = [op for op in order if op.launches_kernel or op.opcode.endswith("-done")]
    following = [after for op, after in pairwise(acting) if op.op_name == HEAD_START]
    assert following and not any(op.opcode.startswith("async") for op in following)


def test_a_queued_collective_cannot_begin_during_a_gemm():
    module, _ = gather_beside(1000)
    first, second = (
        Task(module.find("gather-start"), n, 100, "nvlink", frozenset({0, 1})) for n in (0, 1)
    )
    streams = Streams()
    for task in first, second, Task(module.find("gemm0"), 2, 1000, None):
        streams.issue(task)
    assert streams.in_flight[first] < 200
    assert streams.in_flight[second] == pytest.approx(1000 + streams.in_flight[first])


def test_with_a_draft_the_first_slices_weights_come_before_the_second_slices_gather():
    hlo = Hlo()
    for name in "first", "second", "weights":
        hlo.start(name, "all-gather", "x")
    weights = hlo.done("weights")
    for name in "first", "second":
        hlo.gemm(f"{name}-gemm", hlo.done(name), weights)
    module, times = hlo.parse(), {"first-start": 200, "second-start": 200, "weights-start": 70}
    with mock.patch("MaxText.toolkit.schedule.tasks.hazards", return_value=[]):  # it has no shapes
        tasks = Tasks(module, module.entry, lambda op: times.get(op.name, 300), devices=8)

    def gathers(urgency):
        order = Greedy(tasks, urgency, reach=math.inf, fixed_streams=True).order()
        return [op.name.removesuffix("-start") for op in order if op.name in times]

    by_critical_path = urgencies(tasks, patience=math.inf)
    assert gathers(by_critical_path) == ["first", "second", "weights"]
    assert gathers(in_order_of_need(by_critical_path, tasks.all)) == ["first", "weights", "second"]
