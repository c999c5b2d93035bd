"""Score two candidate answers against each other as lettered options (PQ-EID 5.6)."""

from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from knot.records import Floats, Record, Unit
from knot.runtime.progress import create_progress_bar
from knot.teachers.base import Request, Teacher
from pqeid import Passage

# Each prompt is scored with the answers in both positions.
CALLS_PER_PROMPT = 2
# The default margin of a short answer, in log-odds.
ANSWER_MARGIN = 0.1
_PROMPT_BATCH_SIZE = 64

Prompts = Sequence[Sequence[Passage]]


class ContrastScores(NamedTuple):
    """Scores [prompts], each the mean over the two positions of the answers.

    Attributes:
        log_odds: Of the first answer against the second.
        letter_probabilities: The probability that the reply starts with either option letter.
    """

    log_odds: Floats
    letter_probabilities: Floats


def replace_passages(record: Record, prompt: Sequence[Passage]) -> Record:
    """Return `record` with the passages of `prompt` as its units."""
    return record.replace(units=[Unit(text=passage.text) for passage in prompt])


def score_in_batches[Row](
    record: Record, prompts: Prompts, score_batch: Callable[[Prompts], Iterable[Row]]
) -> list[Row]:
    """Return the row that `score_batch` gives each of `prompts`, and show the progress."""
    rows: list[Row] = []
    with create_progress_bar(f"audit {record.id!r}", len(prompts), "prompt") as progress_bar:
        for start in range(0, len(prompts), _PROMPT_BATCH_SIZE):
            batch = prompts[start : start + _PROMPT_BATCH_SIZE]
            rows.extend(score_batch(batch))
            progress_bar.update(len(batch))
    return rows


def build_letter_requests(teacher: Teacher, record: Record, suffix: str = "") -> list[Request]:
    """Return a request for the letter of each of `record.choices`; `suffix` ends the question."""
    letters = ascii_uppercase[: len(record.choices or [])]
    options = record.replace(question=record.question + suffix).formatted_question
    question = f"{options}\nReply with the letter of the right option."
    [request] = teacher.build_requests(record.replace(choices=None), [[]], question=question)
    return [request._replace(continuation=teacher.add_leading_space(letter)) for letter in letters]


def score_contrast(
    teacher: Teacher, record: Record, answers: Sequence[str], prompts: Prompts, suffix: str = ""
) -> ContrastScores:
    """Score the two `answers` to `record.question` given the passages of each of `prompts`.

    `suffix` is appended to the question, before the options.

    Raises:
        RecordRejectedError: A prompt exceeds the window. A local teacher raises before any call.
    """
    for prompt in prompts:
        for request in _build_contrast_requests(teacher, record, answers, [prompt], suffix):
            teacher.check_window(request)

    def score_batch(batch: Prompts) -> Floats:
        requests = _build_contrast_requests(teacher, record, answers, batch, suffix)
        return teacher.score(requests).reshape(-1, 4)

    log_probabilities = np.array(score_in_batches(record, prompts, score_batch))
    return ContrastScores(
        log_odds=log_probabilities @ np.array([1, -1, -1, 1]) / 2,
        letter_probabilities=np.exp(log_probabilities).sum(axis=1) / 2,
    )


def _build_contrast_requests(
    teacher: Teacher, record: Record, answers: Sequence[str], prompts: Prompts, suffix: str
) -> list[Request]:
    """Return four requests per prompt: A and B, then A and B with the answers swapped."""
    requests = []
    for prompt in prompts:
        for choices in (list(answers), list(reversed(answers))):
            contrast = replace_passages(record, prompt).replace(choices=choices)
            requests += build_letter_requests(teacher, contrast, suffix)
    return requests
