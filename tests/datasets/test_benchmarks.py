import json
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from knot.data.world import KINDS, generate_starter_text

from knot import KnotError
from knot.datasets.benchmarks import BENCHMARKS, read_benchmark, select_qacc_reference
from knot.datasets.loading import load_records
from knot.datasets.splits import get_overlap_keys, sample_records
from knot.records import Record
from knot.runtime.storage import get_package_directory

OPTIONS = ["None", "Salt", "Wool", "007"]
PAGES = [["Ash &amp; Elm", ["Ash & Elm is an inn.", " It opened in 1820."]]]
MEDQA = {"question": "Q?", "options": dict(zip("ABCD", OPTIONS, strict=True)), "answer_idx": "B"}
# For each benchmark: a row in the Hub's schema, and a file in the authors' schema.
SCHEMAS = {
    "mmlu": (
        {"question": "Q?", "subject": "trade", "choices": OPTIONS, "answer": 1},
        ("trade_test.csv", "Q?,None,Salt,Wool,007,B\n"),
    ),
    "medqa": (MEDQA, ("test.jsonl", json.dumps(MEDQA))),
    "truthfulqa": (
        {"question": "Q?", "mc1_targets": {"choices": ["Salt", "Wool"], "labels": [1, 0]}},
        ("mc.json", json.dumps([{"question": "Q?", "mc1_targets": {"Salt": 1, "Wool": 0}}])),
    ),
    "squad": (
        {
            "id": "s",
            "title": "T",
            "context": "Salt.",
            "question": "Q?",
            "answers": {"text": ["Salt"]},
        },
        (
            "dev.json",
            '{"data": [{"title": "T", "paragraphs": [{"context": "Salt.", "qas": '
            '[{"id": "s", "question": "Q?", "answers": [{"text": "Salt"}, {"text": "Salt"}]}]}]}]}',
        ),
    ),
    "hotpotqa": (
        {
            "id": "h",
            "question": "Q?",
            "answer": "Salt",
            "context": {"title": [PAGES[0][0]], "sentences": [PAGES[0][1]]},
        },
        (
            "dev.json",
            json.dumps([{"_id": "h", "question": "Q?", "answer": "Salt", "context": PAGES}]),
        ),
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_hub_and_upstream_schemas_give_the_same_record(name, tmp_path, monkeypatch):
    row, (file, content) = SCHEMAS[name]
    # `datasets` reads a directory named like the Hub id as it would read the Hub's repository.
    hub_id, config, split = BENCHMARKS[name].hub
    Path(hub_id).mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), f"{hub_id}/rows.parquet")
    Path(hub_id, "README.md").write_text(
        f"---\nconfigs:\n- config_name: {config or 'default'}\n  data_files:\n"
        f"  - split: {split}\n    path: rows.parquet\n---\n"
    )
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    Path(file).write_text(content)
    [from_hub] = read_benchmark(name, None, 0)
    assert list(read_benchmark(name, Path(file), 0)) == [from_hub]
    assert list(read_benchmark(name, Path(hub_id), 0)) == [from_hub]
    assert from_hub.references == ["Salt"]
    if name == "mmlu":
        assert from_hub.choices == OPTIONS
    if name == "hotpotqa":
        assert from_hub.texts == ["Ash & Elm is an inn.", "Ash & Elm: It opened in 1820."]


def test_read_benchmark_rejects_rows_of_another_benchmark(write):
    with pytest.raises(KnotError, match=r"a\.jsonl, line 1: not a squad record \(no field"):
        list(read_benchmark("squad", write("a.jsonl", [MEDQA]), 0))


@pytest.mark.parametrize(
    ("correct", "candidate", "expected"),
    [
        ("Mara Voss ", "Mara Voss", "Mara Voss"),
        ("Mara Vos", "Mara Voss", "Mara Voss"),
        ("Mara Voss", "Mraa Voss", "Mara Voss"),
        ("May 4, 1820", "1820", "May 4, 1820"),
        ("The only logical choice.", "Mara Voss", None),
        ("No answer given", "No answer", None),
        (float("nan"), "Mara Voss", None),
    ],
)
def test_qacc_reference_excludes_comments(correct, candidate, expected):
    row = {"correctAnswer": correct, "firstAnswer": candidate, "contexts": ["By Mara Voss."]}
    assert select_qacc_reference(row) == expected


@pytest.mark.slow
def test_public_benchmarks_split_without_overlap(config, public_data):
    names = ",".join(BENCHMARKS)
    data = config("data=mixed", f"data.benchmarks=[{names}]", f"data.path={public_data}").data
    records = load_records(data)
    splits_by_key = {}
    for record in records:
        for key in get_overlap_keys(record):
            assert splits_by_key.setdefault(key, record.split) == record.split
    counts = Counter((record.dataset, record.split) for record in records)
    for name in ("mmlu", "medqa", "squad", "qacc"):
        assert [counts[name, split] for split in ("train", "dev", "test")] == [500, 100, 500]
    truthful = [record for record in records if record.dataset == "truthfulqa"]
    assert 0.15 < sum(r.choices[0] == r.answer for r in truthful) / len(truthful) < 0.35


def test_splits_follow_seed_and_group_duplicate_questions(config, write):
    path = write(
        "a.jsonl", [{"question": f"Question {i % 50}{'?' * (i // 50)}"} for i in range(100)]
    )

    def load_splits(*overrides):
        return [
            r.split for r in load_records(config("data=file", f"data.path={path}", *overrides).data)
        ]

    assert Counter(load_splits()) == {"train": 70, "dev": 10, "test": 20}
    assert load_splits()[:50] == load_splits()[50:]
    assert load_splits() != load_splits("seed=1")
    assert load_splits() == load_splits("seed=1", "data.seed=0")


def test_explicit_splits_are_kept_and_dev_is_drawn_from_train(config, write):
    rows = [{"question": f"Q{i}", "split": "train" if i < 16 else "test"} for i in range(20)]
    records = load_records(config("data=file", f"data.path={write('a.jsonl', rows)}").data)
    assert Counter(record.split for record in records[:16]) == {"train": 14, "dev": 2}
    assert {record.split for record in records[16:]} == {"test"}


def test_splits_distinguish_same_stem_with_different_choices(config, write):
    rows = [{"question": "Which is true?", "choices": [i, "x"], "answer": "A"} for i in range(10)]
    records = load_records(config(f"data.path={write('a.jsonl', rows)}").data)
    assert Counter(record.split for record in records) == {"train": 7, "dev": 1, "test": 2}
    with pytest.raises(KnotError, match="line 1: answer '1' is none of the choices"):
        load_records(config(f"data.path={write('a.jsonl', [rows[5] | {'answer': 1}])}").data)


def test_load_records_rejects_mixed_teachers_and_partial_labels(config, write):
    row = {"question": "Q", "units": ["a"], "subsets": [{"removed": [0], "sensitivity": 1}]}
    for other, message in (
        (row | {"teacher": {"model": "other"}}, "another teacher"),
        ({"question": "R", "units": ["a"]}, "no subsets"),
    ):
        with pytest.raises(KnotError, match=f"line 2: .*{message}"):
            load_records(config(f"data.path={write('a.jsonl', [row, other])}").data)


def test_starter_file_matches_generator_output(config):
    assert (get_package_directory("data") / "starter.jsonl").read_text(
        encoding="utf-8"
    ) == generate_starter_text()
    records = load_records(config().data)
    assert {record.kind for record in records} == set(KINDS)
    assert all(any(r.answer in text for text in r.texts) for r in records[:120])
    assert [sum(r.split == s for r in records[:120]) for s in ("train", "dev")] == [84, 12]
    paragraphs = records[120:]
    assert len({record.question for record in paragraphs}) == 30 and any(
        record.turns for record in paragraphs
    )
    assert all(len(record.statements) > 1 and len(record.texts) <= 4 for record in paragraphs)


def test_sample_records_is_stratified_and_nested():
    def sample_dataset(name, size):
        return sample_records(
            [Record(question=f"{name} {n}?", dataset=name) for n in range(size)], 20, 0
        )

    mixed = [*sample_dataset("large", 2000), *sample_dataset("small", 20)]
    ten, twenty = sample_records(mixed, 10, 0), sample_records(mixed, 20, 0)
    assert [record.dataset for record in ten] == ["large"] * 5 + ["small"] * 5
    assert all(record in twenty for record in ten)
