"""How long a collective takes, from its kind, its size and where its ranks are."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

from MaxText.toolkit.hardware.topology import Topology

Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "permute"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_SM_GBYTES_PER_S = 25  # that one SM copies while other kernels use the memory; fitted to traces


@dataclass(frozen=True)
class Curve:
    """Microseconds by full bytes: straight lines from size 0 on, then constant bandwidth."""

    sizes: tuple[float, ...]
    times_us: tuple[float, ...]

    @classmethod
    def through(cls, times_us: Mapping[float, float]) -> Self:
        """Below the smallest size, each byte less saves what a byte costs at the largest."""
        sizes = sorted(times_us)
        us_per_byte = times_us[sizes[-1]] / sizes[-1]
        latency_us = max(0.0, times_us[sizes[0]] - sizes[0] * us_per_byte)
        return cls((0, *sizes), (latency_us, *(times_us[size] for size in sizes)))

    def __call__(self, size: float) -> float:
        if size >= self.sizes[-1]:
            return self.times_us[-1] * size / self.sizes[-1]
        above = bisect_right(self.sizes, size)
        low, high = self.sizes[above - 1 : above + 1]
        start, end = self.times_us[above - 1 : above + 1]
        return start + (end - start) * (size - low) / (high - low)

    def carrying(self, share: float) -> "Curve":
        """The curve of a collective that puts `share` times as many bytes on the same link."""
        return Curve(tuple(size / share for size in self.sizes), self.times_us)

    def merged(self, other: "Curve", merge: Callable[[float, float], float]) -> "Curve":
        sizes = tuple(sorted({*self.sizes, *other.sizes}))
        return Curve(sizes, tuple(merge(self(size), other(size)) for size in sizes))


@dataclass(frozen=True)
class Group:
    """All that the wire knows of a collective's ranks."""

    ranks: int
    per_domain: int

    @classmethod
    def of(cls, ranks: Sequence[int], topology: Topology) -> Self:
        if not ranks or min(ranks) < 0 or max(ranks) >= topology.devices:
            raise ValueError(f"{list(ranks)} is not a group of ranks of topology {topology}")
        in_each = Counter(rank // topology.per_domain for rank in set(ranks))
        # The domain with the fewest ranks has the fewest NICs, and sets the pace.
        return cls(in_each.total(), min(in_each.values()))

    @property
    def crosses_domains(self) -> bool:
        return self.ranks > self.per_domain

    def share(self, kind: Kind) -> float:
        """The part of the full bytes that passes through one GPU's NVLink port, or its NIC."""
        if kind == "permute":
            return 1.0
        neighbours = self.per_domain if self.crosses_domains else 1
        if kind == "all-to-all":
            return (self.ranks - neighbours) / self.ranks
        # NCCL lays a ring through each of the NICs that the group has in a domain.
        passes = 2 if kind == "all-reduce" else 1
        return passes * (self.ranks - 1) / self.ranks / neighbours


@dataclass(frozen=True)
class Link:
    """NVLink or the network. A kind with no measurement follows the latency and bandwidth."""

    sms: int
    measured: Mapping[Kind, Mapping[Group, Curve]]
    latency_us: float | None = None
    gbytes_per_s: float | None = None
    all_reduce_gain: float = 1.0
    is_assumed: bool = field(default=True, repr=False, compare=False)
    """Whether the latency or the bandwidth is a shipped file's. A user's may have been timed."""

    @property
    def lost_sms(self) -> int:
        """What a collective costs the compute beside it, whose tiles were sized for all SMs."""
        return self.sms + 12  # fitted to kernels in traces

    def curve(self, kind: Kind, group: Group) -> Curve:
        if kind in self.measured:
            return self._from_measurements(kind, group)
        assert self.latency_us is not None and self.gbytes_per_s is not None
        bytes_per_us = self.gbytes_per_s * 1e3
        if kind == "all-reduce":
            bytes_per_us *= self.all_reduce_gain
        beyond_any_tensor = 2.0**50
        times_us = (self.latency_us, self.latency_us + beyond_any_tensor / bytes_per_us)
        return Curve((0, beyond_any_tensor), times_us).carrying(group.share(kind))

    def _from_measurements(self, kind: Kind, group: Group) -> Curve:
        """Interpolates between the measured groups on either side, at equal bytes on the link."""
        curves = self.measured[kind]
        known = sorted(curves, key=lambda other: other.ranks)
        if group.crosses_domains:
            nics = {other.per_domain for other in known}
            nearest = min(sorted(nics), key=lambda count: abs(math.log(count / group.per_domain)))
            known = [other for other in known if other.per_domain == nearest]
        below = next((other for other in reversed(known) if other.ranks <= group.ranks), known[0])
        above = next((other for other in known if other.ranks >= group.ranks), known[-1])
        low, high = (
            curves[other].carrying(group.share(kind) / other.share(kind))
            for other in (below, above)
        )
        if below == above:
            return low
        weight = (group.ranks - below.ranks) / (above.ranks - below.ranks)
        return low.merged(high, lambda start, end: start + (end - start) * weight)

    def __str__(self) -> str:
        if len(self.measured) == len(KINDS):
            return "measured"
        line = f"{self.latency_us:g} us and {self.gbytes_per_s:g} GB/s a GPU"
        line = f"assumed {line}" if self.is_assumed else f"the file's {line}"
        return f"{', '.join(self.measured)} measured, otherwise {line}" if self.measured else line


@dataclass(frozen=True)
class Cluster:
    """Full bytes are a gather's result, a scatter's or all-to-all's operand, or one message."""

    name: str
    within_domain: Link
    across_domains: Link
    shared_memory_bytes: int

    def time_us(
        self, kind: Kind, full_bytes: float, ranks: Sequence[int], topology: Topology
    ) -> float:
        """For a permute, `ranks` are a source and its target, or a whole ring."""
        return self.curve(kind, Group.of(ranks, topology))(full_bytes)

    def time_beside_compute_us(
        self, kind: Kind, full_bytes: float, ranks: Sequence[int], topology: Topology
    ) -> float:
        """Several NICs together can outrun the few SMs that copy the bytes. A measured network is
        taken to have enough of them."""
        alone, network = self.time_us(kind, full_bytes, ranks, topology), self.across_domains
        if kind in network.measured or not Group.of(ranks, topology).crosses_domains:
            return alone
        return max(alone, full_bytes / network.sms / _SM_GBYTES_PER_S / 1e3)

    def curve(self, kind: Kind, group: Group) -> Curve:
        if group.ranks == 1:
            return Curve((0, 1), (0, 0))
        if not group.crosses_domains:
            return self.within_domain.curve(kind, group)
        network = self.across_domains.curve(kind, group)
        is_measured = group in self.across_domains.measured.get(kind, {})
        if is_measured or group.per_domain == 1 or kind == "permute":
            return network
        # Several NICs together can outrun NVLink, which the same bytes must also cross.
        nvlink = self.within_domain.curve(kind, Group(group.per_domain, group.per_domain))
        if kind == "all-to-all":
            nvlink = nvlink.carrying(group.per_domain / group.ranks)
        return network.merged(nvlink, max)

    def __str__(self) -> str:
        return (
            f"{self.name} (within a domain: {self.within_domain}; "
            f"across domains: {self.across_domains})"
        )
