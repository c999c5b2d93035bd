import shutil
import sqlite3
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scripted import Scripted

from knot import KnotError
from knot.candidates.build import build_candidates, merge_sources
from knot.candidates.corpus import Corpus
from knot.candidates.generation import parse_items
from knot.candidates.index import estimate_build_bytes
from knot.candidates.query import Query
from knot.candidates.retrieval import Retriever
from knot.records import Record, Unit
from knot.teachers.base import Reply

CORPUS = [
    {"title": "Orrin", "text": "Orrin lies in a valley. Mara Voss built the Orrin bridge."},
    {"title": "Zebra", "text": "Zebras graze on plains of Africa."},
    {"title": "Apples", "text": "Apples grow in orchards."},
    {"text": "Doctors treat sick people in hospitals."},
]
RECORD = Record(
    question="Who built the Orrin bridge?",
    context="It rains a lot. The bridge is of stone. Orrin has one bridge. Sheep graze here.",
)
ZEBRA_QUESTION, ZEBRA_HITS = "Where do zebras graze?", [CORPUS[1]["text"]]
KEYWORD_INDEX_FILES = ["config.json", "documents", "scoring", "scoring.terms"]


@pytest.fixture
def create_retriever(config, write, tmp_path):
    """Return a factory whose keyword arguments are retrieval options. The corpus is `CORPUS`."""
    defaults = config(f"candidates.retrieval.corpus={write('corpus.jsonl', CORPUS)}")

    def create_with_options(**options):
        retrieval_config = defaults.candidates.retrieval.model_copy(update=options)
        return Retriever(retrieval_config, tmp_path / "cache")

    return create_with_options


@pytest.fixture
def index_directory(create_retriever):
    assert search_texts(create_retriever(), ZEBRA_QUESTION) == ZEBRA_HITS
    [directory] = list_index_directories()
    return directory


def search_texts(retriever, question):
    return [unit.text for unit in retriever(Query.from_record(Record(question=question)), 60)]


def list_index_directories():
    return [path.resolve() for path in Path("cache").glob("indexes/*/*") if path.is_dir()]


def create_generator():
    return Scripted(
        lambda prompt: "1. Where is Orrin town?" if "Simpler" in prompt else "- Masons lay stone."
    )


def create_random_documents(count):
    """Return documents of 100 words with a Zipf distribution, as in natural text."""
    rng = np.random.default_rng(0)
    return [{"text": " ".join(f"word{n}" for n in rng.zipf(1.3, 100) % 5000)} for _ in range(count)]


def test_build_candidates_applies_quotas_to_all_sources_and_shuffles_by_seed(
    config, create_retriever
):
    candidate_config = config("candidates=paper", "candidates.context=2").candidates
    retriever = create_retriever()

    def build_units(seed):
        [record] = build_candidates([RECORD], candidate_config, seed, retriever, create_generator())
        return record.units

    assert {(unit.origin, unit.text) for unit in build_units(0)} == {
        ("context", "Orrin has one bridge."),
        ("context", "The bridge is of stone."),
        ("retrieval", "Mara Voss built the Orrin bridge."),
        ("subquestion", "Where is Orrin town?"),
        ("reasoning", "Masons lay stone."),
    }
    assert build_units(0) == build_units(0)
    assert len({build_units(seed)[0].origin for seed in range(8)}) > 1


def test_reference_answer_is_not_sent_to_the_retriever_or_generator(
    config, create_retriever, monkeypatch
):
    retriever, generator, searches = create_retriever(), create_generator(), []
    search = retriever.index.search
    monkeypatch.setattr(
        retriever.index, "search", lambda *a, **k: searches.append((a, k)) or search(*a, **k)
    )
    records = [RECORD.replace(answer="Zebras"), RECORD]
    candidate_config = config("candidates=paper").candidates
    with_answer, without_answer = (
        next(build_candidates([record], candidate_config, 0, retriever, generator))
        for record in records
    )
    assert with_answer.units == without_answer.units
    assert (len(searches), len(generator.messages)) == (2, 4)
    assert "zebra" not in str([searches, generator.messages]).lower()


def test_build_candidates_keeps_all_user_units_and_context_sentences(config):
    with_units = Record(question="Q?", units=["b  b", "a", "b  b"])
    with_context = Record(
        question="Q?",
        context=" ".join(f"Fact {i} costs {sign}5." for i in range(20) for sign in "$€"),
    )
    results = list(build_candidates([with_units, with_context], config("data=file").candidates, 0))
    assert results[0] == with_units
    assert sorted(results[1].texts) == sorted(with_context.texts)


def test_merge_sources_normalizes_deduplicates_and_interleaves():
    def create_source(origin, *texts):
        return [Unit(text=text, origin=origin) for text in texts], None

    sources = [
        create_source("a", "One  fact.", "one FACT", "two", "three"),
        create_source("b", "two", "w x y z"),
    ]
    assert [unit.text for unit in merge_sources(sources, 2, 3)] == ["One fact.", "w x", "two"]
    assert Counter(unit.origin for unit in merge_sources(sources, None, None)) == {"a": 3, "b": 1}


@pytest.mark.parametrize(
    "text",
    [
        "Here they are:\n1. **Who is Voss really?**\n2. Who built it all?\n3. When was",
        "<think>\nWhich bridge is meant here?\n</think>\n- Who is Voss really?",
        "Question 1: Who is Voss really?\nVoss built a bridge.",
    ],
)
def test_parse_items_drops_markup_lead_ins_reasoning_echoes_and_truncated_items(text):
    items = parse_items(Reply(text, True), "Question: Who built it all?", "subquestion")
    assert items == ["Who is Voss really?"]


def test_parse_items_splits_unpunctuated_lines():
    reply = Reply("Masons lay stone\nrivers need bridges\nFact 3: Voss was a mason", False)
    expected = ["Masons lay stone", "rivers need bridges", "Voss was a mason"]
    assert parse_items(reply, "Question: Who built it?", "reasoning") == expected


@pytest.mark.parametrize("has_checksums", [True, False])
def test_existing_index_is_reused_without_writing_to_the_cache(
    has_checksums, create_retriever, index_directory
):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}

    index_directory.with_suffix(".lock").unlink(missing_ok=True)
    if not has_checksums:  # As written by the first release.
        (index_directory / "checksums.json").unlink()
    modification_times = get_modification_times()
    assert search_texts(create_retriever(), ZEBRA_QUESTION) == ZEBRA_HITS
    user_retriever = create_retriever(corpus=None, index=str(index_directory))
    assert search_texts(user_retriever, ZEBRA_QUESTION) == ZEBRA_HITS
    assert get_modification_times() == modification_times


@pytest.mark.parametrize("file_name", [*KEYWORD_INDEX_FILES, "checksums.json"])
def test_index_with_a_truncated_file_is_rebuilt(file_name, create_retriever, index_directory):
    path = index_directory / file_name
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2])
    assert search_texts(create_retriever(), ZEBRA_QUESTION) == ZEBRA_HITS
    assert path.stat().st_size == size


def test_index_with_altered_text_is_rebuilt(create_retriever, index_directory):
    path = index_directory / "documents"
    path.write_bytes(path.read_bytes().replace(b"Africa", b"Afrixx"))
    assert search_texts(create_retriever(), ZEBRA_QUESTION) == ZEBRA_HITS


@pytest.mark.parametrize("file_name", KEYWORD_INDEX_FILES)
def test_damaged_user_index_is_named_and_not_deleted(file_name, create_retriever, index_directory):
    (index_directory / file_name).write_bytes(b"")
    with pytest.raises(KnotError, match=f"^cannot read index {index_directory}: .*$"):
        search_texts(create_retriever(corpus=None, index=str(index_directory)), ZEBRA_QUESTION)
    assert index_directory.exists()


def test_build_removes_the_staging_directory_of_a_killed_process(create_retriever, index_directory):
    index_directory.rename(index_directory.with_suffix(".partial"))
    assert search_texts(create_retriever(), ZEBRA_QUESTION) == ZEBRA_HITS
    assert list_index_directories() == [index_directory]


def test_build_writes_its_databases_under_cache_dir(create_retriever, write, monkeypatch):
    connect, insert_counts = sqlite3.connect, Counter()

    def connect_with_tracing(path, **options):
        connection = connect(path, **options)
        connection.set_trace_callback(lambda sql: "INSERT" in sql and insert_counts.update([path]))
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_tracing)
    corpus_path = str(write("random.jsonl", create_random_documents(300)))
    retriever = create_retriever(corpus=corpus_path)
    assert retriever.index.count() == 300
    assert {Path(path).name for path in insert_counts} == {"documents", "scoring.terms"}
    assert all(Path(path).is_relative_to(Path.cwd() / "cache") for path in insert_counts)
    index_bytes = sum(path.stat().st_size for path in list_index_directories()[0].iterdir())
    estimate = estimate_build_bytes(Corpus(retriever._config).size, None)
    assert estimate == pytest.approx(index_bytes, rel=0.3)


def test_build_is_refused_without_enough_disk_space(create_retriever, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(KnotError, match=r"needs about 845B in .*cache.*has 100B free.*cache_dir"):
        search_texts(create_retriever(), ZEBRA_QUESTION)
    assert not list_index_directories()


def test_full_disk_during_a_build_is_a_one_line_error(create_retriever, write, monkeypatch):
    connect = sqlite3.connect

    def connect_with_size_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count=20")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    retriever = create_retriever(corpus=str(write("random.jsonl", create_random_documents(100))))
    with pytest.raises(KnotError, match=r"^cannot build .*cache.*disk is full.*cache_dir.*$"):
        search_texts(retriever, "word1")
    assert not list_index_directories()


def test_dense_search_matches_without_shared_words_and_spools_under_cache_dir(
    create_retriever, monkeypatch
):
    question = "physician medical clinic"
    assert search_texts(create_retriever(), question) == []
    memmap, memmap_paths, temporary_directory = np.memmap, [], tempfile.gettempdir()

    class RecordingMemmap(memmap):
        def __new__(cls, file, **options):
            memmap_paths.append(Path(file.name))
            return memmap(file, **options)

    monkeypatch.setattr(np, "memmap", RecordingMemmap)
    assert search_texts(create_retriever(search="dense"), question)[0] == CORPUS[3]["text"]
    assert [path.is_relative_to(Path.cwd() / "cache") for path in memmap_paths] == [True]
    assert tempfile.gettempdir() == temporary_directory


def test_wildcards_and_sql_in_a_question_are_searched_as_text(create_retriever):
    retriever = create_retriever()
    assert search_texts(retriever, "app*") == []
    assert search_texts(retriever, "select * from txtai where 'orchards") == [CORPUS[2]["text"]]


@pytest.mark.parametrize("split", ["train", "test"])
def test_hub_corpus_is_streamed_up_to_max_documents(create_retriever, write, split):
    write(f"someone/corpus/{split}.jsonl", [{"title": "", **row} for row in CORPUS])
    retriever = create_retriever(corpus="someone/corpus", max_documents=2)
    assert search_texts(retriever, "zebras apples") == ZEBRA_HITS


def test_hub_corpus_size_is_read_from_its_dataset_card(create_retriever, write):
    path = write("someone/corpus/train.jsonl", CORPUS)
    splits = f"[{{name: train, num_examples: 1000, num_bytes: {10**18}}}]"
    path.with_name("README.md").write_text(f"---\ndataset_info:\n  splits: {splits}\n---\n")
    with pytest.raises(KnotError, match=r"needs about 50\.0PB"):
        search_texts(create_retriever(corpus="someone/corpus", max_documents=10), "zebras")


def test_invalid_corpus_row_is_reported_and_no_index_is_left(create_retriever, write):
    retriever = create_retriever(corpus=str(write("bad.jsonl", [CORPUS[0], {"body": "x"}])))
    with pytest.raises(KnotError, match="line 2: a corpus document needs a text"):
        search_texts(retriever, "Orrin")
    assert not list_index_directories()
