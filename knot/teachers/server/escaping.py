"""Keep control tokens in a message as text. Servers would parse them wherever they occur."""

import re
from collections.abc import Sequence

from knot.text.sentences import Span

_BAR = "|\uff5c"
# Any bracketed name with a bar on either side, and the tokens that are shaped like markup.
_CONTROL_TOKEN = re.compile(
    rf"<[{_BAR}][^<>\s]{{1,60}}>|<[^<>\s]{{1,60}}[{_BAR}]>|\[\|\w{{1,40}}\|\]"
    r"|</?(s|think|tool_call|tool_response|bos|eos|(start|end)_of_turn)>|\[/?(INST|SYSTEM_PROMPT)\]"
    r"|\u25c1/?\w{1,40}\u25b7|\]~!?b[\[\]]|\[e~\["
)
# `<start_of_image>`, `<seed:bos>`, `<<SYS>>`, `[TOOL_CALLS]`, `[gMASK]`, `<pad>` and the like.
_SPECIAL_TAG = re.compile(
    r"</?(?=[\w:\u2581]{2,60}>)[^\W_]*+[_:\u2581][^>]*+>|</?[A-Z]{3,30}\d{0,5}>"
    r"|\[/?[a-z]?[A-Z][A-Z_]{2,40}\]"
    r"|</?(unk|pad|mask|sep|cls|[bes]o[a-z]|unused\d{1,5}|thinking|thought|reasoning)>"
)


def _insert_zero_width_space(match: re.Match[str]) -> str:
    return f"{match[0][0]}\u200b{match[0][1:]}"


def escape_control_tokens(message: str, template: str) -> str:
    """Insert a zero-width space into everything in `message` that is shaped like a control token.

    Args:
        message: the text to send.
        template: the prompt template. Its own tags, such as `<user_question>`, are not escaped.
    """
    message = _SPECIAL_TAG.sub(
        lambda match: match[0] if match[0] in template else _insert_zero_width_space(match), message
    )
    return _CONTROL_TOKEN.sub(
        lambda match: match[0] if match[0][1] == "\u200b" else _insert_zero_width_space(match),
        message,
    )


def map_escaped_offsets(text: str, escaped: str, offsets: Sequence[Span]) -> list[Span]:
    """Convert `offsets` in `escaped`, the result of `escape_control_tokens`, to those in `text`."""
    positions = [0]
    for character in escaped:
        positions.append(positions[-1] + int(text.startswith(character, positions[-1])))
    return [(positions[start], positions[end]) for start, end in offsets]
