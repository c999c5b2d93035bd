"""The default rule for which passages are the same evidence (Definition 1)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from pqeid.claims import Claim, compute_text_overlap, derive_claim, normalize_text
from pqeid.passages import (
    Passage,
    PassageLike,
    as_passages,
    compute_copy_key,
    map_ids_to_indices,
    registered_domain,
    resolve_origins,
)
from pqeid.search import Linkage, Pair, compute_must_link_labels, require_passage_limit

Constraints = Iterable[tuple[int | str, int | str]]

# The default threshold (3) lies between the two cost magnitudes: relative to the reference, a
# grouping in the family violates up to three uncertain pairs (1) and no certain pair (10).
_SAME, _LIKELY, _POSSIBLE, _APART, _NEVER = -10.0, -1.0, 1.0, 10.0, math.inf

_SIMILAR_OVERLAP, _NEAR_VERBATIM_OVERLAP = 0.5, 0.8
_MIN_EXCERPT_LENGTH = 40


@dataclass(frozen=True)
class _Evidence:
    claim: Claim
    stated_claim: str | None
    source: str | None
    site: str | None
    roots: frozenset[int]
    external_documents: frozenset[str]


def link(
    passages: Iterable[PassageLike],
    *,
    answers: Sequence[str] = (),
    must_link: Constraints = (),
    cannot_link: Constraints = (),
) -> Linkage:
    """Compute the merge cost of every pair of passages. ``.family()`` gives the groupings.

    A later copy of a passage is must-linked to the first and has no other costs, so adding one
    changes only the membership of its unit.

    Args:
        passages: strings, :class:`Passage` objects, or mappings with the same fields.
        answers: the candidate answers. Those that a passage contains become part of its claim.
        must_link: pairs of indices or ids that are known to be the same evidence.
        cannot_link: pairs that are known not to be. This separates even copies.
    """
    if isinstance(answers, str):
        raise TypeError(f"answers must be a list of strings, got the string {answers!r}")
    items = as_passages(passages)
    require_passage_limit(len(items))
    lineage = resolve_origins(items)
    must_pairs = _resolve_constraints(must_link, items)
    cannot_pairs = _resolve_constraints(cannot_link, items)
    originals = _find_originals(items, must_pairs, cannot_pairs)
    evidence = {
        index: _Evidence(
            claim=derive_claim(passage.text, answers),
            stated_claim=passage.claim and (normalize_text(passage.claim).strip() or passage.claim),
            source=passage.source,
            site=registered_domain(passage.source),
            roots=frozenset(originals[root] for root in lineage[index][0]),
            external_documents=lineage[index][1],
        )
        for index, passage in enumerate(items)
        if originals[index] == index
    }
    overlap = compute_text_overlap([item.claim for item in evidence.values()]).tolist()
    copies = [(first, index) for index, first in enumerate(originals) if first != index]
    costs = np.zeros((len(items), len(items)))
    reasons = dict.fromkeys(copies, "a copy")
    for (row, first), (column, second) in combinations(enumerate(evidence), 2):
        cost, reason = _compute_pair_cost(evidence[first], evidence[second], overlap[row][column])
        costs[first, second] = costs[second, first] = cost
        if cost < _APART:
            reasons[first, second] = reason
    reasons |= {(min(pair), max(pair)): "a must-link" for pair in must_pairs}
    for pair in cannot_pairs:
        reasons.pop((min(pair), max(pair)), None)
    return Linkage(costs, must_link=must_pairs + copies, cannot_link=cannot_pairs, reasons=reasons)


def _compute_pair_cost(a: _Evidence, b: _Evidence, overlap: float) -> tuple[float, str]:
    """Return the cost of merging two passages, and its reason."""
    if a.stated_claim and b.stated_claim:
        if a.stated_claim != b.stated_claim:
            return _NEVER, "different claims"
    elif a.claim.answers and b.claim.answers and not a.claim.answers & b.claim.answers:
        return _NEVER, "different answers"
    if a.roots == b.roots:
        return _SAME, "derived from the same passage"
    return min(_compute_origin_cost(a, b, overlap), _compute_text_cost(a, b, overlap))


def _compute_origin_cost(a: _Evidence, b: _Evidence, overlap: float) -> tuple[float, str]:
    both_stated = bool(a.stated_claim and b.stated_claim)
    claims_agree = not a.claim.has_conflict_with(b.claim)
    same_answer = bool(a.claim.answers) and a.claim.answers == b.claim.answers
    same_origin = (
        a.external_documents & b.external_documents
        or a.source in b.external_documents
        or b.source in a.external_documents
    )
    if same_origin and (
        both_stated or same_answer or (claims_agree and overlap >= _NEAR_VERBATIM_OVERLAP)
    ):
        return _SAME, "the same claim from the same origin"
    if a.site and a.site == b.site:
        if both_stated:
            return _SAME, "the same claim on the same site"
        if same_answer and claims_agree and overlap >= _SIMILAR_OVERLAP:
            return _LIKELY, "the same answer in similar words on the same site"
        if same_answer:
            return _POSSIBLE, "the same answer on the same site"
    if a.roots & b.roots:
        return _POSSIBLE, "partly derived from the same passage"
    if both_stated and not (a.site and b.site):
        return _POSSIBLE, "the same claim, and a source is unknown"
    return _APART, "nothing in common"


def _compute_text_cost(a: _Evidence, b: _Evidence, overlap: float) -> tuple[float, str]:
    shorter, longer = sorted((a.claim.words, b.claim.words), key=len)
    if shorter == longer and shorter.strip():
        return _SAME, "the same words"
    if a.claim.has_conflict_with(b.claim) or not overlap:
        return _APART, "nothing in common"
    if len(shorter.replace(" ", "")) >= _MIN_EXCERPT_LENGTH and shorter.rstrip() in longer:
        return _SAME if a.site and a.site == b.site else _LIKELY, "one is an excerpt of the other"
    # One changed name can reverse a claim, so overlap merges only passages known to agree.
    if overlap >= _NEAR_VERBATIM_OVERLAP and (
        a.claim.answers or (a.stated_claim and b.stated_claim)
    ):
        return _LIKELY, "the same claim in nearly the same words"
    if overlap >= _SIMILAR_OVERLAP:
        return _POSSIBLE, "similar wording"
    return _APART, "nothing in common"


def _resolve_constraints(pairs: Constraints, passages: Sequence[Passage]) -> list[Pair]:
    index_by_id = map_ids_to_indices(passages)

    def get_index(name: int | str) -> int:
        if isinstance(name, str) and name not in index_by_id:
            raise ValueError(f"a constraint names {name!r}, which is not the id of any passage")
        return index_by_id[name] if isinstance(name, str) else name

    return [(get_index(first), get_index(second)) for first, second in pairs]


def _find_originals(
    passages: Sequence[Passage], must_pairs: list[Pair], cannot_pairs: list[Pair]
) -> list[int]:
    """Return for each passage the index of its first copy that the constraints let it join."""
    labels = compute_must_link_labels(len(passages), must_pairs, cannot_pairs)
    originals_by_key: dict[str, list[int]] = {}
    originals = []
    for index, passage in enumerate(passages):
        earlier = originals_by_key.setdefault(compute_copy_key(passage.text), [])
        for first in earlier:
            joined = {labels[first], labels[index]}
            if not any({labels[i], labels[j]} == joined for i, j in cannot_pairs):
                labels = [min(joined) if label in joined else label for label in labels]
                originals.append(first)
                break
        else:
            earlier.append(index)
            originals.append(index)
    return originals
