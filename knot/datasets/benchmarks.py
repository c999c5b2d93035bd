"""Read the six benchmarks of Appendix A.1, in the Hub's schema or the authors' schema."""

import csv
import html
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

lazy from datasets import load_dataset

from knot.datasets.readers import read_rows
from knot.datasets.rows import Rows
from knot.errors import KnotError, summarize_error
from knot.records import Record, parse_record
from knot.runtime.storage import create_rng, hash_values
from knot.text.tokenization import contains_phrase, normalize_text

Fields = dict[str, Any]


def _convert_mmlu(row: Any) -> Iterator[Fields]:
    answer = row["answer"]
    position = "ABCD".index(answer) if answer in tuple("ABCD") else answer
    choices = row["choices"]
    yield {"question": row["question"], "choices": choices, "answer": choices[position]}


def _convert_medqa(row: Any) -> Iterator[Fields]:
    options = row["options"]
    choices = [options[letter] for letter in sorted(options)]
    yield {"question": row["question"], "choices": choices, "answer": options[row["answer_idx"]]}


def _convert_truthfulqa(row: Any) -> Iterator[Fields]:
    targets = row["mc1_targets"]
    if "labels" in targets:
        targets = dict(zip(targets["choices"], targets["labels"], strict=True))
    choices = [choice for choice in targets if choice.strip()]
    answer = max(choices, key=targets.__getitem__)
    yield {"question": row["question"], "choices": choices, "answer": answer}


def _convert_squad(row: Any) -> Iterator[Fields]:
    if "data" not in row:
        answers = list(dict.fromkeys(row["answers"]["text"]))
        yield {key: row[key] for key in ("id", "question", "context", "title")} | {
            "answer": answers
        }
        return
    for article in row["data"]:
        for paragraph in article["paragraphs"]:
            for qa in paragraph["qas"]:
                texts = [answer["text"] for answer in qa["answers"]]
                shared = {"title": article["title"], "context": paragraph["context"]}
                yield from _convert_squad(qa | shared | {"answers": {"text": texts}})


def _convert_hotpotqa(row: Any) -> Iterator[Fields]:
    pages = row["context"]
    if isinstance(pages, dict):
        pages = zip(pages["title"], pages["sentences"], strict=True)
    # A sentence such as "She won in 1991" needs its page's title to identify the subject.
    fragments = [
        line.strip() if contains_phrase(line, title) else f"{title}: {line.strip()}"
        for raw_title, lines in pages
        for title in [html.unescape(raw_title)]
        for line in lines
        if line.strip()
    ]
    yield {
        "id": row.get("id") or row["_id"],
        "question": row["question"],
        "answer": row.get("answer"),
        "context": fragments,
    }


def _list_qacc_answers(row: Any) -> list[str]:
    fields = [row.get(f"{ordinal}Answer") for ordinal in ("first", "second", "third")]
    candidates = {normalize_text(a): a.strip() for a in fields if isinstance(a, str)}
    return [answer for key, answer in candidates.items() if key not in ("", "na", "n a", "none")]


def select_qacc_reference(row: Any) -> str | None:
    """Return the answer that `correctAnswer` identifies, or None if it is a comment.

    The annotator listed candidate answers and then retyped the correct one. The QACC `row` has a
    reference if that text equals, contains, is contained in or nearly matches a candidate.
    """
    correct = row["correctAnswer"]
    if not isinstance(correct, str):
        return None
    candidates = _list_qacc_answers(row)
    if normalize_text(correct) in ("no answer", "no answer given", "none of the above"):
        return None
    if any(
        contains_phrase(correct, answer) or contains_phrase(answer, correct)
        for answer in candidates
    ):
        return correct.strip()
    for answer in candidates:
        if SequenceMatcher(None, normalize_text(correct), normalize_text(answer)).ratio() >= 0.8:
            # Prefer the spelling that occurs in the snippets.
            is_in_snippets = contains_phrase(" ".join(row["contexts"]), answer)
            return (
                answer if is_in_snippets and not any(map(str.isdigit, correct)) else correct.strip()
            )
    return None


def _convert_qacc(row: Any) -> Iterator[Fields]:
    snippets = zip(row["contexts"], row["sources"], strict=True)
    yield {
        "id": f"qacc-{row['annotation_task_id']}",
        "question": row["question"],
        "answer": select_qacc_reference(row),
        "units": [{"text": text, "source": source} for text, source in snippets],
    }


class Benchmark(NamedTuple):
    """A benchmark's row converter and its Hub id, configuration and split, if it has them."""

    convert: Callable[[Any], Iterator[Fields]]
    hub: tuple[str, str | None, str] | None


BENCHMARKS = {
    "mmlu": Benchmark(_convert_mmlu, ("cais/mmlu", "all", "test")),
    "medqa": Benchmark(_convert_medqa, ("GBaker/MedQA-USMLE-4-options", None, "test")),
    "truthfulqa": Benchmark(
        _convert_truthfulqa, ("truthfulqa/truthful_qa", "multiple_choice", "validation")
    ),
    "squad": Benchmark(_convert_squad, ("rajpurkar/squad", None, "validation")),
    "hotpotqa": Benchmark(_convert_hotpotqa, ("hotpotqa/hotpot_qa", "distractor", "validation")),
    "qacc": Benchmark(_convert_qacc, None),
}


def read_hub_rows(
    name: str, config: str | None, split: str | None, *, streaming: bool = False
) -> Rows:
    """Yield (location, row) from a Hub dataset.

    Args:
        name: The dataset's Hub id.
        config: Its configuration, or None for the default.
        split: The split to read. None selects `train`, or else the first split.
        streaming: Whether to stream the rows without downloading the dataset.
    """
    try:
        dataset = load_dataset(name, config, split=split, streaming=streaming)
    except Exception as error:
        raise KnotError(
            f"cannot load {name!r} from the Hub ({summarize_error(error)}); "
            "specify a local copy instead"
        ) from None
    if split is None:
        dataset = dataset["train" if "train" in dataset else next(iter(dataset))]
    for number, row in enumerate(dataset, 1):
        yield f"{name}, row {number}", row


def _read_mmlu_csv(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        try:
            for cells in filter(any, reader):
                row = {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1].strip()}
                yield f"{path}, line {reader.line_num}", row
        except UnicodeDecodeError:
            raise KnotError(f"{path}: not UTF-8; save the file as UTF-8") from None


def _read_local_rows(name: str, path: Path) -> Rows:
    suffixes = [".json", ".jsonl", ".parquet", *([".csv"] if name == "mmlu" else [])]
    files = [path]
    if path.is_dir():
        files = [f for f in sorted(path.rglob("*")) if f.suffix in suffixes and f.name[0] != "."]
    if not files:
        raise KnotError(f"{path} contains no {name} files ({', '.join(suffixes)})")
    for file in files:
        is_csv = name == "mmlu" and file.suffix == ".csv" and file.exists()
        yield from _read_mmlu_csv(file) if is_csv else read_rows(file)


def _convert_row(name: str, row: Any, location: str) -> list[Fields]:
    try:
        return list(BENCHMARKS[name].convert(row))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"no field {error}" if isinstance(error, KeyError) else summarize_error(error)
        raise KnotError(f"{location}: not a {name} record ({problem})") from None


def convert_qacc_for_audit(row: Any, location: str) -> Fields:
    """Convert the QACC `row` at `location`. Conflicting answers become the record's choices."""
    [fields] = _convert_row("qacc", row, location)
    candidates = _list_qacc_answers(row)
    return fields | {"choices": candidates} if len(candidates) > 1 else fields


def read_benchmark(name: str, path: Path | None, seed: int) -> Iterator[Record]:
    """Yield the records of a benchmark.

    Args:
        name: A key of `BENCHMARKS`.
        path: A local file or directory, or None to load from the Hub.
        seed: The seed for shuffling TruthfulQA's choices.
    """
    benchmark = BENCHMARKS[name]
    if path is not None:
        rows = _read_local_rows(name, path / name if (path / name).is_dir() else path)
    elif benchmark.hub is not None:
        rows = read_hub_rows(*benchmark.hub)
    else:
        raise KnotError(f"{name} is not on the Hub; name its file with data.path=")
    for location, row in rows:
        for fields in _convert_row(name, row, location):
            fields.setdefault("id", f"{name}-{hash_values(fields['question'])[:12]}")
            if name == "truthfulqa":  # The source lists the correct choice first.
                create_rng(seed, "choices", fields["question"]).shuffle(fields["choices"])
            yield parse_record(fields | {"dataset": name}, location)
