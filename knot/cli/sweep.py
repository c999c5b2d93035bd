"""The outcomes of a sweep's jobs, which may run on other machines, and the final table."""

import os
import sys
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from shutil import rmtree
from typing import Any, ClassVar

from hydra.experimental.callback import Callback

from knot.cli.console import print_error
from knot.errors import KnotError, summarize_error
from knot.reporting import sweep
from knot.runtime.storage import hash_values, read_json, write_json, write_text
lazy from knot.cli.submission import wait_for_all_submissions

_UNFINISHED = "it was stopped, or has not ended yet"


class Sweep:
    """Hydra returns nothing from a sweep's jobs, so each job writes its outcome to a file."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.name = f"sweep-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self._entries = directory.absolute() / f".{self.name}"
        self._submitted: dict[int, dict[str, Any]] = {}

    def add_submitted_job(self, number: int, overrides: list[str], log_file: Path) -> None:
        """Count a job that a scheduler has accepted as failed, until it records an outcome."""
        prefixes = ("hydra.", "hydra/")
        overrides = [item for item in overrides if not item.lstrip("+~").startswith(prefixes)]
        self._submitted[number] = {"overrides": overrides, "problem": _UNFINISHED, "log": log_file}

    def _read_entries(self) -> list[dict[str, Any]]:
        entries = {int(path.stem): read_json(path) for path in self._entries.glob("*.json")}
        for number, submitted in self._submitted.items():
            entry = entries.setdefault(number, submitted)
            if "problem" in entry and submitted["log"].exists():
                entry["problem"] += f"; see {submitted['log']}"
        return [entries[number] for number in sorted(entries)]

    def run_job(
        self, number: int, overrides: list[str], launch_job: Callable[[], Path | None]
    ) -> None:
        """Run one job and record its outcome. A failure does not stop the other jobs."""

        def write_outcome(**outcome: str | None) -> None:
            if os.environ.get("SLURM_PROCID", "0") == "0":  # A job may have several tasks.
                write_json(self._entries / f"{number:06}.json", {"overrides": overrides} | outcome)

        write_outcome(problem=_UNFINISHED)
        try:
            directory = launch_job()
            write_outcome(directory=str(directory) if directory else None)
        except (KnotError, OSError) as error:
            print_error(error)
            write_outcome(problem=str(error))
        except Exception as error:
            traceback.print_exc()
            write_outcome(problem=f"{type(error).__name__}: {summarize_error(error)}")

    def report_results(self) -> None:
        """Print and store the results of the finished jobs, and raise if any job failed."""
        entries = self._read_entries()
        rmtree(self._entries, ignore_errors=True)
        override_counts = Counter(item for entry in entries for item in set(entry["overrides"]))
        jobs, labels, failures = [], set(), []
        for entry in entries:
            varied_overrides = [
                item for item in entry["overrides"] if override_counts[item] < len(entries)
            ]
            if "problem" in entry:
                failures.append(f"job {' '.join(varied_overrides) or 1} failed: {entry['problem']}")
            elif entry["directory"]:
                metrics = read_json(Path(entry["directory"], "metrics.json"))
                pairs = (item.lstrip("+").partition("=")[::2] for item in varied_overrides)
                options = {name: value.strip("'") for name, value in pairs}
                jobs.append(
                    sweep.FinishedJob(
                        options, entry["directory"], sweep.extract_final_metrics(metrics)
                    )
                )
                labels.add(hash_values(metrics["labels"], metrics["teacher"]))
        if jobs:
            mixed = ["The jobs have different labels, so a lower error may mean easier ones."]
            self._write_report(jobs, mixed if len(labels) > 1 else [], failures)
        for failure in failures:
            print_error(failure)
        if failures:
            raise KnotError(
                f"{len(failures)} of {len(entries)} jobs failed; the same command repeats those"
            )

    def _write_report(
        self, jobs: list[sweep.FinishedJob], notes: list[str], failures: list[str]
    ) -> None:
        table, figure = sweep.build_ranking_table(jobs), sweep.plot_sweep(jobs)
        notes = [*notes, f"The best job on dev is {sweep.sort_jobs(jobs)[0].directory}"]
        print("", table, *notes, sep="\n", flush=True)
        stem = self.directory / self.name
        write_text(stem.with_suffix(".csv"), sweep.format_sweep_csv(jobs))
        write_text(
            stem.with_suffix(".html"), sweep.render_sweep_page([table, figure], notes + failures)
        )
        if figure:
            write_text(stem.with_suffix(".svg"), figure.svg)
        print(f"Sweep: {stem}.html and .csv", file=sys.stderr)


class SweepCallback(Callback):
    """Hydra calls this in the launching process, once it knows that the command is a sweep."""

    sweeps: ClassVar[list[Sweep]] = []
    exit_stack: ClassVar[ExitStack] = ExitStack()

    def on_multirun_start(self, config: Any, **_: Any) -> None:
        self.sweeps.append(started := Sweep(Path(config.hydra.sweep.dir)))
        if "submitit" in config.hydra.launcher._target_:
            self.exit_stack.enter_context(wait_for_all_submissions(started.add_submitted_job))
