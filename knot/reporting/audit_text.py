"""Format an audit's result as text, for the terminal and the HTML page."""

from collections import Counter
from collections.abc import Iterator, Sequence

from knot.audit.results import LIKELIHOOD_GAMES, AuditResult, Dividend, Finding, Game, GameAudit
from knot.reporting.escaping import escape_terminal_text

_MAX_FINDINGS_PER_KIND = 4
_MAX_LINKS = 10
_MAX_PASSAGE_LENGTH = 110
_FINDING_HEADINGS = {
    Finding.CARRIES: "Enough alone",
    Finding.LEANS: "Leaning one way, weakly or not enough alone",
    Finding.TOGETHER: "Enough only together",
    Finding.REPEAT: "Repeating each other",
    Finding.REINFORCE: "Reinforcing each other",
    Finding.OPPOSE: "Opposing each other",
    Finding.INTERACT: "Changing each other's effect",
}
_STATEMENT_HEADINGS = _FINDING_HEADINGS | {Finding.LEANS: "Not enough alone"}
NO_FINDING = "No finding: no passage or set of passages has a certified effect in its favour."


def format_audit(result: AuditResult) -> str:
    """Return `result` as lines for a terminal, with control characters escaped."""
    lines = [f"{result.id}: {result.question}"]
    if result.skipped is not None:
        lines.append(f"Skipped: it {result.skipped}.")
    else:
        lines += [
            *format_header(result),
            "",
            format_units_heading(result),
            *_iter_unit_lines(result),
        ]
        lines += [f"  {line}" for line in format_links(result)]
        if result.response is None:
            lines += _iter_finding_lines(result)
        else:
            lines += _iter_statement_lines(result)
        lines += ["", *format_footer(result)]
    return "\n".join(map(escape_terminal_text, lines)) + "\n"


def format_units(units: Sequence[int]) -> str:
    """Return the unit indices `units` as, for example, "U0 + U2"."""
    return " + ".join(f"U{unit}" for unit in units)


def format_units_heading(result: AuditResult) -> str:
    """Return the heading of the list of units, which names what their values are for."""
    return (
        "Units, with values for all statements together" if len(result.statements) > 1 else "Units"
    )


def format_passage_label(result: AuditResult, index: int) -> str:
    """Return the passage's `index`, followed by the caller's id for it if there is one."""
    passage_id = result.passages[index].id
    return f"[{index}]" if passage_id is None else f"[{index}] ({passage_id})"


def format_header(result: AuditResult) -> list[str]:
    """Return the sentences that describe the game, the order and the cost of `result`."""
    depth = "Exact" if result.exact else f"Exact for sets up to size {result.max_order}"
    advice = "" if result.exact else " A higher audit.max_calls goes further."
    return [
        f"Game: {result.game}. {_describe_signs(result)}",
        f"{depth}, averaged over every order of presentation; {result.calls:,} calls.{advice}",
    ]


def format_scale(audit: GameAudit) -> str:
    """Return the sentence with the baseline and the margin of a statement or a whole response."""
    name = "log-likelihood is" if audit.game in LIKELIHOOD_GAMES else "log-odds are"
    return f"With no passage the {name} {audit.baseline:+.2f}; the margin is {audit.margin:.3g}."


def format_footer(result: AuditResult) -> list[str]:
    """Return the sentences that count the certified signs of `result` and state their condition."""
    dividends = [*audit.dividends for audit in result.game_audits]
    reasons = Counter(dividend.reason for dividend in dividends if dividend.sign is None)
    total = len(dividends)
    margin = f"{result.margin:g}" if result.response is None else "the margin"
    truncation = "; more are in doubt" if result.groupings_truncated else ""
    lines = [
        f"{total - reasons.total()} of {total} signs are certified beyond {margin}.",
        *(f"No sign for {count}: {reason}." for reason, count in reasons.most_common()),
        f"{result.condition.removesuffix('.')} ({result.groupings} tested{truncation}).",
    ]
    warning = result.describe_warning()
    return [warning, *lines] if warning else lines


def format_links(result: AuditResult) -> list[str]:
    """Return a sentence for each link of `result`. Of the uncertain links, only the first few."""
    uncertain_links = [link for link in result.links if not link.merged]
    omitted_pairs = {link.passages for link in uncertain_links[_MAX_LINKS:]}
    lines = [
        f"Passages {link.passages[0]} and {link.passages[1]} "
        f"{'are' if link.merged else 'may be'} one unit: {link.reason}."
        for link in result.links
        if link.passages not in omitted_pairs
    ]
    if omitted_pairs:
        lines.append(f"{len(omitted_pairs):,} more pairs may be one unit; audit.jsonl lists them.")
    return lines


def format_findings(audit: GameAudit) -> dict[str, list[str]]:
    """Return the sentences for the strongest findings of each kind in `audit`, by heading."""
    sentences_by_heading = {}
    has_two_answers = audit.game == Game.ANSWERS
    format_finding = _format_answer_finding if has_two_answers else _format_statement_finding
    for finding, heading in (_FINDING_HEADINGS if has_two_answers else _STATEMENT_HEADINGS).items():
        entries = [format_finding(audit, d) for d in audit.dividends if d.finding is finding]
        sentences = [sentence for _, sentence in sorted(entries, reverse=True)]
        if (omitted_count := len(sentences) - _MAX_FINDINGS_PER_KIND) > 0:
            sentences[_MAX_FINDINGS_PER_KIND:] = [f"and {omitted_count} weaker"]
        if sentences:
            sentences_by_heading[heading] = sentences
    return sentences_by_heading


def _describe_signs(result: AuditResult) -> str:
    if result.game in LIKELIHOOD_GAMES:
        return "Values are in nats, and positive makes the text more probable."
    if result.game == Game.DENIAL:
        return "Positive favours the statement, negative its denial."
    first, second = result.answers
    return (
        f'Positive favours "{first}", negative "{second}"; '
        f"with no passage the log-odds are {result.baseline:+.2f}."
    )


def _iter_finding_lines(audit: GameAudit) -> Iterator[str]:
    for heading, sentences in format_findings(audit).items():
        yield from (heading, *(f"  {sentence}" for sentence in sentences))


def list_sections(result: AuditResult) -> list[tuple[str, str, GameAudit]]:
    """Return the title, the text and the audit of each statement, or of the whole response."""
    sections: list[tuple[str, str, GameAudit]] = [
        (f"Statement {number}", statement.text, statement)
        for number, statement in enumerate(result.statements, 1)
    ]
    return sections or [("Response", result.answers[0], result)]


def format_excerpts(result: AuditResult, audit: GameAudit) -> list[str]:
    """Return the start of the first passage of each unit that has a finding in `audit`."""
    units = sorted({*dividend.units for dividend in audit.dividends if dividend.finding})
    return [f"U{u}: {_format_excerpt(result, result.units[u].passages[0])}" for u in units]


def _iter_statement_lines(result: AuditResult) -> Iterator[str]:
    for title, text, audit in list_sections(result):
        lines = [format_scale(audit), *(list(_iter_finding_lines(audit)) or [NO_FINDING])]
        yield from ("", f"{title}: {text}", *(f"  {line}" for line in lines))


def _format_statement_finding(audit: GameAudit, dividend: Dividend) -> tuple[float, str]:
    """Return the magnitude of the finding of `dividend`, and its sentence."""
    units, value = format_units(dividend.units), dividend.value
    effects = {unit: audit.dividends[unit].value for unit in dividend.units}
    if len(effects) == 1:
        return abs(value), f"{units}{' for the denial' if value < 0 else ''} ({value:+.2f})"
    gain = sum(d.value for d in audit.dividends if effects.keys() >= set(d.units))
    if dividend.finding is Finding.OPPOSE:
        weaker, stronger = sorted(effects, key=effects.__getitem__)
        change = f"from {effects[stronger]:+.2f} to {gain:+.2f}"
        return effects[stronger] - gain, f"U{weaker} lowers the effect of U{stronger} {change}"
    alone = ", ".join(f"{effect:+.2f}" for effect in effects.values())
    magnitude = gain if dividend.finding is Finding.TOGETHER else abs(value)
    return magnitude, f"{units}: {gain:+.2f} together; {alone} alone"


def _format_answer_finding(result: GameAudit, dividend: Dividend) -> tuple[float, str]:
    """Return the magnitude of the finding of `dividend`, and its sentence."""

    def format_answer(log_odds: float) -> str:
        return f'"{result.answers[1 if log_odds < 0 else 0]}"'

    units, value = format_units(dividend.units), dividend.value
    if dividend.finding is Finding.OPPOSE:
        effects = {unit: result.dividends[unit].value for unit in dividend.units}
        parts = (f"U{unit} for {format_answer(e)} ({e:+.2f})" for unit, e in effects.items())
        return min(map(abs, effects.values())), ", ".join(parts)
    if dividend.finding is Finding.REPEAT:
        overlap = f"together {abs(value):.2f} less than their sum"
        return abs(value), f"{units}, both for {format_answer(-value)}: {overlap}"
    return abs(value), f"{units} for {format_answer(value)} ({value:+.2f})"


def _iter_unit_lines(result: AuditResult) -> Iterator[str]:
    for unit_index, unit in enumerate(result.units):
        line = f"  U{unit_index}"
        if result.shapley:
            line += f"  Shapley {result.shapley[unit_index]:+z.2f}"
        if result.shapley_intervals and not result.exact:
            low, high = result.shapley_intervals[unit_index]
            line += f" (sampled, {low:+.2f} to {high:+.2f})"
        yield line
        for index in unit.passages:
            yield f"    {_format_excerpt(result, index)}"


def _format_excerpt(result: AuditResult, index: int) -> str:
    passage = result.passages[index]
    ellipsis = "..." if len(passage.text) > _MAX_PASSAGE_LENGTH else ""
    source = f" ({passage.source})" if passage.source else ""
    label = format_passage_label(result, index)
    return f"{label} {passage.text[:_MAX_PASSAGE_LENGTH]}{ellipsis}{source}"
