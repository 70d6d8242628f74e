"""Compiles a step with flags, a profile and our schedule pass, and says whether it may run."""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from MaxText import processes
from MaxText.errors import UserError
from MaxText.text.noise import without_false_alarms
from MaxText.text.progress import progress
from MaxText.text.tables import GIB, titled, told_apart
from MaxText.toolkit.absent_cudnn import stand_in_for_attention
from MaxText.toolkit.flags.resolve import MULTI_STREAMING, Flags, resolve_flags
from MaxText.toolkit.hardware.target import Target, is_absent, ranks
from MaxText.toolkit.loop_offsets import options_for_offloading, refuse_guessed_offsets
from MaxText.toolkit.memory.breakdown import Breakdown
from MaxText.toolkit.profile import Profile
from MaxText.toolkit.program import Program
from MaxText.toolkit.schedule import hook

log = logging.getLogger(__name__)

_DISABLED_PASSES = "xla_disable_hlo_passes"
_HOST_LIMIT, _DEFAULT_HOST_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64


class StaleProfile(UserError):
    """Its names belong to another program's ops."""


class Compiler:
    """`mesh` is the one that the step's arguments are sharded over."""

    has_schedule_pass = hook.AVAILABLE
    errors = jax.errors.JaxRuntimeError, UserError
    """XLA's refusal of a step, and ours of what XLA made."""
    pool_holes = 0.02
    """A step's temporaries need one stretch of JAX's pool, and the state leaves holes in it."""
    memory_advice = "Recompute more with jax.checkpoint, donate the state, or shard more."

    def __init__(
        self,
        lowered: jax.stages.Lowered,
        mesh: Mesh,
        target: Target | None = None,
        *,
        flags: Flags | None = None,
        memory_budget_gib: float | None = None,
        reschedule: bool = True,
        max_moves: float = math.inf,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are XLA's, and yield to `flags`. Without `reschedule`, XLA's order stays."""
        if not isinstance(lowered, jax.stages.Lowered):
            raise UserError("Give the step as jax.jit(step).lower(*arguments) returns it.")
        self.lowered, self.mesh = lowered, mesh
        self.target, self.flags = target or Target.of(mesh), flags or resolve_flags("default")
        self._check_devices()
        if is_absent(mesh):
            stand_in_for_attention(lowered)
        self.budget = self.target.memory_budget(mesh, self.flags.environment, memory_budget_gib)
        pool = self.target.memory_budget(mesh, self.flags.environment, None)
        self.aim = min(self.budget, (1 - self.pool_holes) * pool)
        self._reschedule, self._max_moves = reschedule, max_moves
        weakest = {**(options or {}), **options_for_offloading(lowered)}
        self._options = self.flags.not_overridden(weakest) | self.flags.options()

    def compile(self, profile: Profile | None = None, *, check: bool = True) -> Program:
        """With `check`, all processes call this together, and an `objection` is an error."""
        program = self._compile(profile)
        if not profile and (named := self._named_by_a_flag(program)):
            program = self._compile(named)
        if check and (reason := self.objection(program)):
            raise UserError(reason)
        return program

    @staticmethod
    def host_budget(environment: Mapping[str, str]) -> int:
        """The bytes of host memory that XLA pins for one GPU. `environment` is a preset's."""
        gib = {**os.environ, **environment}.get(_HOST_LIMIT, "")
        return (int(gib) if gib.isdecimal() else _DEFAULT_HOST_GIB) * GIB

    def lack_on_the_host(self, program: Program) -> str | None:
        if program.host_bytes <= (budget := self.host_budget(self.flags.environment)):
            return None
        needed, pinned = told_apart(program.host_bytes / GIB, budget / GIB)
        return (
            f"Each device offloads {needed} GiB, and XLA pins at most {pinned} for it. Offload "
            f"less, or if the host has room, set {_HOST_LIMIT}={math.ceil(float(needed)) + 1}."
        )

    def objection(self, program: Program) -> str | None:
        """Why it must not run, the gist on the first line. All processes call this together."""
        fits = program.needed_bytes <= self.budget
        everyone = processes.gather(np.array([fits, program.collective_order], "uint32"))
        if not everyone[:, 0].all():
            needed, budget = told_apart(program.needed_bytes / GIB, self.budget / GIB)
            size = f"The step needs {needed} GiB on each device"
            if fits:
                return f"{size}, which is over the budget of another process."
            uses = Breakdown.at_peak(program.module, program.memory)
            tables = titled(uses.tables(program.needed_bytes))
            return f"{size}, and the budget is {budget} GiB.\n\n{tables}\n\n{self.memory_advice}"
        if len(np.unique(everyone[:, 1])) > 1:
            return (
                "The processes compiled steps whose collectives are in different orders.\n"
                "Give them all the same command, flags, kind of GPU and versions."
            )
        return self.lack_on_the_host(program)

    def _compile(self, profile: Profile | None) -> Program:
        # As an option, the profile reaches this program alone and is part of its cache key.
        options = self._options | ({"fdo_profile": profile.to_text().encode()} if profile else {})
        quiet = without_false_alarms if is_absent(self.mesh) else nullcontext
        with quiet(), progress(f"Compiling the step{' with its profile' if profile else ''}"):
            if schedule_pass := self._schedule_pass(profile):
                program = self._compile_to_fit(schedule_pass, options)
            else:
                program = Program(self.lowered.compile(options))
        program = replace(program, flags=self.flags.effective, profiled=bool(profile))
        refuse_guessed_offsets(program.module)
        if profile and program.fingerprint != profile.fingerprint:
            raise StaleProfile(
                "The profile was taken of another program. Any change to the step, its shapes, the "
                "flags or JAX needs a new one."
            )
        return program

    def _named_by_a_flag(self, program: Program) -> Profile | None:
        if not (file := self.flags.profile_file):
            return None
        try:
            profile = Profile.from_any_tool(file, program)
        except (OSError, ValueError) as error:
            log.warning(f"PGLE: {file}, which a flag names, is not used: {error}.")
            return None
        log.info(f"PGLE: using {file}, which a flag names, for {profile.coverage(program)}.")
        return profile

    def _check_devices(self) -> None:
        attributes = self._attributes()
        counts = (attributes[f"mhlo.num_{each}"].value for each in ("partitions", "replicas"))
        sizes = math.prod(counts), self.mesh.size, self.target.topology.devices
        if len(set(sizes)) > 1:
            raise UserError(
                "The step runs on {} devices, the mesh has {} and the target {}.\nLower it from "
                "arguments that are sharded over this mesh.".format(*sizes)
            )

    def _attributes(self) -> Any:
        return self.lowered.compiler_ir().operation.attributes  # type: ignore[union-attr]

    def _compile_to_fit(self, schedule_pass: hook.SchedulePass, options: dict[str, Any]) -> Program:
        program = self._compile_with(schedule_pass, options)
        if 0 < (excess := program.needed_bytes - self.budget) < self.budget / 10:
            # XLA's packing of buffers leaves gaps that the pass cannot foresee. Only a budget
            # under its own estimate makes it choose another order.
            tighter = program.memory.peak - 2 * excess - self.budget / 50
            program = self._compile_with(replace(schedule_pass, budget=tighter), options)
        return program

    def _compile_with(self, schedule_pass: hook.SchedulePass, options: dict[str, Any]) -> Program:
        # Disabling a pass that does not exist changes the cache key and nothing else.
        disabled = self.flags.effective.get(_DISABLED_PASSES), f"no-{schedule_pass.cache_key}"
        key = {_DISABLED_PASSES: ",".join(filter(None, disabled))}
        with hook.scheduling(schedule_pass):
            return Program(self.lowered.compile(options | key))

    def _schedule_pass(self, profile: Profile | None) -> hook.SchedulePass | None:
        if self.mesh.devices.flat[0].platform != "gpu" or not self._reschedule:
            return None
        if not self.has_schedule_pass:
            log.warning("Our schedule pass needs jax 0.11.2, so the step keeps XLA's order.")
            return None
        return hook.SchedulePass(
            module_name=self._attributes()["sym_name"].value,
            gpu=self.target.gpu,
            cluster=self.target.cluster,
            topology=self.target.topology,
            device_ids=tuple(ranks(self.mesh).ravel().tolist()),
            measured=dict(sorted(profile.costs.items())) if profile else {},
            budget=self.aim,
            max_moves=self._max_moves,
            fixed_streams=self.flags.effective.get(MULTI_STREAMING) != "true",
        )
