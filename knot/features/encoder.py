"""The frozen encoder of (question, unit) pairs (Eqs. 13 and 32)."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor
lazy from transformers import AutoModel

from knot.config import EncoderConfig
from knot.errors import KnotError
from knot.features.cache import EmbeddingCache
from knot.features.language import is_supported_language
from knot.features.pair_tokenizer import PairTokenizer, Window
from knot.inference.encoders.bert import is_plain_bert
from knot.inference.linear import optimize_linear_layers
from knot.records import Record
from knot.runtime.hub import PretrainedModel, batch_by_length, pad_token_ids
from knot.runtime.locks import with_model_lock
from knot.runtime.progress import create_progress_bar
from knot.runtime.storage import hash_values

_LONG_WHITESPACE = re.compile(r"(\s{64})\s+")
_MAX_CHARACTERS_PER_TOKEN = 16

Pair = tuple[str, str]  # (question, text)
Tensors = dict[str, Tensor]


class EncoderOutput(TypedDict):
    """The float32 outputs for one record. The keys are also those of the cache files.

    A `CrossEncoder` sets the first three optional keys. Its texts are the units and then the
    response. A `CausalEncoder` sets the others, whose words are those of the response's claim.
    """

    embeddings: Tensor  # [texts, width]
    relevance: NotRequired[Tensor]  # [texts], the logit of relevance to the question
    meaning: NotRequired[Tensor]  # [texts, width], the normalized mean state of the text's tokens
    words: NotRequired[Tensor]  # [words of all texts], the reader's logits
    prompt_attention: NotRequired[Tensor]  # [units, heads], from the last token of the prompt
    attention: NotRequired[Tensor]  # [words, units, heads], from the tokens that predict a word
    log_probs: NotRequired[Tensor]  # [words, 2], with all units and with none


class Encoder:
    """Embeds each (question, unit) pair of a record. The question includes its options.

    Args:
        settings: the model, its pooling and its window length.
        device: a torch device name, or `auto`.
        cache_dir: the root of the embedding cache; None disables caching.

    Attributes:
        settings: the argument, with the model pinned to its revision.
        width: the size of an embedding.
        encoded_count: the number of records that were computed and not loaded from the cache.
    """

    _window_overlap = 0

    def __init__(
        self, settings: EncoderConfig, device: str = "auto", cache_dir: Path | None = None
    ) -> None:
        self._source = PretrainedModel(settings.model, settings.revision, settings.dtype, device)
        self.settings = settings.model_copy(
            update={"model": self._source.name, "revision": self._source.revision}
        )
        self.device = self._source.device
        config = SimpleNamespace(**self._source.config_fields)
        if not is_plain_bert(self._source.config_fields):
            config = self.config.get_text_config()
        self.width: int = config.hidden_size
        positions = getattr(config, "max_position_embeddings", settings.max_length)
        if settings.max_length > positions:
            raise KnotError(
                f"encoder.max_length is {settings.max_length}; "
                f"{settings.model} reads {positions} tokens at most"
            )
        self.encoded_count = 0
        self._identity = self.settings.model_dump() | {"dtype": self._source.dtype}
        self._cache_dir = cache_dir

    @property
    def config(self) -> Any:
        """The model's transformers config. Reading it imports that library."""
        return self._source.config

    @cached_property
    def _pair_tokenizer(self) -> PairTokenizer:
        return PairTokenizer.from_transformers(self._source.tokenizer, self.settings.max_length)

    @cached_property
    def _model(self) -> Any:
        model = optimize_linear_layers(self._source.load_model(AutoModel))
        return model.get_encoder() if self._source.config.is_encoder_decoder else model

    @cached_property
    def _cache(self) -> EmbeddingCache | None:
        if self._cache_dir is None:
            return None
        return EmbeddingCache(self._cache_dir, hash_values(self._identity))

    def __call__(self, records: Sequence[Record]) -> list[EncoderOutput]:
        """Return the output for each of `records`, which must have units."""
        outputs = [self._load_cached_output(record) for record in records]
        missing = [index for index, output in enumerate(outputs) if output is None]
        with create_progress_bar("encoding", len(missing)) as bar:
            for indices in batched(missing, self._source.batch_tokens // 256, strict=False):
                computed = self._compute_outputs([records[index] for index in indices])
                for index, output in zip(indices, computed, strict=True):
                    outputs[index] = output
                    if self._cache:
                        self._cache.save_tensors(self._compute_cache_key(records[index]), output)
                self.encoded_count += len(indices)
                bar.update(len(indices))
        return cast("list[EncoderOutput]", outputs)

    @with_model_lock
    def is_language_supported(self, record: Record) -> bool:
        """Return whether the model's vocabulary covers the language of `record`."""
        return is_supported_language(
            record.formatted_question, record.texts, lambda: self._source.tokenizer
        )

    def _get_texts(self, record: Record) -> list[str]:
        return record.texts

    def _get_output_shapes(self, record: Record) -> dict[str, tuple[int, ...]]:
        return {"embeddings": (len(self._get_texts(record)), self.width)}

    def _compute_cache_key(self, record: Record) -> str:
        return hash_values(record.formatted_question, self._get_texts(record))

    def _load_cached_output(self, record: Record) -> Tensors | None:
        if self._cache is None:
            return None
        shapes = self._get_output_shapes(record)
        return self._cache.load_tensors(self._compute_cache_key(record), shapes)

    @with_model_lock
    @torch.no_grad()
    def _compute_outputs(self, records: Sequence[Record]) -> list[Tensors]:
        """Run the model once on each distinct pair of `records`."""
        pair_indices: dict[Pair, int] = {}
        rows = []
        for record in records:
            question = self._truncate_question(record.formatted_question)
            pairs = [(question, text) for text in self._get_texts(record)]
            rows.append([pair_indices.setdefault(pair, len(pair_indices)) for pair in pairs])
        outputs = self._encode_pairs(list(pair_indices))
        return [
            {name: torch.cat([outputs[index][name] for index in row]) for name in outputs[0]}
            for row in rows
        ]

    def _truncate_question(self, question: str) -> str:
        """Drop the characters that no window can hold, since each pair tokenizes its question."""
        max_characters = _MAX_CHARACTERS_PER_TOKEN * self.settings.max_length
        if len(question) <= max_characters:
            return question
        return _LONG_WHITESPACE.sub(r"\1", question)[-max_characters:]

    def _encode_pairs(self, pairs: Sequence[Pair]) -> list[Tensors]:
        totals, counts = torch.zeros(len(pairs), self.width), torch.zeros(len(pairs), 1)
        for windows, inputs in self._iter_batches(pairs):
            states, mask = self._model(**inputs).last_hidden_state.float(), inputs["attention_mask"]
            if self.settings.pooling == "first":
                states, mask = states[:, :1], mask[:, :1]
            pair_indices = torch.tensor([window.pair for window in windows])
            totals.index_add_(0, pair_indices, (states * mask[..., None]).sum(1).cpu())
            counts.index_add_(0, pair_indices, mask.sum(1, keepdim=True).float().cpu())
        return [{"embeddings": row[None]} for row in totals / counts]

    def _iter_batches(self, pairs: Sequence[Pair]) -> Iterator[tuple[list[Window], Tensors]]:
        windows = [
            *self._pair_tokenizer.iter_windows(index, *pair, self._window_overlap)
            for index, pair in enumerate(pairs)
        ]
        lengths = [len(window.inputs["input_ids"]) for window in windows]
        for indices in batch_by_length(lengths, self._source.pair_batch_tokens):
            batch, inputs = [windows[index] for index in indices], {}
            for name in batch[0].inputs:
                inputs[name], attention_mask = pad_token_ids(
                    [window.inputs[name] for window in batch], self.device
                )
            yield batch, inputs | {"attention_mask": attention_mask}
