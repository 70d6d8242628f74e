"""Takes training steps, keeping the devices one step ahead of the host."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from MaxText import jax_private, processes
from MaxText.data.batch import Source
from MaxText.errors import RunError, Terminated
from MaxText.runtime.watchdog import Watchdog
from MaxText.text.progress import progress
from MaxText.toolkit import Program, Recording
from MaxText.training import pool
from MaxText.training.clock import StepClock
from MaxText.training.evaluation import Evaluator
from MaxText.training.feed import Feed
from MaxText.training.job import Job
from MaxText.training.master_weights import RunningState, free_joined, join, split
from MaxText.training.metrics import MetricsWriter, StepRecord
from MaxText.training.optimizer import TrainState
from MaxText.training.output import Output, writing
from MaxText.training.saving import Saver
from MaxText.training.schedule import learning_rate
from MaxText.training.step import running_state
from MaxText.training.traces import save_trace

log = logging.getLogger(__name__)

_flattened: WeakKeyDictionary[Program, tuple[Program, Any]] = WeakKeyDictionary()


def _on_leaves(program: Program) -> tuple[Program, Any]:
    """The step from arrays to arrays, and the structure of the metrics, which come last."""
    if program not in _flattened:
        flat = replace(program, compiled=jax_private.on_leaves(program.compiled))
        _flattened[program] = flat, jax.tree_util.treedef_children(program.compiled.out_tree)[1]
    return _flattened[program]


class Trainer:
    """Owns the state. Which compiled program takes each step is up to the caller."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        source: Source,
        output: Output,
        *,
        first_step: int = 0,
        writer: MetricsWriter | None = None,
        saver: Saver | None = None,
        evaluator: Evaluator | None = None,
        terminated: Callable[[int], bool] = lambda step: False,
    ) -> None:
        self.job, self.output, self._devices = job, output, job.mesh.local_devices
        self.state = running_state(job, state)
        self.step = self._first_step = first_step
        self._feed, self._writer = Feed(job, source), writer
        self._saver, self._evaluator, self._terminated = saver, evaluator, terminated
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="watch")
        self._watchdog = Watchdog(
            job.config.cluster.hang_timeout_seconds,
            lambda: saver.fallback if saver else "The run keeps no checkpoints.",
        )
        self._clock = StepClock()
        self._tracing = ExitStack()
        self._recording: Recording | None = None

        profiling = job.config.profiling
        first = first_step + profiling.skip_first_n_steps_for_profiler
        last = min(first + profiling.profiler_steps, job.config.run.steps)
        self.traced_steps = range(first, last) if profiling.profiler else range(0)
        """The steps of `profiler=xplane`. No other trace may include them."""

    @property
    def state(self) -> RunningState:
        """Between steps it is a list of arrays. To take an unrolled model's modules apart and make
        them again takes tens of milliseconds, for which the devices would wait."""
        return jax.tree.unflatten(self._structure, self._arrays)

    @state.setter
    def state(self, state: RunningState) -> None:
        self._arrays, self._structure = jax.tree.flatten(state)

    @property
    def steps_left(self) -> int:
        return self.job.config.run.steps - self.step

    def finish(self, program: Program) -> None:
        for _ in self._take_steps(repeat(program)):
            pass

    def run(self, programs: Iterable[Program]) -> list[StepRecord]:
        """One step with each program, or fewer if the run ends first."""
        return list(self._take_steps(programs))

    def _take_steps(self, programs: Iterable[Program]) -> Iterator[StepRecord]:
        running: list[Future[StepRecord]] = []

        def wait(leave: int) -> Iterator[StepRecord]:
            while len(running) > leave:
                record = running.pop(0).result()
                if self._writer:
                    self._writer.write(record)
                self._check_finite(record)
                yield record

        for program in islice(programs, self.steps_left):
            step, traced = self.step, self.traced_steps
            if any(pool.needs_compacting(each, program.temp_bytes) for each in self._devices):
                yield from wait(leave=0)
                self._compact()
            if step in traced[:1]:
                yield from wait(leave=0)
                self._start_trace()
            running.append(self._dispatch(program))
            yield from wait(leave=1)
            # JAX has the processes agree on a count of steps that starts at 0.
            stopping = self.steps_left > 0 and self._terminated(step - self._first_step)
            if step in traced[-1:] or (stopping and step in traced):
                yield from wait(leave=0)
                self._stop_trace(program)
            for chore in self._chores(step, stopping):
                # With no step in flight, none is charged for the chore, and the state is checked.
                yield from wait(leave=0)
                chore(step)
        yield from wait(leave=0)

    def _compact(self) -> None:
        self._feed.release()
        with progress("Compacting the state, to make room for the step"):
            self._arrays = pool.compacted(self._arrays)

    def _chores(self, step: int, stopping: bool) -> Iterator[Callable[[int], None]]:
        if self._saver:
            self._saver.raise_if_failed()
            if stopping or self._saver.is_due(step):
                yield partial(self._save, self._saver)
        if stopping:
            yield self._stop
        if self._evaluator and self._evaluator.is_due(step):
            yield partial(self._evaluate, self._evaluator)

    def _save(self, saver: Saver, step: int) -> None:
        if self._writer:
            self._writer.flush()  # a run that resumes here will not write these steps again
        # To join the weights in place moves them all, which leaves holes in the pool.
        in_place = processes.decide(any(map(pool.is_half_full, self._devices)), any)
        state = self.state
        whole = join(state, consume=in_place)
        saver.save(whole, step, self._watchdog)  # it returns once the arrays are on the host
        if in_place:
            self.state = split(whole, self.job.config.compute, consume=True)
        else:
            free_joined(whole, state)

    def _evaluate(self, evaluator: Evaluator, step: int) -> None:
        state = self.state
        evaluation = evaluator.evaluate(state.model, state.reference, step, self._watchdog)
        if self._writer:
            self._writer.write_evaluation(evaluation)

    def _stop(self, step: int) -> None:
        log.info(f"Stopped by SIGTERM after step {step}. {self._fallback()}")
        raise Terminated

    def _fallback(self) -> str:
        if not self._saver:
            return "The run keeps no checkpoints."
        self._saver.wait()
        return self._saver.fallback

    def _dispatch(self, program: Program) -> Future[StepRecord]:
        step, config = self.step, self.job.config
        now, following = (0, 0) if config.data.reuse_example_batch else (step, step + 1)
        batch = self._feed.batch(now, following=following)
        rate = learning_rate(config.optimizer, step, config.run.steps)
        flat, of_metrics = _on_leaves(program)
        dispatched = time.perf_counter()
        with self._watchdog.starting(step):
            results = flat(*self._arrays, *batch, np.float32(rate))
        launched, count = time.perf_counter(), len(self._arrays)
        self._arrays, metrics = results[:count], of_metrics.unflatten(results[count:])
        self.step += 1

        # In a thread of its own, the clock is read as the devices finish, whatever the host does.
        def watch() -> StepRecord:
            seconds = self._clock.seconds(metrics.param_norm, dispatched, launched)
            memory = jax.local_devices()[0].memory_stats() or {}
            return StepRecord(
                step=step,
                seconds=seconds,
                traced=step in self.traced_steps,
                learning_rate=rate,
                memory_bytes=memory.get("peak_bytes_in_use", program.peak_bytes),
                metrics=jax.device_get(metrics),
            )

        return self._watchdog.until(self._watcher.submit(watch))

    def _check_finite(self, record: StepRecord) -> None:
        run, metrics = self.job.config.run, record.metrics
        watched = {
            "loss": metrics.loss,
            "gradient norm": metrics.raw_grad_norm,
            "weights' norm": metrics.param_norm,  # or a checkpoint could hold a ruinous update
        }
        for name, value in watched.items():
            if (
                run.abort_on_nan_loss
                if math.isnan(value)
                else (run.abort_on_inf_loss and math.isinf(value))
            ):
                raise RunError(
                    f"The {name} is {value} at step {record.step}, so the run has stopped. "
                    f"{self._advice_on_overflow()}"
                )

    def _advice_on_overflow(self) -> str:
        if self.job.config.cluster.rehearse:
            return (
                "A rehearsal's values say nothing of the real run's, but such ones draw less power "
                "and would flatter its times. Try fewer steps, or learning_rate=0."
            )
        advice = "Try a lower learning_rate, a longer warm-up or z_loss_multiplier=1e-4."
        return f"{advice}\n{self._fallback()}"

    def _start_trace(self) -> None:
        if jax.process_index() == 0 or self.job.config.profiling.upload_all_profiler_results:
            self._recording = self._tracing.enter_context(Recording(self.job.mesh))

    def _stop_trace(self, program: Program) -> None:
        if self._recording:
            destination = self.output.trace("tensorboard")
            self._tracing.close()
            with writing(destination, essential=False):
                save_trace(self._recording, destination, self.job, program)
                first, last = self.traced_steps[0], self.step - 1
                log.info(f"Traced steps {first} to {last} into {destination}")
            self._recording = None
