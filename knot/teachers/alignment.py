"""Find the character offsets of tokens for which only the decoded text is known."""

import re
from collections.abc import Sequence

from knot.teachers.protocol import RecordRejectedError
from knot.text.sentences import Span

# Decoding keeps these characters as they are. It may strip whitespace, normalize other characters,
# and replace or omit the bytes of a character that several tokens share.
_ANCHOR = re.compile("[!-~]")
_MAX_CHARACTER_BYTES = 4
# Some versions of vLLM return a vocabulary's symbols for whitespace.
_WHITESPACE_SYMBOLS = {"\u0120": " ", "\u010a": "\n", "\u2581": " "}


def align_pieces(text: str, pieces: Sequence[str]) -> list[Span]:
    """Return the offsets in `text` of each of `pieces`, the decoded tokens of `text` in order.

    The pieces that have no whole character of their own share the text between their neighbors.

    Raises:
        RecordRejectedError: the pieces do not spell `text`.
    """
    offsets: list[Span] = []
    position = partial_count = 0
    symbols = {
        ord(symbol): space for symbol, space in _WHITESPACE_SYMBOLS.items() if symbol not in text
    }
    for piece in (piece.translate(symbols) for piece in pieces):
        core = piece.replace("\ufffd", " ").strip()
        if not core and (partial_count or not piece or not text.startswith(piece, position)):
            partial_count += 1
            continue
        core = core or piece
        start = _find_piece(text, core, position, partial_count + len(piece))
        if start is None and not _ANCHOR.search(core):
            partial_count += 1
            continue
        if start is None:
            raise RecordRejectedError(f"has a response that lacks the scored token {piece!r:.40}")
        if partial_count:
            gap_end = position + len(text[position:start].rstrip())
            offsets += [(position, gap_end)] * partial_count
            position, partial_count = gap_end, 0
        offsets.append((position, position := start + len(core)))
    if _ANCHOR.search(text, position) or (text[position:].strip() and not partial_count):
        raise RecordRejectedError(f"has a response that was not scored from offset {position}")
    return offsets + [(position, len(text))] * partial_count


def _find_piece(text: str, core: str, position: int, max_skipped: int) -> int | None:
    """Return the offset of `core` from `position`, after no anchor and `max_skipped` characters."""
    start = text.find(core, position, position + _MAX_CHARACTER_BYTES * max_skipped + len(core))
    return None if start < 0 or _ANCHOR.search(text, position, start) else start
