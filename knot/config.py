"""The type, range and default value of every option. `conf/` holds only differences from these."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from knot.errors import KnotError, format_validation_error

Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
Concurrency = Annotated[int, Field(ge=1, le=1024)]
Attention = Literal["sdpa", "flex"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Signal = Literal["response", "relevance", "reader", "links"]
LabelKind = Literal["auto", "answer_change", "likelihood", "both"]
HeadName = Literal["two_sided", "coverage", "additive"]
BaselineName = Literal["Size", "Lex-Ridge", "Lex-HGB", "Lex-ET", "Lex-MLP", "All-HGB", "BM25"]
Benchmark = Literal["mmlu", "medqa", "truthfulqa", "squad", "hotpotqa", "qacc"]
CostlyReference = Literal["LLM-Rank", "LOO", "MC-S4", "MC-S16"]

DEFAULT_TABLE_CALLS = (16,)
READER_BASE = "ms-marco-MiniLM-L6-v2"
_TOKEN_LR = 1e-2
DEFAULT_ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
# These replace the class defaults when `data.benchmarks` is not empty.
BENCHMARK_DEFAULTS = {
    "data": {"size": {"train": 500, "dev": 100, "test": 500}},
    "candidates": {"context": 12, "generate": "without_context", "max_words": 60, "max_units": 12},
}


def _check_target(value: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value.get("_target_"), str):
        raise ValueError("needs _target_, the dotted path of a class or function")
    return value


# A user's class or function as Hydra names it: `_target_`, and its keyword arguments.
Target = Annotated[dict[str, Any], AfterValidator(_check_target)]


def _is_none(value: object) -> bool:
    """Unused extension points are not serialized, which keeps run fingerprints stable."""
    return value is None


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def to_overrides(config: BaseModel | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `config` as nested dicts. Of a config object, only the fields that were set.

    A key of a mapping may be a dotted option, as on the command line.
    """
    if not isinstance(config, BaseModel | Mapping | None):
        raise KnotError(f"config must be a config object or a mapping, got {config!r:.60}")
    layers = []
    for option, value in _to_plain_value(config or {}).items():
        for name in reversed(str(option).split(".")):
            value = {name: value}
        layers.append(value)
    return merge_configs(*layers)


def _to_plain_value(value: Any) -> Any:
    if isinstance(value, BaseModel):
        names = {*value.model_fields_set, "kind"}
        value = {name: field for name, field in value if name in names}
    if isinstance(value, Mapping):
        return {name: _to_plain_value(item) for name, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def merge_configs(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings. A later layer takes precedence."""
    merged: dict[str, Any] = {}
    for name, value in (item for layer in layers for item in layer.items()):
        is_section = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge_configs(merged[name], value) if is_section else value
    return merged


def validate_config[Config: BaseModel](config_class: type[Config], values: Any) -> Config:
    """Return `values` as a `config_class`, or raise `KnotError` that names the invalid option."""
    try:
        return config_class.model_validate({} if values is None else values)
    except ValidationError as error:
        raise KnotError(format_validation_error(error)) from None


class SplitSizes(BaseConfig):
    """The maximum number of questions in each split, for each benchmark. None keeps all."""

    train: NonNegativeInt | None = None
    dev: NonNegativeInt | None = None
    test: NonNegativeInt | None = None


class DataConfig(BaseConfig):
    """The source of the records: `loader`, `benchmarks`, `path`, or else the starter set."""

    name: str = "starter"
    benchmarks: list[Benchmark] = []
    path: str | None = None
    loader: Target | None = Field(default=None, exclude_if=_is_none)
    columns: dict[str, str | None] = {}
    size: SplitSizes = SplitSizes()
    seed: NonNegativeInt = 0

    @property
    def title(self) -> str:
        return Path(self.path).stem if self.path and not self.benchmarks else self.name


class HubModelConfig(BaseConfig):
    """A Hub id or a local directory. docs/teachers.md has the rule for `dtype=auto`."""

    model: str | None = None
    revision: str | None = None
    dtype: Dtype = "auto"


class GeneratorConfig(HubModelConfig):
    model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"


class RetrievalConfig(BaseConfig):
    """Retrieval is enabled by `corpus` or `index`."""

    corpus: str | None = None
    corpus_config: str | None = None
    max_documents: PositiveInt | None = None
    index: str | None = None
    search: Literal["keyword", "dense"] = "keyword"
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    count: PositiveInt = 5

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if self.corpus and self.index:
            raise ValueError("name a corpus to index or an existing index, not both")
        return self


class CandidateConfig(BaseConfig):
    """How a record without `units` gets them."""

    context: NonNegativeInt | None = None
    retrieval: RetrievalConfig = RetrievalConfig()
    generate: Literal["always", "without_context", "never"] = "never"
    generator: GeneratorConfig = GeneratorConfig()
    subquestions: NonNegativeInt = 3
    reasoning: NonNegativeInt = 2
    max_words: PositiveInt | None = None
    max_units: PositiveInt | None = None


class _TeacherOptions(BaseConfig):
    kind: str
    revision: str | None = None
    style: Literal["short", "long"] = "short"


class PromptOptions(BaseConfig):
    """None selects the value that suits the model and the style."""

    prompt: str | None = None
    prompt_file: str | None = None
    max_new_tokens: PositiveInt | None = None
    window: PositiveInt | None = None


class LocalTeacherConfig(PromptOptions, _TeacherOptions, HubModelConfig):
    kind: Literal["local"] = "local"
    model: str | None = "google/flan-t5-small"
    attention: Attention = Field(default="sdpa", exclude=True)  # It does not determine results.


class ServerTeacherConfig(PromptOptions, _TeacherOptions):
    kind: Literal["server"] = "server"
    base_url: str | None = None
    model: str | None = None
    api_key_env: str | None = Field(
        default=None, exclude=True
    )  # Never stored, in case it is the key.
    timeout: PositiveFloat = 300
    retries: NonNegativeInt = 8
    options: dict[str, Any] = {}
    concurrency: Concurrency = 8
    on_failure: Literal["stop", "skip"] = "stop"


class FunctionTeacherConfig(_TeacherOptions):
    kind: Literal["function"] = "function"
    style: Literal["short", "long"] = "long"
    function: str | None = None
    log_likelihood_function: str | None = Field(default=None, exclude_if=_is_none)
    concurrency: Concurrency = 1
    on_failure: Literal["stop", "skip"] = "stop"


TEACHER_CONFIGS: dict[str, type[BaseConfig]] = {
    "local": LocalTeacherConfig,
    "server": ServerTeacherConfig,
    "function": FunctionTeacherConfig,
}


def format_teacher_requirement(option: str) -> str | None:
    """Name the teacher kinds that have `option`, or return None if none has it."""
    kinds = [f"teacher={k}" for k, c in TEACHER_CONFIGS.items() if option in c.model_fields]
    return f"{option} needs {' or '.join(kinds)}" if kinds else None


def _validate_teacher(value: Any) -> Any:
    """Dispatch on `kind`, with errors that name options as the command line does."""
    if not isinstance(value, Mapping):
        return value
    config_class = TEACHER_CONFIGS.get(value.get("kind", "local"))
    if config_class is None:
        raise ValueError(f"kind must be one of {', '.join(TEACHER_CONFIGS)}")
    for option in value:
        if option not in config_class.model_fields and (hint := format_teacher_requirement(option)):
            raise ValueError(hint)
    return config_class.model_validate(value)


TeacherConfig = Annotated[
    LocalTeacherConfig | ServerTeacherConfig | FunctionTeacherConfig,
    BeforeValidator(_validate_teacher),
]


class LabelsConfig(BaseConfig):
    kind: LabelKind = Field(default="auto", exclude_if=lambda kind: kind == "auto")
    subsets: PositiveInt = 12
    repeats: NonNegativeInt = 50
    alpha: Fraction | None = None
    entailment: str | None = DEFAULT_ENTAILMENT_MODEL
    relabel: bool = False
    rematch: bool = Field(default=False, exclude_if=lambda rematch: not rematch)
    train_on: Literal["all", "retained"] = "all"


class EncoderConfig(HubModelConfig):
    model: str = f"cross-encoder/{READER_BASE}"
    pooling: Literal["mean", "first"] = "first"
    max_length: Annotated[int, Field(ge=32)] = 256


class LossConfig(BaseConfig):
    """The weights, temperatures and margin of Eq. 29."""

    unit: NonNegativeFloat = 0.02
    pair: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    gate: NonNegativeFloat = 5e-5
    temperature: PositiveFloat = 0.1
    entropy_temperature: PositiveFloat = 0.1
    margin: NonNegativeFloat = 0.1


class ModelConfig(BaseConfig):
    """The network and its optimizer. docs/training.md describes each option."""

    width: PositiveInt | None = 64
    layers: NonNegativeInt = 1
    dropout: DropoutRate = 0.1
    head: HeadName | Target = "two_sided"
    factors: PositiveInt = 30
    lexical: bool = True
    gate: bool = True
    rank_head: bool = True
    rho: Fraction = 0.9
    loss: LossConfig = LossConfig()
    loss_function: Target | None = Field(default=None, exclude_if=_is_none)
    lr: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.1
    batch_size: PositiveInt = 32
    epochs: PositiveInt = 8
    patience: PositiveInt = 8
    select: Literal["mse", "mae", "spearman"] = "mse"
    signals: list[Signal] = ["response", "relevance", "reader"]
    cross_encoder: EncoderConfig | None = EncoderConfig()
    shortlist: PositiveInt | None = 16
    embedding_weight: NonNegativeFloat = 0.02  # At 1, embeddings overfit a thousand questions.
    feature_dropout: DropoutRate = 0.15
    rivals: bool = False
    anneal: bool = True
    reader: str | None = None
    init: str | None = None
    tokens: bool = Field(default=True, exclude_if=lambda tokens: not tokens)
    token_init: str | None = Field(default="bundled", exclude_if=lambda init: init == "bundled")
    token_lr: PositiveFloat = Field(default=_TOKEN_LR, exclude_if=lambda lr: lr == _TOKEN_LR)
    support_init: str | None = Field(default="bundled", exclude_if=lambda init: init == "bundled")
    # None is every head of a causal encoder, and 0 for any other encoder.
    attention_heads: NonNegativeInt | None = Field(default=None, exclude_if=lambda count: not count)

    @model_validator(mode="after")
    def _check_signal_sources(self) -> Self:
        if not self.cross_encoder and (self.signals or self.shortlist):
            raise ValueError("signals and shortlist need a cross_encoder")
        if "reader" in self.signals and READER_BASE not in str(self.cross_encoder):
            raise ValueError(f"the reader signal needs {READER_BASE} as the cross_encoder")
        return self

    @property
    def mixes_tokens(self) -> bool:
        """Whether token coverage is part of the predicted sensitivity of a long response."""
        return self.tokens and "response" in self.signals


class LoggerConfig(BaseConfig):
    """All options but `name` apply to W&B only."""

    name: Literal["tensorboard", "wandb", "csv", "none"] = "tensorboard"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    offline: bool = False
    text: bool = False

    @model_validator(mode="after")
    def _check_wandb_options(self) -> Self:
        options = self.model_dump(exclude={"name"}, exclude_defaults=True)
        if options and self.name != "wandb":
            raise ValueError(f"{next(iter(options))} needs logger=wandb")
        return self


class TrainerConfig(BaseConfig):
    """Arguments of `lightning.Trainer`, which validates them. Any other argument is allowed."""

    model_config = ConfigDict(extra="allow")

    accelerator: str = "auto"
    devices: Any = 1
    num_nodes: PositiveInt = 1
    precision: Any = "32-true"
    max_epochs: int | None = None  # None is `model.epochs`.
    min_epochs: int | None = None
    max_steps: int = -1
    limit_train_batches: Any = 1.0
    limit_val_batches: Any = 1.0
    accumulate_grad_batches: int = 1
    gradient_clip_val: Any = 1.0
    num_sanity_val_steps: int = 0
    log_every_n_steps: int = 10
    enable_progress_bar: bool = True
    callbacks: list[Target] = Field(default=[], exclude_if=lambda callbacks: not callbacks)


class RuntimeConfig(BaseConfig):
    """Where a command runs and writes."""

    output_dir: str | None = None
    cache_dir: str = Field(
        default_factory=lambda: os.environ.get("KNOT_CACHE_DIR", "~/.cache/knot")
    )
    trainer: TrainerConfig = TrainerConfig()

    @property
    def device(self) -> str:
        return self.trainer.accelerator

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir).expanduser()


def resolve_options[Config: RuntimeConfig](
    config_class: type[Config],
    config: BaseModel | Mapping[str, Any] | None,
    output_dir: str | os.PathLike[str] | None = None,
) -> Config:
    """Validate the `config` and `output_dir` arguments of a public function."""
    if isinstance(config, config_class):
        options = config
    elif isinstance(config, BaseModel) and not isinstance(config, RuntimeConfig):
        raise KnotError(f"config must be a {config_class.__name__}, got a {type(config).__name__}")
    else:
        options = validate_config(config_class, to_overrides(config))
    if output_dir is None:
        return options
    return options.model_copy(update={"output_dir": os.fspath(output_dir)})


class CommandConfig(RuntimeConfig):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    teacher: TeacherConfig = LocalTeacherConfig()


class LabelingConfig(CommandConfig):
    """The options of `label_records` and `KnotDataModule`."""

    data: DataConfig = DataConfig()
    candidates: CandidateConfig = CandidateConfig()
    judge: HubModelConfig = HubModelConfig()
    labels: LabelsConfig = LabelsConfig()

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, value: Any) -> Any:
        values = to_overrides(value) if isinstance(value, Mapping) else value
        if not (isinstance(values, dict) and isinstance(data := values.get("data", {}), dict)):
            return values
        defaults = BENCHMARK_DEFAULTS if data.get("benchmarks") else {}
        data_seed = {"data": {"seed": values["seed"]}} if "seed" in values else {}
        return merge_configs(defaults, data_seed, values)

    def disable_likelihoods(self) -> Self:
        """Return the config in which `labels.kind=auto` gives answer-change labels only."""
        if self.labels.kind != "auto":
            return self
        labels = self.labels.model_copy(update={"kind": "answer_change"})
        return self.model_copy(update={"labels": labels})


class _ComparisonConfig(LabelingConfig):
    baselines: list[BaselineName | Target] = list(get_args(BaselineName))


class TrainConfig(_ComparisonConfig):
    """The options of `knot train`, `knot label` and `train_estimator`."""

    encoder: EncoderConfig = EncoderConfig()
    model: ModelConfig = ModelConfig()
    logger: LoggerConfig = LoggerConfig()

    @model_validator(mode="after")
    def _check_label_kind(self) -> Self:
        if self.labels.kind == "likelihood" and not self.model.tokens:
            raise ValueError("labels.kind=likelihood needs a token head; set model.tokens=true")
        return self


class OracleConfig(BaseConfig):
    """`units` enables the oracle, at 2^units teacher calls a question."""

    units: Annotated[int, Field(ge=2, le=10)] | None = None
    questions: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_enabled(self) -> Self:
        if self.questions and not self.units:
            raise ValueError("oracle.questions needs oracle.units, which turns the oracle on")
        return self


class LiveConfig(BaseConfig):
    """`questions` enables the live checks."""

    questions: PositiveInt | None = None
    k: Annotated[
        list[PositiveInt], Field(min_length=1), AfterValidator(lambda k: sorted(set(k)))
    ] = [1, 2, 3]
    calls: list[PositiveInt] = [16]
    costly: list[CostlyReference] = list(get_args(CostlyReference))
    dev: PositiveInt = 50
    ranker: HubModelConfig = HubModelConfig()


class AgreementConfig(BaseConfig):
    """`rows` enables the comparison with a judge."""

    rows: PositiveInt | None = None
    judge: HubModelConfig = HubModelConfig()


class EvaluateConfig(_ComparisonConfig):
    """The options of `knot evaluate` and `evaluate_estimator`.

    `table_calls` has Knot's call budgets on full likelihood tables.
    """

    examples: NonNegativeInt = 10
    table_calls: list[Annotated[int, Field(ge=2)]] = list(DEFAULT_TABLE_CALLS)
    agreement: AgreementConfig = AgreementConfig()
    oracle: OracleConfig = OracleConfig()
    live: LiveConfig = LiveConfig()


class CheckpointOptions(BaseConfig):
    """The options of `knot evaluate` that select the models."""

    checkpoint: Annotated[
        list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
    ]
    head: Target | None = None


class AuditOptions(BaseConfig):
    questions: PositiveInt | None = None
    max_calls: Annotated[int, Field(ge=4, le=400_000)] = 800
    max_order: PositiveInt | None = None
    margin: PositiveFloat | None = None
    threshold: NonNegativeFloat = 3.0
    shapley_rounds: NonNegativeInt = 1


class AuditConfig(CommandConfig):
    """The options of `knot audit`. Rounding errors in bfloat16 can exceed `audit.margin`."""

    teacher: TeacherConfig = LocalTeacherConfig(dtype="float32")
    audit: AuditOptions = AuditOptions()


class ReviewConfig(CommandConfig):
    """The options of `knot review`. Only the user knows which model wrote the responses."""

    teacher: TeacherConfig = LocalTeacherConfig(model=None)
    judge: HubModelConfig = HubModelConfig()
    entailment: str | None = DEFAULT_ENTAILMENT_MODEL


class ScoreConfig(ReviewConfig):
    """The options of `knot score`. `calls` includes the full-context call."""

    calls: NonNegativeInt = 16
