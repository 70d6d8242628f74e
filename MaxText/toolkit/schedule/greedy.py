"""A list scheduler: simulates the streams, and at each moment issues the most urgent task."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping

from MaxText.toolkit.hlo.module import Instruction
from MaxText.toolkit.schedule.tasks import COPIES, Task, Tasks, may_deadlock
from MaxText.toolkit.schedule.urgency import Urgency

# Waiting for a transfer a little too soon stalls the compute stream; a little too late is free.
# Kernels beside it run slower than their costs say, which is margin enough for a long one.
_MARGIN_US = 10


class Streams:
    """When things happen, if tasks are issued in some order."""

    def __init__(self) -> None:
        self.now = 0.0
        """When the compute stream will have finished what it has been given."""
        self.free_at: dict[str, float] = defaultdict(float)
        self.in_flight: dict[Task, float] = {}
        """Transfers that nothing has waited for yet, with their ends."""

    def issue(self, task: Task) -> None:
        if task.stream is None:
            if task.holds_every_sm:
                self._hold_back_until(self.now + task.time)
            self.now += task.time
        else:
            end = max(self.now, self.free_at[task.stream]) + _padded_time(task)
            self.in_flight[task] = self.free_at[task.stream] = end

    def _hold_back_until(self, kernel_end: float) -> None:
        """Delays the collectives that would begin while a kernel holds every SM."""
        delays: dict[str, float] = {}
        for task, end in self.in_flight.items():
            stream, start = str(task.stream), end - _padded_time(task)
            if task.peers and self.now + _MARGIN_US < start < kernel_end:
                delays.setdefault(stream, kernel_end - start)
            if stream in delays:
                self.in_flight[task] = self.free_at[stream] = end + delays[stream]

    def wait(self, task: Task) -> None:
        self.now = max(self.now, self.in_flight.pop(task))


def _padded_time(transfer: Task) -> float:
    return transfer.time + _MARGIN_US


def duration(tasks: Tasks, order: Iterable[Instruction]) -> float:
    streams = Streams()
    for op in order:
        if op in tasks.of:
            streams.issue(tasks.of[op])
        elif op.opcode.endswith("-done"):
            streams.wait(tasks.of[op.operands[0]])
    return streams.now


class Greedy:
    """`reach` is how far ahead of the most urgent task others may run, and so trades memory for
    overlap."""

    def __init__(
        self, tasks: Tasks, urgency: Mapping[Task, Urgency], *, reach: float, fixed_streams: bool
    ) -> None:
        self._tasks, self._urgency = tasks, urgency
        self._reach, self._fixed_streams = reach, fixed_streams
        self._streams = Streams()
        self._order = dict.fromkeys(op for op in tasks.before if op.opcode == "parameter")
        self._unmet = {task: len(task.needs) for task in tasks.all}
        self._distant: list[tuple[float, int]] = []  # ready, and not yet within reach
        self._near: list[Task] = []
        for task in tasks.all:
            self._offer_if_ready(task)

    def order(self) -> list[Instruction]:
        while self._near or self._distant:
            self._bring_near()
            self._issue(self._choose())
        for op in self._tasks.before:
            self._place(op)
        return list(self._order)

    def _offer_if_ready(self, task: Task) -> None:
        if not self._unmet[task]:
            heapq.heappush(self._distant, (self._urgency[task].due, task.number))

    def _bring_near(self) -> None:
        dues = [self._urgency[task].due for task in self._near]
        horizon = min(dues + [due for due, _ in self._distant[:1]]) + self._reach
        while self._distant and self._distant[0][0] <= horizon:
            self._near.append(self._tasks.all[heapq.heappop(self._distant)[1]])

    def _choose(self) -> Task:
        urgency = self._urgency
        starts = self._earliest_starts()
        compute = min(
            (task for task in starts if task.stream is None),
            key=lambda t: (starts[t], not urgency[t].quick, urgency[t].goal, t.number),
            default=None,
        )
        transfers = [task for task in starts if task.stream]
        if compute:
            transfers = [t for t in transfers if self._goes_before(t, compute, starts)]
            if not transfers:
                return compute
        begins = {t: max(starts[t], self._streams.free_at[str(t.stream)]) for t in transfers}
        return min(transfers, key=lambda t: (begins[t], urgency[t].deadline, t.number))

    def _goes_before(self, transfer: Task, compute: Task, starts: dict[Task, float]) -> bool:
        """A stream runs in order, so a transfer joins it only when it would otherwise run dry,
        and not just ahead of a more urgent one."""
        free_at, own = self._streams.free_at[str(transfer.stream)], self._urgency[transfer]
        # Queued behind another, it would wait out the attention, and then be in the way.
        held_back = compute.holds_every_sm and not compute.op.is_gemm and transfer.peers
        dry_by = starts[compute] + (_MARGIN_US if held_back else compute.time)
        if starts[transfer] > starts[compute] or free_at > dry_by:
            return False
        return not any(
            other.stream == transfer.stream and self._urgency[other].deadline < own.deadline
            for other in self._imminent(starts)
        )

    def _imminent(self, starts: dict[Task, float]) -> list[Task]:
        """Transfers that wait only for a little compute that can run now, or for a copy."""
        now = self._streams.now
        possible = (task for task, start in starts.items() if start <= now)
        copying = (task for task, end in self._streams.in_flight.items() if end > now)
        return [
            self._tasks.all[self._urgency[task].goal[1]]
            for task in (*possible, *copying)
            if self._urgency[task].quick and not task.peers
        ]

    def _earliest_starts(self) -> dict[Task, float]:
        """Of the near tasks. A deep model has many, and they are of few kinds."""
        now, in_flight = self._streams.now, self._streams.in_flight
        clear_at = {
            kind: max([now, *(end for each, end in in_flight.items() if self._bars(each, task))])
            for kind, task in {task.kind: task for task in self._near}.items()
        }
        starts = {task: clear_at[task.kind] for task in self._near}
        for transfer, end in in_flight.items():
            for task in filter(starts.__contains__, transfer.feeds):
                starts[task] = max(starts[task], end)
        return starts

    def _bars(self, transfer: Task, task: Task) -> bool:
        """Whether it has to end before any task of that kind begins."""
        if task.is_loop and transfer.stream != COPIES:
            return True
        return may_deadlock(task, transfer, fixed_streams=self._fixed_streams)

    def _issue(self, task: Task) -> None:
        streams = self._streams
        # A transfer holds its operand until the wait, so one that is long over gets it now.
        # A gather's is too small to risk a stall for.
        holding = ((each, end) for each, end in streams.in_flight.items() if not each.gathers)
        over = [each for each, end in holding if end + each.time < streams.now]
        needed = [
            each for each in streams.in_flight if each in task.needs or self._bars(each, task)
        ]
        for other in (*needed, *over):
            assert other.done
            self._place(other.done)
        self._place(task.op)
        streams.issue(task)
        self._near.remove(task)
        for later in task.feeds:
            self._unmet[later] -= 1
            self._offer_if_ready(later)

    def _place(self, op: Instruction) -> None:
        """Appends an op, after the views and waits that it needs."""
        if op not in self._order:
            for earlier in self._tasks.before[op]:
                self._place(earlier)
            self._order[op] = None
            if op.opcode.endswith("-done"):
                self._streams.wait(self._tasks.of[op.operands[0]])
