"""Puts each step's batch on the devices. A process reads only its own devices' rows."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from MaxText.data.batch import Batch, Source
from MaxText.parallel.mesh import TENSOR
from MaxText.training.job import Job
from MaxText.training.step import abstract_batch


class Feed:
    """Prepares the next step's batch in the background."""

    def __init__(self, job: Job, source: Source) -> None:
        self._job, self._source = job, source
        self._field = abstract_batch(job).inputs
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._ready: dict[int, Future[Batch]] = {}

    def batch(self, step: int, *, following: int) -> Batch:
        self._ready = {
            each: self._ready.get(each) or self._reader.submit(self._load, each)
            for each in dict.fromkeys([step, following])
        }
        return self._ready[step].result()

    def release(self) -> None:
        """Frees the batches that it holds. Any that is asked for later is read again."""
        self._reader.submit(self._ready.clear).result()

    def _load(self, step: int) -> Batch:
        shape, sharding = self._field.shape, self._field.sharding
        indices = sharding.addressable_devices_indices_map(shape)
        rows = {device: range(shape[0])[index[0]] for device, index in indices.items()}
        parts = {each: self._source.rows(step, each) for each in set(rows.values())}
        if self._job.config.cluster.rehearse:
            parts = {each: _embedded_here(self._job, part) for each, part in parts.items()}
        shards = [jax.device_put(parts[each], device) for device, each in rows.items()]
        return jax.tree.map(
            lambda *fields: jax.make_array_from_single_device_arrays(shape, sharding, list(fields)),
            *shards,
        )


def _embedded_here(job: Job, batch: Batch) -> Batch:
    """Moves the tokens that rank 0 carries between blocks into its share of the vocabulary.

    A rehearsal's peers add nothing to a sum, so the others would be embedded as zeros. At the start
    of a row they would stay so, and every norm would multiply their gradient by hundreds. Each
    document's first token moves too, as `tune` gives one batch to programs with other slices.
    """
    devices, ids = job.shape[TENSOR], batch.inputs
    carried = np.concatenate([np.arange(size) < size // devices for size in job.overlap.tokens])
    held = ids % (job.config.model.vocab_size // devices)
    parts = job.split.devices  # rank 0's chunks are those at the ends
    own = np.resize(carried, (len(ids), ids.shape[1] // parts))
    moved = np.tile(own, parts) | (batch.positions == 0)
    return batch._replace(inputs=np.where(moved, held, ids))
