"""A layout's step time, by arithmetic. The factors are read off compiled steps' predictions.

A step is some phases, each repeated: a layer forward, a layer backward, the two ends of the model,
and the optimizer. Each has compute, and transfers that the compute may cover.
"""

from dataclasses import dataclass

from MaxText.search.layouts.compute import Compute
from MaxText.search.layouts.share import Share
from MaxText.search.layouts.sizes import Cycle
from MaxText.search.layouts.transfers import (
    AT_A_LOOP_S_EDGE,
    IN_A_PIPELINE,
    MATRICES,
    Transfer,
    Transfers,
)
from MaxText.search.layouts.wire import Wire

_CROWDING = 0.2  # the share of a stream as busy as compute that waits for long matmuls to end
_BOUGHT_BACK = 0.33  # of the time that compute loses, by the higher clock of a GPU that does less


@dataclass
class Times:
    """Microseconds in a step. The first four make it up."""

    compute: float = 0
    recompute: float = 0
    exposed: float = 0
    contention: float = 0
    """What compute loses to the collectives that it covers."""
    comm: float = 0
    slices: int = 1

    @property
    def total(self) -> float:
        return self.compute + self.recompute + self.exposed + self.contention

    def add(self, count: float, compute: float, sent: list[Transfer], again: float = 0) -> None:
        """A phase. Transfers within a domain queue on one stream, and the others on another."""
        busy, exposed, lost = compute + again, 0.0, 0.0
        for crosses in False, True:
            own = [each for each in sent if each.route.crosses_domains == crosses]
            if not (us := sum(each.us for each in own)):
                continue
            crowding = _CROWDING * (us / max(busy, us)) ** 4 / self.slices
            waiting = sum(each.us * min(each.uncovered + crowding, 1) for each in own)
            waiting = max(waiting, us - busy)
            exposed += waiting
            lost += (us - waiting) * own[0].route.sm_share
            self.comm += count * us
        self.compute += count * (compute - _BOUGHT_BACK * min(exposed + lost, compute))
        self.recompute += count * again
        self.exposed += count * exposed
        self.contention += count * lost


def step_times(share: Share, cycle: Cycle, wire: Wire) -> Times:
    sizes, layout, times = share.sizes, share.layout, Times(slices=share.slices)
    kept = sizes.kept(share.tensor, share.expert, cycle)
    together = sizes.layers_together(layout, cycle)
    compute = Compute(share, kept, together, wire.target)
    transfers = Transfers(share, kept, together, wire)
    forward, backward, again = compute.layer_us()
    out, back = transfers.activations()
    if stages := layout.stages:
        turns = (stages.microbatches * stages.repeats + stages.count - 1) * stages.chunk_layers
        covered = [each._replace(uncovered=IN_A_PIPELINE) for each in out + back]
        times.add(turns, forward + backward + compute.tick_us(), covered + transfers.sends(), again)
        times.add(layout.microbatches / stages.count, compute.loss_us(), [])
        times.add(1, 0, transfers.staging())
    else:
        turns, edge = layout.microbatches * sizes.layers, AT_A_LOOP_S_EDGE / together
        gathers = [] if layout.gathers_once else transfers.weights("all-gather", edge)
        gathers_again = [] if kept.is_everything else gathers
        sums = transfers.weights("reduce-scatter", edge)
        if layout.microbatches == 1:
            sums.append(transfers.replicas(1 / sizes.layers, MATRICES, edge))
        models = 2 if sizes.job.config.data.use_dpo else 1  # its reference goes forward too
        times.add(models * turns, forward, out + gathers)
        times.add(turns, backward, back + gathers_again + sums, again)
        times.add(layout.microbatches, compute.loss_us(), transfers.tables())
        if layout.gathers_once:
            times.add(sizes.layers, 0, transfers.weights("all-gather", 1))
    at_the_end = [transfers.replicas(1, MATRICES, 1)] * (layout.microbatches > 1)
    times.add(1, compute.optimizer_us(), at_the_end)
    return times
