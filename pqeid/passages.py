"""Passages and their metadata: ids, sources and derivation links."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import regex
lazy from tldextract import ExtractResult, TLDExtract

# Possessive quantifiers keep a failed match linear in the length of the source.
_HOST = regex.compile(
    r"(?:[a-z][a-z0-9+.-]*+:)?//[^/\s]|[\w-]++(?:\.[\w-]++)++\.?(?::\d++)?(?:[/?#]|$)"
)


@dataclass(frozen=True)
class Passage:
    """A retrieved text with its provenance metadata.

    Attributes:
        text: the content.
        id: the name that other passages and constraints refer to it by.
        source: a URL, a host name, or any other name of its location.
        claim: what it asserts. Passages that state different claims are never merged.
        derived_from: ids of the passages, or names of external documents, that it derives from.
        primary_sources: like ``derived_from``, for first-hand sources.
    """

    text: str
    id: str | None = None
    source: str | None = None
    claim: str | None = None
    derived_from: tuple[str, ...] = ()
    primary_sources: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"a passage's text must be a string, got {self.text!r}")
        for name in ("id", "source", "claim"):
            object.__setattr__(self, name, _normalize_name(getattr(self, name)))
        for name in ("derived_from", "primary_sources"):
            value = getattr(self, name)
            is_collection = isinstance(value, Iterable) and not isinstance(value, str)
            names = map(_normalize_name, value if is_collection else [value])
            object.__setattr__(self, name, tuple(filter(None, names)))


PassageLike = Passage | str | Mapping[str, Any]


def as_passages(passages: Iterable[PassageLike]) -> tuple[Passage, ...]:
    """Return strings, mappings and passages as passages. A mapping's other keys are ignored."""
    if isinstance(passages, str | Mapping):
        raise TypeError(f"expected a list of passages, got one {type(passages).__name__}")
    result = []
    for index, item in enumerate(passages):
        if isinstance(item, Mapping) and "text" in item:
            item = Passage(**{f.name: item[f.name] for f in fields(Passage) if f.name in item})
        elif isinstance(item, str):
            item = Passage(item)
        if not isinstance(item, Passage):
            raise TypeError(f"passage {index} must be a string or have 'text', got {item!r}")
        result.append(item)
    return tuple(result)


def registered_domain(source: str | None) -> str | None:
    """Return the site of ``source``: ``bbc.co.uk`` for ``https://news.bbc.co.uk/1``.

    Uses the Public Suffix List that ships with tldextract, so two blogs on one hosting service
    are two sites. A host that is not in the list is returned in full, and other text unchanged.
    """
    if source is None or not (source := source.strip()):
        return None
    if not _HOST.match(source.lower()):
        return source
    parts = _load_domain_extractor()(source.lower())
    if parts.top_domain_under_public_suffix:
        return parts.top_domain_under_public_suffix
    if "//" not in source:
        return source
    return ".".join(filter(None, (parts.subdomain, parts.domain, parts.suffix))) or source


def compute_copy_key(text: str) -> str:
    """Return ``text`` without case, extra whitespace or final periods. Copies have equal keys."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split()).rstrip(" .…。")


def map_ids_to_indices(passages: Sequence[Passage]) -> dict[str, int]:
    """Return the index of each id. A passage without an id is identified by its index."""
    index_by_id: dict[str, int] = {}
    for index, passage in enumerate(passages):
        if passage.id is not None:
            first = index_by_id.setdefault(passage.id, index)
            if compute_copy_key(passages[first].text) != compute_copy_key(passage.text):
                raise ValueError(f"passages {first} and {index} share the id {passage.id!r}")
    return {str(i): i for i, passage in enumerate(passages) if passage.id is None} | index_by_id


def resolve_origins(passages: Sequence[Passage]) -> list[tuple[frozenset[int], frozenset[str]]]:
    """Return for each passage the root passages and external documents that it derives from."""
    index_by_id = map_ids_to_indices(passages)
    links = [passage.derived_from + passage.primary_sources for passage in passages]
    parents = {
        i: [index_by_id[n] for n in names if n in index_by_id] for i, names in enumerate(links)
    }
    result: dict[int, tuple[frozenset[int], frozenset[str]]] = {}
    for i in sort_topologically(parents, lambda index: passages[index].id or str(index)):
        roots = {root for parent in parents[i] for root in result[parent][0]}
        external_documents = {name for parent in parents[i] for name in result[parent][1]}
        external_documents.update(name for name in links[i] if name not in index_by_id)
        result[i] = (frozenset(roots or {i}), frozenset(external_documents))
    return [result[i] for i in range(len(passages))]


def sort_topologically[Node](
    parents: Mapping[Node, Iterable[Node]], get_name: Callable[[Node], str]
) -> list[Node]:
    """Return the nodes of a derivation graph with parents first; a cycle is a ``ValueError``."""
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = " from ".join(repr(get_name(node)) for node in reversed(error.args[1]))
        raise ValueError(f"derivation cycle: {cycle}") from None


def _normalize_name(value: object) -> str | None:
    # Data frames write a missing field as NaN, the one value that differs from itself.
    return None if value is None or value != value else str(value).strip() or None


@cache
def _load_domain_extractor() -> Callable[[str], ExtractResult]:
    return TLDExtract(suffix_list_urls=(), cache_dir=None, include_psl_private_domains=True)
