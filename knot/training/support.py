"""Convert records with support labels to the examples of the support head."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched

from knot.api import Knot
from knot.attribution.support_inputs import build_feature_rows
from knot.attribution.support_predictor import attribute_labeled_spans
from knot.errors import KnotError
from knot.labeling.support_labels import (
    get_support_labels,
    get_support_weight,
    select_support_records,
)
from knot.models.batches import Example
from knot.models.network import Network
from knot.models.serialization import read_model
from knot.models.support_fitting import SupportExample, compute_mean_loss
from knot.models.support_head import SupportHead
from knot.records import Record
from knot.runtime.distributed import get_distributed_context

_RECORDS_PER_BATCH = 64


def load_support_prior(network: Network) -> SupportHead | None:
    """Return the head that fitting stays close to: that of `network`, or `model.support_init`'s."""
    if not (path := network.settings.support_init):
        return None
    if network.support is not None:
        return network.support
    metadata, weights = read_model(path)
    if "support" not in metadata.trained_heads:
        raise KnotError(f"model.support_init: {path} has no trained support head")
    head = SupportHead()
    head.load_state_dict({name: weights[f"support.{name}"] for name in head.state_dict()})
    return head


def convert_support_records(model: Knot, records: Sequence[Record]) -> list[SupportExample]:
    """Return the example of each of `records`, with the features that `model` gives."""
    examples = []
    for batch in batched(records, _RECORDS_PER_BATCH, strict=False):
        results = attribute_labeled_spans(model.estimate_records, batch)
        inputs = model.support_predictor.compute_inputs([r.statements[0].evidence for r in results])
        for record, spans in zip(batch, inputs, strict=True):
            labels = [label.is_supported for label in get_support_labels(record)]
            weight = get_support_weight(record)
            examples.append(SupportExample(list(map(build_feature_rows, spans)), labels, weight))
    return examples


def build_support_examples(model: Knot, examples: Iterable[Example]) -> list[SupportExample]:
    """Run `model` on the records of `examples` that have support labels. Every rank calls this."""
    records = select_support_records(example.record for example in examples if example.record)
    # A record has several examples if it has labels for other heads too.
    distinct = {(r.id, r.question, r.logged_response or r.response): r for r in records}
    context, selected = get_distributed_context(), list(distinct.values())
    return list(
        context.map(lambda shard: convert_support_records(model, shard), selected, block=256)
    )


def compute_support_loss(
    create_model: Callable[[], Knot], examples: Iterable[Example]
) -> float | None:
    """Return the mean cross-entropy of the support labels of `examples`, or None without any."""
    if not (labeled := [e for e in examples if e.record and get_support_labels(e.record)]):
        return None
    model = create_model()
    support_examples = build_support_examples(model, labeled)
    return compute_mean_loss(model.support_predictor.get_head(), support_examples)
