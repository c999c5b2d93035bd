"""Subquestions and reasoning needs, written by a language model."""

import re
from collections.abc import Sequence

from knot.candidates.query import Query
from knot.records import Unit
from knot.teachers.base import Reply, Request, Teacher
from knot.text.sentences import split_sentences
from knot.text.tokenization import extract_keywords, normalize_text

MAX_NEW_TOKENS = 48

# Without an example, small models answer the question instead of splitting it.
_PROMPTS = {
    "subquestion": (
        "Break the question into {count} simpler questions. Do not answer it.\n\n"
        "Question: Which river runs by the town where Bach was born?\nSimpler questions:\n"
        "1. Who was Bach?\n2. Where was Bach born?\n3. Which river runs by that town?\n\n"
        "Question: {question}\nSimpler questions:"
    ),
    "reasoning": (
        "Question: {question}\n\nList {count} short facts that one needs to know to answer this "
        "question, one on each line."
    ),
}
_LIST_MARK = re.compile(
    r"^\s*(?:[-*\u2022]\s|\d+[.):]\s|(?:question|fact)\s*\d*:)\s*", re.IGNORECASE
)


def parse_items(reply: Reply, prompt: str, origin: str) -> list[str]:
    """Return a reply's items, less list marks, lead-ins, echoes and a sentence cut short."""
    items = [
        sentence
        for line in reply.text.replace("**", "").splitlines()
        for sentence in split_sentences(_LIST_MARK.sub("", line))
    ]
    if reply.cut and items and not items[-1].endswith((".", "?")):
        items.pop()
    return [
        item
        for item in items
        if len(extract_keywords(item)) >= 2
        and not item.endswith(":")
        and item.endswith(("?", "\uff1f", "\u061f")) == (origin == "subquestion")
        and normalize_text(item) not in normalize_text(prompt)
    ]


def generate(model: Teacher, queries: Sequence[Query], origin: str, count: int) -> list[list[Unit]]:
    """Return the `subquestion` or `reasoning` units of each query; none if it is too long."""
    requests = {
        i: Request(
            query.formatted_question, _PROMPTS[origin].format(question=query.question, count=count)
        )
        for i, query in enumerate(queries)
    }
    units: list[list[Unit]] = [[] for _ in queries]
    for i, reply in model.complete_fitting(requests if count else {}).items():
        items = parse_items(reply, requests[i].message, origin)
        units[i] = [Unit(text=item, origin=origin) for item in items]
    return units
