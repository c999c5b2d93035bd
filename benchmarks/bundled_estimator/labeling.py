"""Label the parts of the corpus. Each part is one file, and the teacher's cache resumes it."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bundled_estimator.answers import iter_answers
from bundled_estimator.corpus import SEED, Corpus, get_part
from knot import LocalTeacher, Record, label_records
from knot.datasets.files import read_records
from knot.records import SPLITS
from knot.teachers.prompts import PARAGRAPH, Style

_LONG_ANSWER_TOKENS = 48
_GENERATED_RESPONSE_TOKENS = 56


class LikelihoodPart(NamedTuple):
    """Responses for likelihood labels.

    Attributes:
        source: an argument of `iter_answers`.
        teacher: the size of the SmolLM2 model.
        sizes: the number of train, dev and test responses.
        start: the number of training responses to skip, which another part has.
        style: that of the responses that the teacher writes.
        subsets: the number of removals.
    """

    source: str
    teacher: str
    sizes: tuple[int, int, int]
    start: int = 0
    style: Style = "long"
    subsets: int = 8

    @property
    def name(self) -> str:
        return f"{self.source}-{self.style}-{self.teacher}-{self.subsets}"


LIKELIHOOD_PARTS = [
    LikelihoodPart("expertqa", "360M", (11, 0, 0)),
    LikelihoodPart("facts", "360M", (75, 4, 0)),
    LikelihoodPart("gensearch", "360M", (11, 0, 0)),
    LikelihoodPart("hotpotqa", "360M", (13, 0, 0)),
    LikelihoodPart("mtrag", "360M", (24, 2, 0)),
    LikelihoodPart("mtrag_un", "360M", (34, 3, 0)),
    LikelihoodPart("qacc", "360M", (39, 4, 0)),
    LikelihoodPart("quotesum", "360M", (24, 2, 0)),
    LikelihoodPart("squad", "360M", (13, 0, 0)),
    LikelihoodPart("squad", "360M", (18, 0, 0), start=1000, style="short"),
    LikelihoodPart("mtrag", "1.7B", (4, 0, 0), start=120),
    LikelihoodPart("qacc", "1.7B", (4, 0, 0), start=300),
    LikelihoodPart("quotesum", "1.7B", (4, 0, 0), start=60),
]


def _read_part(path: Path) -> list[Record]:
    """Parts have different teachers, so the records name none."""
    return [record.replace(teacher=None) for _, record in read_records(path)]


def _get_split_sizes(sizes: tuple[int, int, int]) -> Mapping[str, int]:
    return dict(zip(SPLITS, sizes, strict=True))


def load_answer_change_labels(corpus: Corpus, name: str, directory: Path) -> list[Record]:
    """Return the labels of the part `name`, from `directory` if they are there already."""
    if not (path := directory / f"{name}.jsonl").exists():
        part = get_part(name)
        teacher = LocalTeacher(
            part.teacher,
            style=part.style,
            prompt=part.prompt,
            max_new_tokens=_LONG_ANSWER_TOKENS if part.style == "long" else None,
            dtype="float32",
            cache=corpus.cache_dir,
        )
        sizes = _get_split_sizes(part.sizes)
        records = [*islice(corpus.iter_questions(name, split), sizes[split]) for split in SPLITS]
        # Users' logs have no references, so `alpha` is 0 and the label is answer change.
        labels = {"alpha": 0, "kind": "answer_change"}
        config = {"seed": SEED, "data": {"size": sizes}, "labels": labels}
        label_records(records, teacher, config=config, planner=part.plan_subsets).save(path)
    return _read_part(path)


def iter_part_responses(corpus: Corpus, part: LikelihoodPart) -> Iterator[Record]:
    """Yield the records of `part`, without labels."""
    for split, size in zip(SPLITS, part.sizes, strict=True):
        start = part.start if split == "train" else 0
        for record in islice(iter_answers(corpus, part.source, split), start, start + size):
            yield record.replace(dataset=part.source)


def load_likelihood_labels(corpus: Corpus, part: LikelihoodPart, directory: Path) -> list[Record]:
    """Return the labels of `part`, from `directory` if they are there already."""
    if not (path := directory / f"{part.name}.jsonl").exists():
        is_long = part.style == "long"
        teacher = LocalTeacher(
            f"HuggingFaceTB/SmolLM2-{part.teacher}-Instruct",
            style=part.style,
            prompt=PARAGRAPH if is_long else None,
            max_new_tokens=_GENERATED_RESPONSE_TOKENS if is_long else None,
            dtype="float32",
            cache=corpus.cache_dir,
        )
        config = {
            "seed": SEED,
            "data": {"size": _get_split_sizes(part.sizes)},
            "labels": {"kind": "likelihood", "subsets": part.subsets},
        }
        label_records(list(iter_part_responses(corpus, part)), teacher, config=config).save(path)
    return _read_part(path)
