"""A computation as a scheduler sees it: tasks for the compute stream and for the others."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from MaxText.toolkit.hlo import work
from MaxText.toolkit.hlo.instructions import CONTROL_FLOW
from MaxText.toolkit.hlo.module import Collective, Computation, Instruction, Module
from MaxText.toolkit.schedule.hazards import hazards

COPIES = "copies"


@dataclass(eq=False)
class Task:
    """An op that takes time. Views and waits do not, and are placed where a task needs them."""

    op: Instruction
    number: int
    """Its position among the tasks in XLA's order, which breaks ties."""
    time: float
    stream: str | None
    """None is the compute stream."""
    peers: frozenset[int] = frozenset()
    """For a collective, the devices in partition 0's group."""
    gathers: bool = False
    done: Instruction | None = None
    needs: set["Task"] = field(default_factory=set)
    feeds: list["Task"] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return self.op.opcode in CONTROL_FLOW

    @cached_property
    def kind(self) -> Hashable:
        """Tasks of one kind are barred by the same transfers."""
        return self.is_loop, self.stream, self.peers

    @cached_property
    def holds_every_sm(self) -> bool:
        return work.holds_every_sm(self.op)


class Tasks:
    def __init__(
        self,
        module: Module,
        computation: Computation,
        time_of: Callable[[Instruction], float],
        devices: int,
    ) -> None:
        self.before = {
            op: dict.fromkeys((*op.operands, *op.control_predecessors))
            for op in computation.instructions
        }
        """For every op, those that must precede it."""
        for earlier, later in hazards(module, computation):
            self.before[later][earlier] = None

        collectives = {each.start: each for each in module.collectives()}
        self.of: dict[Instruction, Task] = {}
        nearest: dict[Instruction, set[Task]] = {}
        for op, earlier_ops in self.before.items():
            nearest[op] = needs = set().union(*(nearest[each] for each in earlier_ops))
            if op.launches_kernel or op.opcode in CONTROL_FLOW:
                self.of[op] = task = Task(op, len(self.of), time_of(op), None, needs=needs)
                _describe_if_async(task, collectives.get(op), devices)
                for need in needs:
                    need.feeds.append(task)
                nearest[op] = {task}
        self.all = list(self.of.values())


def _describe_if_async(task: Task, collective: Collective | None, devices: int) -> None:
    if collective:
        groups = collective.groups or [range(devices)]
        task.peers = frozenset(next((group for group in groups if 0 in group), groups[0]))
        task.gathers = collective.kind == "all-gather"
    if task.op.opcode.endswith("-start"):
        task.done = next(user for user in task.op.users if user.opcode.endswith("-done"))
        task.stream = collective.stream if collective else COPIES


def may_deadlock(a: Task, b: Task, *, fixed_streams: bool) -> bool:
    """Whether two collectives must not be in flight at once. On different streams, ranks could
    start them in different orders, and two ranks that are in both would wait for each other."""
    return len(a.peers & b.peers) > 1 and not (fixed_streams and a.stream == b.stream)
