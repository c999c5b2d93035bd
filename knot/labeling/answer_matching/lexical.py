"""Word-level evidence on whether a statement preserves a claim."""

from collections.abc import Sequence
from itertools import pairwise

import regex

from knot.labeling.answer_matching.claims import Claim, extract_stems
from knot.labeling.answer_matching.language import ENGLISH
from knot.labeling.answer_matching.names import NAME_QUALIFIERS, Name
from knot.labeling.answer_matching.questions import Question
from knot.text.tokenization import STOPWORDS, is_number

_MAX_INTRODUCTION_WORDS = 2
_HEDGE = regex.compile(
    r"(?i)\b(?:might|maybe|perhaps|possibly|probably|either|allegedly|whether"
    r"|(?:may|could) (?:have|be))\b"
)
_MODIFIER_WORDS = "than least most over under above below before after nearly almost until except"
_MODIFIERS = NAME_QUALIFIERS | frozenset(_MODIFIER_WORDS.split())
_SIGNED_GRADE = regex.compile(r"\b[A-FO]{1,3} (?:positive|negative)\b")
_KOREAN_WORD_END = regex.compile(r"(?r)\p{Hangul}{2}$")
_SHORT_WORD = regex.compile(r"[\p{Latin}\p{Cyrillic}]{1,3}")


def has_hedge(text: str) -> bool:
    """Return whether `text` contains an English expression of uncertainty."""
    return _HEDGE.search(text) is not None


def infer_polarity(claim: Claim, question: Question) -> bool | None:
    """Return the yes or no of a claim that only affirms or denies the words of the question."""
    stems = set(extract_stems(claim.text, claim.language))
    if claim.language != ENGLISH:  # Short words stand in for a list of function words.
        stems = {stem for stem in stems if not _SHORT_WORD.fullmatch(stem)}
    if not stems <= question.stems or Claim(question.text, claim.language).is_negated:
        return None
    return not claim.is_negated


def is_negated_or_hedged(claim: Claim, clauses: Sequence[Claim], stems: frozenset[str]) -> bool:
    """Return whether every one of `clauses` that repeats `stems` negates or hedges `claim`."""
    if clauses and not has_hedge(claim.text) and all(has_hedge(c.text) for c in clauses):
        return True
    repeats = [clause for clause in clauses if stems <= clause.stems]
    if repeats and all(_is_weakened(claim, clause, stems) for clause in repeats):
        return True
    return bool(repeats) and not claim.is_negated and all(clause.is_negated for clause in repeats)


def _is_weakened(claim: Claim, clause: Claim, stems: frozenset[str]) -> bool:
    """Return whether `clause` adds "or" next to one of `stems`, or "than" before one."""
    pairs = set(pairwise(clause.tokens)) - set(pairwise(claim.tokens))
    neighbors = [second for first, second in pairs if first in ("or", "than")]
    neighbors += [first for first, second in pairs if second == "or"]
    is_restated = {"or", "than", "least", "most", "over", "under", "within"} & set(claim.tokens)
    return not is_restated and not stems.isdisjoint(
        extract_stems(" ".join(neighbors), claim.language)
    )


def match_phrase(statement: Claim, claim: Claim, question: Question) -> bool | None:
    """Look for `claim` word for word in `statement`.

    Returns:
        True if it is there, False if its context alters it ("before 1987"), and None if the
        words leave the question open.
    """
    phrase = list(claim.tokens)
    if claim.is_fragment and len(phrase) > 1 and phrase[0] in STOPWORDS:
        del phrase[0]  # "In 1871" is "1871".
    end = "" if _KOREAN_WORD_END.match(phrase[-1]) else " "  # Particles attach to a Korean noun.
    prefix, separator, _ = f" {' '.join(statement.tokens)} ".partition(f" {' '.join(phrase)}{end}")
    if not separator:
        if claim.is_fragment and any(_is_inflection(claim, item) for item in statement.items):
            return True
        is_numeric = claim.is_fragment and all(map(is_number, claim.stems))
        is_reordered = is_numeric and sorted(claim.tokens) == sorted(statement.tokens)
        return False if is_reordered else None  # A score of 3-2 is not 2-3.
    if _MODIFIERS.intersection(prefix.split()[-1:]) or prefix.endswith("up to"):
        return False if claim.is_fragment else None
    if claim.stems <= question.stems and statement.stems - question.stems:
        return None
    is_item = statement.is_fragment and any(claim.tokens == item.tokens for item in statement.items)
    return True if is_item or not claim.names else _has_leading_role(statement, claim, question)


def _is_inflection(first: Claim, second: Claim) -> bool:
    """Return whether two phrases differ only in English plural endings."""
    singulars = [[token.removesuffix("s") for token in c.tokens] for c in (first, second)]
    return first.language == ENGLISH and singulars[0] == singulars[1]


def is_short_form(phrase: Claim, claim: Claim, question: Question) -> bool:
    """Return whether `claim` only introduces `phrase`, as "The builder was Mara Voss" does."""
    head = claim.tokens[: -len(phrase.tokens)]
    subject = phrase.text.rstrip(".")
    is_subject = subject.istitle() and claim.text.startswith((f"{subject} is ", f"{subject} was "))
    is_complement = head + phrase.tokens == claim.tokens
    if not phrase.is_fragment or claim.is_fragment or not (is_subject or is_complement):
        return False
    if claim.is_negated or len(claim.items) > len(phrase.items) or phrase.stems <= question.stems:
        return False
    extra_stems = claim.stems - phrase.stems - question.stems
    has_other_names = any(
        is_new_name(name, question) and name.words[-1] not in phrase.tokens for name in claim.names
    )
    if has_other_names or any(map(is_number, extra_stems)):
        return False
    if phrase.names or is_subject:
        return len(extra_stems) <= _MAX_INTRODUCTION_WORDS
    return len(extra_stems) <= 1 and not STOPWORDS.isdisjoint(head[-1:])


def _has_leading_role(statement: Claim, claim: Claim, question: Question) -> bool:
    """Return whether the name in `claim`, and no other name of `statement`, is its answer.

    The answer is in the clause that repeats most of the question or, on a tie, in the first one.
    """
    named_clauses = [
        clause
        for clause in statement.clauses
        if claim.stems <= clause.stems
        or any(len(name.words) > 1 and is_new_name(name, question) for name in clause.names)
    ]
    best = max(named_clauses, key=lambda c: len(c.stems & question.stems), default=statement)
    return claim.stems <= best.stems


def is_new_name(name: Name, question: Question) -> bool:
    """Return whether `name` has a word that `question` lacks."""
    return not question.stems.issuperset(extract_stems(name.text, question.language))


def is_grade_replaced(claim: Claim, statements: Sequence[Claim]) -> bool:
    """Return whether `statements` have signed grades, such as BBB+, but not those of `claim`."""
    grades = {grade for statement in statements for grade in _SIGNED_GRADE.findall(statement.text)}
    return bool(grades) and not grades.issuperset(_SIGNED_GRADE.findall(claim.text))


def is_number_reassigned(claim: Claim, statements: Sequence[Claim]) -> bool:
    """Return whether the words of `claim` occur in `statements` only with other numbers."""
    numbers = set(filter(is_number, claim.stems))
    repeats = [statement for statement in statements if claim.stems - numbers <= statement.stems]
    has_other_numbers = (
        not numbers <= statement.stems and any(map(is_number, statement.stems - numbers))
        for statement in repeats
    )
    return bool(numbers and claim.stems - numbers and repeats) and all(has_other_numbers)
