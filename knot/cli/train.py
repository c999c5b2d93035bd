"""`knot train`."""

from pathlib import Path

from knot.cli.job import Job
from knot.training.run import train_estimator
lazy from knot.reporting.evaluation_text import format_evaluation


def run_job(job: Job) -> Path:
    result = train_estimator(config=job.config, context=job)
    job.print_result(job.heading + format_evaluation(result.metrics))
    return result.output_dir
