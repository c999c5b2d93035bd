"""Natural language inference (NLI) with a cross-encoder, batched and cached."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

lazy import torch
lazy from transformers import AutoModelForSequenceClassification

from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.errors import KnotError
from knot.runtime.locks import with_model_lock
from knot.runtime.storage import hash_values
from knot.teachers.cache import AnswerCache
lazy from knot.inference.encoders.deberta import DebertaClassifier, is_plain_deberta
lazy from knot.inference.linear import optimize_linear_layers
lazy from knot.runtime.hub import WEIGHTS_FILE_NAME, PretrainedModel, batch_by_length

LARGER_ENTAILMENT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
MULTILINGUAL_ENTAILMENT_MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"

_MAX_TOKENS = 512
_MAX_MEMORY_ENTRIES = 100_000

type TextPair = tuple[str, str]  # A premise and a hypothesis.


class Probabilities(NamedTuple):
    entailment: float
    contradiction: float


def _is_prediction(row: object) -> bool:
    return isinstance(row, list) and [type(value) for value in row] == [float, float]


class EntailmentModel:
    """An NLI model. Nothing is downloaded or loaded before its first use.

    Args:
        name: A Hub id or a directory.
        device: The torch device, or `auto`.
        cache_dir: The directory that stores predictions; None keeps them in memory only.
    """

    def __init__(
        self,
        name: str = DEFAULT_ENTAILMENT_MODEL,
        device: str = "auto",
        cache_dir: Path | None = None,
    ) -> None:
        self._name, self._device, self._cache_dir = name, device, cache_dir
        self._predictions: dict[str, Any] = {}

    @cached_property
    def _source(self) -> PretrainedModel:
        return PretrainedModel(self._name, dtype="float32", device=self._device)

    @cached_property
    def _label_indices(self) -> dict[str, int]:
        labels = {name.lower(): int(i) for i, name in self._source.config.id2label.items()}
        if "entailment" not in labels:
            raise KnotError(
                f"{self._name} is not an entailment model: its labels are {list(labels)}"
            )
        return labels

    @cached_property
    def identity(self) -> dict[str, str]:
        """The model's name and revision. Reading it validates the model's configuration."""
        _ = self._label_indices
        return {"model": self._source.name, "revision": self._source.revision}

    @cached_property
    def _model(self) -> Any:
        source = self._source
        if is_plain_deberta(source.config_fields) and source.find_file(WEIGHTS_FILE_NAME):
            return optimize_linear_layers(source.load_plain_model(DebertaClassifier, "deberta."))
        return source.load_model(AutoModelForSequenceClassification)

    def _compute_logits(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        if isinstance(self._model, DebertaClassifier):
            return self._model(inputs["input_ids"], inputs["attention_mask"])
        return self._model(**inputs).logits

    def predict(self, question: str, pairs: Sequence[TextPair]) -> list[Probabilities]:
        """Return the probabilities of each pair; `question` groups the pairs in the cache."""
        return self.predict_batch([question] * len(pairs), pairs)

    @with_model_lock
    def predict_batch(
        self, questions: Sequence[str], pairs: Sequence[TextPair]
    ) -> list[Probabilities]:
        """Return the probabilities of each of `pairs`, which belongs to one of `questions`."""
        if len(self._predictions) > _MAX_MEMORY_ENTRIES:
            self._predictions.clear()
        keys = [hash_values(*pair) for pair in pairs]
        cases = zip(keys, questions, pairs, strict=True)
        if missing := {key: case for key, *case in cases if key not in self._predictions}:
            self._load_predictions(missing)
        return [Probabilities(*self._predictions[key]) for key in keys]

    def _load_predictions(self, cases: Mapping[str, Any]) -> None:
        """Read or compute the prediction for each question and pair in `cases`, by its key."""
        cache = None
        if self._cache_dir is not None:
            cache = AnswerCache(self._cache_dir, {"entailment": self.identity})
            for question in {question for question, _ in cases.values()}:
                stored = cache.read(question).items()
                self._predictions |= {key: row for key, row in stored if _is_prediction(row)}
        keys = [key for key in cases if key not in self._predictions]
        results: defaultdict[str, dict[str, Probabilities]] = defaultdict(dict)
        for index, row in self._run_model([cases[key][1] for key in keys]) if keys else ():
            self._predictions[keys[index]] = results[cases[keys[index]][0]][keys[index]] = row
        if cache is not None:
            with suppress(OSError):  # A read-only cache still serves its entries.
                for question, rows in results.items():
                    cache.add(question, rows)

    def _run_model(self, pairs: Sequence[TextPair]) -> Iterator[tuple[int, Probabilities]]:
        labels, tokenizer = self._label_indices, self._source.tokenizer
        encoded = tokenizer(
            *map(list, zip(*pairs, strict=True)),
            truncation=True,
            max_length=min(_MAX_TOKENS, tokenizer.model_max_length),
            split_special_tokens=True,
        )
        lengths = [len(ids) for ids in encoded["input_ids"]]
        for indices in batch_by_length(lengths, self._source.pair_batch_tokens):
            batch = {name: [rows[i] for i in indices] for name, rows in encoded.items()}
            inputs = tokenizer.pad(batch, padding_side="right", return_tensors="pt")
            with torch.inference_mode():
                rows = self._compute_logits(inputs.to(self._source.device)).softmax(-1).tolist()
            for index, row in zip(indices, rows, strict=True):
                entailment = row[labels["entailment"]]
                contradiction = 1 - entailment  # For a model with two labels.
                if "contradiction" in labels:
                    contradiction = row[labels["contradiction"]]
                yield index, Probabilities(entailment, contradiction)
