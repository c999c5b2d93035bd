"""Tokenize (question, text) pairs into windows that cover the whole text."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer


class Window(NamedTuple):
    """One model input: the question and a part of the text."""

    pair: int  # The index of the pair.
    inputs: dict[str, list[int]]
    offsets: dict[int, int]  # Maps the position of each token of the text to its character offset.


class PairTokenizer:
    """Special tokens in a question or a text are encoded as ordinary text.

    Args:
        tokenizer: is modified, so it must not be shared.
        max_length: the number of tokens in a window.
        has_separator: whether the tokenizer separates a pair; otherwise a prompt joins it.
        has_type_ids: whether the model takes `token_type_ids`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        *,
        has_separator: bool = True,
        has_type_ids: bool = True,
    ) -> None:
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self._tokenizer, self._max_length = tokenizer, max_length
        self._has_separator, self._has_type_ids = has_separator, has_type_ids

    @classmethod
    def from_transformers(cls, tokenizer: Any, max_length: int) -> Self:
        """Return one with a copy of the Hugging Face `tokenizer`."""
        return cls(
            Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()),
            max_length,
            has_separator=tokenizer.sep_token is not None,
            has_type_ids="token_type_ids" in tokenizer.model_input_names,
        )

    def iter_windows(
        self, pair_index: int, question: str, text: str, overlap: int
    ) -> Iterator[Window]:
        """Yield as many windows as it takes to cover `text`, which share `overlap` tokens."""
        tokenizer = self._tokenizer
        if not self._has_separator:
            question, text = f"Question: {question}\nCandidate:", f" {text}"
        tokenizer.no_truncation()
        offsets = tokenizer.encode(question, add_special_tokens=False).offsets
        capacity = self._max_length - tokenizer.num_special_tokens_to_add(is_pair=True)
        text_length = len(tokenizer.encode(text, add_special_tokens=False))
        max_question_length = max(capacity // 2, capacity - text_length)
        if len(offsets) > max_question_length:
            # A long question ends with what it asks. A word cut in two may need 8 more tokens.
            question = question[offsets[8 - max_question_length][0] :]
        stride = overlap if len(offsets) < capacity - 2 * overlap else 0
        tokenizer.enable_truncation(self._max_length, stride=stride, strategy="only_second")
        encoding = tokenizer.encode(question, text)
        for window in (encoding, *encoding.overflowing):
            inputs = {"input_ids": window.ids}
            if self._has_type_ids:
                inputs["token_type_ids"] = window.type_ids
            spans = zip(window.sequence_ids, window.offsets, strict=True)
            starts = {index: span[0] for index, (part, span) in enumerate(spans) if part == 1}
            yield Window(pair_index, inputs, starts)
