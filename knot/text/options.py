"""Determine which option of a multiple-choice question an answer selects."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from knot.text.option_mentions import find_selected_option
from knot.text.response_parser import parse_response
from knot.text.tokenization import NEGATIONS, contains_phrase, extract_keywords, tokenize_words

_LETTER_ONLY = re.compile(r"[\s(\[*]*+([A-Za-z])[\s.):\]*]*+")


def parse_option(answer: str, choices: Sequence[str], *, reference: bool = False) -> int | None:
    """Return the index of the option that `answer` selects by letter or by text, or None.

    Args:
        answer: A model's response, which may explain its choice, or a reference answer.
        choices: The texts of options A, B and so on. Equal texts give the first one's index.
        reference: Whether `answer` is a reference answer. If an option's text is itself a
            letter, a reference means the text and a model means the letter.
    """
    if not choices:
        return None
    matchers = (_match_text, _match_letter) if reference else (_match_letter, _match_text)
    for match_option in matchers:
        if (index := match_option(answer, choices)) is not None:
            return choices.index(choices[index])
    parsed = parse_response(answer)
    fragment = answer.strip().rstrip(".").casefold()
    is_fragment = any(fragment in choice.casefold() for choice in choices)
    is_letter_required = reference or is_fragment
    index = find_selected_option(parsed.body, choices, is_letter_required=is_letter_required)
    if index is None and not reference and parsed.kind == "answer":
        index = _match_text(parsed.asserted_text, choices)
        index = _match_phrase(parsed.asserted_text, choices) if index is None else index
    return None if index is None else choices.index(choices[index])


def _match_letter(answer: str, choices: Sequence[str]) -> int | None:
    match = _LETTER_ONLY.fullmatch(answer)
    index = ascii_uppercase.index(match[1].upper()) if match else len(choices)
    return index if index < len(choices) else None


def _match_text(answer: str, choices: Sequence[str]) -> int | None:
    for normalize in (str.strip, lambda text: text.strip().rstrip(".").casefold()):
        normalized_choices = [normalize(choice) for choice in choices]
        if normalize(answer) in normalized_choices:
            return normalized_choices.index(normalize(answer))
    return None


def _match_phrase(answer: str, choices: Sequence[str]) -> int | None:
    """Return the only option whose words `answer` contains, or that contains those of `answer`."""
    matches = {choice for choice in choices if contains_phrase(answer, choice)}
    # "salt and water" also contains "salt", and means the longer option.
    matches = {
        choice
        for choice in matches
        if not any(
            contains_phrase(other, choice) and not contains_phrase(choice, other)
            for other in matches
        )
    }
    if not matches and extract_keywords(answer):
        matches = {choice for choice in choices if contains_phrase(choice, answer)}
    if len(matches) != 1:
        return None
    [choice] = matches
    negations = [NEGATIONS.intersection(tokenize_words(text)) for text in (answer, choice)]
    return choices.index(choice) if negations[0] == negations[1] else None
