"""Read and write passages and their derivation links as PROV-O."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal
from urllib.parse import quote, unquote

import regex
lazy import rdflib
lazy from rdflib.namespace import PROV, RDF, SDO
lazy from rdflib.term import Node

from pqeid.passages import (
    Passage,
    PassageLike,
    as_passages,
    map_ids_to_indices,
    resolve_origins,
    sort_topologically,
)

Format = Literal["turtle", "nt", "xml", "json-ld"]

_NAME_PREFIX, _POSITION_PREFIX = "urn:pqeid:name:", "urn:pqeid:position:"
# Without an explicit base, a relative name would resolve against the working directory.
_BASE_IRI = "https://relative.invalid/"
_IRI = regex.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:[^\x00-\x20<>\"{}|\\^`]+")


def write_prov(passages: Iterable[PassageLike], format: Format = "turtle") -> str:
    """Return a PROV-O document with one ``prov:Entity`` for each passage.

    Args:
        passages: strings, :class:`Passage` objects, or mappings with the same fields.
        format: ``"turtle"``, ``"nt"``, ``"xml"`` or ``"json-ld"``.
    """
    _require_format(format)
    items = as_passages(passages)
    resolve_origins(items)
    index_by_id = map_ids_to_indices(items)

    def to_node(name: str) -> Node:
        return rdflib.URIRef(name if _IRI.fullmatch(name) else _NAME_PREFIX + quote(name, safe=""))

    nodes = [
        to_node(p.id)
        if p.id and index_by_id[p.id] == i
        else rdflib.URIRef(f"{_POSITION_PREFIX}{i}")
        for i, p in enumerate(items)
    ]
    graph = rdflib.Graph()
    for index, (node, passage) in enumerate(zip(nodes, items, strict=True)):
        graph.add((node, RDF.type, PROV.Entity))
        graph.add((node, PROV.value, rdflib.Literal(passage.text)))
        graph.add((node, SDO.position, rdflib.Literal(index)))
        if passage.source:
            graph.add((node, PROV.atLocation, to_node(passage.source)))
        if passage.claim:
            graph.add((node, SDO.claimReviewed, rdflib.Literal(passage.claim)))
        for predicate, names in (
            (PROV.wasDerivedFrom, passage.derived_from),
            (PROV.hadPrimarySource, passage.primary_sources),
        ):
            for name in names:
                parent = nodes[index_by_id[name]] if name in index_by_id else to_node(name)
                graph.add((node, predicate, parent))
    return graph.serialize(format=format)


def read_prov(
    document: str, format: Format = "turtle", *, passages: Iterable[PassageLike] | None = None
) -> tuple[Passage, ...]:
    """Return the passages of a PROV-O document, with their derivation links.

    Args:
        document: the serialized graph. Nothing is fetched, so a JSON-LD context must be inline.
        format: the serialization, as for :func:`write_prov`.
        passages: passages to add the document's links to, matched by id or else by source.
            By default every entity with a ``prov:value`` is a passage.
    """
    _require_format(format)
    try:
        if format == "json-ld":
            json.loads(document, object_hook=_check_inline_context)
        dataset = rdflib.Dataset(default_union=True)
        dataset.parse(data=document, format=format, publicID=_BASE_IRI)
    # rdflib's parsers share no exception class.
    except Exception as error:
        raise ValueError(f"cannot read the document as {format}: {error}") from error
    entities = _read_entities(dataset) if passages is None else {}
    items = tuple(entities.values()) if passages is None else as_passages(passages)
    derived, primary = (
        _read_links(dataset, PROV.wasDerivedFrom),
        _read_links(dataset, PROV.hadPrimarySource),
    )
    parents = {name: derived.get(name, []) + primary.get(name, []) for name in derived | primary}
    sort_topologically(parents, str)
    index_by_id = map_ids_to_indices(items)
    result = []
    for entity_name, passage in zip(
        list(entities) or [p.id or "" for p in items], items, strict=True
    ):
        name = entity_name if entity_name in parents else passage.source or ""
        direct = [*passage.derived_from, *derived.get(name, [])]
        primary_sources = [*passage.primary_sources, *primary.get(name, [])]
        direct += _find_indirect_ancestors(parents.get(name, []), parents, index_by_id)
        result.append(
            replace(
                passage,
                derived_from=tuple(dict.fromkeys(direct)),
                primary_sources=tuple(dict.fromkeys(primary_sources)),
            )
        )
    return tuple(result)


def _read_entities(graph: rdflib.Graph) -> dict[str, Passage]:
    def get_sort_key(node: Node) -> tuple[float, str]:
        return float(str(next(graph.objects(node, SDO.position), "inf"))), str(node)

    def get_field(node: Node, predicate: Node) -> str | None:
        return min(map(_get_node_name, graph.objects(node, predicate)), default=None)

    return {
        _get_node_name(node): Passage(
            text=min(map(str, graph.objects(node, PROV.value))),
            id=None if str(node).startswith(_POSITION_PREFIX) else _get_node_name(node),
            source=get_field(node, PROV.atLocation),
            claim=get_field(node, SDO.claimReviewed),
        )
        for node in sorted(set(graph.subjects(PROV.value)), key=get_sort_key)
    }


def _read_links(graph: rdflib.Graph, predicate: Node) -> dict[str, list[str]]:
    links: dict[str, list[str]] = {}
    for child, parent in sorted(
        (_get_node_name(c), _get_node_name(p)) for c, p in graph.subject_objects(predicate)
    ):
        links.setdefault(child, []).append(parent)
    return links


def _find_indirect_ancestors(
    names: list[str], parents: Mapping[str, list[str]], passage_ids: Mapping[str, int]
) -> list[str]:
    """Return the ancestors reached through documents that are not passages themselves."""
    ancestors = list(names)
    visited = set(names)
    for name in ancestors:
        new_parents = (
            [] if name in passage_ids else [p for p in parents.get(name, []) if p not in visited]
        )
        visited.update(new_parents)
        ancestors.extend(dict.fromkeys(new_parents))
    return ancestors[len(names) :]


def _get_node_name(node: Node) -> str:
    text = str(node).removeprefix(_BASE_IRI)
    return (
        unquote(text.removeprefix(_NAME_PREFIX))
        if text.startswith(_NAME_PREFIX)
        else text.removeprefix(_POSITION_PREFIX)
    )


def _check_inline_context(node: dict[str, Any]) -> dict[str, Any]:
    pending = [node.get("@context"), node.get("@import")]
    for context in pending:
        if isinstance(context, list):
            pending.extend(context)
        elif isinstance(context, str):
            raise ValueError(f"the JSON-LD context {context!r} is not fetched; write it inline")
    return node


def _require_format(format: str) -> None:
    if format not in ("turtle", "nt", "xml", "json-ld"):
        raise ValueError(f"format must be 'turtle', 'nt', 'xml' or 'json-ld', got {format!r}")
