"""How soon each task is wanted, on the clock of the computation's critical path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from MaxText.toolkit.schedule.tasks import Task, Tasks


@dataclass(frozen=True)
class Urgency:
    deadline: float
    """The latest start that delays nothing."""
    due: float
    """The deadline, or sooner where waiting that long would cost memory."""
    goal: tuple[float, int]
    """The due time and number of the next transfer that the task leads to. Sorting by it runs one
    slice up to its collective before turning to another, instead of all slices in step."""
    quick: bool
    """Little compute is left between this task and that transfer."""


def urgencies(tasks: Tasks, patience: float) -> dict[Task, Urgency]:
    """`patience` is how long work off the critical path, such as a weight gradient, may be kept
    back as cover for collectives. All that time its operands stay in memory."""
    earliest: dict[Task, float] = {}
    for task in tasks.all:
        earliest[task] = max((earliest[need] + need.time for need in task.needs), default=0.0)
    end = max(earliest[task] + task.time for task in tasks.all)

    found: dict[Task, Urgency] = {}
    spare: dict[Task, float] = {}  # of the time that still counts as quick
    for task in reversed(tasks.all):
        due = min((found[each].due for each in task.feeds), default=end) - task.time
        deadline = min((found[each].deadline for each in task.feeds), default=end) - task.time
        next_task = min(task.feeds, key=lambda each: found[each].goal, default=None)
        goal = found[next_task].goal if next_task else (end, task.number)
        spare[task] = spare[next_task] - task.time if next_task else -1.0
        if _releases_memory(task) and earliest[task] + patience < due:
            due = earliest[task] + patience
            goal = min(goal, (due + task.time, task.number))
        if task.peers or task.is_loop:
            goal, spare[task] = (due, task.number), task.time / 4 if task.peers else -1.0
        found[task] = Urgency(deadline, due, goal, quick=spare[task] >= 0)
    return found


def in_order_of_need(found: Mapping[Task, Urgency], draft: Sequence[Task]) -> dict[Task, Urgency]:
    """With the deadlines that hold if the GEMMs run one by one, as in a draft of the schedule.

    By the critical path all slices need their gathers at once, and ahead of a short gather of
    weights. In truth one slice goes first, and the others' gathers can wait behind both of its own.
    """
    deadlines: dict[Task, float] = {}
    next_gemm = 0.0
    for task in reversed(draft):
        deadlines[task] = min((deadlines[each] for each in task.feeds), default=0.0) - task.time
        if task.op.is_gemm:
            deadlines[task] = next_gemm = min(deadlines[task], next_gemm - task.time)
    return {task: replace(found[task], deadline=deadlines[task]) for task in draft}


def _releases_memory(task: Task) -> bool:
    """Whether running it sooner tends to save memory. Gathers and recomputation only add to it."""
    op = task.op
    if "rematted_computation" in op.op_name or not task.needs:
        return False
    if op.is_gemm or any(inner.opcode == "dynamic-update-slice" for inner in op.wrapped()):
        return True
    result = task.done or op
    if result.shape.on_host or any(each.shape.on_host for each in op.operands):
        return result.shape.on_host
    return result.bytes < sum(each.bytes for each in op.operands if each.opcode != "parameter") / 2
