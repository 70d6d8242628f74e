"""The loss on held-out data."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from MaxText.data.batch import Batch, EvalSource
from MaxText.models.decoder import Decoder
from MaxText.models.parameters import overlaid
from MaxText.parallel import weights
from MaxText.parallel.collectives import all_reduce
from MaxText.parallel.mesh import BATCH_AXES, TOKEN_AXES
from MaxText.runtime.watchdog import Watchdog
from MaxText.text.progress import progress
from MaxText.training.feed import Feed
from MaxText.training.forward import each_pass, make_forward
from MaxText.training.job import Job
from MaxText.training.preferences import against_reference, pair_count
from MaxText.training.step import BATCH_SPEC, abstract_batch, abstract_running_state


class Evaluation(NamedTuple):
    step: int
    loss: float
    """The mean over targets, without z-loss or the load-balancing loss. With DPO, over pairs."""
    targets: int
    lm_loss: float
    """The same, but with DPO the mean over the chosen answers' targets."""
    reward_accuracy: float | None = None


class Evaluator:
    def __init__(self, job: Job, source: EvalSource) -> None:
        self._interval, self._last_step = job.config.data.eval_interval, job.config.run.steps - 1
        self._batches, self._feed = source.steps, Feed(job, source)
        with progress("Compiling the evaluation"):
            self._sums = _lower(job, source.max_segments).compile()

    def is_due(self, step: int) -> bool:
        return (step + 1) % self._interval == 0 or step == self._last_step

    def evaluate(
        self, model: Decoder, reference: Decoder | None, step: int, watchdog: Watchdog
    ) -> Evaluation:
        sums = []
        with progress("Evaluating", self._batches) as advance:
            for index in range(self._batches):
                batch = self._feed.batch(index, following=min(index + 1, self._batches - 1))
                with watchdog.watching(f"Batch {index} of the evaluation after step {step}"):
                    sums.append(jax.device_get(self._sums((model, reference), batch)))
                advance(1)
        self._feed.release()
        loss, tally, targets, pairs = jax.tree.map(lambda *x: np.sum(x, dtype="float64"), *sums)
        if not tally:
            mean = float(loss / max(targets, 1))
            return Evaluation(step, mean, int(targets), mean)
        mean, accuracy = (float(each / max(pairs, 1)) for each in (loss, tally.accuracy))
        return Evaluation(step, mean, int(targets), float(tally.lm_loss), accuracy)


def _lower(job: Job, max_segments: int) -> jax.stages.Lowered:
    def eval_step(models: tuple[Decoder, Decoder | None], batch: Batch) -> tuple:
        (model, reference), counts = models, (jnp.sum(batch.targets >= 0), pair_count(batch))
        forward = make_forward(job, max_segments)
        if reference is not None:
            forward, batch = against_reference(job, max_segments, overlaid(model, reference), batch)
        forward = replace(forward, balance_weight=0)

        def sums(model: Decoder, rows: Batch) -> Any:
            loss = forward.loss(model, rows, jnp.float32(1))
            return loss.total - loss.z_loss, loss.preferences

        terms = jax.tree.map(jnp.sum, each_pass(job, sums, model, batch))
        return *all_reduce(terms, *TOKEN_AXES), *all_reduce(counts, *BATCH_AXES)

    state = abstract_running_state(job)
    models = state.model, state.reference
    on_each_device = jax.shard_map(
        eval_step,
        mesh=job.mesh,
        in_specs=(weights.partition_specs(models), BATCH_SPEC),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return jax.jit(on_each_device).lower(models, abstract_batch(job))
