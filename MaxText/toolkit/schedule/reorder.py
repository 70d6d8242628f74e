"""Chooses each computation's order: the fastest that keeps the peak within the budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

from MaxText.toolkit.hlo.module import Computation, Instruction, Module
from MaxText.toolkit.memory.estimate import MemoryEstimate
from MaxText.toolkit.schedule.greedy import Greedy, duration
from MaxText.toolkit.schedule.tasks import Task, Tasks, may_deadlock
from MaxText.toolkit.schedule.urgency import in_order_of_need, urgencies
from MaxText.toolkit.timing.costs import Costs

# Reach and patience, in multiples of a computation's longest op.
_FRUGAL = (*product((0, 0.25), (0, 0.5, 2)), (1, 0), (3, 0))
_EAGER = (*product((1, 3), (0.5, 2)), (1, 1), (3, 30), (30, 2))
_MEMORY_EXPONENT = 0.01  # twice the memory has to buy 0.7% of the time
# A transfer that is a little late can hold the next one back by a whole GEMM. So an order is also
# judged by one step in twenty in which those on a shared path take twice as long.
_LATENESS, _LATE_SHARE = 2, 0.05


@dataclass
class Reordering:
    module: Module
    costs: Costs
    devices: int
    budget: float
    moves_left: float
    fixed_streams: bool
    """Whether collectives of one kind of link always share a stream."""
    moves: int = 0
    _times: dict[str, float] = field(default_factory=dict)

    def run(self, memory: MemoryEstimate) -> None:
        """Leaves the new orders in `memory`. Loop bodies go first, as they repeat."""
        by_name = {each.name: each for each in self.module.computations}
        for name in reversed(self.module.sequences()):
            self._reorder(by_name[name], memory)

    def _reorder(self, computation: Computation, memory: MemoryEstimate) -> None:
        name, original = computation.name, computation.instructions
        outlooks = self._outlooks(computation)
        tasks = next(iter(outlooks))
        over_budget = memory.peak_in(name) > self.budget
        proposals = (tuple(o) for each in outlooks for o in self._proposals(each, over_budget))
        results = []
        for order in dict.fromkeys((tuple(original), *proposals)):
            memory.set_order(name, order)
            expected = sum(share * duration(each, order) for each, share in outlooks.items())
            results.append((order, expected, memory.peak_in(name)))

        allowed = max(self.budget, min(peak for _, _, peak in results))
        fitting = [result for result in results if result[2] <= allowed]
        best, _, _ = min(fitting, key=lambda result: result[1] * result[2] ** _MEMORY_EXPONENT)

        memory.set_order(name, original)
        self._move_towards(best, tasks, name, memory)
        self._times[name] = duration(tasks, memory.order(name))

    def _outlooks(self, computation: Computation) -> dict[Tasks, float]:
        """Its tasks on time, and then with each shared path slow, with the odds of each."""

        def when_slow(path: str, op: Instruction) -> float:
            return self._time_of(op) * (_LATENESS if self.costs.shared_path(op) == path else 1)

        tasks = partial(Tasks, self.module, computation, devices=self.devices)
        paths = sorted(set(filter(None, map(self.costs.shared_path, computation.instructions))))
        late = {tasks(partial(when_slow, path)): _LATE_SHARE for path in paths}
        return {tasks(self._time_of): 1 - sum(late.values())} | late

    def _proposals(self, tasks: Tasks, over_budget: bool) -> Iterator[list[Instruction]]:
        if not tasks.all or not (over_budget or any(task.stream for task in tasks.all)):
            return
        unit = max((task.time for task in tasks.all if not task.is_loop), default=0)
        for reach, patience in (*_FRUGAL, *_EAGER):
            greedy = partial(Greedy, tasks, reach=reach * unit, fixed_streams=self.fixed_streams)
            urgency = urgencies(tasks, patience * unit)
            yield (draft := greedy(urgency).order())
            if (reach, patience) in _EAGER:
                issued = [tasks.of[op] for op in draft if op in tasks.of]
                yield greedy(in_order_of_need(urgency, issued)).order()

    def _time_of(self, op: Instruction) -> float:
        inside = sum(self._times.get(each.name, 0) for each in op.called_computations)
        return self.costs.of(op) + inside * (1 if op.trip_count is None else op.trip_count)

    def _move_towards(
        self, goal: Sequence[Instruction], tasks: Tasks, name: str, memory: MemoryEstimate
    ) -> None:
        """Brings the goal's ops forward one by one, so every order on the way is a legal one."""
        allowed = max(self.budget, memory.peak_in(name))
        made: list[tuple[Instruction, int]] = []
        for position, op in enumerate(goal):
            if (was := memory.index(name, op)) == position:
                continue
            if len(made) == self.moves_left:
                # Half way can be worse than either end.
                while made and (
                    memory.peak_in(name) > allowed or not self._safe(tasks, memory.order(name))
                ):
                    memory.move(name, *made.pop())
                break
            memory.move(name, op, position)
            made.append((op, was))
        self.moves += len(made)
        self.moves_left -= len(made)

    def _safe(self, tasks: Tasks, order: Sequence[Instruction]) -> bool:
        in_flight: set[Task] = set()
        for op in order:
            if op.opcode.endswith("-done"):
                in_flight.discard(tasks.of[op.operands[0]])
            elif task := tasks.of.get(op):
                for other in in_flight:
                    risky = may_deadlock(task, other, fixed_streams=self.fixed_streams)
                    if risky or (task.is_loop and other.peers):
                        return False
                if task.stream:
                    in_flight.add(task)
        return True
