"""Find out which passages a QA model's answer depended on."""

from knot.errors import KnotError

# These take up to seconds to import, and `knot --help` must not wait for them.
lazy from knot.api import Knot
lazy from knot.attribution.citations import Citation
lazy from knot.attribution.explanation import Explanation
lazy from knot.attribution.protocol import Attribution, Attributor, Baseline
lazy from knot.attribution.response import ResponseAttribution, StatementAttribution
lazy from knot.attribution.result_fields import RankedUnit
lazy from knot.attribution.review import Assessment
lazy from knot.audit.api import audit_record, audit_records
lazy from knot.audit.results import AuditResult
lazy from knot.config import (
    AuditOptions,
    EncoderConfig,
    EvaluateConfig,
    LabelingConfig,
    LossConfig,
    ModelConfig,
    TrainConfig,
)
lazy from knot.evaluation.run import EvaluationResult, evaluate_estimator
lazy from knot.hydra_config import compose_config
lazy from knot.labeling.run import LabeledRecords, label_records
lazy from knot.models.batches import Batch, collate_examples
lazy from knot.models.network import Prediction
lazy from knot.records import Record, Unit
lazy from knot.results import EvaluationMetrics
lazy from knot.teachers.base import Teacher
lazy from knot.teachers.function import FunctionTeacher
lazy from knot.teachers.local import LocalTeacher
lazy from knot.teachers.server.teacher import ServerTeacher
lazy from knot.training.datamodule import KnotDataModule
lazy from knot.training.losses import compute_losses
lazy from knot.training.module import KnotModule
lazy from knot.training.run import TrainingResult, train_estimator

__all__ = [
    "Assessment",
    "Attribution",
    "Attributor",
    "AuditOptions",
    "AuditResult",
    "Baseline",
    "Batch",
    "Citation",
    "EncoderConfig",
    "EvaluateConfig",
    "EvaluationMetrics",
    "EvaluationResult",
    "Explanation",
    "FunctionTeacher",
    "Knot",
    "KnotDataModule",
    "KnotError",
    "KnotModule",
    "LabeledRecords",
    "LabelingConfig",
    "LocalTeacher",
    "LossConfig",
    "ModelConfig",
    "Prediction",
    "RankedUnit",
    "Record",
    "ResponseAttribution",
    "ServerTeacher",
    "StatementAttribution",
    "Teacher",
    "TrainConfig",
    "TrainingResult",
    "Unit",
    "audit_record",
    "audit_records",
    "collate_examples",
    "compose_config",
    "compute_losses",
    "evaluate_estimator",
    "label_records",
    "train_estimator",
]
