"""Seeded train, dev and test splits that share no question and no SQuAD article."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from knot.config import SplitSizes
from knot.records import SPLITS, Record, Split
from knot.runtime.storage import hash_values
from knot.text.tokenization import normalize_text

_DEFAULT_SHARES: dict[Split, float] = {"train": 0.7, "dev": 0.1, "test": 0.2}


def get_question_key(record: Record) -> str:
    """Return the key that identifies the question of `record`, which includes its choices."""
    return "\n".join(["question " + normalize_text(record.question), *sorted(record.choices or [])])


def get_overlap_keys(record: Record) -> list[str]:
    """Return the keys that `record` must not share with another split, coarsest first."""
    article = getattr(record, "title", None) if record.dataset == "squad" else None
    return [*([f"article {article}"] if article else []), get_question_key(record)]


def extract_split_fields(record: Record) -> Record:
    """Return a small copy of `record` with only the fields that determine its split."""
    fields = ("question", "choices", "dataset", "title")
    return Record.model_validate({name: getattr(record, name, None) for name in fields})


def hash_overlap_keys(record: Record) -> list[str]:
    """Hash the overlap keys of `record`, so that a model directory stores no question text."""
    return [hash_values(key)[:12] for key in get_overlap_keys(record)]


def _assign_groups(
    groups: Mapping[str, list[int]], shares: Mapping[Split, float], seed: int
) -> dict[int, Split]:
    """Assign each group to one split, test first, leaving no split empty if possible."""
    # Questions with the same stem sort next to each other, so they usually share a split.
    pending_keys = sorted(
        groups, key=lambda k: (hash_values(seed, "split", k.split("\n")[0]), k), reverse=True
    )
    total = sum(map(len, groups.values()))
    assignments: dict[int, Split] = {}
    order = [split for split in reversed(SPLITS) if shares.get(split)]
    for position, split in enumerate(order):
        remaining_split_count = len(order) - position - 1
        quota = (
            round(total * shares[split] / sum(shares.values())) if remaining_split_count else total
        )
        end = len(assignments) + max(1, quota)
        while len(pending_keys) > remaining_split_count and len(assignments) < end:
            assignments |= dict.fromkeys(groups[pending_keys.pop()], split)
    return assignments


def assign_splits(records: Sequence[Record], sizes: SplitSizes, seed: int) -> list[Record]:
    """Return the records with a split assigned to each that has none.

    Args:
        records: The records. If none is in dev, an eighth of the training records moves there.
        sizes: The proportions of the splits if all three are set; otherwise 70:10:20 applies.
        seed: The seed of the assignment.
    """
    keys = [get_overlap_keys(record)[0] for record in records]
    splits_by_key = {key: r.split for key, r in zip(keys, records, strict=True) if r.split}
    splits = [
        record.split or splits_by_key.get(key) for key, record in zip(keys, records, strict=True)
    ]

    def assign_records(current: Split | None, shares: Mapping[Split, float]) -> None:
        groups = defaultdict(list)
        for i, split in enumerate(splits):
            if split == current:
                groups[keys[i]].append(i)
        for i, split in _assign_groups(groups, shares, seed).items():
            splits[i] = split

    requested_sizes = sizes.model_dump()
    assign_records(None, _DEFAULT_SHARES if None in requested_sizes.values() else requested_sizes)  # type: ignore[arg-type]
    if "dev" not in splits and sizes.dev != 0:
        assign_records("train", {"train": 7, "dev": 1})
    return [record.replace(split=split) for record, split in zip(records, splits, strict=True)]


def sample_records(records: Sequence[Record], size: int | None, seed: int) -> list[Record]:
    """Return a sample, stratified by dataset, in the original order.

    Args:
        records: The population.
        size: The sample size, or None for all records. A larger sample contains every smaller one.
        seed: The seed of the sample.
    """
    groups = defaultdict(list)
    for i, record in enumerate(records):
        groups[record.dataset].append((hash_values(seed, "size", record.question), i))
    sort_keys = {
        i: ((n + 0.5) / len(group), key)
        for group in groups.values()
        for n, (key, i) in enumerate(sorted(group))
    }
    return [records[i] for i in sorted(sorted(sort_keys, key=sort_keys.__getitem__)[:size])]


def limit_sizes(records: Sequence[Record], sizes: SplitSizes, seed: int) -> list[Record]:
    """Sample `records` with `seed` so that each split has at most its count in `sizes`."""
    selected_ids = {
        id(record)
        for split in SPLITS
        for record in sample_records(
            [r for r in records if r.split == split], getattr(sizes, split), seed
        )
    }
    return [record for record in records if id(record) in selected_ids]


def select_labeled_records(
    records: Sequence[Record], split: Split, which: str = "all"
) -> list[Record]:
    """Return those of `select_records_with_labels` that have answer-change labels."""
    return [r for r in select_records_with_labels(records, split, which) if r.subsets]


def select_records_with_labels(
    records: Sequence[Record], split: Split, which: str = "all"
) -> list[Record]:
    """Return the records of a split that have labels of either kind.

    Args:
        records: The records of all splits.
        split: The split to select.
        which: `all` keeps every subset, and `retained` only those that pass the retention filter.
            Likelihood labels are not filtered.
    """
    selected = [record for record in records if record.split == split]
    if which == "retained":
        selected = [r.replace(subsets=[s for s in r.subsets or [] if s.retained]) for r in selected]
    return [record for record in selected if record.has_labels]


def hash_training_rows(records: Sequence[Record]) -> str:
    """Fingerprint the train and dev labels of `records`, independently of their file."""
    rows = []
    for r in (r for split in SPLITS[:2] for r in select_records_with_labels(records, split)):
        row = [r.split, r.formatted_question, r.texts, r.removed.tolist(), r.sensitivities.tolist()]
        if r.likelihoods:
            row.append(hash_values(r.likelihoods.model_dump()))
        if any(survived := [subset.survived for subset in r.subsets or []]):
            row.append(survived)
        rows.append(row)
    return hash_values(rows)
