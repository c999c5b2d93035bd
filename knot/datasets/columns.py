"""Convert the rows of a log to the fields of records."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from knot.datasets.cells import (
    has_unpadded_separator,
    is_printed_documents,
    parse_list,
    parse_source_marker,
    split_passages,
)
from knot.datasets.layouts import (
    DEEPEVAL_NAMES,
    RECORD_FIELDS,
    Layout,
    get_carried_name,
    get_field_names,
    is_chain_output,
    normalize_name,
    score_fields,
    select_layout,
)
from knot.datasets.likelihood_tables import TableDetector
from knot.datasets.rows import RowSelector, TableRow
from knot.errors import KnotError, format_suggestion
from knot.frameworks import (
    expand_answer,
    extract_question,
    find_documents,
    find_documents_field,
    is_document,
    is_generated,
)
from knot.history import find_history_field, has_chat_messages, parse_turns
from knot.records import find_unit_ids_field, is_null

log = logging.getLogger(__name__)

# The keys of `data.columns`. `text` is the field of each unit, and `records` the JSON key or the
# worksheet that has the records.
FIELDS = (*RECORD_FIELDS, "history", "text", "records")
Columns = Mapping[str, str | None]

_LIST_FIELDS = ("units", "choices", "subsets")
_QUESTION_NAMES = frozenset(get_field_names("question"))
_UNIT_NAMES = frozenset(get_field_names("units"))
_MISSING = sentinel("_MISSING")

# The names under which a row has its question and its passages. They differ within a file only
# if it concatenates the logs of several tools.
_Signature = tuple[frozenset[str], frozenset[str]]


def _get_by_path(value: Any, path: str) -> Any:
    """Return the value at a `path` such as `inputs.question` or `choices.0.text`."""
    if isinstance(value, Mapping) and path in value:
        return value[path]
    for step in path.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, Mapping) and step in value:
            value = value[step]
        else:
            return _MISSING
    return value


def _find_known_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the key in `row` for each known name. An exact spelling takes precedence."""
    return {
        name: key
        for key in row
        if (name := normalize_name(key)) and (name == key or name not in row)
    }


def _get_signature(names: Iterable[str]) -> _Signature:
    names = frozenset(names)
    return names & _QUESTION_NAMES, names & _UNIT_NAMES or names & {"context"}


def _parse_optional_list(value: Any, row: Mapping[str, Any]) -> Any:
    """Parse a `value` of `row` that may be text or a serialized list of texts or documents."""
    if not isinstance(value, str):
        return value
    is_documents = is_printed_documents(value)
    items = parse_list(value) if is_documents or isinstance(row, TableRow) else None
    if items is not None and all(isinstance(i, str | dict) or is_document(i) for i in items):
        return items
    if is_documents:
        raise KnotError(f"context must be a complete list of documents, got {value!r:.60}")
    return value


def _is_labeled(row: Mapping[str, Any]) -> bool:
    """Return whether Knot wrote `row`, in which case its names need no mapping."""
    return not is_null(row.get("format_version")) and "question" in row


def _select_sources(
    row: Mapping[str, Any], keys: Mapping[str, str], layout: Layout
) -> dict[str, str]:
    """Return the key in `row` that supplies each field."""
    sources = {}
    for field, names in layout.items():
        filled = [keys[name] for name in names if name in keys and not is_null(row[keys[name]])]
        if not filled:
            continue
        sources[field] = first = filled[0]
        for key in filled[1:]:
            if first != keys.get(field) and row[key] != row[first]:
                raise KnotError(
                    f"both {first} and {key} could be `{field}`; select one with "
                    f"data.columns.{field}=NAME"
                )
    return sources


def _describe_fields(row: Mapping[str, Any]) -> str:
    descriptions = []
    for key, value in row.items():
        nested = value[0] if isinstance(value, list) and value else value
        suffix = f" (with {', '.join(map(str, nested))})" if isinstance(nested, Mapping) else ""
        descriptions.append(f"{key}{suffix}")
    return f"{', '.join(descriptions):.200}"


class ColumnMapper:
    """Maps the rows of one source: call `observe_row` on every row, and then `map_row`.

    Args:
        columns: The source's name for each key of `FIELDS` that is not detected by default.
        has_text_documents: Whether a column such as `documents` or `passages` supplies the units
            even if its items are not a framework's documents.
    """

    def __init__(self, columns: Columns | None = None, *, has_text_documents: bool = False) -> None:
        self._has_text_documents = has_text_documents
        for field in (columns or {}).keys() - set(FIELDS):
            raise KnotError(f"columns has no field {field!r}{format_suggestion(field, FIELDS)}")
        self._overrides = {field: path for field, path in (columns or {}).items() if path}
        self._text_path = self._overrides.pop("text", None)
        self.selector = RowSelector(
            lambda names: score_fields(names, self._overrides), self._overrides.pop("records", None)
        )
        self._unmatched_fields = set(self._overrides)
        self._names: defaultdict[_Signature, set[str]] = defaultdict(set)
        self._layouts: dict[_Signature, Layout] = {}
        self._has_context_list = self._has_documents = False
        self._joined_columns: set[str] = set()
        self._renamed_columns: dict[tuple[str, str], None] = {}
        self._counts: Counter[str] = Counter()
        self._example_fields = ""
        self._table_detector = TableDetector()
        self._history_problem = ""

    def observe_row(self, row: Mapping[str, Any]) -> None:
        """Add the columns of `row` to those that determine the layout."""
        self._unmatched_fields = {
            field
            for field in self._unmatched_fields
            if _get_by_path(row, self._overrides[field]) is _MISSING
        }
        if _is_labeled(row):
            return
        row = self._normalize_row(row)
        self._table_detector.observe_row(row)
        keys = _find_known_columns(row)
        self._names[_get_signature(keys)].update(keys)
        values = {name: row[key] for name, key in keys.items()}
        if not self._has_documents and _UNIT_NAMES.isdisjoint(keys):
            context = _parse_optional_list(values.get("context"), row)
            if isinstance(context, list):
                self._has_context_list = True
                self._has_documents = any(
                    not isinstance(item, str | list) or is_document(item) for item in context
                )
        if not DEEPEVAL_NAMES.isdisjoint(keys):
            for name in {"context", "retrieval_context"} - self._joined_columns:
                text = values.get(name)
                is_text = isinstance(text, str) and "|" in text and parse_list(text) is None
                if is_text and has_unpadded_separator(str(text)):
                    self._joined_columns.add(name)

    def check_overrides(self, source_name: str) -> None:
        """Reject an override that matched no observed row, since it would drop a field."""
        for field in sorted(self._unmatched_fields):
            raise KnotError(
                f"{source_name}: no record has {self._overrides[field]!r}, which "
                f"data.columns.{field} names"
            )

    def map_row(self, source_row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of the record for `source_row`. Other columns are carried over."""
        row = self._normalize_row(source_row)
        is_labeled = _is_labeled(row)
        sources, fields = ({}, dict(row)) if is_labeled else self._apply_layout(row)
        fields |= {field: _get_by_path(source_row, path) for field, path in self._overrides.items()}
        fields = {k: v for k, v in fields.items() if v is not _MISSING and not is_null(v)}
        sources |= self._overrides
        if not is_labeled:
            self._read_outputs(fields, sources)
        self._check_question(fields, row)
        if not is_labeled and "subsets" not in fields:
            self._count_row(fields, row, sources)
        if not is_labeled or isinstance(row, TableRow):
            self._parse_lists(fields, row, sources)
        if not is_labeled:
            self._check_history(fields)
            fields |= self._table_detector.read_table(fields)
        self._renamed_columns |= {pair: None for pair in sources.items() if pair[0] != pair[1]}
        return fields

    def log_layout(self) -> None:
        """Log which column became which field in the mapped rows."""
        pairs = [f"{key} as `{field}`" for field, key in self._renamed_columns]
        if pairs:
            log.info("Reading %s.", ", ".join(pairs))
        self._table_detector.log_result()
        if self._history_problem:
            log.warning("A history is carried but not read as a chat: %s.", self._history_problem)
        if self._counts["retrieved"] and self._counts["gold"]:
            log.warning(
                "%d records have no retrieval context and are read by their `context`, which is "
                "DeepEval's gold context.",
                self._counts["gold"],
            )

    def warn_missing_response(self, source_name: str) -> None:
        """Warn if the mapped rows include unlabeled ones with passages, and none has a response."""
        if self._example_fields and not self._counts["response"]:
            advice = "data.columns.response=NAME names it"
            if self._counts["answer"]:
                advice = (
                    "`answer` is read as the reference; if it is your system's, use "
                    "data.columns.response=answer"
                )
            log.warning(
                "No response found in %s, whose fields are %s; %s.",
                source_name,
                self._example_fields,
                advice,
            )

    def _normalize_row(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `row` with a known name for its question and for its documents."""
        row = self._unwrap_row(row)
        _, passage_names = _get_signature(_find_known_columns(row))
        if passage_names or _is_labeled(row) or self._overrides.keys() & {"units", "context"}:
            return row
        row = expand_answer(row, has_question=bool(self.selector.score_fields(row)))
        name = find_documents_field(row, allow_text=self._has_text_documents)
        return {
            "source_documents" if name and key == name else key: value for key, value in row.items()
        }

    def _read_outputs(self, fields: dict[str, Any], sources: dict[str, str]) -> None:
        """Take the response, units and question from the messages and answers in `fields`."""
        is_ambiguous = sources.get("answer") == "answer" and "answer" not in self._overrides
        if is_ambiguous and "response" not in fields and is_generated(fields["answer"]):
            fields["response"], sources["response"] = fields.pop("answer"), sources.pop("answer")
        for output in (fields.get("response"), fields.get("question")):
            documents = find_documents(output)
            if documents is not None and fields.keys().isdisjoint(["units", "context"]):
                fields["units"] = documents
        if "question" in fields:
            fields["question"] = extract_question(fields["question"])

    def _unwrap_row(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Merge in the one nested object that has the question, as in `{"record": {...}}`."""
        if "question" in self._overrides or self.selector.score_fields(row):
            return row
        keys = [
            key
            for key, value in row.items()
            if isinstance(value, Mapping) and self.selector.score_fields(value)
        ]
        if len(keys) != 1:
            return row
        return {key: value for key, value in row.items() if key != keys[0]} | dict(row[keys[0]])

    def _get_layout(self, signature: _Signature) -> Layout:
        if signature not in self._layouts:
            question_names, passage_names = signature
            names: set[str] = set()
            for (questions, passages), group_names in self._names.items():
                # JSON writers omit nulls, so a row without passages may belong to any group.
                is_compatible = passages == passage_names or not (passages and passage_names)
                if questions == question_names and is_compatible:
                    names |= group_names
            is_chain = self._has_context_list and is_chain_output(names)
            self._layouts[signature] = select_layout(
                names, self._overrides, has_documents=self._has_documents or is_chain
            )
        return self._layouts[signature]

    def _apply_layout(self, row: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
        """Return the key in `row` that supplies each field, and the renamed row."""
        keys = _find_known_columns(row)
        layout = self._get_layout(_get_signature(keys))
        sources = _select_sources(row, keys, layout)
        consumed = {*sources.values(), *self._overrides.values()}
        names = {key: get_carried_name(key) for key in keys.values()}
        if "answer" in keys and "answer" not in layout.get("answer", ["answer"]):
            names[keys["answer"]] = "logged_answer"  # It is not the reference.
        fields = {names.get(key, str(key)): row[key] for key in row if key not in consumed}
        return sources, fields | {field: row[key] for field, key in sources.items()}

    def _check_question(self, fields: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        if isinstance(fields.get("question"), Mapping | list):
            raise KnotError(
                "question must be text, got a list or an object; name the text in it with "
                "data.columns.question=PATH, or, if this is a table of columns, save it with "
                "orient='records'"
            )
        if "question" in fields:
            return
        if "question" in self._overrides or not _QUESTION_NAMES.isdisjoint(
            _find_known_columns(row)
        ):
            raise KnotError("question is null")
        raise KnotError(
            f"question is missing; the fields are {_describe_fields(row)}, and "
            "data.columns.question=NAME names another"
        )

    def _parse_lists(
        self, fields: dict[str, Any], row: Mapping[str, Any], sources: dict[str, str]
    ) -> None:
        """Replace the serialized lists in `fields` with lists."""
        for field in ("context", "answer", "answers"):
            if field in fields:
                fields[field] = _parse_optional_list(fields[field], row)
        for field in _LIST_FIELDS:
            if isinstance(text := fields.get(field), str) and not text.strip():
                del fields[field]
        is_joined = "context" in self._joined_columns and "context" not in self._overrides
        if is_joined and "units" not in fields and isinstance(fields.get("context"), str):
            fields["units"], sources["units"] = fields.pop("context"), sources.pop("context")
        for field in _LIST_FIELDS:
            if isinstance(text := fields.get(field), str):
                fields |= self._parse_required_list(field, sources.get(field, field), text)
        if isinstance(units := fields.get("units"), list):
            fields["units"] = [self._map_unit(unit) for unit in units]
        if (name := find_unit_ids_field(fields)) and isinstance(text := fields[name], str):
            fields[name] = parse_list(text) or text

    def _check_history(self, fields: dict[str, Any]) -> None:
        """Parse a serialized history in `fields`. One of another shape stays a carried field."""
        if not (name := find_history_field(fields)):
            return
        history = fields[name]
        if isinstance(history, str) and (items := parse_list(history)) is not None:
            history = items
        try:
            parse_turns(history)
        except ValueError as error:
            if "history" in self._overrides or has_chat_messages(history):
                raise KnotError(str(error)) from None
            self._history_problem = self._history_problem or str(error)
        else:
            fields[name] = history

    def _parse_required_list(self, field: str, column: str, text: str) -> dict[str, Any]:
        """Return the record field for `text`, the value of `column` that supplies `field`."""
        if (items := parse_list(text)) is not None:
            return {field: items}
        name = normalize_name(column) if field == "units" else None
        problem = f'must be a list such as ["first", "second"], got {text!r:.60}'
        is_joined = name == "retrieval_context" or name in self._joined_columns
        if is_joined and not text.startswith(('["', "['")):  # Those start a truncated list.
            if passages := split_passages(text, keep_padded=name in self._joined_columns):
                return {field: passages}
            problem = (
                "is ambiguous: `|` both separates passages and occurs in an incomplete Markdown "
                "table; export the passages as a JSON list"
            )
        elif name == "context" and "units" not in self._overrides:
            return {"units": None, "context": text}
        if field == "units" != column:
            problem += f"; to split it into sentences, use data.columns.context={column}"
        raise KnotError(f"{column} {problem}")

    def _map_unit(self, unit: Any) -> Any:
        if self._text_path is None or not isinstance(unit, Mapping):
            return parse_source_marker(unit)
        text = _get_by_path(unit, self._text_path)
        carried = {key: value for key, value in unit.items() if key != self._text_path}
        return carried | {"text": None if text is _MISSING else text}

    def _count_row(
        self, fields: Mapping[str, Any], row: Mapping[str, Any], sources: Mapping[str, str]
    ) -> None:
        """Count what an unlabeled row has, for the warnings."""
        if not self._example_fields and ("units" in fields or "context" in fields):
            self._example_fields = f"{', '.join(map(str, row)):.200}"
        has_retrieved = normalize_name(sources.get("units")) == "retrieval_context"
        self._counts.update(
            response=int(fields.get("response", "") != ""),
            answer=int(normalize_name(sources.get("answer")) == "answer"),
            retrieved=int(has_retrieved),
            gold=int("context" in sources and "units" not in sources),
        )
