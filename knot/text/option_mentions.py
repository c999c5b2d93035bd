"""Find the selected option in a response that explains its choice.

The rules run on text with encoded mentions, from the most explicit to the least.
"""

import re
from collections.abc import Callable, Sequence

from knot.text.option_encoding import (
    LETTER,
    MAX_OPTION_COUNT,
    MENTION,
    MENTION_PATTERN,
    TEXT,
    encode_mentions,
    get_option_index,
)
from knot.text.option_scoring import (
    CONTEXT_LENGTH,
    IMMEDIATE_REJECTION,
    MENTION_GROUP,
    PREDICATE,
    REJECTION_BEFORE,
    find_best_scored,
    score_options,
)
from knot.text.patterns import compile_lazily

_FILLER = (
    r"(?:(?:almost|very|therefore|thus|then|hence|clearly|definitely|indeed|actually|most\ likely"
    r"|likely|probably"
    r"|also|still|really|obviously|in\ fact|simply|certainly|here|now),?\ ){0,2}"
)
_COPULA = (
    rf"(?:is|was|'s|are|(?:would|must|should|will|has\ to|(?:seems|appears)\ to)\ {_FILLER}be"
    r"|remains|seems|corresponds\ to|ist|lautet|est|es|é|è|是|为|は)"
)
_GAP = r"""[\s:=>"'“(\[{→✅\u2013\u2014,-]{0,12}+"""
# A mention by text must end the phrase: "the answer is 2 + 3" does not select the option "2".
_SELECTION = (
    rf"(?P<selection>{LETTER}|{TEXT}(?=[\"'”}}\])]?(?:[.,;:!\n]|\ ?$|\ [(\u2013\u2014-]"
    rf"|\ (?:because|since|as|which|given)\b)))"
    rf"(?!,?\ (?:or|and|and/or)\ {MENTION}(?!\ (?:is|are)\b))"
)
_MOST_SUITABLE = (
    r"most\ (?:likely|appropriate|accurate|plausible|suitable|reasonable|probable|fitting|precise"
    r"|consistent|relevant|defensible|complete|supported|logical|direct\w*)"
)
_SUPERLATIVE = (
    rf"(?:correct|right|best(?:-\w+)?|final|true|closest|{_MOST_SUITABLE}"
    r"|only\ (?:correct|valid|possible))"
)
_DECLARATION = compile_lazily(
    rf"""(?:(?:\banswer|\bans\b|\bantwort|\bréponse|\brespuesta|\bresposta|\brisposta|ответ|答案
        |正确选项|答え|正解|정답
            |\b(?:{_SUPERLATIVE}|my|selected|chosen)\ (?:option|choice|response|letter|one|pick
            |match
                |fit|selection|statement|diagnosis|explanation|guess)
            |^(?:option|choice|selection|verdict|conclusion|result|solution|correct|decision
            |prediction)(?=:)
            |"(?:\w{{1,20}}_)?(?:option|choice|letter|answer)(?="))
        (?:(?:\ (?:choice|letter|option|correcta|correcte|correta|corretta))?
            (?:,?\ (?:to|for|here|based|according|among|from|given|in|that|of|then
            |therefore)\b[^.\n\ue100-\ue2ff]{{0,100}}?)?
            ,?\ ?{_FILLER}{_COPULA}\ ?{_FILLER}|"?\ ?(?=[:=\n→\u2013\u2014-]))
        |\b(?:I|we)(?:'d|'ll|'m|\ would|\ will|\ must|\ am)?\ {_FILLER}(?:have\ to\ )?
            (?:choos(?:e|ing)|chose|pick(?:ing)?|select(?:ing)?|say|answer|go(?:ing)?\ (?:with|for)
            |opt\ for|stick\ with|vote\ for
            |lean(?:ing)?\ towards?|settle\ on|mean[t]?)
        |\bchange\ (?:my\ answer|that|it)\ to|\bmake\ that|(?<![不没])选择?)
    {_GAP}(?:(?:the|an?|la|el|die)\ )?{_SELECTION}(?!\ (?:looks|seems|would|might|could)\b)""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_ENDORSEMENT = compile_lazily(
    rf"""(?P<selection>{MENTION})(?:[.,:]?\ [^.\n\ue100-\ue2ff]{{0,60}}?,(?<!,\ ,))??,?\ {_FILLER}
    (?:(?:{_COPULA}\ {_FILLER})?(?:the|my|our)\ (?:(?:\w+\ ){{0,2}}(?:answer|choice|pick)
        |{_SUPERLATIVE}|only\ (?:one|option)|one\ that)
    |(?:{_COPULA}\ {_FILLER})(?:correct|right|best|{_MOST_SUITABLE})
        |(?:fits|matches)\ best|best\ \w+s
        |it\ is[.!])(?!\w)""",
    re.VERBOSE | re.IGNORECASE,
)
_CONCLUSION = compile_lazily(
    rf"""(?:\b(?:so|therefore|thus|hence|leav(?:es|ing)(?:\ us\ with)?(?:\ only)?|left\ with
        |it\ {_COPULA}|it's|that's|elimination
        |(?:that|this|which)\ (?:is|means|gives(?:\ us)?)
            |(?:corresponds?|corresponding|points?|pointing|leads?(?:\ us)?)\ to
        |match(?:es|ing)?|supports?|mak(?:es|ing)(?:\ it)?|i\.e\.|namely|go\ with|choose|select
            |pick)|→|=>|⇒)
    {_GAP}{_FILLER}(?P<selection>{LETTER})(?!,?\ (?:or|and)\ {MENTION})""",
    re.VERBOSE | re.IGNORECASE,
)
_CORRECTION = compile_lazily(
    r"(?i)\b(?:wait|actually|correction|on (?:second thoughts?|reflection|closer \w+)|sorry|oops"
    r"|scratch that|re-?reading|I was wrong|my mistake|edit:)"
)
_HYPOTHESIS = compile_lazily(
    r"(?i)\b(?:if|whether|might|may|could|tempt\w+|at first|initially|(?:some|many)(?: \w+)? "
    r"(?:think|say"
    r"|believe|would|assume)|(?:not|n't) (?:think|believe|say|mean)"
    r"|(?:incorrect|wrong|common|another))\b"
    r"(?:(?!\b(?:but|so|however|therefore)\b)[^.;!?\n,])*+\Z"
)
_CONDITION = compile_lazily(r"(?i)\b(?:if|had|otherwise)\b[^.;!?\n]*+\Z")
_RESTRICTION = compile_lazily(r"(?: \w+)? (?:if|only|for|when|had|in an?|under)\b")
_LEADING_LETTER = compile_lazily(
    rf"[\W_]{{0,8}}?({LETTER})(?:$|[.,:;!\n]|\ ?[(\u2013\u2014-]|\ (?!and\b|or\b))", re.VERBOSE
)
_LEADING_TEXT = compile_lazily(
    rf"(?i)(?:it(?:'s| is) )?(?:(?:the|an?) )?({TEXT})"
    r"(?:[.!]\s|,? (?:because|since)\b|, (?:as|not)\b)"
)
_LINE_START_MENTION = compile_lazily(rf"(?m)^[\W\d]{{0,6}}?({MENTION})")
_FINAL_LETTER = compile_lazily(rf"(?:\n|[.!:] )[\W_]{{0,4}}?({LETTER})[.!\s]{{0,3}}\Z")
_MENTION_ONLY = compile_lazily(r"(?:\W|no\b)*+")  # A mention is not a word character.
_NEXT_QUESTION = compile_lazily(r"\n(?:Question|Q)(?: \d+)?:")


def find_selected_option(
    response: str, choices: Sequence[str], *, is_letter_required: bool = False
) -> int | None:
    """Return the index of the option that `response` selects, or None.

    Args:
        response: The response without reasoning.
        choices: The texts of the options.
        is_letter_required: Whether to ignore a response that mentions no option by its letter.
    """
    text = encode_mentions(_NEXT_QUESTION.split(response, 1)[0], choices[:MAX_OPTION_COUNT])
    if not re.search(LETTER if is_letter_required else MENTION, text):
        return None
    rules: list[Callable[[str], str | None]] = [
        _find_correction,
        _find_declaration,
        _find_leading_letter,
        _find_leading_text,
        _find_endorsement,
        _find_conclusion,
        lambda text: find_best_scored(text, len(choices)),
    ]
    mention = next((mention for rule in rules if (mention := rule(text))), None)
    index = get_option_index(mention) if mention else len(choices)
    return index if index < len(choices) else None


def _find_last_selection(pattern: re.Pattern[str], text: str) -> str | None:
    """Return the last mention that `pattern` selects and that is not hypothetical or rejected."""
    for match in reversed(list(pattern.finditer(text))):
        before = text[max(0, match.start() - CONTEXT_LENGTH) : match.start()]
        is_rejected = REJECTION_BEFORE.search(before) or IMMEDIATE_REJECTION.match(
            text, match.end()
        )
        is_counterfactual = " would " in match[0] and (
            _CONDITION.search(before) or _RESTRICTION.match(text, match.end())
        )
        if not (is_rejected or is_counterfactual or _HYPOTHESIS.search(before)):
            return match["selection"]
    return None


def _find_correction(text: str) -> str | None:
    """Return the option selected after a self-correction such as "Wait,"."""
    offset = max((match.end() for match in _CORRECTION.finditer(text)), default=None)
    if offset is None or not MENTION_PATTERN.search(text, 0, offset):
        return None
    text = text[offset:]
    if _MENTION_ONLY.fullmatch(text):
        return find_best_scored(text, MAX_OPTION_COUNT)
    return _find_declaration(text) or _find_endorsement(text) or _find_conclusion(text)


def _find_declaration(text: str) -> str | None:
    """Return the option in "The answer is B" or "I choose B"."""
    return _find_last_selection(_DECLARATION, text)


def _find_endorsement(text: str) -> str | None:
    """Return the option in "B is correct", unless several options are called correct."""
    indices = {get_option_index(match["selection"]) for match in _ENDORSEMENT.finditer(text)}
    is_decisive = len(indices) == 1 or not _find_conclusion(text)
    return _find_last_selection(_ENDORSEMENT, text) if is_decisive else None


def _find_conclusion(text: str) -> str | None:
    """Return the option in "That leaves B", or the letter that ends the response on its own."""
    final = _FINAL_LETTER.search(text, max(0, len(text) - 16))
    if final and not (_is_review(text) and text.count(final[1]) == 1):
        return final[1]
    return _find_last_selection(_CONCLUSION, text)


def _is_review(text: str) -> bool:
    """Return whether `text` goes through the options in order, one on each line."""
    indices = [get_option_index(mention) for mention in _LINE_START_MENTION.findall(text)]
    return indices[:2] == [0, 1]


def _find_leading_letter(text: str) -> str | None:
    """Return the letter that starts the response, unless it starts a review of the options."""
    match = _LEADING_LETTER.match(text)
    if not match or IMMEDIATE_REJECTION.match(text, match.end(1)):
        return None
    if len(MENTION_GROUP.findall(text)[0]) > 1:
        return None
    scores = score_options(text)
    first_line, _, _ = text.partition("\n")
    if _is_review(text):
        is_alone = not first_line[match.end() :].strip(" .")
        return match[1] if is_alone and scores[0] >= 0 > scores[1] else None
    if len(scores) > 1 and PREDICATE.match(text, match.end(1)):
        return None
    is_rejected = scores[get_option_index(match[1])] < 0 < max(scores.values())
    return None if is_rejected and get_option_index(match[1]) == 0 else match[1]


def _find_leading_text(text: str) -> str | None:
    """Return the option whose text is the first sentence, or is followed by a reason."""
    match = _LEADING_TEXT.match(text)
    return match[1] if match and not _is_review(text) else None
