"""New answer-change labels, for the live checks and the oracle."""

from collections.abc import Sequence

from knot.config import LabelingConfig
from knot.labeling.labeler import Labeler
from knot.records import Record
from knot.runtime.distributed import DistributedContext
from knot.teachers.base import Teacher


def create_answer_labeler(
    config: LabelingConfig,
    records: Sequence[Record],
    distributed_context: DistributedContext,
    teacher: Teacher | None,
) -> Labeler:
    """Return a labeler that replaces the labels of `records`, of any kind, with answer changes."""
    labels = config.labels.model_copy(update={"kind": "answer_change"})
    config = config.model_copy(update={"labels": labels})
    records = [record.replace(likelihoods=None) for record in records]
    return Labeler(config, records, distributed_context, relabel=True, teacher=teacher)
