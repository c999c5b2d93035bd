"""The `knot audit` command."""

import json
import logging

from knot.audit.api import AuditBatch
from knot.audit.contrast import ANSWER_MARGIN
from knot.cli.job import Job
from knot.config import AuditConfig, validate_config
from knot.reporting.audit_page import render_audit_page
from knot.reporting.audit_text import format_audit
from knot.runtime.run_directory import lock_run_directory
from knot.runtime.storage import hash_values, write_text
from knot.teachers.factory import create_teacher, log_teacher_usage

log = logging.getLogger(__name__)


def run_job(job: Job, file: str, *, columns: dict[str, str], as_json: bool) -> None:
    """Audit the records of `file`, print each result, and write audit.jsonl and audit.html."""
    config = validate_config(AuditConfig, job.config)
    batch = AuditBatch(file, config=config.audit, seed=config.seed, columns=columns)
    teacher = create_teacher(config, job.distributed_context.size)
    pending_results = batch.iter_results(teacher, job.distributed_context)
    identity = {
        "seed": config.seed,
        # Stored runs hold the default margin as its value for short answers.
        "audit": config.audit.model_dump() | {"margin": config.audit.margin or ANSWER_MARGIN},
        "teacher": teacher.describe() | {"window": teacher.window},
        "records": hash_values([record.to_json() for record in batch.records]),
    }
    with lock_run_directory(job, config.output_dir, "audit", "audit", identity) as directory:
        results, lines = [], []
        for result in pending_results:
            results.append(result)
            lines.append(json.dumps(result.to_dict()))
            job.print_result(lines[-1] if as_json else format_audit(result))
        log_teacher_usage(teacher, job.distributed_context)
        directory.write_on_rank_zero(
            "audit.jsonl", lambda path: write_text(path, "\n".join(lines) + "\n")
        )
        directory.write_on_rank_zero(
            "audit.html", lambda path: write_text(path, render_audit_page(results))
        )
        log.info("Page: %s", directory.path / "audit.html")
