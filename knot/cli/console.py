"""What a command writes to standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from io import TextIOWrapper
from typing import TextIO

lazy from tqdm import tqdm

from knot.errors import KnotError
from knot.reporting.escaping import escape_terminal_text
lazy from knot.runtime.progress import loading_bars_disabled


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(escape_terminal_text(record.getMessage()), file=sys.stderr)


def configure_logging() -> None:
    """Send Knot's log to standard error."""
    log = logging.getLogger("knot")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    suppress_library_warnings()
    if isinstance(sys.stdout, TextIOWrapper):  # Its encoding may lack a passage's letters.
        sys.stdout.reconfigure(errors="backslashreplace")


def suppress_library_warnings() -> None:
    """Hide the warnings of Lightning and transformers, which users of the command cannot act on."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for package in ("pytorch", "fabric"):
        for module in ("utilities.rank_zero", "utilities.distributed", "accelerators.cuda"):
            logging.getLogger(f"lightning.{package}.{module}").setLevel(logging.WARNING)
    logging.getLogger("torch.multiprocessing.spawn").addFilter(lambda _: False)
    warnings.filterwarnings("ignore", module="lightning")


def disable_loading_bars() -> None:
    """Hide transformers' progress bar for loading weights. Downloads keep theirs."""
    loading_bars_disabled.set()


def print_error(problem: object) -> None:
    print(f"knot: {escape_terminal_text(str(problem))}", file=sys.stderr)


def discard_standard_output(file: TextIO) -> None:
    """Redirect `file`, whose reader has closed the pipe, to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def run_reporting_errors(action: Callable[[], object]) -> int:
    """Run `action` and return the exit status; print a user's error as one line."""
    try:
        action()
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        discard_standard_output(sys.stdout)
    except (KnotError, OSError) as error:
        print_error(error)
        return 1
    return 0
