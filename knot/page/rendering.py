"""Render page entries as one HTML file that needs no network, or as a notebook's output."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from knot.page.entries import PageEntry, PageResult, create_page_entry
from knot.runtime.formatting import get_template_environment
from knot.runtime.storage import write_atomically

# They run as one module, in this order.
_SCRIPT_FILES = ("elements.js", "passages.js", "record.js", "navigation.js")


def _read_inline_source(*names: str) -> dict[str, str]:
    """Return the joined text of the files `names`, and its hash for a Content-Security-Policy."""
    text = "\n".join((files("knot.page") / "templates" / name).read_text("utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": text, "hash": f"sha256-{digest}"}


def _iter_template(name: str, **values: Any) -> Iterator[str]:
    for part in get_template_environment("knot.page").get_template(name).generate(**values):
        yield part.encode(errors="backslashreplace").decode()  # Paths can have lone surrogates.


def _iter_page(
    entries: Iterable[PageEntry], title: str, static_entry: PageEntry | None = None
) -> Iterator[str]:
    """`static_entry` is shown where scripts do not run."""
    return _iter_template(
        "page.html",
        entries=entries,
        title=title,
        static_entry=static_entry,
        style=_read_inline_source("page.css"),
        script=_read_inline_source(*_SCRIPT_FILES),
    )


def _render_entry(entry: PageEntry) -> str:
    return "".join(_iter_page([entry], entry["question"], entry))


def write_page(path: Path, entries: Iterable[PageEntry], title: str) -> None:
    """Write the page atomically, holding one entry in memory at a time.

    Args:
        path: the HTML file.
        entries: the records, in the order of the page's list.
        title: the page's title.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(part.encode() for part in _iter_page(entries, title))


def render_result_page(result: PageResult) -> str:
    """Return the page of one `result`."""
    return _render_entry(create_page_entry(result))


def render_notebook_output(result: PageResult) -> str:
    """Return the page of `result` in a sandboxed frame, with a static fallback for sanitizers."""
    entry = create_page_entry(result)
    return "".join(_iter_template("notebook.html", entry=entry, page=_render_entry(entry)))
