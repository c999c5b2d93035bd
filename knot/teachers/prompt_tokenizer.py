"""Convert a message to token ids: apply the chat template, and encode the message as plain text."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

from knot.errors import KnotError
from knot.teachers.alignment import align_pieces
from knot.teachers.piece_cache import PieceCache
from knot.text.response_parser import parse_response
from knot.text.sentences import Span

_PLACEHOLDER = "KNOT-MESSAGE"
# Some chat templates replace line breaks or escape characters.
_PROBE_MESSAGE = "a\n\nb\r\n\n\n\t c  \n \"'<&\\\u00e9"
_MAX_VERBATIM_LINES = 4096
# Replaces the current date in chat templates. It is the default of Llama 3's templates.
_TEMPLATE_DATE = date(2024, 7, 26)
_DATE_FIELDS = {code: _TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBdHIjmMpSUwWyY"}
# `transformers` passes only data to a template, so a macro has to shadow its `strftime_now`.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.replace('%-', '%').split('%') %}"
    "{{ part if loop.first else date_fields.get(part[:1], '') ~ part[1:] }}"
    "{% endfor %}{% endmacro %}{{ '' }}"
)
_REASONING_NAME = re.compile("think|thought|reason|channel", re.IGNORECASE)
# An added token such as `<tool_call>` or `[THINK]`, as opposed to a word or a run of spaces.
_BRACKETED_TOKEN = re.compile(r"<|[^\w\s].*\w.*[^\w\s]$")


def _is_reasoning_open(text: str) -> bool:
    return parse_response(f"{text}Paris").kind == "reasoning"


def _build_reasoning_suffix(generation_prompt: str) -> str:
    """Return the text that closes a reasoning block which `generation_prompt` leaves open."""
    if not _is_reasoning_open(generation_prompt):
        return ""
    tag = generation_prompt[max(map(generation_prompt.rfind, "<[\u25c1")) :].strip()
    if tag.startswith("<|"):
        closing_tag = tag.replace("START", "END").replace("start", "end").replace("begin", "end")
    else:
        closing_tag = f"{tag[0]}/{tag[1:]}"
    suffix = f"\n{closing_tag}\n\n"
    if _is_reasoning_open(generation_prompt + suffix):
        raise KnotError(
            f"the model's chat template opens a reasoning block with {tag!r}, which Knot cannot "
            "close; serve the model and use teacher=server"
        )
    return suffix


class PromptTokenizer:
    """Tokenizes prompts so that only the chat template can produce control tokens.

    Args:
        tokenizer: a Hugging Face tokenizer.
        chat: use its chat template, if it has one; False for encoder-decoder models.
    """

    def __init__(self, tokenizer: Any, *, chat: bool) -> None:
        self._tokenizer = tokenizer
        self.chat = chat and tokenizer.chat_template is not None
        self._chat_template: str = tokenizer.get_chat_template() if self.chat else ""
        if "strftime_now" in self._chat_template:
            self._chat_template = _DATE_MACRO + self._chat_template
        control_tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1 and (token.special or _BRACKETED_TOKEN.match(token.content))
        ]
        self._control_pattern = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        # A chat template includes the start token; otherwise the tokenizer adds special tokens.
        text_ids = self._encode_raw("a")
        all_ids = text_ids if self.chat else tokenizer("a")["input_ids"]
        start = all_ids.index(text_ids[0])
        self._prefix_ids: list[int] = all_ids[:start]
        self._suffix_ids: list[int] = [] if chat else all_ids[start + len(text_ids) :]
        # Thinking-only models ignore `enable_thinking`, and their template opens the block.
        self.reasoning_suffix = ""
        self._head, _, self._tail = self._apply_template(_PLACEHOLDER).rpartition(_PLACEHOLDER)
        self.reasoning_suffix = _build_reasoning_suffix(self._tail) if self.chat else ""
        self._tail += self.reasoning_suffix
        self._is_verbatim = (
            self._apply_template(_PROBE_MESSAGE) == self._head + _PROBE_MESSAGE + self._tail
        )
        # The lines, and the pairs of a first and a last line, that the template left unchanged.
        self._verbatim_lines: set[str | tuple[str, str]] = set()
        self._piece_cache = PieceCache(self._encode_batch)
        self.has_line_break = cache(self._has_line_break)

    @cached_property
    def has_reasoning_markers(self) -> bool:
        """Whether the added tokens or the chat template suggest that the model can reason."""
        sources = [self._control_pattern.pattern, self._chat_template]
        return any(map(_REASONING_NAME.search, sources))

    def render_prompt(self, message: str) -> str:
        """Return `message` in the chat template.

        A template can trim a message or react to a keyword in it. It is therefore run unless all
        lines of `message` are known to pass through unchanged: about once for each question.
        """
        if not (self.chat and self._is_verbatim):
            return self._apply_template(message)
        lines = message.split("\n")
        keys: list[str | tuple[str, str]] = [*lines, (lines[0], lines[-1])]
        verbatim_prompt = self._head + message + self._tail
        if self._verbatim_lines.issuperset(keys):
            return verbatim_prompt
        prompt = self._apply_template(message)
        if prompt == verbatim_prompt:
            if len(self._verbatim_lines) > _MAX_VERBATIM_LINES:
                self._verbatim_lines.clear()
            self._verbatim_lines.update(keys)
        return prompt

    def _apply_template(self, message: str) -> str:
        if not self.chat:
            return message
        text: str = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=self._chat_template,
            date_fields=_DATE_FIELDS,
        )
        return text + self.reasoning_suffix

    def encode_prompt(self, message: str) -> list[int]:
        return self.encode_prompts([message])[message]

    def encode_prompts(self, messages: Sequence[str]) -> dict[str, list[int]]:
        """Return the token ids of the prompt of each distinct message."""
        ids, prompts = {}, {}
        for message in dict.fromkeys(messages):
            if self._control_pattern.search(message):
                head, tail = self.render_prompt(_PLACEHOLDER).split(_PLACEHOLDER)
                ids[message] = self.encode_text(message, head, tail)
            else:
                prompts[message] = self.render_prompt(message)
        ids.update(
            zip(prompts, self._piece_cache.encode_prompts(list(prompts.values())), strict=True)
        )
        return {key: self._prefix_ids + each + self._suffix_ids for key, each in ids.items()}

    def encode_text(self, text: str, head: str = "", tail: str = "") -> list[int]:
        """Tokenize `head + text + tail`, where only `head` and `tail` may hold control tokens.

        Splitting each control token of `text` in two keeps it text under every tokenizer.
        `split_special_tokens` does not: T5 has `</s>` in its ordinary vocabulary.
        """
        joined, spans = head + text + tail, self._split_control_tokens(text, head, tail)
        return [token for start, end in spans for token in self._encode_raw(joined[start:end])]

    def _split_control_tokens(self, text: str, head: str = "", tail: str = "") -> list[Span]:
        offsets = [len(head) + match.start() + 1 for match in self._control_pattern.finditer(text)]
        return list(pairwise([0, *offsets, len(head) + len(text) + len(tail)]))

    def compute_offsets(self, text: str) -> list[Span]:
        """Return the character offsets in `text` of each token of `encode_text(text)`."""
        offsets = []
        for start, end in self._split_control_tokens(text):
            encoding = self._encode_with_offsets(text[start:end])
            spans = encoding.get("offset_mapping")
            if spans is None:  # Tokenizers that are written in Python have no offsets.
                pieces = [self._tokenizer.decode([token]) for token in encoding["input_ids"]]
                spans = align_pieces(text[start:end], pieces)
            offsets += [(start + first, start + last) for first, last in spans]
        return offsets

    def _encode_with_offsets(self, text: str) -> Any:
        return self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )

    def decode_reply(self, ids: list[int]) -> str:
        """Decode `ids` without special tokens, unless those delimit reasoning."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        if not self.has_reasoning_markers:
            return text
        marked_text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        has_tags = marked_text != text and parse_response(marked_text).has_reasoning
        return marked_text if has_tags else text

    def _has_line_break(self, token_id: int) -> bool:
        # Some tokenizers strip whitespace from both ends of a decoded text.
        letter_ids = self._encode_raw("a")
        return "\n" in self._tokenizer.decode([*letter_ids, token_id, *letter_ids])

    @cached_property
    def _can_emit_unknown_token(self) -> bool:
        """False for byte-level BPE, even if the tokenizer's config names an unknown token."""
        model = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "model", None)
        return self._tokenizer.unk_token_id is not None and bool(getattr(model, "unk_token", True))

    def compute_unknown_fraction(self, text: str) -> float:
        """Return the fraction of the letters of `text` that map to the unknown token."""
        if not self._can_emit_unknown_token:
            return 0.0
        text = self._control_pattern.sub(" ", text)
        encoding = self._encode_with_offsets(text)
        spans = zip(encoding["input_ids"], encoding.get("offset_mapping", ()), strict=False)
        unknown_id = self._tokenizer.unk_token_id
        unknown = "".join(text[start:end] for token, (start, end) in spans if token == unknown_id)
        return sum(map(str.isalpha, unknown)) / max(1, sum(map(str.isalpha, text)))

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        ids: list[list[int]] = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        return ids

    def _encode_raw(self, text: str) -> list[int]:
        return self._encode_batch([text])[0]
