"""Convert labeled records to the examples that train each head."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from knot.errors import KnotError
from knot.features.claim_words import find_claim_words
from knot.features.extractor import FeatureExtractor, NetworkInputs, count_features
from knot.features.words import build_word_inputs
from knot.labeling.answer_change import compute_unit_hints
from knot.labeling.support_labels import get_support_labels
from knot.models.batches import Example, create_example
from knot.models.serialization import Head
from knot.models.token_batches import create_answer_change_batch, create_likelihood_batch
from knot.models.token_head import compute_length_weight
from knot.records import Record
from knot.runtime.distributed import get_distributed_context

_ENCODING_BLOCK = 1024


def has_token_labels(record: Record) -> bool:
    """Return whether `record` has labels for the token head."""
    return record.likelihoods is not None or any(s.survived for s in record.subsets or [])


def _encode_all[Output](
    encode: Callable[[Sequence[Record]], Sequence[Output]], records: Sequence[Record]
) -> Iterator[tuple[Record, Output]]:
    outputs = get_distributed_context().map(encode, records, _ENCODING_BLOCK)
    return zip(records, outputs, strict=True)


def _iter_answer_change_examples(
    extractor: FeatureExtractor, records: Sequence[Record], *, augment: bool
) -> Iterator[Example]:
    labeled = [record.replace(likelihoods=None) for record in records if record.subsets]
    for record, output in _encode_all(extractor.encode_records, labeled):
        hints = compute_unit_hints(record.removed, record.sensitivities).tolist()
        targets, claim, tokens = record.replace(hints=hints), find_claim_words(record), None
        has_words = compute_length_weight(claim) or (claim.spans and has_token_labels(record))
        if extractor.settings.mixes_tokens and has_words:
            inputs = build_word_inputs(record, claim, output)
            tokens = create_answer_change_batch(claim, inputs, record)
        views = extractor.create_training_views(record) if augment else [record]
        first, *others = (create_example(extractor.build_inputs(v, output), targets) for v in views)
        yield from (first._replace(tokens=tokens), *others)


def _create_blank_example(extractor: FeatureExtractor, record: Record) -> Example:
    """The answer-change head has no rows in it, so one blank unit stands in for its inputs."""
    blank_inputs = NetworkInputs(
        torch.zeros(1, extractor.encoder.width),
        torch.zeros(1, count_features(extractor.settings)),
        np.arange(1),
        np.zeros(1),
    )
    return create_example(blank_inputs)._replace(record=record)


def _iter_likelihood_examples(
    extractor: FeatureExtractor, records: Sequence[Record]
) -> Iterator[Example]:
    scored = [
        record.replace(response=record.likelihoods.response, subsets=None)
        for record in records
        if record.likelihoods and record.texts
    ]
    for record, output in _encode_all(extractor.encode_responses, scored):
        if (claim := find_claim_words(record)).spans:
            inputs = build_word_inputs(record, claim, output)
            tokens = create_likelihood_batch(claim, inputs, record)
            yield _create_blank_example(extractor, record)._replace(tokens=tokens)


def build_examples(
    extractor: FeatureExtractor, records: Sequence[Record], *, augment: bool
) -> list[Example]:
    """Return an example for each kind of label of each record. Every rank must call this.

    Args:
        extractor: the frozen encoders. Likelihood labels are left out if it has no token head.
        records: the labeled records.
        augment: add an example without the response, so that one model learns both cases.
    """
    for record in records:
        has_labels = record.has_labels or get_support_labels(record)
        if not has_labels or np.isnan(record.sensitivities).any():
            raise KnotError(f"record {record.id} has no labels; see label_records")
    examples = list(_iter_answer_change_examples(extractor, records, augment=augment))
    if extractor.settings.tokens:
        examples += _iter_likelihood_examples(extractor, records)
    return examples + [_create_blank_example(extractor, r) for r in records if not r.has_labels]


def find_labeled_heads(examples: Iterable[Example]) -> set[Head]:
    """Return the heads that `examples` have labels for."""
    heads: set[Head] = set()
    for example in examples:
        if len(example.labels):
            heads.add("answer_change")
        if example.tokens and example.record and has_token_labels(example.record):
            heads.add("tokens")
        if example.record and get_support_labels(example.record):
            heads.add("support")
    return heads
