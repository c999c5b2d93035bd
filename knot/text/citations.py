"""Citation markers, attribution phrases and source lists."""

import re
import unicodedata
from collections.abc import Iterator

from knot.text.patterns import compile_lazily

_NUMBER = r"\#?\d{1,3}(?!\d)"
_NUMBERS = rf"{_NUMBER}(?:(?:\ ?[,;&\u2013\uff0c、-]\ ?|,?\ and\ ){_NUMBER}){{0,30}}+"
_SOURCE_NOUN = (
    r"(?:passages?|sources?|doc(?:ument)?s?|contexts?|ref(?:erence)?s?|chunks?|snippets?|excerpts?"
    r"|(?:search\ )?results?|citations?|paragraphs?|quelle|dokument|fuente|documento|источник"
    r"|文档|来源|段落|资料)"
)
_NUMBERED_SOURCE = rf"{_SOURCE_NOUN}(?:[\ _-]id)?[\ _.:=-]{{0,2}}(?:{_NUMBERS}|\[{_NUMBERS}\])"
_FILE_NAME = r"[\w./-]{1,80}\.(?:pdf|docx?|txt|md|html?|csv|xlsx?|pptx?)\b"
# A phrase that denotes the prompt's passages as a whole, such as "the provided documents".
CONTEXT_PATTERN = (
    r"(?:(?:the|these|this|those|our|my)\ )?"
    r"(?:(?:provided|given|available|retrieved|supplied|above|following|attached|shared|current"
    r"|first|second|third|last)\ ){0,2}"
    r"(?:context(?:\ (?:information|passages?|documents?))?s?|passages?|texts?|documents?|docs"
    r"|documentation|sources?|excerpts?|snippets?|search\ results?|knowledge\ base|articles?"
    r"|information|(?:(?<=ed\ )|(?<=given\ )|(?<=available\ )"
    r"|(?=\w+\ (?:provided|given|I|i|you)\b))"
    r"(?:materials?|paragraphs?|data|content|records|files?))"
    r"(?:\ (?:(?:that\ )?(?:you|[Ii])(?:\ have|'ve|\ was)?\ )?"
    r"(?:provided|given|above|available|supplied|shared|retrieved|gave|have)(?:\ to\ me|\ me"
    r"|\ above)?)?\b"
)
_SOURCE = (
    rf"(?:the\ information\ (?:provided\ |given\ )?in\ )?"
    rf"(?:(?:the\ )?{_NUMBERED_SOURCE}(?:,?\ (?:and\ )?{_NUMBERED_SOURCE}){{0,5}}|\[{_NUMBERS}\]"
    rf"|{CONTEXT_PATTERN})"
)
_REPORTED = (
    r"(?:(?:clearly|explicitly)\ )?(?:stated|mentioned|noted|described|shown|indicated|reported"
    r"|specified|explained|confirmed|supported|found|seen|given|named|outlined)\ (?:in|by)"
)
_REPORTS = (
    r"(?:say|state|mention|note|indicate|show|confirm|report|explain|specifie|tell)s?(?:\ us)?"
)

_MARKER = compile_lazily(
    rf"""\ ?(?![\[(]{{4}})(?:
        \[\[?(?:\^?{_NUMBERS}|{_NUMBERED_SOURCE}|source|link|{_FILE_NAME})\]?\]\([^()\s]{{1,500}}\)
        |\(\[[^\[\]\n]{{1,100}}\]\(http[^()\s]{{1,500}}\)\)|(?<!\])\(https?://[^()\s]{{1,500}}\)
        |(?<=\ )\((?-i:[A-Z])[\w'-]{{1,30}}\ et\ al\.?,?\ \d{{4}}[a-z]?\)
        |\[\^[\w-]{{1,30}}\^?\]|\[\[{_NUMBER}\]\]|\[(?-i:[SDP]){_NUMBER}\]
            |\[(?:cite_start|source|no-context)\]
        |\[(?:id[:\ ]\ ?{_NUMBERS}|{_NUMBER}†[^\[\]\n]{{0,80}})\]|\^\[{_NUMBERS}\]\^?
        |:contentReference\[oaicite:\d{{1,3}}\](?:\{{index=\d{{1,3}}\}})?
        |【[^【】\n]{{0,40}}†[^【】\n]{{0,100}}】|\ue200[^\ue200\ue201]{{0,200}}\ue201
        |[\[(\uff08【](?:(?:see(?:\ also)?|per|from|cf\.|according\ to|as\ {_REPORTED})\ )?
            (?:{_NUMBERED_SOURCE}(?:[,;:]\ ?[^()\[\]\n]{{0,80}}|\ and\ {_NUMBERED_SOURCE})?
            |{_FILE_NAME}(?:[,\#][^()\[\]\n]{{0,40}})?
            |(?:sources?|refs?|cite|citation|web|file|quelle|fuente|来源)[:\uff1a]
                (?:[^()\[\]\n\uff09】]|\[\d{{1,3}}\]){{1,200}}+
            |\[{_NUMBER}\](?:,?\ ?\[{_NUMBER}\]){{0,30}}+(?=\)))[\])\uff09】]
        |<(?:sup|cite|ref|source|citation)>\[{_NUMBERS}\]</\w{{3,8}}>
            |(?<=[\w.,]{{2}}[^\d\ ])<sup>{_NUMBERS}</sup>
        |<(?:cite|ref|source|citation)>(?:{_NUMBERS}|{_NUMBERED_SOURCE}|{_FILE_NAME})</\w{{3,8}}>
        |</?(?:cite|ref|citation|co)\b[^<>\n]{{0,200}}/>|\\cite[pt]?\{{[^{{}}]{{1,100}}\}}
            |【{_NUMBERS}】
        |(?P<numeric>\[{_NUMBERS}\](?:,?\ ?\[{_NUMBERS}\]|[\u2013-]\[{_NUMBER}\]){{0,30}}+
            (?!\((?:http|\#)))
        |(?P<superscript>⁽?[⁰¹²³⁴-⁹]{{1,3}}(?:[,˒\ ]{{1,2}}[⁰¹²³⁴-⁹]{{1,3}}){{0,9}}+⁾?
            (?![^\W\d])))""",
    re.VERBOSE | re.IGNORECASE,
)
_MARKER_HINT = compile_lazily(r"[\[(\uff08【<\\\ue200⁰¹²³⁴-⁹]")
_NUMBERED_MARKER = compile_lazily(
    rf"""(?:<\w+>|[\[(【^])*+(?:(?:see|per|from)\ )?(?:{_SOURCE_NOUN}[\ _.:=-]{{0,2}}|[SDP])?
        ((?:{_NUMBERS}[\]【】\[,\ \u2013-]*+|{_SOURCE_NOUN}\ )++)(?![:.†]\w)""",
    re.VERBOSE | re.IGNORECASE,
)
_NUMBER_OR_RANGE = compile_lazily(r"(\d+)(?:\]?\ ?[\u2013-]\ ?\[?(\d+))?")
_MAX_RANGE = 30
_LOOKBEHIND_LENGTH = 24
_INDEXED_NAME = compile_lazily(
    r"(?:\b[a-z]|(?<!\w )\b[A-Z]|_\w*|\b[a-z]{2,}[A-Z]\w*"
    r"|\b(?:arr|array|list|lst|argv|args|nums|row|matrix|vec|buf|shape|dp|xs|str))\Z"
)
_VALUE_CUE = compile_lazily(
    r"(?i)(?:[=∈]|(?<!for )(?<!of )"
    r"\b(?:returns?|prints?|equals|(?:answer|output|result|value)(?: is|:))) ?\Z"
)
_SEQUENCE_CUE = compile_lazily(
    r"(?i)(?:\b(?:is|are|be|in|on|of|to|into|within|over|from|the|an?|and|or|interval|range|domain"
    r"|list|array|vector|set|shape|gives|yields|becomes|get)|:) \Z"
)
# A superscript is an exponent after a number, a bracket, a variable or a unit.
_EXPONENT_BASE = compile_lazily(
    r"(?:(?<!\d{3})\d|[)⁻⁺]|(?<![^\W\d])(?:[^\W\d]{1,3}|(?:met(?:er|re)|mile|second|inche|unit)s?"
    r"|feet|inch))\Z"
)
_ATTRIBUTION = compile_lazily(
    rf"""(?:^|(?<=,\ ))(?:(?:according\ to|based\ (?:solely\ |only\ )?(?:up)?on|(?:as\ )?per|from|in
            |given|looking\ at|as\ {_REPORTED}|laut|selon|d'après|según|согласно)
            \ (?:(?:dem|der|le|la|el)\ )?(?:{_SOURCE}|kontext|contexte|contexto|texte?o?|контексту)
            (?:\ ?\[{_NUMBERS}\])?[,:]\ *+
        |(?:according\ to|based\ on)\ {_SOURCE}\ (?=the\ |it\ |(?-i:[A-Z]))
        |(?:as\ )?{_SOURCE}\ (?:(?:also|clearly|explicitly)\ )?{_REPORTS}(?:\ that|[,:])\ ++
        |(?:{_NUMBERED_SOURCE})\ (?:says|states)\ (?!no)|{_NUMBERED_SOURCE}:\ ++
        |(?:根据|据)(?:提供的|给定的|以上|上述)?(?:上下文|文档|资料|段落|信息
            |文本)\d{{0,3}}[\uff0c,\uff1a:])
    |(?<!However)(?<!However,)(?:,|\ [\u2013\u2014-])?\ \(?(?:according\ to|based\ on|(?:as\ )?per
        |as\ {_REPORTED}|see)\ {_SOURCE}
        (?:\)|,(?=\ )|(?=[.!;:]?$))
    |,?\ as\ {_SOURCE}\ {_REPORTS}(?=[.!;]?$)
    |(?<=ed)\ (?:in|by)\ {_NUMBERED_SOURCE}""",
    re.VERBOSE | re.IGNORECASE,
)
_ATTRIBUTION_HINT = compile_lazily(
    r"passage|source|doc|text|ref|chunk|snippet|excerpt|result|paragraph|informat|article|material"
    r"|knowledge|quelle|dokument|fuente|текст|источник|据|\["
)
# A passage's number changes when another passage is removed, so it is not part of an assertion.
_NUMBERED_SUBJECT = compile_lazily(
    rf"^(?:Passage|Source|Doc(?:ument)?|Context|Chunk|Snippet|Excerpt)\ \[?{_NUMBER}\]?"
    rf"(?=\ (?!and)[a-z])"
)
_SOURCE_STATEMENT = compile_lazily(
    rf"""(?:(?:see(?:\ also)?|(?:this|that|it)(?:\ \w{{1,12}})?\ (?:is|was|can\ be)\ {_REPORTED}
        |(?:this|that)(?:\ \w{{1,12}})?\ (?:comes|is)\ from|according\ to|based\ on)\ {_SOURCE}
        |{_SOURCE}\ (?:confirms?|supports?|says?|states?)\ (?:this|so|it))[.:,]?""",
    re.VERBOSE | re.IGNORECASE,
)
_SOURCE_HEADING = compile_lazily(
    r"""[\W_]{0,8}(?:(?:cited\ |relevant\ |supporting\ )?(?:sources?|references?
        |citations?|footnotes?|passages?|documents?)(?:\(s\)|\ (?:used|cited|consulted))?
        |bibliography|works\ cited|learn\ more|further\ reading|quellen?|fuentes?|fontes?|fonti
        |références?|referencias|источники?|来源|参考(?:资料|文献|来源)?|出典|출처)
        [*_]{0,2}\ ?(?:[:\uff1a][*_]{0,2}|$)""",
    re.VERBOSE | re.IGNORECASE,
)
_SOURCE_REFERENCE = compile_lazily(
    rf"\[\^?{_NUMBERS}\]|{_NUMBERED_SOURCE}|{_FILE_NAME}|https?://", re.VERBOSE | re.IGNORECASE
)


def remove_citations(text: str) -> str:
    """Return `text` without citation markers."""
    if not _MARKER_HINT.search(text):
        return text
    return _MARKER.sub(lambda match: "" if _is_citation(match) else match[0], text)


def mask_citations(text: str) -> str:
    """Return `text` with spaces in place of citation markers, so that offsets are unchanged."""
    if not _MARKER_HINT.search(text):
        return text
    return _MARKER.sub(lambda match: " " * len(match[0]) if _is_citation(match) else match[0], text)


def _expand_numbers(text: str) -> list[int]:
    """Return the numbers in `text`, with those inside a range such as `1-3`."""
    numbers: list[int] = []
    for match in _NUMBER_OR_RANGE.finditer(text):
        first, last = int(match[1]), int(match[2] or match[1])
        numbers += range(first, last + 1) if 0 <= last - first <= _MAX_RANGE else [first, last]
    return list(dict.fromkeys(numbers))


def find_numbered_markers(text: str) -> Iterator[tuple[int, int, list[int]]]:
    """Yield the offsets and the numbers of each marker in `text` that names passages by number."""
    for match in _MARKER.finditer(text) if _MARKER_HINT.search(text) else ():
        marker = match[0].lstrip()
        # NFKC turns superscripts into digits.
        numbered = _NUMBERED_MARKER.match(unicodedata.normalize("NFKC", marker))
        if numbered and _is_citation(match):
            yield match.end() - len(marker), match.end(), _expand_numbers(numbered[1])


def remove_attribution(text: str) -> str:
    """Return the sentence `text` without phrases such as "According to passage 3,"."""
    if not _ATTRIBUTION_HINT.search(text.lower()):
        return text
    if _SOURCE_STATEMENT.fullmatch(text):
        return ""
    return _NUMBERED_SUBJECT.sub("The passage", _ATTRIBUTION.sub("", text))


def match_source_heading(text: str) -> str | None:
    """Return what follows a heading such as "Sources:" at the start of `text`, or None."""
    match = _SOURCE_HEADING.match(text)
    return text[match.end() :].strip() if match else None


def is_source_reference(text: str) -> bool:
    """Return whether `text` starts with a passage number, a file name or a URL."""
    return _SOURCE_REFERENCE.match(text) is not None


def _is_citation(match: re.Match[str]) -> bool:
    """Distinguish a citation from an index, an interval, a list or an exponent."""
    if match.lastgroup is None:
        return True
    marker, start = match[match.lastgroup], match.start(match.lastgroup)
    before = match.string[max(0, start - _LOOKBEHIND_LENGTH) : start]
    after = match.string[match.end() : match.end() + 2]
    if match.lastgroup == "superscript":
        return bool(before) and not _EXPONENT_BASE.search(before)
    if before.endswith("[") or after.startswith("]") or after == " =":
        return False
    if _INDEXED_NAME.search(before) or _VALUE_CUE.search(before):
        return False
    if marker == "[0]" and re.search(r"\b[a-z]+\Z", before):
        return False
    is_sequence = marker.count("[") == 1 and not marker[1:-1].isdigit()
    return not is_sequence or bool(before and not _SEQUENCE_CUE.search(before))
