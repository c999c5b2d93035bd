"""The record that every stage reads and writes."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from numbers import Integral
from string import ascii_uppercase
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from knot.errors import KnotError, check_format_version, format_validation_error
from knot.frameworks import (
    convert_document,
    extract_question,
    extract_response,
    find_documents,
    find_source,
)
from knot.history import (
    Turn,
    convert_message_objects,
    find_history_field,
    has_chat_messages,
    parse_turns,
    remove_current_exchange,
)
from knot.likelihoods import Likelihoods
from knot.text.response_parser import Statement as Statement
from knot.text.response_parser import parse_response
from knot.text.sentences import split_sentences

LABELS_FORMAT = 1
MAX_UNITS = 1000
MAX_CHARACTERS = 1_000_000
# The fields of a record that only labeling sets.
LABELING_FIELDS = (
    "raw_response",
    "no_knowledge",
    "correct",
    "no_knowledge_correct",
    "logged_response_differs",
    "repeated_response",
    "repeat_differs",
    "cut_answers",
    "unanswered_removals",
    "hints",
    "skipped",
    "teacher",
)

# Fields that hold the caller's id for a unit that has no `id`, most specific first.
_UNIT_ID_FIELDS = ("chunk_id", "node_id", "id_", "_id", "document_id", "doc_id")
# Ragas lists the ids in a field of the record.
_UNIT_IDS_FIELD = re.compile("retrieved[ _-]?context[ _-]?ids", re.IGNORECASE)

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Split = Literal["train", "dev", "test"]
SPLITS: tuple[Split, ...] = ("train", "dev", "test")


def _convert_scalar_to_text(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # pandas stores nullable integers so.
        value = int(value)
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, str) and not value.isascii():
        value.encode()  # Reject a lone surrogate from a truncated log before a tokenizer sees it.
    return value


Text = Annotated[str, BeforeValidator(_convert_scalar_to_text)]


def is_null(value: Any) -> bool:
    """Return whether `value` is None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def find_unit_ids_field(names: Iterable[str]) -> str:
    """Return the one of `names` that lists the units' ids, in any case style; or else ""."""
    return next((name for name in names if _UNIT_IDS_FIELD.fullmatch(str(name))), "")


def _format_id(value: Any) -> str | None:
    if isinstance(value, str):  # A truncated log may have a lone surrogate.
        value = value.encode(errors="replace").decode()
    return None if is_null(value) else str(_convert_scalar_to_text(value)) or None


class _OpenModel(BaseModel):
    """An immutable model that keeps unknown fields and treats a null as an absent field."""

    model_config = ConfigDict(extra="allow", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: item for key, item in value.items() if not is_null(item)}
        return value

    def replace(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced, without validating them."""
        return self.model_copy(update=fields)


class Unit(_OpenModel):
    """One removable passage. `origin` names the candidate source, for sampling and audits."""

    text: Text
    id: Text | None = None
    source: Text | None = None
    claim: Text | None = None
    derived_from: list[Text] | None = None
    origin: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_passage(cls, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return {"text": "" if is_null(value) else value}
        value = value if isinstance(value, Unit) else convert_document(value)
        if isinstance(value, Mapping) and "text" not in value:
            raise ValueError(
                f"text is missing; the unit's fields are {', '.join(map(str, value)):.200}, and "
                "data.columns.text=NAME names another"
            )
        return value

    @model_validator(mode="after")
    def _fill_source(self) -> Self:
        """A source that another field gives is not in `model_fields_set`, and is not serialized."""
        if self.source is None and self.model_extra:
            object.__setattr__(self, "source", find_source(self.model_extra))
        return self

    @field_validator("derived_from", mode="before")
    @classmethod
    def _wrap_single_id(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @property
    def external_id(self) -> str | None:
        """The caller's id for this unit. Unlike `id`, several chunks of a document may share it."""
        fields = self.model_extra or {}
        metadata = fields.get("metadata")
        values = [self.id, *map(fields.get, _UNIT_ID_FIELDS)]
        if isinstance(metadata, Mapping):
            values += map(metadata.get, ("id", *_UNIT_ID_FIELDS))
        return next(filter(None, map(_format_id, values)), None)

    @model_serializer(mode="wrap")
    def _serialize_unit(self, handler: Any) -> Any:
        fields = handler(self)
        if self.source is not None and "source" not in self.model_fields_set:
            fields.pop("source", None)
        return self.text if fields.keys() == {"text"} else fields


class Subset(_OpenModel):
    """One removal: the teacher's answer without those units, and the label derived from it."""

    removed: list[StrictInt]
    answer: Text | None = None
    raw_answer: Text | None = None
    sensitivity: float | None = Field(default=None, ge=0, le=1)
    strategy: str | None = None
    correct: bool | None = None
    changed: bool | None = None
    retained: bool | None = None
    survived: list[bool] | None = None  # for each statement of the record's `response`


class Record(_OpenModel):
    """A question with its optional units, response, reference answers and labels."""

    id: Text | None = None
    dataset: Text | None = None
    split: Split | None = None
    question: Text
    choices: list[Text] | None = Field(default=None, max_length=len(ascii_uppercase))
    answer: Text | list[Text] | None = None
    response: Text | None = None
    context: Text | None = None
    units: list[Unit] | None = None
    subsets: list[Subset] | None = None
    likelihoods: Likelihoods | None = None
    raw_response: Text | None = None
    logged_response: Text | None = None
    no_knowledge: Text | None = None
    correct: bool | None = None
    no_knowledge_correct: bool | None = None
    logged_response_differs: bool | None = None
    repeated_response: Text | None = None
    repeat_differs: bool | None = None
    cut_answers: int | None = None
    unanswered_removals: int | None = None
    hints: list[float] | None = None
    skipped: str | None = None
    teacher: dict[str, Any] | None = None
    format_version: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _map_log_fields(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if isinstance(units := value.get("units"), list):
            _check_unit_count(len(units))
        if name := find_history_field(value):
            value = {**value, name: convert_message_objects(value[name])}
        renamed = {"answers": "answer"} if value.get("answer") is None else {}
        likelihoods = value.get("likelihoods")
        has_likelihoods = isinstance(likelihoods, Likelihoods) or (
            isinstance(likelihoods, Mapping) and not {"removed", "spans"}.isdisjoint(likelihoods)
        )
        if not has_likelihoods:
            renamed["likelihoods"] = "logged_likelihoods"
        if value.get("format_version") is None and not (value.get("subsets") or has_likelihoods):
            # A log's `correct` or `teacher` must not collide with the labeling fields.
            renamed |= {name: f"logged_{name}" for name in LABELING_FIELDS}
        return {renamed.get(k, k): v for k, v in value.items() if v is not None}

    _extract_question = field_validator("question", mode="before")(extract_question)
    _extract_response = field_validator("response", mode="before")(extract_response)

    @field_validator("context", mode="before")
    @classmethod
    def _join_paragraphs(cls, value: Any) -> Any:
        is_list = isinstance(value, list) and all(isinstance(part, str) for part in value)
        return "\n\n".join(value) if is_list else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.question.strip():
            raise ValueError("question is empty")
        if self.format_version is not None:
            check_format_version(self.format_version, LABELS_FORMAT, "this labels file")
        parts = [self.context or ""] if self.units is None else self.texts
        if self.format_version is None:  # A teacher's response cannot invalidate stored labels.
            parts = [*parts, self.response or "", self.logged_response or "", *self.references]
            if has_chat_messages(self.history):
                parse_turns(self.history)
        if (size := len(self.formatted_question) + sum(map(len, parts))) > MAX_CHARACTERS:
            raise ValueError(f"{size:,} characters is past the limit of {MAX_CHARACTERS:,}")
        if size > MAX_UNITS:  # Splitting is the slow part, and a short context cannot fail.
            _check_unit_count(len(self.texts))
        if self.subsets:
            build_removal_mask([subset.removed for subset in self.subsets], len(self.texts))
        if self.likelihoods:
            build_removal_mask([set(chain(*self.likelihoods.removed))], len(self.texts))
        for i, subset in enumerate(self.subsets or []):
            if subset.sensitivity is None and (subset.answer is None or self.response is None):
                raise ValueError(f"subsets.{i} needs a sensitivity, or an answer and a response")
            if (
                self.format_version is None
                and subset.survived
                and len(subset.survived) != len(self.statements)
            ):
                raise ValueError(
                    f"subsets.{i}.survived needs one value for each statement of response"
                )
        return self

    def to_json(self) -> str:
        """Serialize to one line. A carried value that JSON cannot represent becomes a string."""
        line = json.dumps(self.model_dump(exclude_none=True), ensure_ascii=False, default=str)
        return line.encode(errors="backslashreplace").decode()

    def fill_id(self, number: int) -> Self:
        """Return the record with `number`, its 1-based position, as its id if it has none."""
        return self if self.id is not None else self.replace(id=str(number))

    @property
    def passages(self) -> list[Unit]:
        """The units, or the sentences of `context` if `units` is absent."""
        return [Unit(text=text) for text in self.texts] if self.units is None else self.units

    @property
    def texts(self) -> list[str]:
        if self.units is None:
            return split_sentences(self.context or "")
        return [unit.text for unit in self.units]

    @property
    def unit_ids(self) -> list[str | None] | None:
        """The caller's id for each unit, or None if no unit has one. Ids may repeat."""
        unit_ids = [unit.external_id for unit in self.units or []]
        fields = self.model_extra or {}
        listed_ids = fields.get(find_unit_ids_field(fields))
        if not any(unit_ids) and isinstance(listed_ids, list) and len(listed_ids) == len(unit_ids):
            unit_ids = [_format_id(value) for value in listed_ids]
        return unit_ids if any(unit_ids) else None

    @property
    def sources(self) -> list[str | None] | None:
        """The source of each unit, or None if no unit has one."""
        sources = [unit.source for unit in self.units or []]
        return sources if any(sources) else None

    @property
    def statements(self) -> tuple[Statement, ...]:
        """The statements of `response`, with their character offsets in it."""
        return parse_response(self.response or "").statements

    @property
    def history(self) -> Any:
        """The field `history`, or an alias such as `chat_history`, as it was logged; or None."""
        fields = self.model_extra or {}
        return fields.get(find_history_field(fields))

    @property
    def turns(self) -> list[Turn]:
        """The (role, text) of each turn before the question; none if `history` is not a chat."""
        with suppress(ValueError):
            responses = (self.response, self.logged_response)
            return remove_current_exchange(parse_turns(self.history), self.question, responses)
        return []

    @property
    def has_labels(self) -> bool:
        """Whether the record has answer-change labels, likelihood labels or both."""
        return bool(self.subsets or self.likelihoods)

    @property
    def formatted_question(self) -> str:
        """The question followed by its lettered choices, which are never removed."""
        options = zip(ascii_uppercase, self.choices or [], strict=False)
        return "\n".join([self.question, *(f"{letter}. {text}" for letter, text in options)])

    @property
    def references(self) -> list[str]:
        answers = [self.answer] if isinstance(self.answer, str) else self.answer or []
        return [answer for answer in answers if answer.strip()]

    @property
    def removed(self) -> Mask:
        """[subsets, units]: True where a labeled subset removes the unit."""
        return build_removal_mask(
            [subset.removed for subset in self.subsets or []], len(self.texts)
        )

    @property
    def sensitivities(self) -> Floats:
        return np.array([subset.sensitivity for subset in self.subsets or []], dtype=np.float64)


# These also stand for the objects of other frameworks that docs/integrations.md lists.
type Question = str | Any
type Response = str | Any
type Units = Iterable[str | Mapping[str, Any] | Unit] | Any
Removals = Iterable[Iterable[int]] | Mask


def _check_unit_count(unit_count: int) -> None:
    if unit_count > MAX_UNITS:
        raise ValueError(f"{unit_count:,} units is past the limit of {MAX_UNITS:,}; merge some")


def build_removal_mask(removed: Removals, unit_count: int) -> Mask:
    """Return a [subsets, units] mask that is True where a subset removes a unit.

    Args:
        removed: For each subset, the indices of the removed units or a boolean mask.
        unit_count: The number of units in the record.
    """
    rows: list[Any] = list(removed) if isinstance(removed, Iterable) else [removed]
    mask = np.zeros((len(rows), unit_count), dtype=bool)
    for i, row in enumerate(rows):
        if not isinstance(row, Iterable):
            raise KnotError(f"removed must be a list of lists, such as [[0], [0, 2]]; got {row!r}")
        items = list(row)
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            if len(items) != unit_count:
                raise KnotError(f"a removal mask has {len(items)} entries for {unit_count} units")
            mask[i] = items
            continue
        for item in items:
            if not isinstance(item, Integral) or not 0 <= int(item) < unit_count:
                raise KnotError(
                    f"cannot remove unit {item!r}: there are {unit_count}, indexed from 0"
                )
        if len(set(items)) < len(items):
            raise KnotError(f"removal {i} names a unit twice; a mask must be of booleans")
        mask[i, items] = True
    return mask


def parse_record(row: Any, location: str | None = None) -> Record:
    """Validate the fields in `row` as a record. An error message starts with `location`."""
    prefix = f"{location}: " if location else ""
    if not isinstance(row, Mapping):
        raise KnotError(f"{prefix}a record must be a JSON object, got {row!r:.60}")
    try:
        return Record.model_validate(row)
    except ValidationError as error:
        raise KnotError(prefix + format_validation_error(error)) from None


def create_record(question: Question, units: Units, **fields: Any) -> Record:
    """Validate `question`, `units` and any other `fields` of an API call as a record."""
    if (documents := find_documents(units)) is not None:
        units = documents
    if isinstance(units, str | bytes | Mapping | BaseModel) or not isinstance(units, Iterable):
        raise KnotError(f"units must be a valid list of passages, got {units!r:.60}")
    history = convert_message_objects(fields.get("history"))
    try:
        parse_turns(history)
    except ValueError as error:
        raise KnotError(str(error)) from None
    return parse_record({"question": question, "units": list(units), **fields, "history": history})
