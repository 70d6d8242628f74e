"""The tuning folder: how to compile the step, with which profile, and what that was made for."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
from etils import epath
from pydantic import BaseModel, ValidationError

from MaxText.config.load import flatten
from MaxText.config.schema import Config
from MaxText.errors import UserError
from MaxText.toolkit import Flags, Profile, Program, Topology
from MaxText.training.job import Job
from MaxText.tuning.compiler import derived_options
from MaxText.tuning.overrides import Overrides, overridden_job
from MaxText.tuning.stored_layout import StoredLayout

FORMAT, FORMAT_WITH_A_LAYOUT = 1, 2
TUNED = "tuned"
"""The folder of `tune` within a run's. That of PGLE is `tuning`, which `train` writes over."""

Source = Literal["measured", "rehearsed", "measured on CPUs", "predicted"]
ProfileUse = Literal["used", "unused", "absent"]

_MANIFEST = "tuning.json"
_REMEDY = "Tune or capture again."

# With the sections below, the keys that can change the compiled step.
_SECTIONS = ("model", "compute", "remat", "optimizer", "lora")
_NOT_COMPILED = ("model_name", "init_weights_seed", "learning_rate", "lr_", "warmup_", "wsd_")
_DATA_KEYS = (
    "max_target_length",
    "per_device_batch_size",
    "gradient_accumulation_steps",
    "packing",
    "max_segments_per_seq",
    "dataset_type",
    "use_dpo",
)


def program_facts(job: Job, flags: Flags) -> dict[str, Any]:
    """What a profile depends on, to name what differs when it no longer fits."""
    keys = [key for name in _SECTIONS for key in type(getattr(job.config, name)).model_fields]
    keys = [key for key in keys if not key.startswith(_NOT_COMPILED)]
    values = flatten(job.config)
    return {
        "jax": jax.__version__,
        "device": job.device_kind,
        "mesh": str(job.shape),
        "pipeline": job.stages and str(job.stages),
        "context_parallel_strategy": job.split.strategy if job.split.devices > 1 else None,
        "overlap": job.overlap.mode,
        "tokens of each slice": list(job.overlap.tokens),
        **{key: values[key] for key in (*keys, *_DATA_KEYS)},
        **({"attention": job.attention} if job.attention == "mosaic_flash" else {}),
        "decoder_block": None if job.config.model.sizes_imply_family else job.config.model.family,
        **flags.effective,
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A key that an earlier release did not have counts as having had its default."""
    defaults = flatten(Config())
    before = {key: defaults[key] for key in defaults if now.get(key) is not None} | before
    return [
        f"{key} was {before.get(key, 'unset')} and is {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def source_of_times(job: Job) -> Source:
    """For a job that runs."""
    if job.config.cluster.rehearse:
        return "rehearsed"
    return "measured" if job.platform == "gpu" else "measured on CPUs"


class _Manifest(BaseModel):
    format: int = FORMAT
    source: Source
    overrides: Overrides
    xla_flags: str
    profile: ProfileUse
    made_for: dict[str, Any]
    layout: StoredLayout | None = None


@dataclass(frozen=True)
class Tuning:
    folder: epath.Path
    source: Source
    overrides: Overrides
    xla_flags: str
    profile: Profile | None
    use_profile: bool
    """False if the step was faster when scheduled without it."""
    facts: dict[str, Any]
    layout: StoredLayout | None = None
    """From `tune --search`."""

    @property
    def rehearsed(self) -> bool:
        return self.source == "rehearsed"

    def differences(self, facts: dict[str, Any], *, partly: bool = False) -> list[str]:
        """`partly` compares only the facts that are given."""
        own = {key: value for key, value in self.facts.items() if key in facts or not partly}
        return differences(own, facts)


def tuned_job(
    config: Config,
    tuning: Tuning | None,
    arguments: Sequence[str],
    devices: Sequence[jax.Device],
    topology: Topology,
) -> tuple[Job, list[str]]:
    """The job with a folder's layout and keys, and lines to print."""
    overrides, notes = tuning.overrides if tuning else None, list[str]()
    if tuning and tuning.layout:
        config, notes = tuning.layout.applied(config, arguments, devices, topology)
    job, overridden = overridden_job(config, overrides, arguments, devices, topology)
    return job, notes + overridden


def write_tuning(
    folder: epath.Path,
    profile: Profile,
    program: Program,
    job: Job,
    flags: Flags,
    *,
    use_profile: bool = True,
) -> None:
    profile.save(folder, program)
    write_settings(folder, job, flags, source_of_times(job), "used" if use_profile else "unused")


def write_settings(
    folder: epath.Path,
    job: Job,
    flags: Flags,
    source: Source,
    profile: ProfileUse = "absent",
    *,
    with_layout: bool = False,
) -> None:
    """All of the folder that needs no device."""
    manifest = _Manifest(
        format=FORMAT_WITH_A_LAYOUT if with_layout else FORMAT,
        layout=StoredLayout.of(job) if with_layout else None,
        source=source,
        overrides=Overrides.of(job.config),
        xla_flags=flags.of_the_step(),
        profile=profile,
        made_for=program_facts(job, flags),
    )
    line = flags.as_xla_flags(derived_options(job))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "xla_flags.sh").write_text(f"export XLA_FLAGS={shlex.quote(line)}\n")
    text = manifest.model_dump_json(indent=2, exclude=None if with_layout else {"layout"})
    (folder / _MANIFEST).write_text(text + "\n")


def read_tuning(path: str) -> Tuning:
    """`path` is a tuning folder, or the folder of a run that wrote one."""
    given = epath.Path(path).expanduser()
    places = given, given / TUNED, given / "tuning"
    file = given / _MANIFEST
    try:
        folder = next((each for each in places if (each / _MANIFEST).exists()), given)
        file = folder / _MANIFEST
        manifest = _Manifest.model_validate(read_versioned(file, FORMAT_WITH_A_LAYOUT, _REMEDY))
    except OSError as error:
        raise UserError(
            f"tuning={path} is not a tuning folder: {file} cannot be read ({error.strerror}). "
            "`tune` and `capture` write one."
        ) from error
    except ValueError as error:
        raise UserError(f"{file} is damaged: {first_fault(error)}. {_REMEDY}") from error
    return Tuning(
        folder=folder,
        source=manifest.source,
        overrides=manifest.overrides,
        xla_flags=manifest.xla_flags,
        profile=None if manifest.profile == "absent" else Profile.load(folder),
        use_profile=manifest.profile == "used",
        facts=manifest.made_for,
        layout=manifest.layout,
    )


def read_versioned(file: epath.Path, latest: int, remedy: str) -> dict[str, Any]:
    content = json.loads(file.read_bytes())
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError("it states no format")
    if content["format"] not in range(1, latest + 1):
        raise UserError(
            f"{file} has format {content['format']}, and this version reads up to {latest}. "
            f"Upgrade maxtext-overlap, or {remedy[0].lower()}{remedy[1:]}"
        )
    return content


def first_fault(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return ": ".join(map(str, (*first["loc"], first["msg"])))
