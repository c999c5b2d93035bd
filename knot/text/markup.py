"""Convert inline Markdown, HTML and LaTeX to plain text.

A CommonMark parser is not used, because it changes text that is not markup: `2*3*4`, `__init__`.
"""

import html
import re

from knot.text.citations import mask_citations, remove_attribution, remove_citations
from knot.text.patterns import compile_lazily

# The placeholder of a literal is one character of a private-use plane.
_PLACEHOLDER_BASE, _MAX_LITERAL_COUNT = 0xF0000, 0x10000
_MARKUP_HINT = compile_lazily(r"[*_`~$\\<\[&]")
# Code and formulas are literal: no other rule applies inside them.
_LITERAL = compile_lazily(
    r"""(?P<placeholder>[\U000f0000-\U000fffff])|`{1,3}(?P<code>[^`\n]++)`{1,3}
    |\$\$(?P<display>[^$]++)\$\$|\\\((?P<inline>.{1,300}?)\\\)
    |\\\[(?!\d{1,3}\\\])(?P<block>.{1,300}?)\\\]
    |(?<![\w$\\])\$(?P<dollar>(?![\s,.;)])(?:\\.|[^$\n\\]){1,300}+(?<![\s(/-])|\ [A-Z]
        \ |\ \\[^$\n]{1,300}+)\$(?!\w)
    |(?P<command>\\(?:boxed|fbox|text(?:bf)?|math(?:bf|rm))\{
        (?:[^{}]|\{[^{}]{0,200}+\}){0,200}+\})""",
    re.VERBOSE,
)
_LATEX_WRAPPER = compile_lazily(
    r"\\(?:boxed|fbox|text(?:bf|it|rm)?|math(?:bf|rm|it|sf)|mbox|operatorname)\{([^{}]*+)\}"
)
_LATEX_FRACTION = compile_lazily(r"\\[dt]?frac\{(\w++)\}\{(\w++)\}")
_LATEX_SYMBOL = compile_lazily(r"\^\{?\\circ\}?|\{,\}|\\(?:[a-z]++|[%$,;! ])")
_LATEX_SYMBOLS = {
    "^\\circ": "°", "^{\\circ}": "°", "{,}": ",", "\\%": "%", "\\$": "$", "\\,": " ", "\\;": " ",
    "\\ ": " ", "\\!": "", "\\times": "\u00d7", "\\cdot": "·", "\\approx": "≈", "\\pm": "±",
    "\\le": "≤", "\\leq": "≤", "\\ge": "≥", "\\geq": "≥", "\\pi": "π", "\\left": "", "\\right": "",
}  # fmt: skip
_MAX_NESTING_DEPTH = 3
_LINK = compile_lazily(
    r"!?\[([^\[\]\n]++)\]\((?:https?:|www\.|[#/.]|\w++\.\w)(?:[^()\n]|\(\w*+\))*+\)"
)
_HTML_TAG = compile_lazily(
    r"<(b|i|u|em|strong|mark|code|span|a|p|li|cite|ref|co)(?:[ :][^<>\n]{0,200})?>"
    r"([^<]*+)</\1[^<>]{0,40}>"
)
_DECORATION = compile_lazily(r"<\|(?:begin|end)_of_box\|>|</?cite\b[^<>]{0,200}>|~~[^~\n]++~~ ?")
_ENTITY = compile_lazily(r"&(?:amp|lt|gt|quot|nbsp|#\d{2,5});")
_PAIRED_EMPHASIS = compile_lazily(
    r"(?<![A-Za-z0-9*)\\])(\*{1,3})(?=[^\s*])([^*]++)(?<![\s\\])\1(?![0-9*])"
    r"|(?<![\w\\])(_{1,2})(?![a-z]++__)(?=[^\s_])([^_]++)(?<!\s)\3(?!\w)"
)
# The other delimiter of the pair is in another sentence, or after the token limit.
_UNPAIRED_BOLD = compile_lazily(
    r"(?<![\w*)])\*\*(?!kwargs)(?=[^\s*])|(?<=[^\s*])\*\*(?![\w*(])|^\*\* (?=\S)"
)
_ESCAPE = compile_lazily(r"(?<!\w:)\\([*_$#\[\]|])")
_EMPHASIS_RUN = compile_lazily(r"\*++|(?<=[.!?])_{1,2}(?= )")


def convert_to_plain_text(text: str) -> str:
    """Return the sentence `text` without markup, citation markers or attribution phrases."""
    if not _MARKUP_HINT.search(text):
        return remove_citations(remove_attribution(text)).strip()
    text, literals = _extract_literals(text)
    text = remove_citations(remove_attribution(_remove_emphasis(text)))
    return _restore_literals(remove_attribution(_remove_links_and_tags(text)), literals).strip()


def remove_markup(text: str) -> str:
    """Return `text` without markup; citation markers and attribution phrases are kept."""
    if not _MARKUP_HINT.search(text):
        return text
    text, literals = _extract_literals(text)
    return _restore_literals(_remove_links_and_tags(_remove_emphasis(text)), literals)


def mask_markup(text: str) -> str:
    """Return a text of the same length in which markup neither hides nor adds a sentence end."""
    if _MARKUP_HINT.search(text):
        text = _LITERAL.sub(lambda match: "X" * len(match[0]), text)
        text = _EMPHASIS_RUN.sub(lambda match: " " * len(match[0]), text)
        return _LINK.sub(lambda match: "X" * len(match[0]), mask_citations(text))
    return mask_citations(text)


def _extract_literals(text: str) -> tuple[str, list[str]]:
    """Return `text` with a placeholder for each code span and formula, and their contents."""
    literals: list[str] = []

    def replace_literal(match: re.Match[str]) -> str:
        content = match[match.lastgroup or 0]
        literals.append(content if match.lastgroup == "code" else _convert_latex(content))
        return chr(_PLACEHOLDER_BASE + len(literals) - 1)

    return _LITERAL.sub(replace_literal, text, count=_MAX_LITERAL_COUNT), literals


def _restore_literals(text: str, literals: list[str]) -> str:
    return text.translate(dict(enumerate(literals, _PLACEHOLDER_BASE))) if literals else text


def _convert_latex(formula: str) -> str:
    formula = _LATEX_SYMBOL.sub(lambda match: _LATEX_SYMBOLS.get(match[0], match[0]), formula)
    for _ in range(_MAX_NESTING_DEPTH):
        formula = _LATEX_WRAPPER.sub(r"\1", _LATEX_FRACTION.sub(r"\1/\2", formula))
    return " ".join(formula.split())


def _remove_emphasis(text: str) -> str:
    for _ in range(2):
        text = _PAIRED_EMPHASIS.sub(r"\2\4", text)
    return _ESCAPE.sub(r"\1", _UNPAIRED_BOLD.sub("", text))


def _remove_links_and_tags(text: str) -> str:
    text = _LINK.sub(r"\1", _DECORATION.sub("", text))
    for _ in range(2):
        text = _HTML_TAG.sub(r"\2", text)
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text)
