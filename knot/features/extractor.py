"""Convert records to network inputs. The reference answer and the labels are never read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from knot.config import EncoderConfig, ModelConfig
from knot.features import response
from knot.features.causal import CausalEncoder, count_attention_heads
from knot.features.cross_encoder import CrossEncoder
from knot.features.encoder import Encoder, EncoderOutput
from knot.features.lexical import NAMES, compute_lexical_features
from knot.features.ngrams import FallbackInputs
from knot.features.reader import Reader
from knot.features.signals import (
    ATTENTION_NAMES,
    SIGNALS,
    SignalInputs,
    compute_attention_features,
)
from knot.records import Floats, Record
from knot.text.tokenization import split_words

log = logging.getLogger(__name__)

# Added to a unit's relevance logit, for the shortlist, if it has all novel tokens of the response.
_RESPONSE_COVERAGE_WEIGHT = 12


class NetworkInputs(NamedTuple):
    """The inputs for one record."""

    embeddings: Tensor  # [shortlist, encoder width]
    features: Tensor  # [shortlist, features]
    shortlist: NDArray[np.intp]  # the indices of the shortlisted units, which the network sees
    priority: Floats  # [units], orders the units outside the shortlist
    is_refusal: bool = False  # whether the response that the network sees is a refusal
    fallback: FallbackInputs | None = None  # set if the encoder does not support the language


def count_features(settings: ModelConfig) -> int:
    """Return the number of columns of `NetworkInputs.features` under `settings`."""
    count = len(NAMES) + sum(len(SIGNALS[signal].names) for signal in settings.signals)
    return count + len(ATTENTION_NAMES) if settings.attention_heads else count


def _build_signal_inputs(
    record: Record, output: EncoderOutput, shortlist: NDArray[np.intp]
) -> SignalInputs:
    mean_states = output["meaning"].double().numpy()
    similarity = np.zeros(len(shortlist))
    if response.extract_claim(record):
        similarity = mean_states[shortlist] @ mean_states[-1]
    passages = record.passages
    word_ends = np.cumsum([len(split_words(passage.text)) for passage in passages])
    word_logits = np.split(output["words"].numpy(), word_ends)
    return SignalInputs(
        record.replace(units=[passages[index] for index in shortlist]),
        output["relevance"].double().numpy()[shortlist],
        mean_states[shortlist],
        similarity,
        [word_logits[index] for index in shortlist],
    )


class FeatureExtractor:
    """Runs the encoder and the cross-encoder, in one pass if they are the same model.

    Args:
        encoder: the model that embeds the units.
        settings: selects the signals, the shortlist size and the cross-encoder.
        reader: required by the `reader` signal.
        device: a torch device name, or `auto`.
        cache_dir: the root of the embedding cache; None disables caching.

    Attributes:
        settings: the argument, with the cross-encoder's revision and `attention_heads` resolved.
    """

    def __init__(
        self,
        encoder: EncoderConfig,
        settings: ModelConfig,
        reader: Reader | None,
        device: str = "auto",
        cache_dir: Path | None = None,
    ) -> None:
        self.encoder = Encoder(encoder, device, cache_dir)
        if settings.attention_heads is None:
            head_count = count_attention_heads(self.encoder.config) if settings.tokens else 0
            settings = settings.model_copy(update={"attention_heads": head_count})
        if settings.attention_heads:
            self.encoder = CausalEncoder(encoder, device, cache_dir)
        self.cross_encoder, self.settings = None, settings
        if settings.cross_encoder:
            self.cross_encoder = CrossEncoder(settings.cross_encoder, reader, device, cache_dir)
            pinned = self.cross_encoder.settings
            self.settings = settings.model_copy(update={"cross_encoder": pinned})
            if pinned == self.encoder.settings:
                self.encoder = self.cross_encoder
        self.cache_dir, self._has_logged_fallback = cache_dir, False

    def encode_records(self, records: Sequence[Record]) -> list[EncoderOutput]:
        """Run the frozen models on `records`, which must have units."""
        outputs = self.encoder(records)
        if self.cross_encoder is None or self.cross_encoder is self.encoder:
            return outputs
        pairs = zip(self.cross_encoder(records), outputs, strict=True)
        return [cross_output | output for cross_output, output in pairs]

    def encode_responses(self, records: Sequence[Record]) -> list[EncoderOutput | None]:
        """Return what the token head needs of the encoders: nothing, unless one is causal."""
        return [*self.encoder(records)] if self.settings.attention_heads else [None] * len(records)

    def create_training_views(self, record: Record) -> list[Record]:
        """Return `record` with and without its response, so that one model learns both cases."""
        if "response" in self.settings.signals and response.extract_claim(record):
            return [record, record.replace(response=None)]
        return [record]

    def build_inputs(self, record: Record, output: EncoderOutput) -> NetworkInputs:
        """Return the network inputs for `record`.

        Args:
            record: the record that was passed to `encode_records`, or a copy without the response.
            output: the result of `encode_records` for it.
        """
        fallback = self._build_fallback_inputs(record, output)
        if "response" not in self.settings.signals:
            record = record.replace(response=None)
        shortlist, priority = self._select_shortlist(record, output)
        texts = record.texts
        tables = [
            compute_lexical_features(record.formatted_question, [texts[i] for i in shortlist])
        ]
        if self.settings.signals:
            inputs = _build_signal_inputs(record, output, shortlist)
            tables += [SIGNALS[name].compute_features(inputs) for name in self.settings.signals]
        if self.settings.attention_heads:
            has_response = bool(response.extract_claim(record))
            tables.append(compute_attention_features(output, has_response)[shortlist])
        return NetworkInputs(
            output["embeddings"][shortlist.tolist()],
            torch.from_numpy(np.hstack(tables)).float(),
            shortlist,
            priority,
            response.has_refusal(record),
            fallback,
        )

    def is_language_supported(self, record: Record) -> bool:
        """Return whether the vocabulary of the model that reads the units covers `record`."""
        return (self.cross_encoder or self.encoder).is_language_supported(record)

    def _select_shortlist(
        self, record: Record, output: EncoderOutput
    ) -> tuple[NDArray[np.intp], Floats]:
        """Return `NetworkInputs.shortlist` and `NetworkInputs.priority`."""
        size, unit_count = self.settings.shortlist, len(record.texts)
        if not size or unit_count <= size:
            return np.arange(unit_count), np.zeros(unit_count)
        coverage = response.compute_novel_token_coverage(record)
        relevance = output["relevance"].double().numpy()[:unit_count]
        priority = relevance + _RESPONSE_COVERAGE_WEIGHT * coverage
        is_top = priority >= np.sort(priority)[-size]
        return np.flatnonzero(is_top | response.find_units_with_response(record)), priority

    def _build_fallback_inputs(
        self, record: Record, output: EncoderOutput
    ) -> FallbackInputs | None:
        if self.is_language_supported(record):
            return None
        if not self._has_logged_fallback:
            self._has_logged_fallback = True
            log.warning(
                "%s does not support the language of some records, so they are scored by n-gram "
                "overlap. `knot train encoder=multilingual` trains an estimator for them.",
                (self.cross_encoder or self.encoder).settings.model,
            )
        relevance = np.zeros(len(record.texts))
        if "relevance" in output:
            relevance = output["relevance"].double().numpy()[: len(relevance)]
        return FallbackInputs(record, relevance)
