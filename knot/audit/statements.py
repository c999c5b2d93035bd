"""Plan and run the audit of a response that has a sentence or more."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pqeid
from knot.audit import statement_scores
from knot.audit.claims import count_words, find_claims, format_contrast
from knot.audit.contrast import CALLS_PER_PROMPT, Prompts, replace_passages
from knot.audit.findings import build_game_fields, certify_signs
from knot.audit.planning import AuditDesign, design_audit
from knot.audit.results import Game, StatementAudit
from knot.audit.statement_findings import StatementClassifier
from knot.config import AuditOptions
from knot.errors import KnotError
from knot.records import Floats, Record, Statement
from knot.teachers.base import Teacher
from knot.teachers.protocol import LikelihoodLevel

# In log-odds: the odds of a statement against its denial change by a factor of e.
_DENIAL_MARGIN = 1.0


class StatementDesign(NamedTuple):
    """The game of a response's `claims`, and its prompts. `uses_prefixes` selects the scoring."""

    game: Game
    claims: list[Statement]
    design: AuditDesign
    uses_prefixes: bool = False


def design_statement_audit(
    record: Record, level: LikelihoodLevel | None, options: AuditOptions, seed: int
) -> StatementDesign:
    """Select the game and plan the prompts, without a teacher call.

    Args:
        record: A record with at least one passage and one claim.
        level: What the teacher scores in a given response.
        options: As for `design_audit`, like `seed`.

    Raises:
        KnotError: The provenance is invalid, or even order 1 exceeds a limit.
    """
    claims = find_claims(record)
    create_design = partial(design_audit, record, (), options, seed)
    if level is None:
        claim_count = len({format_contrast(claim.plain_text) for claim in claims})
        try:
            return StatementDesign(
                Game.DENIAL, claims, create_design(CALLS_PER_PROMPT * claim_count)
            )
        except KnotError as error:
            raise KnotError(f"with {claim_count} statements and their denials, {error}") from None
    design = create_design(1)
    if level == "tokens":
        return StatementDesign(Game.STATEMENT, claims, design)
    bounds = statement_scores.find_prefix_bounds(str(record.response), claims)
    with suppress(KnotError):  # The prefixes exceed the budget.
        prefix_design = create_design(len(statement_scores.list_prefix_lengths(bounds)))
        if prefix_design.plan.max_order >= min(2, design.plan.max_order):
            return StatementDesign(Game.STATEMENT, claims, prefix_design, uses_prefixes=True)
    return StatementDesign(Game.RESPONSE, claims, design)


def audit_statements(
    teacher: Teacher,
    record: Record,
    statement_design: StatementDesign,
    margin: float | None,
    *,
    is_generated: bool,
) -> dict[str, Any]:
    """Score the prompts, and return the fields of `AuditResult` that depend on the game.

    Args:
        teacher: The teacher whose likelihood level gave `statement_design`.
        record: The record with the audited response.
        statement_design: The game and the prompts.
        margin: The margin of every game; None for the default of each.
        is_generated: The teacher wrote the response.
    """
    game, claims, design, _ = statement_design
    prompts, indices = _deduplicate_prompts(teacher, record, design.plan.prompts)
    values, letters = _score_claims(teacher, record, statement_design, prompts, is_generated)

    def audit_columns(columns: slice) -> dict[str, Any]:
        return _audit_claims(
            design.plan,
            claims[columns],
            values[indices, columns].sum(axis=1),
            None if letters is None else letters[indices, columns].min(axis=1),
            margin,
        ) | {"game": game}

    statements = [
        StatementAudit(
            start=claim.start, end=claim.end, text=claim.text, **audit_columns(slice(i, i + 1))
        )
        for i, claim in enumerate([] if game is Game.RESPONSE else claims)
    ]
    return audit_columns(slice(None)) | {
        "response": record.response,
        "statements": statements,
        "calls": len(prompts) * design.calls_per_prompt,
    }


def _deduplicate_prompts(
    teacher: Teacher, record: Record, prompts: Prompts
) -> tuple[Prompts, list[int]]:
    """Return the prompts with distinct messages, and the index among them of each of `prompts`.

    Copies that a `cannot_link` separates give equal messages.
    """
    messages = [
        teacher.build_requests(replace_passages(record, prompt), [[]])[0].message
        for prompt in prompts
    ]
    prompt_by_message = dict(zip(messages, prompts, strict=True))
    index_by_message = {message: index for index, message in enumerate(prompt_by_message)}
    return list(prompt_by_message.values()), [index_by_message[message] for message in messages]


def _score_claims(
    teacher: Teacher, record: Record, design: StatementDesign, prompts: Prompts, is_generated: bool
) -> statement_scores.StatementScores:
    if design.game is Game.DENIAL:
        return statement_scores.score_denials(teacher, record, design.claims, prompts)
    if design.uses_prefixes:
        return statement_scores.score_prefixes(teacher, record, design.claims, prompts)
    spans = [(claim.start, claim.end) for claim in design.claims]
    if design.game is Game.RESPONSE:
        spans = [(0, len(str(record.response)))]
    return statement_scores.score_spans(teacher, record, spans, prompts, is_generated=is_generated)


def _audit_claims(
    plan: pqeid.Plan,
    claims: Sequence[Statement],
    scores: Floats,
    letter_probabilities: Floats | None,
    margin: float | None,
) -> dict[str, Any]:
    """Return the result fields of the game whose `scores` [prompts] are the sum over `claims`.

    `letter_probabilities` [prompts] is None for log-likelihoods.
    """
    is_log_odds = letter_probabilities is not None
    # Unrelated text shifts each word by up to about one nat, in either direction, so its effect
    # on a sum grows with the square root of the number of terms.
    margin = margin or (
        _DENIAL_MARGIN * math.sqrt(len(claims)) if is_log_odds else math.sqrt(count_words(claims))
    )
    audit = pqeid.audit(plan, lambda _: scores, margin=margin)
    signs = certify_signs(audit, letter_probabilities)
    sizes = np.array(list(map(len, plan.prompts)))
    classifier = StatementClassifier(
        audit, signs, full_score=scores[sizes == sizes.max()].mean(), is_log_odds=is_log_odds
    )
    contrast = format_contrast(" ".join(claim.plain_text for claim in claims))
    answers = contrast if is_log_odds else contrast[:1]
    return build_game_fields(audit, signs, classifier.classify_dividend) | {"answers": answers}
