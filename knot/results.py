"""The structure of `metrics.json`."""

from typing import Any, Literal, NotRequired, TypedDict

from knot.labeling.summary import LabelSummary, SkippedRecord

METRICS_FORMAT = 1

# Keys under `methods` for the variants of the evaluated model.
MODEL_NAME = "Knot"
HIDDEN_RESPONSE_NAME = "Knot, no response"
INITIAL_MODEL_NAME = "Knot, unadapted"
# Replaces the name of a model that has not trained the head that a comparison tests.
BUNDLED_MODEL_NAME = "Knot (bundled)"

# In the likelihood comparisons, a pair dividend of at most this many nats has no sign.
DIVIDEND_MARGIN = 1.0

# Values by metric name. None means that the metric is undefined.
Metrics = dict[str, float | None]
# The lower and upper bound of a 95% interval.
Interval = list[float] | None
# Metrics by group of records or rows, such as a split or a benchmark.
GroupStatistics = dict[str, Metrics]
RiskBasis = Literal["agreement", "reference"]

PairedDifferences = TypedDict(
    "PairedDifferences", {"metric": str, "from": str, "intervals": dict[str, Interval]}
)


class View(TypedDict):
    """The metrics of several methods on the same questions, by method name."""

    methods: dict[str, Metrics]
    questions: NotRequired[int]
    rows: NotRequired[int]
    responses: NotRequired[int]
    statements: NotRequired[int]
    pairs: NotRequired[int]
    intervals: NotRequired[dict[str, dict[str, Interval]]]
    differences: NotRequired[PairedDifferences]


class SubsetView(View):
    """Subset prediction on all rows, and on the retained rows if there are any."""

    retained: View | None


class LikelihoodViews(TypedDict):
    """`statements` needs labels with token offsets, and `pairs` needs full tables."""

    responses: View
    statements: View | None
    pairs: View | None


class LikelihoodComparison(LikelihoodViews):
    """The comparison on likelihood labels.

    `groups` is by `subset` or dataset, and is empty if there is only one. `full_tables` is present
    if some records, but not all, have every subset labeled.
    """

    groups: dict[str, LikelihoodViews]
    full_tables: NotRequired[LikelihoodComparison]


class LikelihoodOracle(LikelihoodComparison):
    """The comparison on full tables that `teacher` scored, for up to `units` units a question."""

    units: int
    teacher: dict[str, Any]


class SupportComparison(TypedDict):
    """The comparison on support labels: of each labeled span, and of each response as a whole."""

    statements: View
    responses: View


class Comparison(SubsetView):
    """`methods` is empty if no record has answer-change labels.

    `calibration` has one [mean prediction, mean label, row count] per bin.
    """

    benchmarks: dict[str, View]
    likelihoods: NotRequired[LikelihoodComparison]
    support: NotRequired[SupportComparison]
    sizes: NotRequired[dict[str, View]]
    calibration: NotRequired[dict[str, list[list[float]]]]


class LiveView(View):
    """`no_answer_changed` is present only if no removal changed any answer."""

    k: list[int]
    subsets: SubsetView
    pruning: View
    teacher: dict[str, Any]
    ranker: dict[str, Any] | None
    skipped: list[SkippedRecord]
    no_answer_changed: NotRequired[bool]


class ScreeningView(View):
    """`concentration` has each method's error rate at each of the reviewed `shares`."""

    shares: list[float]
    concentration: dict[str, list[float]]


class RiskScreening(TypedDict):
    """The overall error rate, and for each `RiskBasis` a view per k."""

    error: float
    agreement: dict[str, ScreeningView]
    reference: dict[str, ScreeningView]


class OracleView(View):
    """`no_answer_changed` is present only if no removal changed any answer."""

    units: int
    teacher: dict[str, Any]
    game: str
    nonzero_pairs: int
    no_answer_changed: NotRequired[bool]


class AgreementView(View):
    judge: dict[str, Any]
    comparisons: int
    undecided: int


class CheckpointInfo(TypedDict):
    path: str
    encoder: str


class EvaluationMetrics(Comparison):
    """The contents of `metrics.json`.

    `dev` is from training and the other optional keys are from evaluation. The first entry of
    `methods` is the trained or first evaluated model.
    """

    format_version: int
    split: str | None
    teacher: dict[str, Any] | None
    labels: LabelSummary
    dev: NotRequired[Comparison]
    live: NotRequired[LiveView]
    risk: NotRequired[RiskScreening | None]
    oracle: NotRequired[OracleView]
    likelihood_oracle: NotRequired[LikelihoodOracle]
    audits: NotRequired[dict[str, GroupStatistics]]
    agreement: NotRequired[AgreementView]
    checkpoints: NotRequired[dict[str, CheckpointInfo]]
