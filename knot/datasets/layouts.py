"""Decide which columns of a log supply each field of a record."""

import re
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache
from itertools import chain

# For each record field, the columns that supply it. A row uses the first that is not null.
Layout = dict[str, tuple[str, ...]]

RECORD_FIELDS = (
    *("question", "units", "context", "response"),
    *("answer", "choices", "id", "dataset", "split"),
)
# The names in Ragas, DeepEval, RAGChecker, LangChain and LlamaIndex.
ALIASES = {
    "question": ("user_input", "input", "query"),
    "units": (
        *("retrieved_contexts", "retrieval_context", "retrieved_context"),
        *("contexts", "source_documents", "source_nodes"),
    ),
    "response": ("actual_output",),
    "answer": ("expected_output", "ground_truth", "ground_truths", "gt_answer"),
}
# These are read only beside `answer`, which they show to be the system's.
_GOLD_NAMES = (
    *("reference_answer", "reference_answers", "expected_answer", "correct_answer"),
    *("true_answer", "gold_answer", "gold_answers", "golden_answer", "golden_answers"),
    "ground_truth_answer",
)
_COMMON_NAMES = frozenset(
    chain(RECORD_FIELDS, ["answers", "result", "reference"], *ALIASES.values())
)
_KNOWN_NAMES = _COMMON_NAMES | {"query_id", *_GOLD_NAMES}
# Stands for an overridden column whose name is not a known one.
_OTHER_COLUMN = ""
DEEPEVAL_NAMES = frozenset({"actual_output", "expected_output", "retrieval_context"})


@lru_cache(maxsize=1024)
def normalize_name(column: object) -> str | None:
    """Return the known name that `column` spells in any case style, or None if there is none."""
    name = re.sub(r"[\s-]|(?<=[a-z])(?=[A-Z])", "_", str(column).strip()).lower()
    return name if name in _KNOWN_NAMES else None


def get_carried_name(column: object) -> str:
    """Return the name under which a record keeps a `column` that supplies none of its fields."""
    name = str(column).strip().lower().replace(" ", "_")
    return name if name in _COMMON_NAMES else str(column)


def get_field_names(field: str) -> tuple[str, ...]:
    """Return the names that always mean `field`, Knot's first."""
    return (field, *ALIASES.get(field, ()))


def score_fields(columns: Iterable[str], overrides: Mapping[str, str]) -> int:
    """Rate how much `columns` resemble a record's fields.

    The score is 0 without a question. A question counts 1 under an alias and 2 otherwise, and
    each other content field counts 1.

    Args:
        columns: A header, or the keys of an object.
        overrides: The user's column for each field.
    """
    columns = set(columns)
    names = {normalize_name(column) for column in columns}
    overridden = {
        field for field, path in overrides.items() if columns & {path, path.partition(".")[0]}
    }
    if "question" in overridden or ("question" in names and "question" not in overrides):
        score = 2
    elif "question" not in overrides and names.intersection(ALIASES["question"]):
        score = 1
    else:
        return 0
    return score + sum(
        field in overridden or not names.isdisjoint(get_field_names(field))
        for field in ("units", "context", "response", "answer")
    )


def is_chain_output(names: Set[str]) -> bool:
    """Return whether `names` are a LangChain chain's, whose `context` lists retrieved passages."""
    if "question" in names:
        return False
    has_response = not names.isdisjoint(get_field_names("response"))
    return {"input", "answer"} <= names or not (
        has_response or names.isdisjoint(["answer", "result"])
    )


def _assign_answers(layout: Layout, available: Set[str], *, has_documents: bool) -> None:
    """Complete the `response` and `answer` fields of `layout` from the `available` columns."""
    passages = (*layout["units"], *layout["context"])
    has_tool_passages = "units" not in passages and (
        (has_documents and "context" in layout["units"])
        or not set(passages).isdisjoint(ALIASES["units"])
    )
    has_tool_names = has_tool_passages or any(
        name in ALIASES[field] for field in ("question", "response") for name in layout[field][:1]
    )
    references = tuple(name for name in layout["answer"] if name != "answer")
    if has_tool_names:  # Beside Knot's own names, `result` and `reference` may mean anything.
        layout["response"] = layout["response"] or _filter_names(["result"], available)
        references = references or _filter_names(["reference", "reference_answer"], available)[:1]
    if "answer" not in available:
        layout["answer"] = references
        return
    if has_tool_passages or not layout["response"]:
        weak_names = ["reference"] if _OTHER_COLUMN in passages else []
        references = references or _filter_names([*_GOLD_NAMES, *weak_names], available)[:1]
    if not layout["response"] and (references or has_tool_passages):
        layout["response"], layout["answer"] = ("answer",), references
    elif has_tool_passages and references:
        layout["answer"] = references
    else:
        layout["answer"] = ("answer", *references)


def _filter_names(candidates: Iterable[str], available: Set[str]) -> tuple[str, ...]:
    return tuple(name for name in candidates if name in available)


def select_layout(names: Set[str], overrides: Mapping[str, str], *, has_documents: bool) -> Layout:
    """Assign columns to the fields that `overrides` does not name.

    Args:
        names: The known names of all columns, including empty and overridden ones.
        overrides: The user's column for each field.
        has_documents: Whether `context` is a list of retrieved documents, and not one text.
    """
    overridden = {field: normalize_name(path) or _OTHER_COLUMN for field, path in overrides.items()}
    available = set(names) - set(overridden.values())
    layout = {field: _filter_names(get_field_names(field), available) for field in RECORD_FIELDS}
    if has_documents and not layout["units"] and overrides.keys().isdisjoint(["units", "context"]):
        layout["units"], layout["context"] = layout["context"], ()
    # Overridden columns remain evidence, so naming a detected column changes nothing.
    layout |= {field: (name,) for field, name in overridden.items()}
    _assign_answers(layout, available, has_documents=has_documents)
    if "retrieved_context" in names or "gt_answer" in names:  # RAGChecker.
        layout["id"] = layout["id"] or _filter_names(["query_id"], available)
    return {field: columns for field, columns in layout.items() if field not in overrides}
