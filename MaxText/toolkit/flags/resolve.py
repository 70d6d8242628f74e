"""Merges XLA's flags from a preset, XLA_FLAGS, a tuning folder and those for one step.

Nothing here starts JAX's backend, which reads XLA_FLAGS once.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jaxlib

from MaxText import jax_private
from MaxText.errors import UserError
from MaxText.text.decoding import read_text
from MaxText.text.spelling import did_you_mean
from MaxText.toolkit.flags.catalog import OptionValue, installed_options, removed_options
from MaxText.toolkit.flags.history import GONE, identity, modernize, respell_pipelining
from MaxText.toolkit.flags.presets import load_preset
from MaxText.toolkit.flags.probe import find_rejected
from MaxText.toolkit.flags.syntax import Flag, format_flags, parse_flags

REFERENCE_JAXLIB = "0.11.2"
"""The version that the shipped presets are written for."""
MULTI_STREAMING = "xla_gpu_experimental_enable_collective_multi_streaming"
PROFILE_PATH = "xla_gpu_pgle_profile_file_or_directory_path"

# JAX refuses to start when both names of this variable are set.
_OTHER_NAMES = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "XLA_CLIENT_MEM_FRACTION"}


@dataclass(frozen=True)
class Flags:
    environment: dict[str, str]
    """To put in `os.environ` before the backend starts."""
    compile_options: dict[str, OptionValue]
    """To pass to `lowered.compile` for the training step."""
    effective: dict[str, str]
    """Every flag, as the training step sees it."""
    notes: tuple[str, ...]
    """Lines for the command to print."""
    chosen: frozenset[str] = frozenset()
    """The flags that the user has set, beyond the default preset and a tuning folder."""

    def apply(self) -> None:
        """Sets the variables, which XLA, NCCL and JAX's allocator read once, as they start."""
        if jax_private.backend_has_started():
            raise UserError("Apply the flags before anything asks JAX for a device or an array.")
        os.environ.update(self.environment)

    def options(self) -> dict[str, OptionValue]:
        """For `lowered.compile`: the step's own flags, and any others that XLA_FLAGS lacks."""
        applied = {(flag.name, flag.value) for flag in _user_flags(os.environ)}
        wanted = parse_flags(self.environment["XLA_FLAGS"], "XLA_FLAGS")
        own = set(map(identity, self.compile_options))
        lacking = (
            respell_pipelining(flag, per_compile=True)
            for flag in wanted
            if (flag.name, flag.value) not in applied and identity(flag.name) not in own
        )
        known = (flag for flag in lacking if flag.name in installed_options())
        return {flag.name: _compile_option(flag) for flag in known} | self.compile_options

    def not_overridden(self, options: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
        """Those that no flag sets under either of its names, as `lowered.compile` spells them."""
        given, kept = set(map(identity, self.effective)), {}
        for name, value in options.items():
            flag = respell_pipelining(Flag(name, str(value), ""), per_compile=True)
            if identity(name) not in given:
                kept[flag.name] = value if flag.name == name else flag.value
        return kept

    @property
    def profile_file(self) -> Path | None:
        """One that a flag names, and that the compiler checks before XLA sees it."""
        withheld = self.compile_options.get(PROFILE_PATH) == "" and self.effective[PROFILE_PATH]
        return Path(withheld) if withheld else None

    def is_chosen(self, name: str) -> bool:
        return identity(name) in self.chosen

    @staticmethod
    def exists(name: str) -> bool:
        """In the installed XLA."""
        return not installed_options().keys().isdisjoint({name, identity(name)})

    def of_the_step(self) -> str:
        return format_flags(Flag(name, self.effective[name], "") for name in self.compile_options)

    def as_xla_flags(self, options: Mapping[str, OptionValue]) -> str:
        """All of them as XLA_FLAGS takes them, with the `options` that none overrides."""
        values = self.not_overridden(options) | self.effective
        every = (Flag(name, str(value), "") for name, value in values.items())
        return format_flags(respell_pipelining(flag, per_compile=False) for flag in every)


def resolve_flags(
    preset: str = "default",
    *,
    tuning_flags: str = "",
    compile_xla_flags: str = "",
    environ: Mapping[str, str] = os.environ,
) -> Flags:
    notes: list[str] = []
    chosen = load_preset(preset)
    process_flags = _prepare(chosen.flags + _user_flags(environ), notes, per_compile=False)
    process = _without_rejected(_merge({}, process_flags, notes), notes)

    step_flags = parse_flags(tuning_flags, "tuning")
    step_flags += parse_flags(compile_xla_flags, "compile_xla_flags")
    step_flags = _still_known(_prepare(step_flags, notes, per_compile=True), notes)
    step = _merge(process, step_flags, notes)
    options = {flag.name: _compile_option(step[identity(flag.name)]) for flag in step_flags}

    # XLA would apply one file to every program. A folder's files are chosen by fingerprint.
    if (profile := step.get(PROFILE_PATH)) and profile.value and not Path(profile.value).is_dir():
        process.pop(PROFILE_PATH, None)
        options[PROFILE_PATH] = ""

    by_default = ("preset default", "tuning")
    given = (flag for flag in process_flags + step_flags if flag.layer not in by_default)
    environment = _unset_variables(chosen.environment, environ, notes)
    return Flags(
        environment={"XLA_FLAGS": format_flags(process.values()), **environment},
        compile_options=options,
        effective={flag.name: flag.value for flag in step.values()},
        notes=tuple(notes),
        chosen=frozenset(identity(flag.name) for flag in given),
    )


def _still_known(flags: list[Flag], notes: list[str]) -> list[Flag]:
    """A flag that XLA has removed stops no run, nor does any from a folder tuned on another JAX."""
    lacking = [flag for flag in flags if flag.name not in installed_options()]
    removed = find_rejected([flag for flag in lacking if flag.name in removed_options()]).unknown
    gone = [flag for flag in lacking if flag.layer == "tuning" or flag in removed]
    notes += map(_dropped, gone)
    return [flag for flag in flags if flag not in gone]


def _dropped(flag: Flag) -> str:
    lacked = f"jaxlib {jaxlib.__version__} lacks it"
    return f"Dropped {flag}: {GONE if flag.name in removed_options() else lacked}."


def _user_flags(environ: Mapping[str, str]) -> list[Flag]:
    text = environ.get("XLA_FLAGS", "").strip()
    # XLA reads a value that does not start with a flag as the name of a file of them.
    if not text.startswith("-") and os.path.isfile(text):  # noqa: PTH113 (Path's raises if long)
        text = read_text(Path(text))
    return parse_flags(text, "XLA_FLAGS")


def _prepare(flags: list[Flag], notes: list[str], per_compile: bool) -> list[Flag]:
    """Spells each flag as the installed XLA does, so that equal settings compare equal."""
    prepared = []
    for original in modernize(flags, notes):
        flag = respell_pipelining(original, per_compile)
        if flag != original:
            notes.append(f"Translated {original} to --{flag.name}={flag.value}")
        option = installed_options().get(flag.name)
        if option and option.is_list:
            flag = replace(
                flag, value=",".join(filter(None, map(str.strip, flag.value.split(","))))
            )
        elif option and option.kind is not str:
            flag = replace(flag, value=str(option.parse(flag)).lower())
        prepared.append(flag)
    return prepared


def _merge(weaker: dict[str, Flag], flags: Iterable[Flag], notes: list[str]) -> dict[str, Flag]:
    """Later flags win. Lists are joined, except that an empty one clears what came before."""
    merged = dict(weaker)
    for flag in flags:
        old = merged.get(identity(flag.name))
        if old and _joinable(old) and _joinable(flag):
            union = ",".join(dict.fromkeys(f"{old.value},{flag.value}".split(",")))
            if union not in (old.value, flag.value):
                notes.append(f"{flag} is merged with {old.value} ({old.layer}).")
            flag = replace(flag, value=union)
        elif old and respell_pipelining(old, False).value != respell_pipelining(flag, False).value:
            notes.append(f"{flag} overrides {old.value or 'the empty value'} ({old.layer}).")
        merged[identity(flag.name)] = flag
    return merged


def _joinable(flag: Flag) -> bool:
    option = installed_options().get(flag.name)
    # A list that starts with + or - edits XLA's default one, and cannot be mixed with plain items.
    return bool(option and option.is_list and flag.value and flag.value[0] not in "+-")


def _without_rejected(flags: dict[str, Flag], notes: list[str]) -> dict[str, Flag]:
    unknown, bad_value = find_rejected(list(flags.values()))
    if bad_value:
        if option := installed_options().get(bad_value.name):
            option.check_choices(bad_value)
        raise UserError(f"{bad_value}: XLA does not accept this value. Correct or remove it.")
    forgiving = jaxlib.__version__ != REFERENCE_JAXLIB
    others = [flag for flag in unknown if flag.name not in removed_options()]
    if mistakes := [flag for flag in others if not (flag.shipped and forgiving)]:
        raise UserError("\n".join(map(_unknown, mistakes)))
    notes += map(_dropped, unknown)
    return {key: flag for key, flag in flags.items() if flag not in unknown}


def _compile_option(flag: Flag) -> OptionValue:
    option = installed_options().get(flag.name)
    if option is None:
        if not find_rejected([flag]).unknown:
            raise UserError(f"{flag} cannot be set for one program. Put it in XLA_FLAGS.")
        raise UserError(_unknown(flag))
    option.check_choices(flag)
    return option.parse(flag)


def _unknown(flag: Flag) -> str:
    if flag.name in installed_options():
        return f"{flag} cannot be set for the whole process. Put it in compile_xla_flags."
    hint = did_you_mean(flag.name, installed_options()) or " Remove it."
    return f"{flag} is not a flag of jaxlib {jaxlib.__version__}.{hint}"


def _unset_variables(
    preset: dict[str, str], environ: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    unset = {}
    for name, value in preset.items():
        own = next((n for n in (name, _OTHER_NAMES.get(name, name)) if n in environ), None)
        if own is None:
            unset[name] = value
        elif environ[own] != value:
            notes.append(f"{own}={environ[own]} (environment) overrides {value} (preset).")
    return unset
