"""With no GPU: whether a job fits, how long its step takes, and what would make it fit."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from MaxText.search.candidate import Candidate, Predicted
from MaxText.search.engine import Search
from MaxText.search.first_program import first_program
from MaxText.search.request import Request, planned_segments
from MaxText.search.smaller import Offer, offers_that_fit
from MaxText.text.tables import Table, ms
from MaxText.toolkit import Prediction
from MaxText.tuning.compiler import lack_while_loading, widened_matmuls
from MaxText.tuning.folder import program_facts


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(Prediction):
    """The toolkit's prediction, with what only the trainer knows."""

    request: Request
    remarks: tuple[str, ...] = ()
    offers: tuple[Offer, ...] = ()

    @property
    def tokens_per_second(self) -> float:
        """On each device."""
        return self.request.job.tokens_per_device / self.step_ms * 1e3

    @cached_property
    def cannot_load(self) -> str | None:
        return lack_while_loading(self.request.job, self.compiler.budget)

    @property
    def fits(self) -> bool:
        return super().fits and not self.cannot_load

    def verdict(self) -> str:
        return (
            f"Predicted NOT to fit. {self.cannot_load}" if self.cannot_load else super().verdict()
        )

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "tokens_per_s_per_device": self.tokens_per_second,
            "bubble": stages.bubble if (stages := self.request.job.stages) else 0.0,
            "changes": [offer._asdict() for offer in self.offers],
        }

    def timing(self, rate: str = "") -> str:
        return super().timing(f"{self.tokens_per_second:,.0f} tokens/s a device, ")

    def title(self, name: str = "") -> str:
        model = self.request.job.config.model
        return super().title(f"{model.model_name} with {model.base_num_decoder_layers} layers")

    def about(self) -> str:
        job = self.request.job
        policy = job.config.remat.remat_policy
        matmuls = f" Matmuls: {job.recipe}." if job.recipe else ""
        stages = f" Pipeline: {job.stages}." if job.stages else ""
        context = f" Context: {job.split}." if job.split.devices > 1 else ""
        choices = f"overlap={job.overlap.mode}, remat_policy={policy}."
        return f"Mesh: {job.shape}. {choices}{matmuls}{stages}{context}"

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if widened := widened_matmuls(self.program):
            yield widened
        if not (self.fits or self.offers or self.cannot_load):
            yield (
                "No change to recomputation, offloading, accumulation, sharding or the number of "
                "hosts was found to fit."
            )
        yield f"Add --search for the fastest layout{'' if self.fits else ' that fits'}."
        yield from self.remarks
        yield from self.request.notes

    def tables(self) -> dict[str, Table]:
        rows = [
            [
                f"{offer.needed_gib:.1f}",
                ms(offer.step_ms) if offer.step_ms else "-",
                str(offer.gpus),
                "compiling" if offer.step_ms else "arithmetic",
                offer.keys,
            ]
            for offer in self.offers
        ]
        table = [["GiB", "Step, ms", "GPUs", "Checked by", "Add"], *rows]
        return (
            {"Changes that would fit, each on its own": table} if rows else {}
        ) | super().tables()


def make_plan(request: Request, time_limit_seconds: float) -> Plan:
    """The limit is on checking changes. The request itself is always compiled."""
    started = time.time()
    if (plan := predict(request)).fits or plan.cannot_load:
        return plan

    def predictor(candidate: Candidate, _: float | None) -> Predicted:
        # A profile would be stale.
        return Predicted.of(predict(replace(request.changed(candidate.keys), tuning=None)))

    last_start = started + time_limit_seconds - (time.time() - started)  # each takes about as long
    search = Search(predictor, plan.compiler.budget)
    return replace(plan, offers=tuple(offers_that_fit(request, plan, search, last_start)))


def predict(request: Request) -> Plan:
    job = request.job
    first = first_program(job, planned_segments(job.config.data), request.flags, tuning=None)
    plan = Plan(first.compiler, first.program, request=request)
    if not (tuning := request.tuning) or not tuning.profile:
        return plan
    facts = program_facts(job, request.flags)
    is_same = plan.program.fingerprint == tuning.profile.fingerprint
    differences = tuning.differences(facts)
    if differences and not (is_same and facts["device"] == tuning.facts.get("device")):
        stale = f"The profile in {tuning.folder} is stale, and is not used"
        return replace(plan, remarks=(f"{stale}: {'; '.join(differences)}.",))
    remark = f"The profile is the {tuning.source} one in {tuning.folder}."
    return replace(plan, remarks=(remark,)).with_profile(
        tuning.profile, recompile=tuning.use_profile
    )
