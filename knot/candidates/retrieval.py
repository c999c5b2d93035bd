"""Candidate units retrieved from a txtai index."""

from functools import cached_property
from pathlib import Path
from typing import Any

from knot.candidates.context import rank_sentences
from knot.candidates.corpus import Corpus
from knot.candidates.index import build_index, convert_read_errors, load_index
from knot.candidates.query import Query
from knot.config import RetrievalConfig
from knot.errors import KnotError
from knot.records import Unit
from knot.runtime.storage import hash_files, hash_values
from knot.text.bm25 import argsort_descending
from knot.text.tokenization import contains_phrase, extract_keywords
lazy from knot.runtime.hub import PretrainedModel, resolve_device

INDEX_FORMAT = 1
_HITS_PER_UNIT = 3


class Retriever:
    """Searches `config.index`, or an index of `config.corpus` that is built on first use.

    Args:
        config: the corpus or index, the search method and the number of units.
        cache_dir: the directory under which the index of a corpus is built and stored.
        device: the device of the embedding model for dense search.
    """

    def __init__(self, config: RetrievalConfig, cache_dir: Path, device: str = "auto") -> None:
        self._config = config
        torch_device = resolve_device(device)
        self._gpu = torch_device.index if torch_device.type == "cuda" else False
        self._corpus: Corpus | None = None
        if config.index:
            self._directory = Path(config.index).expanduser()
            if not (config_files := sorted(self._directory.glob("config*"))):
                raise KnotError(f"{self._directory} is not a txtai index directory")
            self._fingerprint = hash_files(config_files)
            return
        self._corpus = Corpus(config)
        self._txtai_config: dict[str, Any] = {"content": True, "keyword": True}
        self._dimensions: int | None = None
        revision = None
        if config.search == "dense":
            model = PretrainedModel(config.model, device=device)
            self._txtai_config, revision = {"content": True, "path": model.name}, model.revision
            self._dimensions = getattr(model.config.get_text_config(), "hidden_size", 0)
        self._fingerprint = hash_values(
            self._corpus.identity, config.max_documents, self._txtai_config, revision
        )
        self._directory = cache_dir / "indexes" / f"v{INDEX_FORMAT}" / self._fingerprint

    @property
    def identity(self) -> dict[str, Any]:
        return {"index": self._fingerprint, "count": self._config.count}

    @cached_property
    def index(self) -> Any:
        """The `txtai.Embeddings`. A corpus's index is built if it is missing or damaged."""
        if self._corpus:
            txtai_config = self._txtai_config | {"gpu": self._gpu}
            build_index(self._directory, self._corpus, txtai_config, self._dimensions)
        return load_index(self._directory, self._gpu)

    def __call__(self, query: Query, max_words: int | None) -> list[Unit]:
        """Return the hits for `query`, reranked by keyword overlap, title match and search rank.

        Args:
            query: the question and its options.
            max_words: each hit is reduced to its most relevant sentence, of at most this many
                words. None keeps the entire passage.
        """
        index, search_text = self.index, query.search_text
        with convert_read_errors(self._directory):
            # The bound parameter keeps SQL in a question from running. `*` would be a wildcard.
            hits = index.search(
                "select text, knot_title, title from txtai where similar(:query)",
                self._config.count * _HITS_PER_UNIT,
                parameters={"query": search_text.replace("*", " ")},
            )
        units = [_convert_hit(hit, search_text, max_words) for hit in hits]
        keywords = set(extract_keywords(search_text))
        scores = [
            len(keywords & set(extract_keywords(unit.text))) / max(1, len(keywords))
            + 0.5 * contains_phrase(search_text, unit.source or "")
            + 0.5 / rank
            for rank, unit in enumerate(units, 1)
        ]
        return [units[i] for i in argsort_descending(scores)]


def _convert_hit(hit: dict[str, Any], search_text: str, max_words: int | None) -> Unit:
    title = str(hit["knot_title"] or hit["title"] or "")
    passage = hit["text"].removeprefix(f"{title}\n")
    if max_words is None:
        text = passage.strip()
    else:
        text = next(iter(rank_sentences(passage, search_text, max_words)), "")
    return Unit(text=text, source=title or None, origin="retrieval")
