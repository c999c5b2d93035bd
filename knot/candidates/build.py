"""Merge context, retrieval, subquestion and reasoning units into each record's candidates."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from knot.candidates.context import extract_context_units
from knot.candidates.generation import generate_units
from knot.candidates.query import Query
from knot.candidates.retrieval import Retriever
from knot.config import CandidateConfig
from knot.records import Record, Unit
from knot.runtime.storage import create_rng
from knot.teachers.base import Teacher
from knot.text.tokenization import split_into_chunks
from pqeid.passages import compute_copy_key

_BATCH_SIZE = 32

# One source's units in descending order of relevance, and the maximum number to take.
RankedSource = tuple[Sequence[Unit], int | None]


def needs_generation(record: Record, config: CandidateConfig) -> bool:
    """Return whether `config` requests generated units for `record`."""
    if record.units is not None or not (config.subquestions or config.reasoning):
        return False
    return config.generate == "always" or (
        config.generate == "without_context" and not record.context
    )


def merge_sources(
    sources: Sequence[RankedSource], max_words: int | None, max_units: int | None
) -> list[Unit]:
    """Normalize and deduplicate the sources' units, and interleave them round-robin.

    Args:
        sources: the ranked units and the quota of each source.
        max_words: a longer unit is truncated to this length. None means no limit.
        max_units: the maximum length of the result. None means no limit.
    """
    duplicate_keys: set[str] = set()
    selections: list[list[Unit]] = []
    for units, quota in sources:
        selected: list[Unit] = []
        for unit in units:
            text = " ".join(unicodedata.normalize("NFC", unit.text).split())
            if text and max_words:
                text = split_into_chunks(text, max_words)[0]
            if text and compute_copy_key(text) not in duplicate_keys and len(selected) != quota:
                duplicate_keys.add(compute_copy_key(text))
                selected.append(unit.replace(text=text))
        selections.append(selected)
    return [unit for row in zip_longest(*selections) for unit in row if unit][:max_units]


def build_candidates(
    records: Sequence[Record],
    config: CandidateConfig,
    seed: int,
    retriever: Retriever | None = None,
    generator: Teacher | None = None,
) -> Iterator[Record]:
    """Yield `records` in order, with candidate units for those whose `units` is None.

    Args:
        records: the input records. Existing units are not changed.
        config: the quota of each source and the size limits.
        seed: seeds the shuffle of each record's units.
        retriever: the source of retrieval units, if any.
        generator: the model that writes subquestion and reasoning units, if any.
    """
    generation_quotas = {"subquestion": config.subquestions, "reasoning": config.reasoning}
    for start in range(0, len(records), _BATCH_SIZE):
        batch = list(records[start : start + _BATCH_SIZE])
        queries = {i: Query.from_record(r) for i, r in enumerate(batch) if r.units is None}
        sources: dict[int, list[RankedSource]] = {}
        for i, query in queries.items():
            sources[i] = [(extract_context_units(query, config.max_words), config.context)]
            if retriever:
                sources[i].append((retriever(query, config.max_words), config.retrieval.count))
        indices = [i for i in queries if needs_generation(batch[i], config)]
        if generator and indices:
            for origin, count in generation_quotas.items():
                generated = generate_units(generator, [queries[i] for i in indices], origin, count)
                for i, units in zip(indices, generated, strict=True):
                    sources[i].append((units, count))
        for i, query in queries.items():
            units = merge_sources(sources[i], config.max_words, config.max_units)
            # Position is a feature of the estimator, and must not reveal source or rank.
            create_rng(seed, "units", query.formatted_question).shuffle(units)
            batch[i] = batch[i].replace(units=units, context=None)
        yield from batch
