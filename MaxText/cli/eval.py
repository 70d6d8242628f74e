"""`eval`: the loss and perplexity of stored weights on files."""

import argparse
import json
import math
import sys
from dataclasses import replace

from MaxText import processes
from MaxText.checkpoint.adopt import adopt_starting_point
from MaxText.checkpoint.find import starting_point
from MaxText.checkpoint.native import MODEL
from MaxText.cli.console import log, logging_to
from MaxText.cli.usage import verb_parser
from MaxText.config.load import load_config, with_keys
from MaxText.data.sources import open_eval_source
from MaxText.errors import RunError, UserError
from MaxText.models.frozen import cast_once
from MaxText.runtime.backend import start_backend
from MaxText.runtime.distributed import failing_promptly
from MaxText.runtime.watchdog import Watchdog
from MaxText.text.progress import progress
from MaxText.toolkit import resolve_flags
from MaxText.training.evaluation import Evaluator
from MaxText.training.job import make_job
from MaxText.training.metrics import perplexity
from MaxText.training.start import start_from_weights
from MaxText.training.state import in_types_of
from MaxText.training.step import abstract_running_state

SUMMARY = "Give the loss and perplexity of a checkpoint or a Hugging Face model on files."

_EXAMPLE = """example:
  maxtext-overlap eval base.yml load_parameters_path=maxtext_output/my-run eval_files=held_out.jsonl

docs/data.md says how the files are read, and docs/config.md lists the keys."""


def _parser() -> argparse.ArgumentParser:
    parser = verb_parser("eval", SUMMARY, _EXAMPLE, "CONFIG.yml [key=value ...] [--json]")
    parser.add_argument(
        "settings", nargs="+", metavar="CONFIG.yml key=value", help="as you would give to train"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    loaded = adopt_starting_point(load_config([*args.settings, "eval_interval=0"]))
    config = with_keys(loaded.config, eval_interval=1, rehearse=False)
    if not config.data.eval_files:
        raise UserError("There is nothing to evaluate on. Add, say, eval_files=held_out.jsonl.")
    if config.data.use_dpo:
        raise UserError(
            "use_dpo=true compares a model with the one that its run began from. Give that run "
            "eval_files and eval_interval, or leave out use_dpo for the loss on text or chats."
        )
    if not (stored := starting_point(config)):
        raise UserError("There are no weights to evaluate. Give load_parameters_path.")
    environment = resolve_flags(config.compiler.xla_flags).environment
    backend = start_backend(config.cluster, environment, config.compiler.jax_cache_dir)
    with failing_promptly(), logging_to(sys.stderr, leader=processes.is_leader()):
        job = make_job(config, backend.devices, backend.topology)
        start = start_from_weights(job, stored)
        source = open_eval_source(config.data, config.model.vocab_size, job.global_rows)
        assert source
        for line in (*loaded.notes, *backend.warnings, source.describe()):
            log.info(line)
        evaluator = Evaluator(job, source)
        with progress(f"Loading {stored.path}"):
            wide = abstract_running_state(replace(job, recipe=None)).model
            model = in_types_of(wide, start.load(MODEL))
            model = cast_once(model, job.recipe, job.mesh, consume=True)
        watchdog = Watchdog(config.cluster.hang_timeout_seconds, lambda: "")
        _, loss, targets, *_ = evaluator.evaluate(model, None, 0, watchdog)
    if not math.isfinite(perplexity(loss)):
        raise RunError(f"The loss is {loss}, so the weights of {stored.path} are of no use.")
    if processes.is_leader():
        result = {"loss": loss, "perplexity": perplexity(loss), "targets": targets}
        line = f"loss: {loss:.4f}, perplexity: {perplexity(loss):.3f}, targets: {targets:,}"
        print(json.dumps(result) if args.json else line)
