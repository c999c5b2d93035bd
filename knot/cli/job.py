"""One Hydra job, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knot.runtime.run_directory import RunContext


@dataclass(frozen=True, kw_only=True)
class Job(RunContext):
    """`config` is the composed config, and `heading` precedes the job's output in a sweep."""

    config: dict[str, Any]
    heading: str = ""

    def print_result(self, result: object) -> None:
        """Print `result` to standard output, on rank 0 only."""
        if self.distributed_context.is_global_zero:
            print(result, flush=True)


# Returns the directory with the job's `metrics.json`, if a sweep is to rank the job.
Command = Callable[[Job], Path | None]
