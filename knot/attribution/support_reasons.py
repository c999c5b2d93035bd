"""Say in a short phrase why a claim is unsupported."""

from itertools import accumulate, islice
from textwrap import shorten

import regex

from knot.attribution.support_inputs import ClaimInputs
from knot.labeling.answer_matching.normalization import join_segments, segment_values

_MAX_DETAILS, _MAX_DETAIL_CHARACTERS, _MAX_NUMBERS = 3, 60, 30
_NUMBER_PHRASE = regex.compile(r"(?<![^ (])\p{Sc}?\d\S{0,24}(?: \S{1,24}){0,2}")
# If the quotes lack more of a claim's words than this, one detail is not what is wrong with it.
_MAX_UNQUOTED_SHARE = 0.6
# By feature, the most specific first.
_DETAIL_REASONS = {
    "novel_value": "no passage has {}",
    "novel_name": "no passage names {}",
    "unquoted_value": "the closest quotes do not have {}",
    "other_value": "the closest quote has another number than {}",
    "unquoted_name": "the closest quotes do not name {}",
}


def _restore_spelling(detail: str, claim: ClaimInputs) -> str:
    """Return "$12 million" for the normalized value "$12000000", if `claim` writes it so."""
    for match in islice(_NUMBER_PHRASE.finditer(claim.pair[1], overlapped=True), _MAX_NUMBERS):
        for words in accumulate(match[0].split(" "), "{} {}".format):
            text = words.rstrip(".,;:)")
            if join_segments(segment_values(text, claim.languages[1])) == detail:
                return text
    return detail


def _format_details(claim: ClaimInputs, name: str) -> str:
    details = list(dict.fromkeys(claim.conflicts[name]))[:_MAX_DETAILS]
    texts = [_restore_spelling(detail, claim) for detail in details]
    return ", ".join(f'"{shorten(t, _MAX_DETAIL_CHARACTERS, placeholder="...")}"' for t in texts)


def describe_cause(claim: ClaimInputs) -> str:
    """Return the most specific difference between `claim` and the units."""
    conflicts = claim.conflicts
    is_close = claim.features["unquoted_stems"] <= _MAX_UNQUOTED_SHARE
    for name, template in _DETAIL_REASONS.items():
        if conflicts[name] and (is_close or name.startswith("novel")):
            return template.format(_format_details(claim, name))
    is_same_sentence = claim.features["distant_stems"] <= 1 - _MAX_UNQUOTED_SHARE
    if is_same_sentence and (conflicts["negated_word"] or conflicts["other_polarity"]):
        return "the closest quote says the opposite"
    if is_same_sentence and conflicts["other_name"]:
        return f"the closest quote has another name than {_format_details(claim, 'other_name')}"
    return "the closest quotes do not state it" if is_close else "no passage has this content"
