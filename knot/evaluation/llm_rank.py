"""LLM-Rank: a language model is prompted to rank the units, with up to three attempts."""

import re
from dataclasses import dataclass

import numpy as np

from knot.attribution.protocol import Attribution
from knot.evaluation.references import SessionAttributor
from knot.labeling.session import AblationSession
from knot.teachers.base import Reply, Request, Teacher

MAX_NEW_TOKENS = 48

_TASK = (
    "Passages:\n{passages}\n\nQuestion: {question}\nAnswer: {response}\n\n"
    "Rank the passages by how much this answer depends on them, the most important first. "
)
# Decoding is greedy, so each attempt needs a different prompt.
_INSTRUCTIONS = (
    "Reply only with their numbers, separated by commas.",
    "Write one line of different numbers from 1 to {units}, with commas and no words.",
    "What are the numbers of the {least} most important passages? Reply only with those numbers.",
)
_MIN_LISTED = 3
_LIST = re.compile(r"\d{1,4}(?:(?:[\s,;>\[\]()]|and|[Pp]assage)+\d{1,4})*")
# An item on a line of its own, such as "1. [3] Its text" or "- Passage 3".
_ITEM = re.compile(r"^\W*?(?:\d+[.)]\s\W*?)?(?:\[|[Pp]assage \[?|(?=\d+$))(\d+)", re.MULTILINE)


def parse_ranking(reply: Reply, unit_count: int) -> list[int] | None:
    """Return the first list of at least three passage numbers in `reply`, as 0-based indices."""
    text = reply.text.rstrip("0123456789") if reply.is_truncated else reply.text
    for candidate in (",".join(_ITEM.findall(text)), text):
        for numbers in _LIST.findall(candidate):
            order = list(dict.fromkeys(int(number) - 1 for number in re.findall(r"\d+", numbers)))
            is_in_range = all(0 <= i < unit_count for i in order)
            if is_in_range and len(order) >= min(_MIN_LISTED, unit_count):
                return order
    return None


@dataclass(frozen=True)
class LLMRank(SessionAttributor):
    """Prompts `ranking_model` for a ranking. Rank r scores 1 / r, and an unlisted unit 0."""

    ranking_model: Teacher

    def attribute_session(self, session: AblationSession) -> Attribution:
        record, unit_count = session.record, len(session.record.texts)
        fields = {
            "passages": "\n".join(f"[{i}] {text}" for i, text in enumerate(record.texts, 1)),
            "question": record.formatted_question,
            "response": record.response,
            "units": unit_count,
            "least": min(_MIN_LISTED, unit_count),
        }
        scores = np.zeros(unit_count)
        for attempt, instruction in enumerate(_INSTRUCTIONS, 1):
            request = Request(record.formatted_question, (_TASK + instruction).format(**fields))
            [reply] = self.ranking_model.try_complete([request])
            if isinstance(reply, Reply) and (order := parse_ranking(reply, unit_count)):
                scores[order] = 1 / np.arange(1, len(order) + 1)
                return Attribution(scores, call_count=attempt)
        return Attribution(scores, call_count=len(_INSTRUCTIONS), has_failed=True)
