"""What `train` and `capture` share: from a command line to a trainer that is ready to step."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from MaxText import processes
from MaxText.checkpoint.find import keeps_checkpoints
from MaxText.cli.console import log, logging_to
from MaxText.config.load import Loaded, flatten, with_keys
from MaxText.config.schema import Config
from MaxText.data.batch import EvalSource, Source
from MaxText.data.sources import open_eval_source, open_source
from MaxText.errors import UserError
from MaxText.runtime.backend import start_backend
from MaxText.runtime.distributed import failing_promptly, termination_notice
from MaxText.search.first_program import FirstProgram, first_program
from MaxText.toolkit import Flags, resolve_flags
from MaxText.training.evaluation import Evaluator
from MaxText.training.job import Job, under_flags
from MaxText.training.loop import Trainer
from MaxText.training.metrics import MetricsWriter
from MaxText.training.output import Output, open_output
from MaxText.training.record import warn_of_changes
from MaxText.training.saving import Saver
from MaxText.training.start import Start, find_start
from MaxText.training.summary import summary
from MaxText.tuning.folder import Tuning, read_tuning, tuned_job


@dataclass(frozen=True)
class Launch:
    job: Job
    flags: Flags
    source: Source
    eval_source: EvalSource | None
    output: Output
    tuning: Tuning | None
    start: Start
    writer: MetricsWriter | None
    saver: Saver | None
    cleanup: ExitStack

    def compile(self) -> FirstProgram:
        first = first_program(self.job, self.source.max_segments, self.flags, self.tuning)
        if reason := first.compiler.objection(first.program):
            raise UserError(reason)
        return first

    def trainer(self) -> Trainer:
        evaluator = Evaluator(self.job, self.eval_source) if self.eval_source else None
        state = self.start.state()
        # Until now there was nothing to save, and SIGTERM could simply end the process.
        terminated = self.cleanup.enter_context(termination_notice())
        if self.saver:
            self.cleanup.callback(self.saver.wait)
        return Trainer(
            self.job,
            state,
            self.source,
            self.output,
            first_step=self.start.step,
            writer=self.writer,
            saver=self.saver,
            evaluator=evaluator,
            terminated=terminated,
        )


@contextmanager
def launch(loaded: Loaded, arguments: Sequence[str]) -> Iterator[Launch]:
    """Everything that a user's mistake can stop comes before the first compile."""
    config = loaded.config
    tuning = read_tuning(config.compiler.tuning) if config.compiler.tuning else None
    flags = resolve_flags(
        config.compiler.xla_flags,
        tuning_flags=tuning.xla_flags if tuning else "",
        compile_xla_flags=config.compiler.compile_xla_flags,
    )
    backend = start_backend(config.cluster, flags.environment, config.compiler.jax_cache_dir)
    with ExitStack() as stack:
        stack.enter_context(failing_promptly())
        stack.enter_context(logging_to(sys.stdout, leader=processes.is_leader()))
        job, notes = tuned_job(config, tuning, arguments, backend.devices, backend.topology)
        job, output = under_flags(job, flags), open_output(config, stack)
        start = _agreed(find_start(job))
        source = open_source(config.data, config.model.vocab_size, job.global_rows)
        if source.last_step is not None and source.last_step + 1 < config.run.steps:
            job = replace(job, config=with_keys(job.config, steps=source.last_step + 1))
            start = replace(start, job=job)
            notes = [
                *notes,
                f"num_epoch={config.data.num_epoch} gives steps={source.last_step + 1}.",
            ]
        eval_source = open_eval_source(config.data, config.model.vocab_size, job.global_rows)
        for line in (*_listing(job.config), *loaded.notes, *notes, *flags.notes):
            log.info(line)
        for warning in backend.warnings:
            log.warning(f"Warning: {warning}")
        log.info(summary(start, source, eval_source, output))
        warn_of_changes(start, source.identity)
        saver = Saver(start, source, output.checkpoints) if keeps_checkpoints(config) else None
        writer = None
        if processes.is_leader():
            writer = stack.enter_context(closing(MetricsWriter(job, output.folder, start.step)))
        yield Launch(job, flags, source, eval_source, output, tuning, start, writer, saver, stack)


def _agreed(start: Start) -> Start:
    steps = np.unique(processes.gather(np.array([start.step], "int32"))).tolist()
    if len(steps) > 1:
        raise UserError(
            f"The processes would start at different steps, {steps}. Give them the same command, "
            "and end any other job that writes to this run."
        )
    return start


def _listing(config: Config) -> list[str]:
    values = flatten(config) if config.run.log_config else {}
    return [f"Config param {key}: {value}" for key, value in values.items()]
