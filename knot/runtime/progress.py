"""Progress bars on standard error."""

import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

_DELAY_SECONDS = 2
_OPTIONS: dict[str, Any] = {"delay": _DELAY_SECONDS, "smoothing": 0.05}


class _DelayedProgressBar(tqdm):  # type: ignore[type-arg]
    """`tqdm.write` redraws every bar, even one whose delay has not elapsed."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict["elapsed"] >= _DELAY_SECONDS:
            super().display(msg, pos)


# Applied when a model is loaded, since setting it in transformers would import that library.
loading_bars_disabled = threading.Event()


def disable_progress_bars() -> None:
    _OPTIONS["disable"] = True


def create_progress_bar(stage: str, total: int | None, unit: str = "question") -> tqdm[Any]:
    """Return a bar that appears only after a delay, and is redrawn rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return _DelayedProgressBar(desc=stage, total=total, unit=unit, mininterval=interval, **_OPTIONS)


def iter_with_progress[Item](
    title: str, items: Iterable[Item], total: int, unit: str = "question"
) -> Iterator[Item]:
    with create_progress_bar(title, total, unit) as progress_bar:
        for item in items:
            yield item
            progress_bar.update()
