"""`plan --search`: the layouts of a job in order, what FP8 would give, or a cluster that fits."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from MaxText.config.load import with_keys
from MaxText.errors import UserError, gist
from MaxText.search.engine import Search
from MaxText.search.layouts.problem import Problem
from MaxText.search.layouts.ranking import Ranked, Ranking
from MaxText.search.layouts.shortlist import Shortlist
from MaxText.search.layouts.standings import Entry, entries, ranked
from MaxText.search.request import packed_segments
from MaxText.search.tune import predictor
from MaxText.toolkit import Topology
from MaxText.tuning.layout_keys import Keys
from MaxText.tuning.overrides import spelled

log = logging.getLogger(__name__)

_SHOWN = 5
_GIVEN_AT_MOST = 1.1  # times as slow as the best, by arithmetic, to be worth a compile
_GPUS_A_HOST, _MOST_GROWTH = 8, 256


def find_layouts(
    arguments: Sequence[str], environ: Mapping[str, str], workers: int, deadline: float
) -> Ranking:
    """`deadline` is a time of day, after which nothing more is compiled."""
    problem = Problem.read(arguments, environ)
    if (ranking := _rank(problem, arguments, workers, deadline, _SHOWN)).fits:
        return ranking
    for larger, command in _larger_clusters(problem, arguments):
        log.info(f"Nothing has fitted so far. Trying topology={larger.topology}.")
        if (there := _rank(larger, command, workers, deadline, wanted=1)).fits:
            return replace(ranking, smallest_cluster=there)
    hopeless = (
        f"No cluster up to {_MOST_GROWTH} times as large holds these {problem.rows} rows a step. "
        "Shorten max_target_length, or leave more keys to the search."
    )
    return replace(ranking, notes=(*ranking.notes, hopeless))


def _rank(
    problem: Problem, arguments: Sequence[str], workers: int, deadline: float, wanted: int
) -> Ranking:
    predict = partial(predictor.predict_apart, problem, whole=True)
    search = Search(predict, problem.room, workers=workers)
    shortlist = problem.solve(search, wanted, deadline, _GIVEN_AT_MOST)
    every = entries(problem, shortlist)
    candidates = [ranked(problem, each, every[0]) for each in every]
    model, gpu, topology = problem.config.model, problem.target.gpu, problem.topology
    ranking = Ranking(
        title=(
            f"{model.model_name} on {topology.devices} x {gpu.device_kind} as {topology}, with "
            f"{problem.rows:,} rows of {problem.config.data.max_target_length:,} tokens a step"
        ),
        topology=str(topology),
        rows=problem.rows,
        considered=problem.arithmetic.considered,
        candidates=candidates,
        command=None,
        notes=(*_notes(problem, shortlist, candidates), *problem.notes),
    )
    if not ranking.fits:
        return ranking
    words = "maxtext-overlap", "train", *_with(arguments, candidates[0].settings)
    return replace(ranking, command=shlex.join(words), fp8=_in_fp8(problem, every[0]))


def _with(arguments: Sequence[str], keys: Keys) -> list[str]:
    others = (each for each in arguments if each.partition("=")[0] not in keys)
    return [*others, *(spelled({key: value}) for key, value in keys.items())]


def _notes(problem: Problem, shortlist: Shortlist, candidates: list[Ranked]) -> Iterator[str]:
    compiled = sum(each.is_compiled for each in candidates)
    yield (
        "A layout reads: the mesh within | across NVLink domains, microbatches x the rows that a "
        "group of GPUs takes at a time, and what is kept."
    )
    yield (
        f"Nothing was run. Arithmetic ranked {problem.arithmetic.considered:,} layouts, and "
        f"XLA compiled {compiled}. `tune --search` races the best."
    )
    if (slots := packed_segments(problem.config.data)) > 1:
        yield f"Each has room for packed rows of up to {slots} documents, whatever the data."
    if candidates and candidates[0].plan["fits"]:
        if not candidates[0].is_compiled:
            yield "The first was not compiled in time. Plan the command before you rely on it."
        if "offload" in candidates[0].settings.values():
            yield "The first offloads, and hosts differ in how fast. Time it on yours."
    for each in shortlist.tried.values():
        if each.dropped and not each.predicted:
            yield f"{each.name}: {each.dropped}"


def _in_fp8(problem: Problem, first: Entry) -> str | None:
    """By arithmetic, scaled by what compiling the first layout showed."""
    if problem.config.compute.quantization:
        return None
    changed = replace(problem, config=with_keys(problem.config, quantization="fp8"))
    try:
        in_fp8 = changed.arithmetic.estimate(first.estimate.layout, first.estimate.keeping)
    except UserError as error:
        return f"FP8 is not possible: {gist(error)}"
    gain = first.estimate.step_ms / in_fp8.step_ms
    return (
        f"FP8 would give about {gain * first.plan['tokens_per_s_per_device']:,.0f} tokens/s a "
        f"device ({gain - 1:+.0%}), by arithmetic on this layout. It changes the numerics: to "
        "take it, add quantization=fp8 and search again."
    )


def _larger_clusters(
    problem: Problem, arguments: Sequence[str]
) -> Iterator[tuple[Problem, list[str]]]:
    """Those that arithmetic says hold the same rows, the smallest first, each with its command."""
    domains, each = problem.topology.domains, problem.topology.per_domain
    sizes = [Topology(1, n) for n in range(each + 1, _GPUS_A_HOST + 1) if domains == 1]
    each = sizes[-1].per_domain if sizes else each
    sizes += [Topology(n, each) for n in range(domains + 1, _MOST_GROWTH * domains + 1)]
    for topology in sizes:
        if not problem.would_fit(topology):
            continue
        keys: dict[str, str | int | float] = {"topology": str(topology)}
        if problem.config.cluster.compile_topology:
            keys = {"compile_topology_num_slices": topology.domains}
        keys |= {"per_device_batch_size": problem.rows / topology.devices}
        keys |= {"gradient_accumulation_steps": 1}
        yield Problem.read(command := _with(arguments, keys), problem.environ), command
