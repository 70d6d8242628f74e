"""Ranks all layouts by arithmetic, each with the most that it has room to keep."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from MaxText.config.schema import RematConfig
from MaxText.parallel.mesh import EXPERT, TENSOR
from MaxText.parallel.remat import LAYER_INPUT, SHORTHANDS
from MaxText.search.layouts.layout import Keeping, Layout
from MaxText.search.layouts.memory import host_bytes, needed_bytes
from MaxText.search.layouts.share import Share
from MaxText.search.layouts.sizes import Sizes
from MaxText.search.layouts.space import Space
from MaxText.search.layouts.timing import Times, step_times
from MaxText.search.layouts.wire import Wire
from MaxText.search.remat import COLLECTIVE_SHARE, best_sets
from MaxText.training.residuals import Residual
from MaxText.tuning.layout_keys import Keys

_VARIED = 24  # how many of the best outlines, and of the best scanned ones, get the finer settings
# Arithmetic may be out either way, so each layout is tried for these shares of the budget.
_ROOMS = (1.07, 1.01, 0.96)
# Any byte costs as much to offload as another, so these differ only in how many they take.
_OFFLOADED = (
    (),
    (LAYER_INPUT,),
    (LAYER_INPUT, "out_proj"),
    (LAYER_INPUT, "out_proj", "context"),
    (LAYER_INPUT, "mlpwi_0"),
    (LAYER_INPUT, "out_proj", "mlpwi_0"),
    (LAYER_INPUT, "context", "mlpwi_0"),  # as many, and leaves the cheapest matmul to recompute
)


@dataclass(frozen=True, eq=False)
class Estimate:
    layout: Layout
    keeping: Keeping
    times: Times
    needed_bytes: float

    @property
    def keys(self) -> Keys:
        return {**self.layout.keys, **self.keeping.keys}

    @property
    def step_ms(self) -> float:
        return self.times.total / 1e3

    @property
    def offloads(self) -> bool:
        return any(policy and policy.on_host for policy in self.keeping.cycle)

    @cached_property
    def kind(self) -> tuple:
        """Whether it offloads comes last."""
        return *self.layout.kind, self.keeping.cycle == (None,), self.offloads

    @property
    def identity(self) -> tuple:
        """Equal for keys that spell one layout in different ways."""
        return str(self.layout.shape), self.step_ms, self.needed_bytes


@dataclass(eq=False)
class Arithmetic:
    space: Space
    sizes: Sizes
    wire: Wire
    budget: float
    host_budget: float
    considered: int = 0
    smallest: Estimate | None = None
    """The one that needs the least memory, while none fits."""

    def estimate(self, layout: Layout, keeping: Keeping) -> Estimate:
        return self._estimate(Share(self.sizes, layout), keeping)

    def anything_fits(self) -> bool:
        shapes = self.space.meshes()
        layouts = (each for shape in shapes for each in self.space.layouts(shape, varied=False))
        return any(any(self._with_room(layout, (1,))) for layout in layouts)

    def ranked(self) -> list[Estimate]:
        """Those that may fit, the fastest first."""
        best: dict[tuple, Estimate] = {}
        for shape in self.space.meshes():
            for layout in self.space.layouts(shape, varied=False):
                for new in self._with_room(layout, (1.03,)):
                    key = _outline(layout)
                    best[key] = min(best.get(key, new), new, key=_time)
        leaders = _few_of_a_kind(sorted(best.values(), key=_time))
        scanned = [each for each in leaders if each.layout.scan_unroll]
        leaders = [*dict.fromkeys(leaders[:_VARIED] + scanned[:_VARIED])]
        found = [
            estimate
            for leader in leaders or filter(None, [self.smallest])
            for layout in self.space.layouts(leader.layout.shape, varied=True)
            if _outline(layout) == _outline(leader.layout)
            for estimate in self._with_room(layout, _ROOMS)
        ]
        return sorted({each.identity: each for each in reversed(found)}.values(), key=_time)

    def _with_room(self, layout: Layout, rooms: tuple[float, ...]) -> Iterator[Estimate]:
        """From each ladder, the first rung that each room holds."""
        self.considered += 1
        share, shape = Share(self.sizes, layout), layout.shape
        for ladder in self._ladders(shape[TENSOR], shape[EXPERT], bool(layout.scan_unroll)):
            if (least := needed_bytes(share, ladder[-1].cycle)) > rooms[0] * self.budget:
                is_smallest = not self.smallest or least < self.smallest.needed_bytes
                if is_smallest and host_bytes(share, ladder[-1].cycle) <= self.host_budget:
                    self.smallest = self._estimate(share, ladder[-1])
                continue
            left = list(rooms)
            for keeping in ladder:
                needed = needed_bytes(share, keeping.cycle)
                if needed > left[0] * self.budget:
                    continue
                if host_bytes(share, keeping.cycle) <= self.host_budget:
                    yield self._estimate(share, keeping)
                # To keep unnamed values too is not always faster.
                if keeping.cycle != (None,):
                    left = [room for room in left if needed > room * self.budget]
                if not left:
                    if keeping.keys["remat_policy"] == "minimal_with_context":
                        return  # offloading has nothing to gain
                    break

    def _estimate(self, share: Share, keeping: Keeping) -> Estimate:
        times = step_times(share, keeping.cycle, self.wire)
        return Estimate(share.layout, keeping, times, needed_bytes(share, keeping.cycle))

    @cache  # noqa: B019
    def _ladders(self, tensor: int, expert: int, scanned: bool) -> list[list[Keeping]]:
        """Each goes from keeping the most to the least. All but the first offload something."""
        if "remat_policy" in self.space.pinned:
            return [[Keeping.of(self.space.config.remat)]]
        every = self.sizes.work(tensor, expert).residuals
        ladders = []
        for offloaded in _OFFLOADED:
            others = [each for each in every if each.key not in offloaded]
            sets = [*best_sets(others, self._saved_us), ()]
            on_host = dict.fromkeys(offloaded, "offload")
            ladders.append(
                [
                    _keeping("custom", **on_host, **{each.key: "device" for each in kept})
                    for kept in sets
                ]
            )
        # A loop would copy every intermediate value of `none`, and most in float32.
        named = map(_keeping, ("none", "minimal_with_context")[scanned:])
        ladders[0] = [*named, *ladders[0][1:-1], _keeping("full")]
        return ladders

    def _saved_us(self, residual: Residual) -> float:
        """Only to order the residuals, so any exchange is priced as within a domain."""
        gpu = self.wire.target.gpu
        matmuls = residual.matmul_flops / (gpu.fp8_tflops if self.sizes.is_fp8 else gpu.bf16_tflops)
        attention = residual.attention_flops / gpu.attention_forward_tflops
        sent = sum(residual.exchanged.values()) * self.wire.us_per_byte_sent
        return (matmuls + attention) / 1e6 + COLLECTIVE_SHARE * sent


def _keeping(policy: str, **places: str) -> Keeping:
    if all(places.get(key) == "device" for key in SHORTHANDS["mlpwi"]):
        places = {key: place for key, place in places.items() if key not in SHORTHANDS["mlpwi"]} | {
            "mlpwi": "device"
        }
    return Keeping.of(RematConfig.model_validate({"remat_policy": policy, **places}))


def _outline(layout: Layout) -> tuple:
    """All but the finer settings."""
    shape = layout.shape
    return *shape.ici.values(), *shape.dcn.values(), layout.microbatches, layout.kind


def _time(estimate: Estimate) -> float:
    return estimate.times.total


def _few_of_a_kind(ranked: list[Estimate]) -> list[Estimate]:
    """At most three of a kind, so that no one error of the arithmetic fills the list."""
    kinds: dict[tuple, list[Estimate]] = {}
    for each in ranked:
        kinds.setdefault(each.kind, []).append(each)
    return sorted((each for alike in kinds.values() for each in alike[:3]), key=_time)
