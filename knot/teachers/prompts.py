"""Answer styles and their prompt templates."""

import re
from collections.abc import Sequence
from typing import Literal

from knot.errors import KnotError, check_choice, check_minimum

Style = Literal["short", "long"]
NEW_TOKENS = {"short": 16, "long": 128}

SEQ2SEQ = "Answer the question from the context.\nContext: {context}\nQuestion: {question}"
SHORT = (
    "Answer the question from the context. Give only the answer, in a few words.\n\n"
    "Context:\n{context}\n\nQuestion: {question}\nAnswer:"
)
LONG = (
    "Answer the question from the context, in one or two full sentences.\n\n"
    "Context:\n{context}\n\nQuestion: {question}\nAnswer:"
)
# For scoring a logged response of any length: the other templates prescribe a length.
PARAGRAPH = "Answer the question from the context.\n\nContext:\n{context}\n\nQuestion: {question}"
DEFAULTS = (SEQ2SEQ, SHORT, LONG)
SCORING_PROBE = "Reply with the letter A."
# Even small models end their reply to this after a few tokens, unless they reason first.
REASONING_PROBE = "What is the capital of France? Answer in one word."
PROBE_TOKENS = 512
PROBE_REPLY = "The capital of France is Paris."

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]+)\}")


def get_default_template(style: Style, *, seq2seq: bool = False) -> str:
    """Return the template for `style`; `seq2seq` selects the one for encoder-decoder models."""
    return LONG if style == "long" else SEQ2SEQ if seq2seq else SHORT


def resolve_max_new_tokens(style: Style, max_new_tokens: int | None) -> int:
    """Validate both arguments, and return `max_new_tokens` or the default for `style`."""
    default = NEW_TOKENS[check_choice("style", style, *NEW_TOKENS)]
    return default if max_new_tokens is None else check_minimum("max_new_tokens", max_new_tokens, 1)


def check_template(template: str) -> str:
    """Return `template` if its placeholders are exactly `{context}` and `{question}`."""
    names = set(_PLACEHOLDER.findall(template))
    if names != {"context", "question"}:
        placeholders = ", ".join(f"{{{name}}}" for name in sorted(names)) or "none"
        raise KnotError(
            f"a prompt needs the placeholders {{context}} and {{question}} and no other; "
            f"found {placeholders}"
        )
    return template


def fill_template(
    template: str, question: str, texts: Sequence[str], turns: Sequence[tuple[str, str]] = ()
) -> str:
    """Return the earlier (role, text) `turns`, then `template` with `question` and `texts`.

    One pass substitutes both placeholders, so braces in the values stay text.
    """
    values = {"question": question, "context": "\n".join(texts)}
    message = _PLACEHOLDER.sub(lambda match: values[match[1]], template)
    history = "".join(f"{role.capitalize()}: {text}\n" for role, text in turns)
    return f"Earlier turns:\n{history}\n{message}" if turns else message
