"""Chooses which layout to compile next. Each compile corrects the arithmetic for its kind."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from MaxText.search.candidate import Candidate, Change, Predicted
from MaxText.search.engine import Search
from MaxText.search.layouts.estimates import Estimate
from MaxText.search.layouts.sizes import Sizes
from MaxText.search.layouts.wording import described

_MOST_COMPILES = 16
_USUAL = 1.02  # a predicted step over its arithmetic
_ERROR = 0.02  # a layout that is expected within this of the best is worth compiling
_FOR_VARIETY = 0.01  # each compile of a kind puts the next back by this, and so does offloading
_TIGHT, _HOPELESS, _OVERLAP_LOST = 0.975, 1.06, 0.04
"""From one share of the budget to the other, the schedule gives up this much time for room."""
_SECONDS_A_LAYER, _IN_FP8, _LOOPS_OF_A_PIPELINE = 3.5, 1.6, 3  # to compile, on one core


@dataclass
class Shortlist:
    search: Search
    estimates: list[Estimate]
    change_for: Callable[[Estimate], Change | None]
    sizes: Sizes
    wanted: int
    """How many that fit, even if they cannot win."""
    deadline: float
    tried: dict[Estimate, Candidate] = field(default_factory=dict)
    waiting: list[Candidate] = field(default_factory=list)
    """These follow the most promising one, whatever is expected of them."""

    def __post_init__(self) -> None:
        """A search that is resumed knows some already."""
        known = {each.name: each for each in self.search.candidates if each.changes}
        for estimate in self.estimates if known else ():
            if (each := known.get(described(estimate))) and (each.predicted or each.dropped):
                self.tried[estimate] = each

    def compile_as_given(self, estimate: Estimate) -> None:
        """The search's first candidate, which changes nothing."""
        for twin in [each for each in self.estimates if each.identity == estimate.identity]:
            if not ((change := self.change_for(twin)) and change.flags):
                self.estimates.remove(twin)
        self.tried[estimate] = baseline = self.search.baseline
        self.waiting += [baseline] * (not (baseline.predicted or baseline.dropped))

    def compile_anyway(self, estimate: Estimate) -> None:
        is_new = all(each.identity != estimate.identity for each in self.tried)
        if is_new and (candidate := self._candidate(estimate)):
            self.waiting.append(candidate)

    def propose(self) -> Candidate | None:
        if len(self.tried) > len(self.waiting) > 0:
            return self.waiting.pop()
        while estimate := self._most_promising():
            if candidate := self._candidate(estimate):
                return candidate
            self.estimates.remove(estimate)
        return self.waiting.pop() if self.waiting else None

    def expected(self) -> dict[Estimate, tuple[float, float]]:
        """Milliseconds and bytes, for those not compiled that may fit."""
        budget, found = self.search.budget, {}
        corrections = {kind: self._correction(kind) for kind in {e.kind for e in self.estimates}}
        for each in self.estimates:
            if (tried := self.tried.get(each)) and (tried.predicted or tried.dropped):
                continue
            ratio, offset = corrections[each.kind]
            if (needed := each.needed_bytes + offset) <= _HOPELESS * budget:
                tightness = max(needed / budget - _TIGHT, 0) / (_HOPELESS - _TIGHT)
                found[each] = each.step_ms * ratio * (1 + _OVERLAP_LOST * tightness), needed
        return found

    def _candidate(self, estimate: Estimate) -> Candidate | None:
        if change := self.change_for(estimate):
            self.tried[estimate] = self.search.candidate([change])
        return self.tried.get(estimate)

    def _most_promising(self) -> Estimate | None:
        hopeful = [
            each
            for each in self.tried.values()
            if each.fits(self.search.budget) or not (each.predicted or each.dropped)
        ]
        if len(self.tried) >= _MOST_COMPILES + self.wanted:
            return None
        kinds, bar = Counter(each.kind for each in self.tried), math.inf
        if len(hopeful) >= self.wanted:
            bar = (1 + _ERROR) * min(each.predicted_ms for each in hopeful)
        left, scores = self.deadline - time.time(), {}
        for each, (step_ms, _) in self.expected().items():
            # A compile that cannot finish would only keep a worker from others.
            if each not in self.tried and (seconds := self._seconds(each)) < left:
                delay = kinds[each.kind] + each.offloads + 2 * seconds / left
                scores[each] = step_ms * (1 + _FOR_VARIETY * delay)
        if not self.tried:  # a quick one first, so that there is an answer at any limit
            scores = {e: score for e, score in scores.items() if e.layout.scan_unroll} or scores
        best = min(scores, key=scores.__getitem__, default=None)
        return best if best and scores[best] <= bar else None

    def _seconds(self, estimate: Estimate) -> float:
        """That its layers add to a compile."""
        layout = estimate.layout
        layers = self.sizes.layers_together(layout, estimate.keeping.cycle)
        copies = len(layout.overlap.tokens) * (_LOOPS_OF_A_PIPELINE if layout.stages else 1)
        return _SECONDS_A_LAYER * layers * copies * (_IN_FP8 if self.sizes.is_fp8 else 1)

    def _correction(self, kind: tuple) -> tuple[float, float]:
        """A factor for the time, and bytes to add.

        A step near the budget has traded time for room, so it shows neither: only, if it is over,
        how little the memory can be.
        """
        known = {e: c.predicted for e, c in self.tried.items() if c.predicted}
        roomy = {e: p for e, p in known.items() if p.needed_bytes < _TIGHT * self.search.budget}
        alike = {e: p for e, p in roomy.items() if e.kind == kind}

        def ratios(some: dict[Estimate, Predicted]) -> list[float]:
            return [predicted.step_ms / each.step_ms for each, predicted in some.items()]

        offsets = {
            each: predicted.needed_bytes - each.needed_bytes
            for each, predicted in known.items()
            if each in roomy or predicted.needed_bytes > self.search.budget
        }
        # A kind that is not known yet gets the least error seen. One mesh says little of others.
        ratio, offset = _USUAL, 0.0
        if len({str(each.layout.shape) for each in known}) > 1:
            nearest = {e: p for e, p in known.items() if e.offloads == kind[-1]}
            ratio = min(ratios(nearest), default=_USUAL)
            offset = max(min(offsets.values(), default=0), 0)
        own = (each for estimate, each in offsets.items() if estimate.kind == kind)
        return statistics.median(ratios(alike)) if alike else ratio, max(own, default=offset)
