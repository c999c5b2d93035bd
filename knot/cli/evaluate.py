"""`knot evaluate`."""

import logging

from knot.cli.job import Job
from knot.config import CheckpointOptions, validate_config
from knot.errors import KnotError
from knot.runtime.extensions import resolve_target
lazy from knot.evaluation.run import evaluate_estimator
lazy from knot.reporting.evaluation_text import format_evaluation

log = logging.getLogger(__name__)


def run_job(job: Job) -> None:
    if "checkpoint" not in job.config:
        raise KnotError("this command needs checkpoint=...")
    overrides = dict(job.config)
    options = {name: overrides.pop(name) for name in CheckpointOptions.model_fields}
    models = validate_config(CheckpointOptions, options)
    head = resolve_target(models.head).func if models.head else None
    result = evaluate_estimator(models.checkpoint, config=overrides, head=head, context=job)
    job.print_result(job.heading + format_evaluation(result.metrics))
    log.info("Report: %s/report.html", result.output_dir)
