"""The documents to index, from a local file or a Hub dataset."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

lazy from datasets import load_dataset_builder

from knot.config import RetrievalConfig
from knot.datasets.benchmarks import read_hub_rows
from knot.datasets.readers import read_rows
from knot.errors import KnotError
from knot.runtime.progress import create_progress_bar
from knot.runtime.storage import hash_files
from knot.text.tokenization import split_into_chunks

_MAX_PASSAGE_WORDS = 200


class CorpusSize(NamedTuple):
    """The size of the indexed part of a corpus. Both fields are 0 if it is unknown."""

    document_count: int
    text_bytes: int


class Corpus:
    """The first `config.max_documents` documents of `config.corpus`."""

    def __init__(self, config: RetrievalConfig) -> None:
        self._config = config
        self.name = str(config.corpus)
        path = Path(self.name).expanduser()
        self._path = path if path.is_file() else None
        if not self._path and path.suffix in (".jsonl", ".json", ".parquet"):
            raise KnotError(f"no file {path}")

    @property
    def identity(self) -> str | list[str | None]:
        """The hash of a file, or the name and configuration of a Hub dataset."""
        return hash_files([self._path]) if self._path else [self.name, self._config.corpus_config]

    @cached_property
    def size(self) -> CorpusSize:
        """Counted for a file, and estimated from the dataset card for a Hub dataset."""
        if not self._path:
            return self._estimate_hub_size()
        document_count = text_bytes = 0
        for title, text in self._iter_documents():
            document_count += 1
            text_bytes += len((title + text).encode(errors="replace"))
        return CorpusSize(document_count, text_bytes)

    def _estimate_hub_size(self) -> CorpusSize:
        try:
            splits = load_dataset_builder(self.name, self._config.corpus_config).info.splits
        except Exception:  # `read_hub_rows` reports why the dataset is unavailable.
            splits = None
        split = splits and (splits.get("train") or next(iter(splits.values())))
        if not split or not split.num_examples:
            return CorpusSize(0, 0)
        count = min(split.num_examples, self._config.max_documents or split.num_examples)
        return CorpusSize(count, (split.num_bytes or 0) * count // split.num_examples)

    def _iter_documents(self) -> Iterator[tuple[str, str]]:
        """Yield the title and text of each document."""
        if self._path:
            rows = read_rows(self._path)
        else:
            rows = read_hub_rows(self.name, self._config.corpus_config, None, streaming=True)
        for location, row in islice(rows, self._config.max_documents):
            if not isinstance(row, dict) or not isinstance(row.get("text"), str):
                raise KnotError(f"{location}: a corpus document needs a text field")
            yield str(row.get("title") or ""), row["text"]

    def iter_passages(self) -> Iterator[dict[str, str]]:
        """Yield a txtai document for each paragraph, or each chunk of a long paragraph."""
        total = self.size.document_count or self._config.max_documents
        with create_progress_bar("indexing", total, "document") as progress_bar:
            for title, text in self._iter_documents():
                for paragraph in text.split("\n\n"):
                    for passage in split_into_chunks(paragraph, _MAX_PASSAGE_WORDS):
                        yield {"text": f"{title}\n{passage}", "knot_title": title}
                progress_bar.update()
