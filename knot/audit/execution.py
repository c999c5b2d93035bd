"""Run the audit of one validated record."""

import logging
from functools import partial
from typing import Any

import pqeid
from knot.audit.answers import generate_reply, needs_generated_answer, select_answers
from knot.audit.claims import find_claims
from knot.audit.contrast import ANSWER_MARGIN, score_contrast
from knot.audit.findings import build_game_fields, certify_signs, classify_answer_dividend
from knot.audit.planning import AuditDesign, design_audit
from knot.audit.results import AUDIT_FORMAT, AuditedPassage, AuditResult, EvidenceUnit, PassageLink
from knot.audit.statements import audit_statements, design_statement_audit
from knot.config import AuditOptions
from knot.errors import KnotError
from knot.records import Record, Unit
from knot.teachers.base import RecordRejectedError, Reply, Teacher, TeacherError

log = logging.getLogger(__name__)


def run_audit(teacher: Teacher, record: Record, options: AuditOptions, seed: int) -> AuditResult:
    """Return the audit of `record`, or a skipped result if `teacher` cannot audit it.

    Raises:
        TeacherError: The teacher failed for a reason that is not specific to `record`.
    """
    if not record.texts:
        return AuditResult.from_skipped_record(record, "has no units and no context")
    try:
        teacher.check_readable(record)
        return _run_game(teacher, record, options, seed)
    except RecordRejectedError as error:
        return AuditResult.from_skipped_record(record, str(error))
    except TeacherError:
        raise
    except KnotError as error:  # The selected answers can add groupings, and exceed a limit.
        return AuditResult.from_skipped_record(record, f"cannot be audited: {error}")


def _run_game(teacher: Teacher, record: Record, options: AuditOptions, seed: int) -> AuditResult:
    """Audit the statements of the logged response or the teacher's own, or else two answers."""
    previous_calls = teacher.calls
    generated_reply = generate_reply(teacher, record) if needs_generated_answer(record) else None
    answered = record.replace(response=generated_reply.text) if generated_reply else record
    if not find_claims(answered):
        return _audit_answers(teacher, record, generated_reply, options, seed)
    # A reply may be requested again with a higher token limit, or be cached.
    generation_calls = max(1, teacher.calls - previous_calls) if generated_reply else 0
    design = design_statement_audit(answered, teacher.get_likelihood_level(), options, seed)
    _log_design(record, design.design)
    fields = audit_statements(
        teacher, answered, design, options.margin, is_generated=generated_reply is not None
    )
    fields["calls"] += generation_calls
    return _build_result(teacher, record, design.design, fields)


def _audit_answers(
    teacher: Teacher,
    record: Record,
    generated_reply: Reply | None,
    options: AuditOptions,
    seed: int,
) -> AuditResult:
    if not teacher.capabilities.scores_first_token:
        raise RecordRejectedError(
            "has no response of a sentence or more, and the teacher cannot compare short answers"
        )
    candidates = select_answers(teacher, record, generated_reply)
    design = design_audit(record, candidates.answers, options, seed)
    _log_design(record, design)
    scores = score_contrast(teacher, record, candidates.answers, design.plan.prompts)
    margin = options.margin or ANSWER_MARGIN
    audit = pqeid.audit(design.plan, lambda _: scores.log_odds, margin=margin)
    signs = certify_signs(audit, scores.letter_probabilities)
    fields = build_game_fields(audit, signs, partial(classify_answer_dividend, audit, signs))
    calls = candidates.calls + design.calls
    fields |= {"answers": candidates.answers, "game": audit.game, "calls": calls}
    return _build_result(teacher, record, design, fields)


def _log_design(record: Record, design: AuditDesign) -> None:
    plan, unit_count = design.plan, len(design.plan.family.reference)
    depth = "exact" if plan.complete else f"to order {plan.max_order}"
    log.info("%s: %d units, %s, %d calls.", record.id, unit_count, depth, design.calls)


def _build_result(
    teacher: Teacher, record: Record, design: AuditDesign, game_fields: dict[str, Any]
) -> AuditResult:
    plan, family = design.plan, design.plan.family
    return AuditResult(
        id=record.id,
        question=record.question,
        condition=pqeid.CONDITION,
        passages=[_describe_passage(unit) for unit in record.passages],
        units=[EvidenceUnit(passages=passages) for passages in family.reference],
        links=_describe_links(design),
        groupings=len(family.partitions),
        groupings_truncated=family.truncated,
        exact=plan.complete,
        max_order=plan.max_order,
        teacher=teacher.describe(),
        format_version=AUDIT_FORMAT,
        **game_fields,
    )


def _describe_passage(unit: Unit) -> AuditedPassage:
    id_field = {} if unit.external_id is None else {"id": unit.external_id}
    return AuditedPassage(text=unit.text, source=unit.source, **id_field)


def _describe_links(design: AuditDesign) -> list[PassageLink]:
    units = design.plan.family.reference
    unit_by_passage = {passage: index for index, unit in enumerate(units) for passage in unit}
    return [
        PassageLink(
            passages=(first, second),
            merged=unit_by_passage[first] == unit_by_passage[second],
            reason=reason,
        )
        for (first, second), reason in sorted(design.linkage.reasons.items())
    ]
