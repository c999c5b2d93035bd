"""Tokenize prompts that repeat the same lines, without tokenizing each line again.

Tokens can span a line break, so a prompt is not split there. It is split inside its lines, after a
word, into the interior of each line and the junctions between the interiors. A passage's interior
is then the same piece in every prompt, and a junction is a few words long.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain

from knot.inference.protocol import TokenIds
from knot.runtime.locks import with_model_lock

# A letter before a space or CJK punctuation. Common tokenizers never merge across it.
_WORD_END = r"[^\W\d_](?=[ \u3001\u3002\uff0c])"
_FIRST_WORD_END, _LAST_WORD_END = re.compile(_WORD_END), re.compile(f".*{_WORD_END}")
# The minimum distance in characters between a split and the neighboring lines, which vary.
_MARGIN = 8
# Replaces the letter before a piece, because tokenizers treat the start of a text differently.
_ANCHOR = "a"
_MAX_CACHED_CHARACTERS = 2**21

# The text that precedes a piece when it is tokenized (`_ANCHOR` or nothing), and the piece.
type _Piece = tuple[str, str]
# A line's text before, between and after its splits; None if the line cannot be split.
type _LineParts = tuple[str, str, str] | None


def _split_line(line: str) -> _LineParts:
    stop = len(line) - _MARGIN
    first, last = _FIRST_WORD_END.search(line, _MARGIN, stop), _LAST_WORD_END.match(line, 0, stop)
    if not (first and last):
        return None
    return line[: first.end()], line[first.end() : last.end()], line[last.end() :]


class PieceCache:
    """Assembles the token ids of prompts from cached pieces.

    A prompt with a new line is also tokenized whole, which checks that line's splits. After one
    mismatch, all prompts are tokenized whole.

    Args:
        encode_texts: tokenizes a batch of texts, without adding special tokens.

    Attributes:
        is_exact: False once a check has failed.
    """

    def __init__(self, encode_texts: Callable[[list[str]], list[TokenIds]]) -> None:
        self.is_exact = True
        self._encode_texts = encode_texts
        self._anchor_lengths = {"": 0, _ANCHOR: len(encode_texts([_ANCHOR])[0])}
        self._checked_lines: dict[str, _LineParts] = {}
        self._piece_ids: dict[_Piece, TokenIds] = {}
        self._character_count = 0

    @with_model_lock
    def encode_prompts(self, prompts: list[str]) -> list[TokenIds]:
        """Return the same as `encode_texts(prompts)`."""
        if not self.is_exact:
            return self._encode_texts(prompts)
        if self._character_count > _MAX_CACHED_CHARACTERS:
            self._checked_lines, self._piece_ids, self._character_count = {}, {}, 0
        new_lines: dict[str, _LineParts] = {}
        pieces: dict[str, list[_Piece]] = {}
        unchecked_prompts = []
        # The longest prompt of a question usually has all of its lines.
        for prompt in sorted(prompts, key=len, reverse=True):
            line_count = len(new_lines)
            pieces[prompt] = self._split_prompt(prompt, new_lines)
            if len(new_lines) > line_count:
                unchecked_prompts.append(prompt)
        expected_ids = self._encode_new_pieces(list(pieces.values()), unchecked_prompts)
        ids = {prompt: self._join_pieces(each) for prompt, each in pieces.items()}
        if [ids[prompt] for prompt in unchecked_prompts] != expected_ids:
            self.is_exact = False
            return self._encode_texts(prompts)
        self._checked_lines |= new_lines
        return [ids[prompt] for prompt in prompts]

    def _split_prompt(self, prompt: str, new_lines: dict[str, _LineParts]) -> list[_Piece]:
        """Return the pieces of `prompt`, and add its unchecked lines to `new_lines`."""
        pieces: list[_Piece] = []
        anchor, junction_lines = "", []
        for line in prompt.split("\n"):
            known_lines = self._checked_lines if line in self._checked_lines else new_lines
            if line not in known_lines:
                known_lines[line] = _split_line(line)
            if (parts := known_lines[line]) is None:
                junction_lines.append(line)
                continue
            head, interior, tail = parts
            pieces += [(anchor, "\n".join([*junction_lines, head])), (_ANCHOR, interior)]
            anchor, junction_lines = _ANCHOR, [tail]
        return [*pieces, (anchor, "\n".join(junction_lines))]

    def _encode_new_pieces(
        self, pieces: Sequence[list[_Piece]], prompts: list[str]
    ) -> list[TokenIds]:
        """Cache `pieces` and return the ids of `prompts`, in one batch that can run in parallel."""
        missing = list(set(chain.from_iterable(pieces)).difference(self._piece_ids))
        texts = [anchor + text for anchor, text in missing]
        encodings = self._encode_texts(texts + prompts)
        for piece, ids in zip(missing, encodings, strict=False):
            self._piece_ids[piece] = ids[self._anchor_lengths[piece[0]] :]
        self._character_count += sum(map(len, texts))
        return encodings[len(missing) :]

    def _join_pieces(self, pieces: list[_Piece]) -> TokenIds:
        ids: TokenIds = []
        for piece in pieces:
            ids += self._piece_ids[piece]
        return ids
