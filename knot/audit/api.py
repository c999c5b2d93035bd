"""The public functions that audit records."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from knot.audit.answers import count_selection_calls, needs_generated_answer
from knot.audit.claims import find_claims
from knot.audit.execution import run_audit
from knot.audit.planning import design_audit
from knot.audit.results import AuditResult
from knot.audit.statements import design_statement_audit
from knot.config import AuditOptions, to_overrides, validate_config
from knot.datasets.benchmarks import convert_qacc_for_audit
from knot.datasets.columns import Columns
from knot.datasets.files import RecordSource, iter_records, read_records
from knot.errors import KnotError, check_minimum
from knot.records import Record
from knot.runtime.distributed import DistributedContext
from knot.runtime.storage import PathLike
from knot.teachers.base import Teacher
from knot.teachers.protocol import LikelihoodLevel

log = logging.getLogger(__name__)

_RECORDS_PER_BLOCK = 4

Options = AuditOptions | Mapping[str, Any] | None


def audit_record(
    record: Record | Mapping[str, Any] | PathLike,
    teacher: Teacher,
    *,
    config: Options = None,
    seed: int = 0,
    columns: Columns | None = None,
) -> AuditResult:
    """Measure which passages of one record determine the teacher's answer, alone or together.

    A response of a sentence or more is audited statement by statement.

    Args:
        record: A Record, a mapping in any log layout, or the path of a file with one record.
        teacher: A teacher that gives log-probabilities.
        config: An AuditOptions, or a mapping of the fields that differ from the defaults.
        seed: The seed of the sampled Shapley values.
        columns: The source's name for each record field that is not recognized by default.

    Returns:
        The result. If the teacher cannot audit the record, `skipped` gives the reason.

    Raises:
        KnotError: An argument is invalid, or the teacher gives no log-probabilities.
    """
    source = record if isinstance(record, str | os.PathLike) else [record]
    batch = AuditBatch(source, config=config, seed=seed, columns=columns)
    if len(batch.records) > 1:
        raise KnotError(f"{source} has {len(batch.records):,} records; use audit_records")
    [result] = batch.iter_results(teacher)
    return result


def audit_records(
    records: RecordSource,
    teacher: Teacher,
    *,
    config: Options = None,
    seed: int = 0,
    columns: Columns | None = None,
) -> list[AuditResult]:
    """Audit several records. All are validated, and the cost is logged, before the first call.

    Args:
        records: The path of a file of records, or an iterable of Record objects or mappings.
        teacher: A teacher that gives log-probabilities.
        config: An AuditOptions, or a mapping of the fields that differ from the defaults.
        seed: The seed of the sampled Shapley values.
        columns: The source's name for each record field that is not recognized by default.

    Returns:
        One result per record, in order, including the skipped records.

    Raises:
        KnotError: An argument is invalid, or the teacher gives no log-probabilities.
    """
    batch = AuditBatch(records, config=config, seed=seed, columns=columns)
    return list(batch.iter_results(teacher))


class AuditBatch:
    """Records that are validated for an audit. The constructor needs no teacher.

    The arguments are those of `audit_records`.

    Attributes:
        records: The records, limited to the first `config.questions`.
    """

    def __init__(
        self,
        records: RecordSource,
        *,
        config: Options = None,
        seed: int = 0,
        columns: Columns | None = None,
    ) -> None:
        self.options = validate_config(AuditOptions, to_overrides(config))
        self.seed = check_minimum("seed", seed, 0)
        if isinstance(records, str | os.PathLike):
            name = str(records)
            source = read_records(
                records, columns, convert_row=_convert_qacc_row, warn_missing_response=False
            )
        else:
            name, source = "the input", iter_records(records, columns, warn_missing_response=False)
        entries = list(islice(source, self.options.questions))
        self.records = [record for _, record in entries]
        self._entries = [(location, record) for location, record in entries if record.texts]
        if not self._entries:
            raise KnotError(f"no record of {name} has `units` or `context`")
        # Token scores are the cheapest, so a record that fails here fails with any teacher.
        self._token_level_calls = self._estimate_total_calls("tokens")

    def iter_results(
        self, teacher: Teacher, distributed_context: DistributedContext | None = None
    ) -> Iterator[AuditResult]:
        """Check `teacher` and log the cost now, and return an iterator that runs the audits.

        Args:
            teacher: A teacher that gives log-probabilities.
            distributed_context: The processes that share the records; by default one.
        """
        if not isinstance(teacher, Teacher):
            raise KnotError(f"teacher must be a Teacher, such as LocalTeacher; got {teacher!r:.60}")
        teacher.set_auto_dtype("float32")
        calls = self._check_teacher(teacher)
        if (dtype := teacher.identity.get("dtype")) in ("bfloat16", "float16"):
            log.warning(
                "Rounding in %s can exceed audit.margin and give wrong signs; "
                "set the teacher's dtype to float32.",
                dtype,
            )
        log.info("Auditing %d questions takes about %s calls.", len(self.records), f"{calls:,}")

        def audit_shard(records: Sequence[Record]) -> Iterator[AuditResult]:
            return (run_audit(teacher, record, self.options, self.seed) for record in records)

        context = distributed_context or DistributedContext()
        return map(_log_warning, context.map(audit_shard, self.records, _RECORDS_PER_BLOCK))

    def _check_teacher(self, teacher: Teacher) -> int:
        """Return the estimated calls, if `teacher` has a game for the records within the budget."""
        records = [record for _, record in self._entries]
        paragraph_count = sum(bool(find_claims(record)) for record in records)
        may_have_claims = paragraph_count or any(map(needs_generated_answer, records))
        level = teacher.get_likelihood_level() if may_have_claims else None
        may_compare = teacher.capabilities.scores_first_token and paragraph_count < len(records)
        if level is None or may_compare:
            teacher.check_scoring()
        if level == "tokens" or not paragraph_count:
            return self._token_level_calls
        return self._estimate_total_calls(level)

    def _estimate_total_calls(self, level: LikelihoodLevel | None) -> int:
        """Plan every audit, which also validates the provenance and the budget."""
        total = 0
        for location, record in self._entries:
            try:
                total += self._estimate_calls(record, level)
            except KnotError as error:
                raise KnotError(f"{location}: {error}") from None
        return total

    def _estimate_calls(self, record: Record, level: LikelihoodLevel | None) -> int:
        if find_claims(record):
            return design_statement_audit(record, level, self.options, self.seed).design.calls
        answers = record.choices if record.choices and len(record.choices) == 2 else []
        design = design_audit(record, answers, self.options, self.seed)
        return design.calls + count_selection_calls(record)


def _convert_qacc_row(row: Any, location: str) -> Any:
    is_qacc = isinstance(row, dict) and "annotation_task_id" in row
    return convert_qacc_for_audit(row, location) if is_qacc else row


def _log_warning(result: AuditResult) -> AuditResult:
    """Log a warning if `result` is skipped or attributes nothing, and return `result`."""
    if result.skipped is not None:
        log.warning("Skipped record %s: it %s.", result.id, result.skipped)
    elif warning := result.describe_warning():
        log.warning("%s: %s", result.id, warning)
    return result
