"""Turns the way a command ended into a few lines on stderr, and an exit status."""

import os
import sys
from collections.abc import Callable

from MaxText.errors import RunError, Terminated, UserError, is_out_of_memory

_LONGEST_LINE = 300  # XLA quotes whole instructions


def exit_status(command: Callable[[], object]) -> int:
    try:
        command()
    except (UserError, RunError) as error:
        return _report(str(error), 2 if isinstance(error, UserError) else 1)
    except Terminated:
        return 143
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _xla_errors() as error:
        return _report(_explained(error), 1)
    except _bucket_errors() as error:
        return _report(f"A request to a bucket failed: {error}. Check your access.", 1)
    return 0


def _report(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def _explained(error: Exception) -> str:
    lines = [
        line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."
        for line in str(error).strip().splitlines()
    ]
    if is_out_of_memory(error):
        advice = "See that no other process uses the device, or lower memory_budget_gib."
    else:
        advice = "If you set XLA_FLAGS, xla_flags, compile_xla_flags or tuning, try without them."
    return "\n".join(["XLA has failed.", *lines, advice])


def _xla_errors() -> tuple[type[Exception], ...]:
    jax = sys.modules.get("jax")
    return (jax.errors.JaxRuntimeError,) if jax else ()


def _bucket_errors() -> tuple[type[Exception], ...]:
    from MaxText.storage import bucket_errors  # --help need not wait for it

    return bucket_errors()
