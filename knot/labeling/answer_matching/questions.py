"""What the question contributes to a comparison: its language, its words and its form."""

from dataclasses import dataclass

import regex

from knot.labeling.answer_matching.claims import AUXILIARY, extract_stems
from knot.labeling.answer_matching.language import ENGLISH
from knot.labeling.answer_matching.normalization import (
    ValueIndex,
    get_values,
    join_segments,
    segment_values,
)
from knot.text.tokenization import split_words

_MAX_QUESTION_WORDS = 60
_PROPER_NAME = r"\p{Lu}\w{0,40}(?: \p{Lu}\w{0,40}){0,4}"
_ALTERNATIVES = regex.compile(
    rf"\b({_PROPER_NAME}|\w{{1,40}}),? or (?:the |an? )?({_PROPER_NAME}|\w{{1,40}})"
)
_YES_NO_QUESTION = regex.compile(
    rf"(?:^|[.!?,] )(?P<auxiliary>(?i:{AUXILIARY})) (?P<subject>(?:(?:the|an?|my|our|this|these) "
    rf"(?:{_PROPER_NAME} )?\S+|{_PROPER_NAME}|\S+)) (?P<predicate>[^?]+)\??$"
)


@dataclass(frozen=True)
class Question:
    """A normalized question.

    Attributes:
        stems: The stems that say nothing new in an answer. The alternatives that the question
            offers ("Orrin or Belmar?") are not among them.
        affirmation: For an English yes-no question, the statement that "yes" asserts.
        denial: The statement that "no" asserts.
    """

    text: str
    language: str
    stems: frozenset[str]
    values: ValueIndex
    has_alternatives: bool
    affirmation: str | None = None
    denial: str | None = None

    @property
    def predicate_stems(self) -> frozenset[str]:
        """The stems after the subject of a yes-no question."""
        return frozenset(extract_stems((self.denial or "").partition(" not ")[2], self.language))


def parse_question(text: str, language: str) -> Question:
    """Return the `Question` for the last words of `text`, which is written in `language`."""
    segments = segment_values("".join(split_words(text)[-_MAX_QUESTION_WORDS:]).strip(), language)
    text = join_segments(segments)
    alternatives = " ".join(" ".join(pair) for pair in _ALTERNATIVES.findall(text))
    stems = frozenset(extract_stems(text, language)) - set(extract_stems(alternatives, language))
    statements = []
    if language == ENGLISH and (match := _YES_NO_QUESTION.search(text)):
        subject = "you" if match["subject"] == "I" else match["subject"]
        start = f"{subject[0].upper()}{subject[1:]} {match['auxiliary'].lower()}"
        predicate = regex.sub(r"\bmy\b", "your", match["predicate"])
        statements = [f"{start} {predicate}.", f"{start} not {predicate}."]
    values = ValueIndex([] if alternatives else get_values(segments))
    return Question(text, language, stems, values, bool(alternatives), *statements)
