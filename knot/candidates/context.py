"""Candidate units from the sentences of a text."""

from knot.candidates.query import Query
from knot.records import Unit
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.sentences import split_sentences
from knot.text.tokenization import split_into_chunks


def rank_sentences(text: str, search_text: str, max_words: int | None) -> list[str]:
    """Return the sentences of `text` in descending order of BM25 score.

    Args:
        text: the text to split.
        search_text: the BM25 query.
        max_words: a longer sentence is split into chunks of this size. None keeps it intact.
    """
    sentences = split_sentences(text)
    if max_words:
        sentences = [chunk for s in sentences for chunk in split_into_chunks(s, max_words)]
    return [sentences[i] for i in argsort_descending(compute_bm25(search_text, sentences))]


def extract_context_units(query: Query, max_words: int | None) -> list[Unit]:
    """Return the sentences of `query.context`, of at most `max_words`, most relevant first."""
    sentences = rank_sentences(query.context, query.search_text, max_words)
    return [Unit(text=sentence, origin="context") for sentence in sentences]
