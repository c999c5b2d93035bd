"""Print each record's result, and write the page of `--html`."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple, TextIO

from knot.cli.console import discard_standard_output
from knot.cli.scoring_session import Task
from knot.page.entries import PageEntry
from knot.page.rendering import write_page

log = logging.getLogger(__name__)


class RecordOutput(NamedTuple):
    """One record's standard output, and its page entry, which is empty without `--html`."""

    text: str
    entry: PageEntry


def _print_and_yield_entries(outputs: Iterable[RecordOutput], file: TextIO) -> Iterator[PageEntry]:
    for output in outputs:
        try:
            print(output.text, file=file, flush=True)
        except BrokenPipeError:  # The page is completed even if a reader such as `head` exits.
            discard_standard_output(file)
        yield output.entry


def write_outputs(task: Task, outputs: Iterable[RecordOutput]) -> None:
    """Print each of `outputs` as it is computed, and write them to `task.html` if that is set."""
    file = sys.stdout
    # Standard output holds results only, even if a teacher function prints.
    with redirect_stdout(sys.stderr):
        if task.html is None:
            for output in outputs:
                print(output.text, file=file, flush=True)
        else:
            title = "standard input" if task.file == "-" else Path(task.file).name
            write_page(task.html, _print_and_yield_entries(outputs, file), title)
            log.info("Page: %s", task.html)
