"""Divide a response into Markdown blocks, with their character offsets."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from knot.text.citations import is_source_reference, match_source_heading
from knot.text.sentences import MONTH_PATTERN, Span, strip_span

BlockKind = Literal["paragraph", "item", "heading", "row", "code"]

_LINE = re.compile(r"[^\n]++")
_FENCE = re.compile(r"(?:`{3,}+|~{3,}+)[\w+#. -]{0,30}")
_RULE = re.compile(r"(?:[-*_=] ?){3,}+|\$\$|\\[\[\]]|[{}>]|</?(?:[uo]l|p|details)>")
_TABLE_RULE = re.compile(r"(?=.*--)(?=.*\|)[|: -]++")
_PREFIX = re.compile(
    rf"""(?:>\ ?(?![\d=\ ])){{0,5}}(?:(?P<heading>\#{{1,6}}\ ++)
        |(?P<bullet>[-*+•◦▪\u2013]\s++(?:\[[\ x]\]\ )?))?
    (?:(?:\*\*)?\(?(?P<number>\d{{1,3}})[.)](?:\*\*)?\ ++
        (?!{MONTH_PATTERN}|(?:April|August|September|November)\ \d{{4}}|Jahrhundert|FC\b))?""",
    re.VERBOSE,
)
_SIGNED_NUMBER = re.compile(r"[-+\u2013] \d[\d.,]{0,20}\s*+")
_BOLD_LINE = re.compile(r"\*\*[^*]++(?<![.!?])\*\*")
_INLINE_NUMBER = re.compile(r" (\d{1,2})[.)] ")
_FOOTNOTE = re.compile(r"\[\^?(\d{1,3}|(?<=\^)[\w-]{1,30})\](:?)")
_MIN_WRAPPED_LINE_LENGTH = 50


class Block(NamedTuple):
    """A paragraph, list item, heading, table row or line of code.

    Attributes:
        kind: The type of the block.
        start: The offset of the content, after any list or heading marker.
        end: The offset of the end of the content.
        line: The offsets of the block's first line, marker included.
    """

    kind: BlockKind
    start: int
    end: int
    line: Span


def split_blocks(raw: str, start: int, end: int) -> list[Block]:
    """Return the blocks of `raw[start:end]`, without table headers, rules and source lists."""
    blocks: list[Block] = []
    is_code = is_table = False
    for match in _LINE.finditer(raw, start, end):
        line = strip_span(raw, *match.span())
        text = raw[line[0] : line[1]]
        is_table = is_table and "|" in text
        if _FENCE.fullmatch(text):
            is_code = not is_code
        elif is_code and text:
            blocks.append(Block("code", *line, line))
        elif _TABLE_RULE.fullmatch(text):
            is_table = True
            if blocks and "|" in raw[blocks[-1].start : blocks[-1].end]:
                blocks.pop()
        elif is_table or (len(text) > 2 and text[0] == text[-1] == "|" and " | " in text):
            blocks.append(Block("row", *line, line))
        elif text and not _RULE.fullmatch(text):
            block = _parse_line(raw, line, is_first=not blocks)
            if blocks and _is_continuation(raw, blocks[-1], block):
                blocks[-1] = blocks[-1]._replace(end=block.end)
            else:
                blocks += _split_inline_list(raw, block)
    return list(_remove_source_lists(raw, blocks)) if len(blocks) > 1 else blocks


def is_bold_line(text: str) -> bool:
    """Return whether `text` is one bold phrase that is not a sentence."""
    return _BOLD_LINE.fullmatch(text) is not None


def _parse_line(raw: str, line: Span, *, is_first: bool) -> Block:
    start, end = line
    prefix = _PREFIX.match(raw, start, end)
    assert prefix is not None
    content = strip_span(raw, prefix.end(), end)
    if prefix["heading"]:
        return Block("heading", *content, line)
    if not (prefix["bullet"] or prefix["number"]):
        return Block("paragraph", *content, line)
    # At the start of a response, "42. That is" and "- 5" are numbers and not list items.
    if is_first and (prefix["number"] not in (None, "1") or _SIGNED_NUMBER.fullmatch(raw, start)):
        return Block("paragraph", start, end, line)
    return Block("item", *content, line)


def _is_continuation(raw: str, previous: Block, block: Block) -> bool:
    """Return whether `block` continues a sentence of `previous` after a hard line break."""
    return (
        previous.kind in ("paragraph", "item")
        and block.kind == "paragraph"
        and previous.end - previous.start >= _MIN_WRAPPED_LINE_LENGTH
        and (raw[previous.end - 1].isalnum() or raw[previous.end - 1] == ",")
        and raw[block.start].islower()
        and raw.count("\n", previous.end, block.start) == 1
    )


def _split_inline_list(raw: str, block: Block) -> list[Block]:
    """Split a line such as "1. oak 2. granite" or "Steps: 1. Cut it. 2. Dry it." into its items."""
    starts_list = block.kind == "item" and raw.startswith(("1. ", "1) "), block.line[0])
    parts, item_count = [block], int(starts_list)
    delimiter = raw[block.line[0] + 1] if starts_list else None
    for match in _INLINE_NUMBER.finditer(raw, block.start, block.end):
        is_next = int(match[1]) == item_count + 1 and delimiter in (None, raw[match.end() - 2])
        follows_sentence = raw[match.start() - 1] in ":.!?"
        if not is_next or not (item_count or follows_sentence):
            continue
        # A number at the end of a long clause, before a capital, ends a sentence.
        is_long = len(raw[parts[-1].start : match.start()].split()) > 3
        if not follows_sentence and is_long and raw[match.end()].isupper():
            break
        parts[-1] = parts[-1]._replace(end=match.start())
        parts.append(block._replace(kind="item", start=match.end()))
        item_count, delimiter = item_count + 1, raw[match.end() - 2]
    spans = [strip_span(raw, part.start, part.end) for part in parts]
    items = [p._replace(start=start, end=end) for p, (start, end) in zip(parts, spans, strict=True)]
    return items if item_count > 1 else [block]


def _remove_source_lists(raw: str, blocks: list[Block]) -> Iterator[Block]:
    cited_labels: set[str] = set()
    has_content = is_source_list = is_first_entry = False
    previous_end = 0
    for block in blocks:
        text = raw[block.start : block.end]
        is_adjacent = raw.count("\n", previous_end, block.start) < 2
        previous_end = block.end
        sources = match_source_heading(text) if block.kind in ("paragraph", "heading") else None
        footnote = _FOOTNOTE.match(text)
        if sources is not None and (has_content or is_source_reference(sources)):
            is_source_list, is_first_entry = has_content, not sources
            continue
        is_entry = block.kind in ("item", "row") or is_source_reference(text)
        is_entry = is_entry or is_first_entry or (is_adjacent and not text.endswith((".", "!")))
        is_source_list, is_first_entry = is_source_list and is_entry, False
        is_footnote = footnote and (
            footnote[1] in cited_labels or (footnote[2] and "^" in text[:2])
        )
        if not is_source_list and not (has_content and is_footnote):
            has_content = has_content or (block.kind != "heading" and not text.endswith(":"))
            cited_labels.update(match[1] for match in _FOOTNOTE.finditer(text, 1))
            yield block
