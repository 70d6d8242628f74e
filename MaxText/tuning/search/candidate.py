"""One way to compile the step, and all that is known of it."""

import statistics
from typing import Literal

from pydantic import BaseModel

UNTUNED = "untuned"

Family = Literal["overlap", "scheduler", "streams", "loops", "thresholds"]


class Change(BaseModel, frozen=True):
    """One value on one dimension of the search."""

    label: str
    dimension: str
    family: Family
    """Dimensions that act in the same way, so that the model errs alike on them."""
    keys: dict[str, str | int] = {}
    flags: dict[str, str] = {}


class Predicted(BaseModel, frozen=True):
    step_ms: float
    comm_ms: float
    exposed_ms: float
    needed_bytes: int
    program: str
    """A digest, which is the same for the same ops in the same order."""
    sizes: dict[str, list[int]]
    """For each kind of collective, the bytes of each result that a combiner could merge."""
    in_loops: list[str]
    """The kinds of collective that run in a loop."""


class Timing(BaseModel):
    """Of one compiled program in the race."""

    profiled: bool
    rounds_ms: list[float] = []

    @property
    def median_ms(self) -> float:
        return statistics.median(self.rounds_ms)


class Candidate(BaseModel):
    changes: list[Change] = []
    predicted: Predicted | None = None
    dropped: str = ""
    """Why it is out of the search."""
    profile: str = ""
    unprofiled: str = ""
    """How tracing it, or its program with the profile, has ended a process. It races without."""
    remark: str = ""
    timings: list[Timing] = []

    @property
    def name(self) -> str:
        return ", ".join(change.label for change in self.changes) or UNTUNED

    @property
    def keys(self) -> dict[str, str | int]:
        return {key: value for change in self.changes for key, value in change.keys.items()}

    @property
    def xla_flags(self) -> str:
        flags = (flag for change in self.changes for flag in change.flags.items())
        return " ".join(f"--{name}={value}" for name, value in flags)

    @property
    def predicted_ms(self) -> float:
        return self.predicted.step_ms if self.predicted else float("inf")

    def fits(self, budget: float) -> bool:
        return bool(self.predicted and self.predicted.needed_bytes <= budget)
