"""Claims derived from text: a passage's words, its numbers and the answers that it names."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex
lazy from scipy.sparse import csr_array

from pqeid.tables import Floats

_SHINGLE_LENGTH = 8
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    r"(?:(?<!\w)[-.])?\d+(?:[.,:/]\d+)*"
    rf"|[{_UNSPACED_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{M}}]--[{_UNSPACED_SCRIPTS}]]+"
    r"(?:(?<=\b\p{L}{1,2})[-#](?![\w-]))?|[\p{S}\p{N}%]",  # Keeps "O-" and "C#".
    regex.V1,
)
_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# Search engines prefix a snippet with the page's date, which is not part of its content.
_DATE_STAMP = regex.compile(r"\A\s*\p{L}{3} \d{1,2}, \d{4} (?:\.\.\.|…|—) ")


@dataclass(frozen=True)
class Claim:
    """The lexical content of a text.

    Attributes:
        words: its normalized words, with a space before and after each.
        numbers: the words that end in a digit.
        answers: indices of the candidate answers that it contains.
    """

    words: str
    numbers: frozenset[str]
    answers: frozenset[int]

    def has_conflict_with(self, other: Claim) -> bool:
        """Return whether the two name different answers, or each has a number the other lacks."""
        return self.answers != other.answers or bool(
            self.numbers - other.numbers and other.numbers - self.numbers
        )


def derive_claim(text: str, answers: Sequence[str] = ()) -> Claim:
    """Return the claim of a text, given the candidate answers if they are known."""
    words = remaining_text = normalize_text(_DATE_STAMP.sub("", text))
    answer_indices = set()
    # Longest first, so that "New York City" does not also count as naming "York".
    for index, answer in sorted(enumerate(map(normalize_text, answers)), key=lambda a: -len(a[1])):
        if answer.strip() and answer in remaining_text:
            answer_indices.add(index)
            remaining_text = remaining_text.replace(answer, " | ")
    numbers = frozenset(word for word in words.split() if word[-1].isdigit())
    return Claim(words, numbers, frozenset(answer_indices))


def normalize_text(text: str) -> str:
    """Return a text's words without case or punctuation, with a space on each side of each."""
    folded_text = _THOUSANDS_SEPARATOR.sub("", unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(_WORD.findall(folded_text))} "


def compute_text_overlap(claims: Sequence[Claim]) -> Floats:
    """Return [n, n] in [0, 1]: the Dice coefficient of the claims' character 8-grams."""
    columns: dict[str, int] = {}
    rows = []
    for claim in claims:
        text = claim.words.replace(" ", "")
        shingles = {
            text[start : start + _SHINGLE_LENGTH]
            for start in range(len(text) - _SHINGLE_LENGTH + 1)
        }
        rows.append([columns.setdefault(shingle, len(columns)) for shingle in shingles])
    sizes = np.array([len(row) for row in rows], dtype=np.int64)
    column_indices = np.array([column for row in rows for column in row], dtype=np.int64)
    incidence = csr_array(
        (np.ones(len(column_indices)), column_indices, np.cumsum([0, *sizes])),
        shape=(len(rows), len(columns)),
    )
    overlap: Floats = (
        2 * (incidence @ incidence.T).toarray() / np.maximum(np.add.outer(sizes, sizes), 1)
    )
    return overlap
