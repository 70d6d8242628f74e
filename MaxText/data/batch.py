"""What a batch is, and what the trainer asks of a data source."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from MaxText.data.identity import Identity


class Batch(NamedTuple):
    """Rows of packed documents. Each field is int32 [rows, length], on the host or on devices."""

    inputs: Any
    targets: Any
    """The next token of the same document, or -1 where there is none to predict."""
    positions: Any
    """Counts from 0 in each document."""
    segment_ids: Any
    """1, 2, ... for a row's documents, in order, then 0 for any padding at its end."""


def to_batch(rows: Sequence[Sequence[np.ndarray]], length: int) -> Batch:
    """A segment is its ids and the one after them. Those that are no targets are given as ~id."""
    inputs, targets, positions, segment_ids = np.zeros((4, len(rows), length), np.int32)
    targets.fill(-1)
    for index, row in enumerate(rows):
        if row:
            sizes = np.array([len(segment) - 1 for segment in row])
            ids = np.concatenate([segment[:-1] for segment in row])
            used = np.s_[index, : len(ids)]
            inputs[used] = np.maximum(ids, ~ids)
            following = np.concatenate([segment[1:] for segment in row])
            targets[used] = np.maximum(following, -1)
            positions[used] = np.arange(len(ids)) - np.repeat(sizes.cumsum() - sizes, sizes)
            segment_ids[used] = np.repeat(np.arange(1, len(row) + 1), sizes)
    return Batch(inputs, targets, positions, segment_ids)


class Source(Protocol):
    example: str
    """If it has chats: one, with the trained part marked."""
    end_of_turn: int | None
    """And the token that ends their answers."""
    last_step: int | None
    """With `num_epoch`, the one that takes the last row."""

    @property
    def max_segments(self) -> int:
        """The most documents that a row can hold. It sizes the attention kernel."""

    @property
    def identity(self) -> Identity:
        """What its files hold, in order. `identity.differences` compares two."""

    def describe(self) -> str:
        """One line for the start-up summary."""

    def rows(self, step: int, rows: range) -> Batch:
        """Some rows of a step's global batch, which depends on the seed and the step alone."""


class EvalSource(Source, Protocol):
    @property
    def steps(self) -> int:
        """The batches of one evaluation. The last is filled up with rows that have no targets."""
