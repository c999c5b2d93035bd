"""Score the encoded mentions of options by how the surrounding text treats them."""

import re

from knot.text.option_encoding import (
    LETTER,
    LETTER_BASE,
    MENTION,
    MENTION_PATTERN,
    get_option_index,
)
from knot.text.patterns import compile_lazily

REJECTION_BEFORE = compile_lazily(
    r"(?i)(?:\bnot|n't|\bnever|\bn?either|\bnor|\bthan|\binstead of|\bunlike|\bexcept|\beliminat\w+"
    r"|\bfollowed by|\bahead of|\b(?:compared|opposed|contrast) (?:to|with)"
    r"|\bconfused with|\bavoid\w*"
    r"|\brul\w+ out|\bexclud\w+|\breject\w*|\bdiscard\w*|\bover|\bno)"
    r"(?: (?:be|choose|pick|select|support|match|mention|say|of|in|an?|the))*[: ]{1,2}\Z"
)
_VERDICT = compile_lazily(
    r"""\b(?:incorrect|wrong|false|inaccurate|unsupported|irrelevant|unlikely|eliminated|dismissed
        |discarded|rejected|ruled\ out
            |excluded|contradict\w*|distractors?|fails?|(?:is|are)\ out|no(?=[.,;!\n]|$))\b|[✗✘❌🚫]
        |(?:\bnot|n't|\bcannot|\bneither|\bnone)\ (?:\w+\ ){0,3}?(?:correct|right|true|best|answer
            |supported|match|fit|consistent)\b
    |(?P<positive>\b(?:correct(?:ly)?|yes|true|matches|fits|supported|confirmed|accurate|consistent
        |(?:is|'s)\ right)\b|[✓✔✅←])""",
    re.VERBOSE | re.IGNORECASE,
)
_VERDICT_SCORE = 4
# Weaker evidence than a verdict: (pattern, weight), in the text before and after a mention.
_CUES_BEFORE = [
    (compile_lazily(rf"(?i)\b(?:{words})\b"), weight)
    for words, weight in [
        (
            r"support\w*|backs?|favou?r\w*|consistent|agrees?|best|most|only|correct|right|key"
            r"|points?|indicat\w+|suggest\w*|confirm\w*",
            2,
        ),
        (r"but|yet|however|instead|actual\w*", 1),
        (
            r"so|therefore|thus|hence|overall|ultimately|conclu\w+|leav\w+|elimination|remaining"
            r"|gives?|giving|yields?|equals|comes to|now|in fact",
            3,
        ),
        (
            r"while|(?:al)?though|whereas|might|may|could|if|tempt\w+|first|initially|considered"
            r"|some|common\w*|many|would|often|assum\w+",
            -2,
        ),
        (r"not|\w+n't|no|never|nothing|against|wrong|incorrect|mistak\w+|trap|confus\w+", -3),
    ]
]
_CUES_AFTER = [
    (compile_lazily(rf"(?i)\b(?:{words})\b"), weight)
    for words, weight in [
        (
            r"better|best|most|more \w+|stronger|closer|remains|wins|stands|exactly|directly|agrees"
            r"|aligns|the one|what (?:we|you|the question)|exception"
            r"|as (?:required|needed|asked|stated|described)",
            2,
        ),
        (
            r"would|might|could|tempting|close|plausible|other|another|different|less|too|but|if"
            r"|only",
            -1,
        ),
        (
            r"not|\w+n't|no|never|cannot|neither|nothing|nowhere|lacks?|ignores|misses|confuses"
            r"|opposite|conflicts?|refuted|nicht|pas",
            -2,
        ),
    ]
]
_CLAUSE_START = compile_lazily(
    r"[.;!?](?=\s)|(?<!owever)(?<!efore),(?= )|\n| (?=(?:but|while|whereas|so|because|since|and)\b)"
)
_OTHER_OPTIONS = compile_lazily(r"(?i)\b(?:the|all|every|no) (?:others?|rest|remaining)\b")
_REJECTION_AFTER = (
    r",? (?:(?:is|are|was|seems|would be) (?:\w+ly )?(?:not\b|incorrect|wrong|false|out\b|ruled out"
    r"|tempting)"
    r"|(?:is|are|does|can)(?:n't|'t| ?not)|(?:only )?if\b)|\?"
)
IMMEDIATE_REJECTION = compile_lazily(_REJECTION_AFTER, re.IGNORECASE)
_MENTION_REJECTION = compile_lazily(rf"(?i){MENTION}(?:{_REJECTION_AFTER})")
MENTION_GROUP = compile_lazily(
    rf"{MENTION}(?:(?:, {MENTION}){{0,25}}+(?:(?:,? (?:and|n?or) |/){MENTION})++"
    rf"|(?:, {MENTION}){{2,}}+)?"
)
CONTEXT_LENGTH = 80
# An answer is new information, which ends its clause; a contrasted option is usually a subject.
_CLAUSE_END = compile_lazily(
    r"[\"'”)]?(?: \w+)??(?:[.,;:!\n]|$| ?[(\u2013\u2014]| (?:because|since|as|which)\b)"
)
_OPERATOR_BEFORE = compile_lazily(
    r"(?:[+\u00d7÷/^]|\d ?[-\u2212x]|\\times|\\cdot|plus|minus|(?:ided|lied) by) ?[({-]?\Z"
)
_OPERATOR_AFTER = compile_lazily(
    r"[)}]? ?(?:[+\u00d7÷/^=]|[-\u2212x] ?\d|\\times|\\cdot|plus|minus|divided|multiplied)"
)
_POSITION_SCORE = 2
_CONTRAST = compile_lazily(r"(?i)\W*+(?:but|yet|however)\b")
_SET_START = compile_lazily(r"(?i)\W*+(?:(?:out )?of|between|among) \Z")
_BACK_REFERENCE = compile_lazily(
    r"\b(?:(?:so|and) (?:that|it|this)|which)(?:'s| is) the (?:\w+ )?(?:answer|one|exception)\b"
)
_LEADING_LETTERS = compile_lazily(rf"{LETTER}(?:,| and) {LETTER}")
_COMPLEMENT_LETTER = compile_lazily(rf"\bis ({LETTER})(?:[.!]|$)")
_BACK_REJECTION = compile_lazily(
    r"\bso (?:it|that|this)(?:'s| is| can| does)? ?(?:not|n?'t) (?:be |it\b|fit|apply|the answer)"
)
_APPROVAL = compile_lazily(
    r"(?i)(?<!not )(?<!n't )\b(?:correct|fits|matches|the (?:only )?one|the exception|the answer"
    r"|(?:better|best|right) (?:fit|choice|option))\b|[✓✔✅]"
)
_WORD = compile_lazily(r"[^\W\d_]++")
PREDICATE = compile_lazily(r" (?!because|since|as )[a-z]")
_SHARED_PREDICATE = compile_lazily(r" (?:are|were|all|both|each|can|do|have)\b")


def score_options(text: str) -> dict[int, int]:
    """Return how strongly `text` approves (positive) or rejects (negative) each option in it."""
    scores: dict[int, int] = {}
    for group, before, after in _split_comments(text):
        for index in _get_indices(group):
            scores[index] = scores.get(index, 0) + _score_mention(before, after)
    return scores


def find_best_scored(text: str, option_count: int) -> str | None:
    """Return the mention that `text` approves most, or the only option that it does not reject.

    Args:
        text: A response with encoded mentions.
        option_count: The number of options.
    """
    index = _find_remaining_option(text, option_count)
    if index is None:
        index = _find_best_letter(text) if re.search(LETTER, text) else _find_asserted_text(text)
    return None if index is None else chr(LETTER_BASE + index)


def _get_indices(text: str) -> list[int]:
    return [get_option_index(mention) for mention in MENTION_PATTERN.findall(text)]


def _split_comments(text: str) -> list[tuple[str, str, str]]:
    """Return each group of coordinated mentions, with the text about it before and after."""
    gaps = MENTION_GROUP.split(text)
    # The last clause before a mention is about that mention, and the rest about the previous.
    offsets = [
        max((match.start() for match in _CLAUSE_START.finditer(gap)), default=None) for gap in gaps
    ]
    offsets[-1] = None
    return [
        (
            group,
            gaps[index][offsets[index] :][-CONTEXT_LENGTH:],
            _OTHER_OPTIONS.split(gaps[index + 1][: offsets[index + 1]], maxsplit=1)[0],
        )
        for index, group in enumerate(MENTION_GROUP.findall(text))
    ]


def _score_mention(before: str, after: str) -> int:
    if REJECTION_BEFORE.search(before):
        return -_VERDICT_SCORE
    if verdict := _VERDICT.search(after):
        return _VERDICT_SCORE if verdict["positive"] else -_VERDICT_SCORE
    return _score_cues(_CUES_BEFORE, before) + _score_cues(_CUES_AFTER, after)


def _score_cues(cues: list[tuple[re.Pattern[str], int]], text: str) -> int:
    return sum(weight for cue, weight in cues if cue.search(text))


def _find_remaining_option(text: str, option_count: int) -> int | None:
    """Return the only option that is neither rejected nor in a list of all the others."""
    if option_count < 3:
        return None
    scores = score_options(text)
    # A response that starts with a list of letters and approves none of them eliminates them.
    is_elimination = _LEADING_LETTERS.match(text) and max(scores.values()) <= 0
    threshold = 0 if is_elimination else -2
    remaining = [index for index in range(option_count) if scores.get(index, 1) > threshold]
    if len(remaining) == 1 and remaining[0] not in scores:
        return remaining[0]
    for group in MENTION_GROUP.finditer(text):
        remaining = list(set(range(option_count)).difference(_get_indices(group[0])))
        if len(remaining) == 1 and "and" in group[0] and _SHARED_PREDICATE.match(text, group.end()):
            return remaining[0]
    return None


def _find_best_letter(text: str) -> int | None:
    """Return the option with the highest score, in a response that mentions a letter."""
    scores = score_options(text)
    for letter in set(_COMPLEMENT_LETTER.findall(text)):
        scores[get_option_index(letter)] += 1
    letters = {get_option_index(letter) for letter in re.findall(LETTER, text)}
    best_score = max(scores.values())
    if best_score <= -_VERDICT_SCORE or (best_score < 0 and _MENTION_REJECTION.search(text)):
        return None
    indices = {index for index, score in scores.items() if score == best_score}
    indices = indices & letters or indices
    if len(indices) > 1 and list(scores)[:3] != [0, 1, 2]:
        # An explanation that is neutral about several options states its choice first.
        groups = map(_get_indices, MENTION_GROUP.findall(text))
        indices = set(next((group for group in groups if group[0] in indices), []))
    return indices.pop() if len(indices) == 1 else None


def _find_asserted_text(text: str) -> int | None:
    """Return the option that is asserted, in a response that mentions options only by text.

    A mention scores for being first and for ending its clause, and the earliest wins a tie.
    """
    comments = _split_comments(text)
    if len(_WORD.findall(text)) < 3:
        # The response is a list of options or a plain answer, and not an explanation.
        scores = score_options(text)
        indices = [index for index, score in scores.items() if score >= 0]
        return indices[0] if len(indices) == 1 < len(scores) else None
    candidates: list[tuple[int, int | None]] = []
    has_assertion = has_final = False
    for group, before, after in comments:
        is_final = bool(_CLAUSE_END.match(after) and _WORD.search(before))
        is_coordinated = before.startswith(" and") and has_final and len(candidates) == 1
        score = _score_text_mention(before, after, is_final=is_final)
        if score is None:
            continue
        if is_final and score == 0 and (is_coordinated or (len(group) > 1 and not candidates)):
            # Several options are asserted alike, so only a later conclusion selects one.
            candidates, has_assertion = [(2 * _POSITION_SCORE, None)], True
            continue
        if len(group) > 1:
            continue
        is_first = not has_assertion and _score_cues(_CUES_BEFORE, before) >= 0
        # In "X is larger, but Y is the capital", the first clause is a concession.
        is_contrast = has_assertion and not has_final and bool(_CONTRAST.match(before))
        score += _POSITION_SCORE * (is_final + (is_first or is_contrast))
        candidates.append((score, get_option_index(group)))
        has_assertion, has_final = has_assertion or is_first, has_final or is_final
    score, index = max(candidates, key=lambda candidate: candidate[0], default=(0, 0))
    return index if score > 0 else None


def _score_text_mention(before: str, after: str, *, is_final: bool) -> int | None:
    """Return the score of a mention by text, or None if it is rejected or is an operand."""
    if _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(after) or _SET_START.match(before):
        return None
    # Later clauses describe the subject matter, so only their explicit approval counts.
    clause = _CLAUSE_START.split(after, maxsplit=1)[0]
    if _BACK_REJECTION.search(after):
        return None
    if _BACK_REFERENCE.search(after) and not REJECTION_BEFORE.search(before):
        return _VERDICT_SCORE + _POSITION_SCORE
    if IMMEDIATE_REJECTION.match(after) or _score_mention(before, clause) <= -3:
        return None
    if _APPROVAL.search(clause if is_final else after):
        return _VERDICT_SCORE
    return _score_cues(_CUES_BEFORE, before) + max(-1, min(1, _score_cues(_CUES_AFTER, clause)))
