"""Decide which statements of a response assert something."""

import regex

from knot.labeling.answer_matching.language import ENGLISH, has_negation, split_polarity
from knot.teachers.responses import MIN_SENTENCE_WORDS
from knot.text.blocks import split_blocks
from knot.text.conversation import is_conversational
from knot.text.refusals import is_refusal_accompaniment
from knot.text.response_parser import ParsedResponse, Statement
from knot.text.tokenization import tokenize_words

_MAX_REMARK_CHARACTERS = 300
_MIN_CODE_WORDS = 3
_SPECIFIC_CONTENT = regex.compile(r"\d|://|www\.|@")
_COURTESY = regex.compile(
    r"(?i)(?:i(?:['\u2019]m| am) (?:\w+ )?(?:sorry|glad|happy|here to)|i apologi[sz]e|sorry\b"
    r"|i (?:completely |totally )?understand (?:your|how|that you|you)\b|thanks?\b(?! to)"
    r"|(?:hello|hi|hey|dear)(?: \w+){0,2}[,!.]?$|you(?:['\u2019]re| are) (?:right|correct)\W*$"
    r"|(?:yes, )?that(?:['\u2019]s| is) (?:right|correct|true)\W*$|indeed\W*$)"
    r"(?!.*(?:\bbut\b|[,;:] \w))"  # A further clause may assert something.
)
_REFERRAL_HINT = regex.compile(
    r"(?i)\b(?:i (?:would )?(?:recommend|suggest)|if you (?:can|could)|clarify|specify"
    r"|(?:more|further|additional|accurate|detailed|up-to-date) (?:information|details|context))\b"
)


def _is_claim(statement: Statement, *, has_refusal: bool) -> bool:
    """Return False for a refusal, a question, a lead-in, a courtesy or a referral."""
    text = statement.plain_text
    if statement.is_refusal or text.endswith(("?", "\uff1f", "\u061f")):
        return False
    if _SPECIFIC_CONTENT.search(text) or len(text) > _MAX_REMARK_CHARACTERS:
        return True
    if text.endswith((":", "\uff1a")):
        return split_polarity(text)[0] is not None or has_negation(text, ENGLISH)
    may_be_referral = has_refusal or _REFERRAL_HINT.search(text)
    return not (_COURTESY.match(text) or (may_be_referral and is_refusal_accompaniment(text)))


def is_greeting(response: ParsedResponse) -> bool:
    """Return whether `response` is a sentence or more that only addresses the user.

    The parser keeps such a text as a statement only if the response has no other.
    """
    if len(response.statements) != 1 or len(tokenize_words(response.body)) < MIN_SENTENCE_WORDS:
        return False
    return is_conversational(response.statements[0].plain_text)


def mark_claims(response: ParsedResponse) -> list[bool]:
    """Return for each statement of `response` whether it asserts something."""
    if is_greeting(response):
        return [False]
    statements = response.statements
    has_refusal = any(statement.is_refusal for statement in statements)
    blocks = split_blocks(response.raw, 0, len(response.raw))
    code_starts = {block.start for block in blocks if block.kind == "code"}
    # A line of code such as "end" has a meaning only beside the other lines.
    is_fragment = [
        s.start in code_starts and len(tokenize_words(s.plain_text)) < _MIN_CODE_WORDS
        for s in statements
    ]
    has_only_fragments = all(is_fragment)
    return [
        _is_claim(statement, has_refusal=has_refusal) and (has_only_fragments or not fragment)
        for statement, fragment in zip(statements, is_fragment, strict=True)
    ]
