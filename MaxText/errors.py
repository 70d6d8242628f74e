"""The errors that a command reports in a few lines, with no traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy. Status 2."""


class RunError(Exception):
    """A run that was set up properly and cannot go on, as after a non-finite loss. Status 1."""


class Terminated(Exception):
    """A run that SIGTERM stopped before its last step. Status 143, as for any process it ends."""


def gist(error: BaseException | str) -> str:
    """For one line of a log, or one cell of a table."""
    return (str(error).strip().splitlines() or [repr(error)])[0][:200]


def is_out_of_memory(error: BaseException | str) -> bool:
    """Of a device, in XLA's words."""
    return "RESOURCE_EXHAUSTED" in str(error)
