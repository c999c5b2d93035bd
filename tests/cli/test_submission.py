"""Waiting for the jobs of a submitit launcher, with local processes and a mock Slurm queue."""

import shutil
from pathlib import Path

import pytest
import submitit

from knot.cli import submission
from knot.cli.sweep import Sweep


@pytest.mark.slow
def test_killed_job_does_not_end_wait_for_later_job():
    def run_job(overrides, _, number):
        import os
        import time

        if number == 0:
            os.kill(os.getpid(), 9)
        time.sleep(1.5)
        Path("finished").write_text(overrides[0])

    sweep, executor_class = Sweep(Path()), submitit.AutoExecutor
    overrides = [["x=0", "hydra/launcher=submitit_local"], ["x=1"]]
    with submission.wait_for_all_submissions(sweep.add_submitted_job):
        executor = submitit.AutoExecutor(cluster="local", folder="logs/%j")
        executor.map_array(run_job, overrides, ["", ""], [0, 1])
    assert Path("finished").read_text() == "x=1" and submitit.AutoExecutor is executor_class
    sweep.run_job(1, ["x=1"], lambda: None)
    killed, finished = sweep._read_entries()
    assert killed["overrides"] == ["x=0"] and "problem" not in finished
    assert Path(killed["problem"].partition("; see ")[2]).is_file()


@pytest.mark.parametrize(
    ("listings", "accounting_poll_count"),
    [
        ([{"7_0", "7_1"}, {"7_1"}, None, {"7_1"}, {"8"}], None),  # None: squeue fails.
        ([set(), None, set()], 3),  # The jobs are on another cluster.
    ],
)
def test_wait_for_jobs_ends_with_queue_or_accounting(listings, accounting_poll_count, monkeypatch):
    remaining = listings.copy()
    monkeypatch.setattr(submission, "_list_queued_jobs", lambda: remaining.pop(0))
    monkeypatch.setattr(submission.time, "sleep", lambda _: None)
    monkeypatch.setattr(
        submitit.SlurmJob, "done", lambda _: len(listings) - len(remaining) == accounting_poll_count
    )
    submission.wait_for_jobs([submitit.SlurmJob("logs", name) for name in ("7_0", "7_1")])
    assert not remaining


def test_sweep_without_slurm_exits_with_one_line(knot, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    executor_class = submitit.AutoExecutor
    err = knot("label", "-m", "hydra/launcher=submitit_slurm", "seed=0,1", status=1).err
    assert err.startswith("knot: cannot submit the jobs") and "srun" in err and err.count("\n") == 1
    assert submitit.AutoExecutor is executor_class
