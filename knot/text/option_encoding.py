"""Replace each mention of an option, by letter, ordinal or text, with one private-use character."""

import re
from collections import Counter
from collections.abc import Sequence

from knot.text.markup import remove_markup
from knot.text.patterns import compile_lazily
from knot.text.tokenization import NEGATIONS, extract_keywords

# The code of a mention is its base plus the option's index.
LETTER_BASE, _TEXT_BASE, MAX_OPTION_COUNT = 0xE100, 0xE200, 0x100
LETTER, TEXT, MENTION = r"[\ue100-\ue1ff]", r"[\ue200-\ue2ff]", r"[\ue100-\ue2ff]"
MENTION_PATTERN = compile_lazily(MENTION)
_FULLWIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2019: "'", 0x3002: "."}
_OPTION_NOUN = r"(?:options?|choices?|letter|alternative|answer(?:\ choice)?|statement|opción|选项)"
_LETTER_TOKEN = compile_lazily(
    r"""(?<![A-Za-z0-9À-ɏ°/+&#-])(?<!\w['.])(?:[A-Z]|(?<![\w)]\()(?<=\()[a-z](?=\))|^[a-z](?=[.)]\s)
        |(?:(?<=[Oo]ption\ )|(?<=[Cc]hoice\ )|(?<=(?i:answer):\ )|(?<=answer\ is\ ))
            (?:a(?![\ ]\w)|[b-hj]))
    (?![A-Za-z0-9À-ɏ+#&]|['./-][A-Za-z0-9])""",
    re.VERBOSE | re.MULTILINE,
)
_NAME_PREFIX = compile_lazily(
    r"(?i)\b(?:vitamins?|hepatitis|type|group|class|plan|grade|factor|protein|influenza|appendix"
    r"|figure|table|section|point|phase|stage|complex|cytochrome|immunoglobulin|war|passage"
    r"|document|company|patient|drug|gene|set|matrix|country|firm|degrees|\d) \Z"
)
_NAME_SUFFIX = compile_lazily(
    r" (?:cells?|lymphocytes?|antigens?|major|minor|waves?)\b"
    r"|\. [a-z]{2,}(?:us|ans|ae|um|ile|li|ens|ii|ori"
    r"|osa|is)\b"
)
# After "A" or "I", these words show that it is a letter and not the article or the pronoun.
# The article is not followed by a verb; "class", "virus" and "basis" are not verbs.
_WORD_AFTER_LETTER = compile_lazily(
    r"""(?!\ +[\w\ue200-\ue2ff"'$])|\ (?:is|because|since|and|n?or|as|but|with|alone|would|must
        |should
    |could|might|can|cannot|\w+n't|best(?=\ \w+s\b)|ist|est
        |(?!series|species|gas|lens|news|means\ of)
    (?:\w+ly\ )?[a-z]*[^\W\dsuiac]s|was|has)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_LABELED = compile_lazily(rf"(?i){_OPTION_NOUN} \Z")
_DECORATED_LETTER = compile_lazily(
    rf"(?i:\b{_OPTION_NOUN}\ )?[(\[\"'“]{{0,2}}(?:(?i:option|choice)\ )?({LETTER})"
    rf"(?:[)\]\"'”]{{1,2}})?",
    re.VERBOSE,
)
_REPEATED_MENTION = compile_lazily(
    rf"({MENTION})[.:,\u2013\u2014 (\"“-]{{1,4}}(?!\1)({MENTION})[)\"”]?"
)
_ANSWER_LABEL = compile_lazily(
    r"\AA: (?=[A-Z]\W*\Z)|(?i:(?<=correct )|(?<=final ))[Aa]nswer (?=\(?[A-Z]\b)"
)
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_ORDINAL = compile_lazily(
    rf"""\b(?:the\ )?({"|".join(_ORDINALS)}|last|1st|2nd|3rd|[4-9]th|final(?=\ option))
        \ (?:option|choice|alternative|(?:answer|one|statement)(?=[.,;:]|$|\ (?:is|fits|listed)\b))
        (?:\ listed)?\b
    |(?:(?<=pick\ )|(?<=choose\ )|(?<=go\ with\ ))the\ ({"|".join(_ORDINALS)}|last)(?=[.,:;]|$)
    |\b(?:option|choice)\ (?:number\ |\#)?([1-9])(?![\w%]|[.,]\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_WORD = compile_lazily(r"[^\W_]++")
_INFLECTION = compile_lazily(r"(?<=\w{3})(?:ing|ed|ies|es|on|um|ly|[aesy])$")
_CLAUSE = compile_lazily(r"[^.,;:!?\n\ue100-\ue2ff]++")
# A shorter response is a plain answer, in which only the exact text of an option is a mention.
_MIN_EXPLANATION_WORD_COUNT = 6
_MAX_KEYWORD_GAP = 30


def get_option_index(mention: str) -> int:
    """Return the index of the option that the encoded `mention` refers to."""
    return ord(mention) % MAX_OPTION_COUNT


def _normalize_form(text: str) -> str:
    text = remove_markup(text.translate(_FULLWIDTH)).replace("*", "")
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines() if line.strip())


def encode_mentions(response: str, choices: Sequence[str]) -> str:
    """Return `response` without markup, and with one character for each mention of an option."""
    response = MENTION_PATTERN.sub("", response)
    response = response.replace("\\boxed{", "\\text{answer: ").replace(
        "<|begin_of_box|>", "answer: "
    )
    response = _ANSWER_LABEL.sub("answer: ", response)
    text = _encode_texts(_normalize_form(response), choices)
    text = _ORDINAL.sub(lambda match: _encode_ordinal(match, len(choices)), text)
    text = _LETTER_TOKEN.sub(lambda match: _encode_letter(match, len(choices)), text)
    text = _DECORATED_LETTER.sub(r"\1", text)
    if len(response.split()) >= _MIN_EXPLANATION_WORD_COUNT and not re.search(LETTER, text):
        text = _encode_keywords(text, choices)
    return _REPEATED_MENTION.sub(_merge_mentions, text)


def _encode_texts(text: str, choices: Sequence[str]) -> str:
    forms = [_normalize_form(choice).rstrip(".") for choice in choices]
    # The longest text goes first, so that "salt and water" is not read as "salt".
    for form in sorted(set(forms), key=lambda form: (-len(form), form)):
        if (
            form
            and not (len(form) == 1 and form.isalpha())
            and form.split()[0].lower() in text.lower()
        ):
            variants = _build_variants(form)
            pattern = rf"(?<![A-Za-z0-9])(?<!\d[.,]){variants}(?![A-Za-z0-9]|[.,]\d)"
            flags = re.IGNORECASE if len(form) > 2 else re.NOFLAG
            text = re.sub(pattern, chr(_TEXT_BASE + forms.index(form)), text, flags=flags)
    return text


def _build_variants(form: str) -> str:
    """Return a pattern for the option text `form`, its plural and its usual rewordings."""
    if match := re.fullmatch(r"(?i)(all|none) of (?:the above|these)", form):
        return rf"{match[1]} of (?:the above|these|them|the (?:\w+ )?(?:options|choices))"
    if match := re.fullmatch(r"([\d.,]+) ([a-z]{3,}?)s?", form):
        return rf"{re.escape(match[1])}[ -]{match[2]}s?"
    return re.escape(form) + ("s?" if len(form) > 2 and form[-1].isalpha() else "")


def _encode_letter(match: re.Match[str], option_count: int) -> str:
    """Return the code of an option letter, or the letter itself if it is a word or in a name."""
    letter, text = match[0], match.string
    index = ord(letter.upper()) - ord("A")
    before = text[max(0, match.start() - 20) : match.start()]
    if index >= option_count or _NAME_PREFIX.search(before):
        return letter
    if not _LABELED.search(before):
        is_word = letter == "I" or (letter == "A" and not re.search(r"[a-z,] \Z", before))
        if is_word and not _WORD_AFTER_LETTER.match(text, match.end()):
            # In "A granite", the text of option A shows that "A" is its letter.
            return (
                chr(LETTER_BASE)
                if text.startswith(f"A {chr(_TEXT_BASE)}", match.start())
                else letter
            )
        if _NAME_SUFFIX.match(text, match.end()):
            return letter
    return chr(LETTER_BASE + index)


def _merge_mentions(match: re.Match[str]) -> str:
    """Reduce "B) granite" and "granite (B)" to the mention by letter."""
    return (
        min(match[1], match[2])
        if get_option_index(match[1]) == get_option_index(match[2])
        else match[0]
    )


def _encode_ordinal(match: re.Match[str], option_count: int) -> str:
    """Return the code for "the second option" or "option 2"."""
    word = (match[1] or match[2] or match[3]).lower()
    if word in ("last", "final"):
        index = option_count - 1
    else:
        index = _ORDINALS.index(word) if word in _ORDINALS else int(word[0]) - 1
    return chr(LETTER_BASE + index) if index < option_count else match[0]


def _extract_stem(word: str) -> str:
    stem = _INFLECTION.sub("", _INFLECTION.sub("", word.lower()))
    return stem[:-1] if stem[-1].isalpha() and stem[-2:-1] == stem[-1] else stem


def _encode_keywords(text: str, choices: Sequence[str]) -> str:
    """Encode reworded mentions, such as "a paper jam" for the option "The paper is jammed"."""
    stems = [set(map(_extract_stem, extract_keywords(choice))) for choice in choices]
    counts = Counter(stem for option_stems in stems for stem in option_stems)
    for index, choice in enumerate(choices):
        keywords = {stem for stem in stems[index] if counts[stem] == 1}
        # Keywords do not preserve a negation, a quantity or a reference to the other options.
        is_literal = NEGATIONS.intersection(_WORD.findall(choice.lower())) or re.search(
            r"(?i)\d|\b(?:above|these|both)\b", choice
        )
        if len(keywords) == 2 and re.fullmatch(r"(?:[A-Z]\w+ ){1,2}[A-Z][a-z]+", choice):
            # A name is shortened to its last word.
            keywords &= {_extract_stem(choice.rpartition(" ")[2])}
        code = chr(_TEXT_BASE + index)
        if not is_literal and code not in text and max(map(len, keywords), default=0) > 2:
            text = _replace_keywords(text, keywords, code)
    return text


def _replace_keywords(text: str, keywords: set[str], code: str) -> str:
    """Put `code` in each clause of `text` that has two thirds of the stems `keywords`."""

    def encode_clause(clause: re.Match[str]) -> str:
        words = [word for word in _WORD.finditer(clause[0]) if _extract_stem(word[0]) in keywords]
        if 3 * len({_extract_stem(word[0]) for word in words}) < 2 * len(keywords):
            return clause[0]
        start, end = words[0].start(), words[-1].end()
        is_negated = NEGATIONS.intersection(_WORD.findall(clause[0][start:end].lower()))
        if is_negated or end - start > _MAX_KEYWORD_GAP * len(keywords):
            return clause[0]
        return clause[0][:start] + code + clause[0][end:]

    return _CLAUSE.sub(encode_clause, text)
