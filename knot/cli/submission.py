"""Wait for every job of a submitit launcher, including those after a job that was killed."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from hydra.core.utils import JobReturn, JobStatus

from knot.errors import KnotError, summarize_error

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1, 30
_LIST_QUEUE = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]


def _list_queued_jobs() -> set[str] | None:
    """Return the ids of the user's unfinished Slurm jobs, or None if `squeue` fails."""
    try:
        process = subprocess.run(_LIST_QUEUE, capture_output=True, text=True, check=True)
    except OSError, subprocess.CalledProcessError:
        return None
    return set(process.stdout.split())


def wait_for_jobs(jobs: Sequence[submitit.Job[Any]]) -> None:
    """Return once all `jobs` have ended, with or without a result.

    submitit asks `sacct`, which never reports a killed job on a cluster without accounting. It is
    used only for jobs that `squeue` has not listed, such as those sent to another cluster.
    """
    slurm_ids = {job.job_id for job in jobs if isinstance(job, submitit.SlurmJob)}
    start, was_queued = time.monotonic(), False
    while True:
        queued_ids = _list_queued_jobs() if slurm_ids else None
        if queued_ids and queued_ids & slurm_ids:
            was_queued = True
        elif (was_queued and queued_ids is not None) or all(job.done() for job in jobs):
            return
        time.sleep(min(_MIN_POLL_SECONDS + (time.monotonic() - start) / 20, _MAX_POLL_SECONDS))


class _EndedJob:
    """Outcomes reach the sweep through files, so Hydra gets no error that would end it."""

    def results(self) -> list[JobReturn]:
        return [JobReturn(status=JobStatus.COMPLETED)]


@contextmanager
def wait_for_all_submissions(add_job: Callable[[int, list[str], Path], None]) -> Iterator[None]:
    """Replace the executor of Hydra's submitit launcher, which raises at the first killed job.

    Hydra accepts only launchers from its plugin packages, so a subclass cannot be used instead.

    Args:
        add_job: receives the number, the overrides and the log file of each submitted job.
    """
    executor_class = submitit.AutoExecutor

    class BlockingExecutor:
        def __init__(self, **options: Any) -> None:
            with _convert_submission_errors():
                self._executor = executor_class(**options)
            self.update_parameters = self._executor.update_parameters

        def map_array(self, launcher: Any, *arguments: Any) -> list[_EndedJob]:
            with _convert_submission_errors():
                jobs = self._executor.map_array(launcher, *arguments)
            for job, overrides, _, number, *_ in zip(jobs, *arguments, strict=True):
                add_job(number, overrides, job.task(0).paths.stderr)
            wait_for_jobs(jobs)
            return [_EndedJob() for _ in jobs]

    vars(submitit)["AutoExecutor"] = BlockingExecutor
    try:
        yield
    finally:
        vars(submitit)["AutoExecutor"] = executor_class


@contextmanager
def _convert_submission_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise KnotError(f"cannot submit the jobs: {summarize_error(error)}") from None
