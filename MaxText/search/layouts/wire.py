"""What collectives over some axes of a mesh cost, quickly enough for thousands of meshes."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from MaxText.parallel.mesh import MeshShape
from MaxText.toolkit import Target

_SMALL, _LARGE = 2**22, 2**29


class Route(NamedTuple):
    """A straight line through the cluster's times, for one kind of collective and one group."""

    latency_us: float
    us_per_byte: float
    crosses_domains: bool
    sm_share: float

    def us(self, full_bytes: float, messages: float = 1) -> float:
        return messages * self.latency_us + full_bytes * self.us_per_byte if full_bytes else 0


@dataclass(frozen=True, eq=False)
class Wire:
    target: Target

    @property
    def us_per_byte_sent(self) -> float:
        """Between two neighbours."""
        within = min(self.target.topology.per_domain, 2)
        across = min(self.target.topology.domains, 2 // within)
        return 2 * self._route("all-gather", within, across).us_per_byte

    def route(self, kind: str, shape: MeshShape, *axes: str) -> Route:
        within, across = (
            math.prod(map(level.__getitem__, axes)) for level in (shape.ici, shape.dcn)
        )
        return self._route(kind, within, across)

    @cache  # noqa: B019
    def _route(self, kind: Any, within: int, across: int) -> Route:
        cluster, topology = self.target.cluster, self.target.topology
        ranks = [
            domain * topology.per_domain + n for domain in range(across) for n in range(within)
        ]
        small, large = (
            cluster.time_beside_compute_us(kind, size, ranks, topology) for size in (_SMALL, _LARGE)
        )
        slope = (large - small) / (_LARGE - _SMALL)
        link = cluster.across_domains if across > 1 else cluster.within_domain
        return Route(
            max(small - _SMALL * slope, 0),
            slope,
            across > 1,
            link.lost_sms / self.target.gpu.sms,
        )
