"""The fields of a record that candidate sources may read."""

from typing import NamedTuple

from knot.records import Record


class Query(NamedTuple):
    """A record without its reference answer, so that the answer cannot leak into candidates."""

    question: str
    formatted_question: str
    choices: tuple[str, ...]
    context: str

    @classmethod
    def from_record(cls, record: Record) -> Query:
        return cls(
            record.question,
            record.formatted_question,
            tuple(record.choices or ()),
            record.context or "",
        )

    @property
    def search_text(self) -> str:
        return " ".join([self.question, *self.choices])
