"""Times workloads on this machine's GPU, each candidate in a process of its own.

    python benchmarks/run.py llama3_8b_fp8
    python benchmarks/run.py one-gpu
    python benchmarks/run.py tp8 --rounds 2 --only ours

docs/benchmarks.md has the method and the current figures.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from workloads import RECIPES, WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
OURS, UPSTREAM = ROOT / "MaxText" / "train.py", ROOT / "benchmarks" / "upstream.py"
PYTORCH, PEFT = ROOT / "benchmarks" / "torch_llama.py", ROOT / "benchmarks" / "torch_lora.py"


class Candidate(NamedTuple):
    script: Path
    keys: str = ""
    config: str = ""
    """In place of the workload's, which upstream could not read."""


class Failed(Exception):
    """A candidate has no times. The others still run, and are reported."""


_NEEDS = {UPSTREAM: "maxtext", PYTORCH: "torch", PEFT: "peft"}
_REHEARSED = {
    "ours": Candidate(OURS),
    "no-overlap": Candidate(OURS, "overlap=none"),
    "upstream": Candidate(UPSTREAM, "scan_layers=true pgle=true"),
    "upstream-unrolled": Candidate(UPSTREAM),
}
# One pass a step: with accumulation, upstream needs 75 GiB.
_8B = (
    "model_name=llama3-8b max_target_length=8192 per_device_batch_size=1 topology=1x8 steps=12 "
    "remat_policy=minimal_with_context"
)
# The layout of its published run.
_70B = (
    "model_name=llama3-70b max_target_length=8192 per_device_batch_size=2 topology=16x8 "
    "dcn_fsdp_parallelism=16 dcn_data_parallelism=1 remat_policy=save_qkv_proj"
)
_UPSTREAM_RECIPES = {
    "llama3_8b": _8B,
    "llama3_8b_fp8": f"{_8B} quantization=fp8",
    "llama3_70b": _70B,
    "llama3_70b_fp8": f"{_70B} quantization=fp8",
}
CANDIDATES = {
    **{name: {"ours": Candidate(OURS)} for name in RECIPES},
    **{
        name: {"ours": Candidate(OURS), "upstream": Candidate(UPSTREAM, keys, "base.yml")}
        for name, keys in _UPSTREAM_RECIPES.items()
    },
    "one-gpu": {
        "ours": Candidate(OURS),
        "packed": Candidate(OURS, "max_segments_per_seq=8"),
        "pytorch": Candidate(PYTORCH),
    },
    "lora": {
        "ours": Candidate(OURS),
        "ours-fp8": Candidate(OURS, "quantization=fp8 fp8_fast_accumulation=true"),
        "peft-compiled": Candidate(PEFT, "compiled"),
        "peft": Candidate(PEFT),
    },
    "tp8": _REHEARSED,
    "405b-4": _REHEARSED,
    "405b": {"ours": Candidate(OURS)},
    "mixtral-4": {
        "ours": Candidate(OURS),
        "no-overlap": Candidate(OURS, "overlap=none"),
        "dropless": Candidate(OURS, "capacity_factor=-1"),
    },
}


def command(workload: Workload, candidate: Candidate, metrics: Path, extra: list[str]) -> list[str]:
    if candidate.script in (PYTORCH, PEFT):
        return [str(candidate.script), str(workload.steps), str(metrics), *candidate.keys.split()]
    config, *keys = workload.arguments(candidate.keys)
    return [
        str(candidate.script),
        candidate.config or config,
        *keys,
        f"base_output_directory={metrics.parent.resolve()}",
        f"run_name={metrics.stem}",
        f"metrics_file={metrics}",
        *extra,
    ]


def measure(workload: Workload, candidate: Candidate, log: Path, extra: list[str]) -> list[dict]:
    """The timed steps' metrics."""
    metrics = log.with_suffix(".jsonl")
    metrics.unlink(missing_ok=True)
    with log.open("w") as output:
        arguments = [sys.executable, *command(workload, candidate, metrics, extra)]
        if subprocess.run(arguments, stdout=output, stderr=subprocess.STDOUT).returncode:
            raise Failed(f"It failed. The end of {log}:\n{log.read_text()[-2000:]}")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    # Constant data draws less power. Our rehearsals log no loss, and stop by themselves.
    if not all(math.isfinite(step.get("learning/loss", 0)) for step in steps):
        raise Failed(f"The loss in {metrics} is not finite, so its times mean nothing.")
    if len(steps) <= workload.warm_up:
        raise Failed(f"{metrics} has no step after the {workload.warm_up} that warm up.")
    return steps[workload.warm_up :]


def table_row(candidate: str, steps: list[dict]) -> str:
    if not steps:
        return f"| {candidate} | failed | | | |"
    times = [step["perf/step_time_seconds"] * 1000 for step in steps]
    peak = steps[-1].get("perf/peak_memory_gib")
    cells = f"{statistics.median(times):.1f} | {min(times):.1f}-{max(times):.1f}"
    tokens = steps[-1].get("perf/per_device_tokens")
    rate = f"{tokens / statistics.median(times) * 1000:,.0f}" if tokens else ""
    return f"| {candidate} | {cells} | {f'{peak:.1f}' if peak else ''} | {rate} |"


def mistakes_in(
    workload: Workload, candidates: dict[str, Candidate], names: Iterable[str], keys: dict[str, str]
) -> Iterator[str]:
    for name in names:
        if name not in candidates:
            yield f"{name}: the candidates are {', '.join(candidates)}"
        elif (package := _NEEDS.get(candidates[name].script)) and not find_spec(package):
            yield f"{name} needs `pip install {package}`. Or choose the others with --only."
    if not keys["steps"].isdecimal() or int(keys["steps"]) <= workload.warm_up:
        yield f"steps={keys['steps']} leaves none to time, as {workload.warm_up} warm up."
    if not shutil.which("nvidia-smi"):
        yield "There is no GPU here: nvidia-smi is missing."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=CANDIDATES)
    parser.add_argument("keys", nargs="*", metavar="key=value", help="passed on to the trainer")
    parser.add_argument("--rounds", type=int, default=1, help="times that candidates take turns")
    parser.add_argument("--only", action="append", metavar="CANDIDATE")
    parser.add_argument("--output", type=Path, default=Path("maxtext_output/benchmarks"))
    options = parser.parse_intermixed_args()
    workload, candidates = WORKLOADS[options.workload], CANDIDATES[options.workload]
    timed: dict[str, list[dict]] = {name: [] for name in options.only or candidates}
    keys = dict(
        word.split("=", 1) for word in workload.arguments()[1:] + options.keys if "=" in word
    )
    if mistakes := list(mistakes_in(workload, candidates, timed, keys)):
        parser.error("\n".join(mistakes))
    card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])

    options.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for turn in range(options.rounds):
        for candidate, steps in timed.items():
            log = options.output / f"{options.workload}-{candidate}-{turn}.log"
            print(f"Running {candidate}, with its log in {log}", file=sys.stderr)
            try:
                steps += measure(workload, candidates[candidate], log, options.keys)
            except Failed as error:
                failed = True
                print(error, file=sys.stderr)
            else:  # in case a time limit ends the rest
                print(table_row(candidate, steps), file=sys.stderr)

    kind = "rehearsed" if keys.get("rehearse") == "true" else "measured"
    print(f"{options.workload}, {kind} on {card.decode().splitlines()[0]}\n")
    print("| Candidate | Median step, ms | Range, ms | Peak, GiB | Tokens/s a GPU |")
    print("|---" * 5 + "|")
    print(*(table_row(*entry) for entry in timed.items()), sep="\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
