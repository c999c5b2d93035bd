"""Run the entailment model and the support head on the claims of many responses."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
lazy from scipy.special import logit

from knot.attribution.estimate import RecordEstimate
from knot.attribution.evidence import ResponseEvidence
from knot.attribution.response import ResponseAttribution
from knot.attribution.support import Support
from knot.attribution.support_inputs import ClaimInputs, build_claim_inputs, build_feature_rows
from knot.attribution.support_reasons import describe_cause
from knot.labeling.answer_matching.entailment import (
    MULTILINGUAL_ENTAILMENT_MODEL,
    EntailmentModel,
)
from knot.labeling.answer_matching.language import ENGLISH
from knot.labeling.support_labels import get_labeled_response, get_support_labels
from knot.models.support_head import SupportHead
from knot.records import Record

# Its predictions are inputs of stored support heads, so it is part of the model format.
SUPPORT_ENTAILMENT_MODEL = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
NO_UNITS_REASON = "there are no passages"
_MIN_PROBABILITY = 1e-3
# The logit of entailment is divided by this, to have the range of the other features.
_LOGIT_SCALE = 5

type SpanInputs = list[list[ClaimInputs]]


def attribute_labeled_spans(
    estimate_records: Callable[[Sequence[Record]], Iterable[RecordEstimate]],
    records: Sequence[Record],
) -> list[ResponseAttribution]:
    """Return for each of `records` the attribution of the spans that have support labels."""
    estimates = estimate_records([r.replace(response=get_labeled_response(r)) for r in records])
    return [
        estimate.attribute_statements([label[:2] for label in get_support_labels(record)])
        for record, estimate in zip(records, estimates, strict=True)
    ]


class SupportPredictor:
    """Predicts support. Nothing is loaded before the first claim.

    Args:
        get_head: returns the support head.
        device: the device of the entailment models.
        cache_dir: the directory that stores their predictions, or None.
    """

    def __init__(
        self, get_head: Callable[[], SupportHead], device: str, cache_dir: Path | None
    ) -> None:
        self.get_head = get_head
        self._english_model, self._multilingual_model = (
            EntailmentModel(name, device, cache_dir)
            for name in (SUPPORT_ENTAILMENT_MODEL, MULTILINGUAL_ENTAILMENT_MODEL)
        )

    def compute_inputs(self, evidences: Sequence[ResponseEvidence]) -> list[SpanInputs]:
        """Return the inputs of each span's claims, whose `features` include `entailment`."""
        inputs = list(map(build_claim_inputs, evidences))
        batches: dict[EntailmentModel, list[tuple[str, ClaimInputs]]] = {}
        for evidence, spans in zip(evidences, inputs, strict=True):
            for claim in (claim for claims in spans for claim in claims if claim.pair[0]):
                is_english = set(claim.languages) == {ENGLISH}
                model = self._english_model if is_english else self._multilingual_model
                batches.setdefault(model, []).append((evidence.record.question, claim))
        for model, batch in batches.items():
            questions, claims = zip(*batch, strict=True)
            predictions = model.predict_batch(questions, [claim.pair for claim in claims])
            for claim, (entailment, _) in zip(claims, predictions, strict=True):
                probability = np.clip(entailment, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
                value = float(logit(probability)) / _LOGIT_SCALE
                claim.features.update(entailment=value, non_entailment=max(0, -value))
        return inputs

    def _predict_claim(self, claim: ClaimInputs) -> Support:
        if not claim.pair[0]:
            return Support(0.0, NO_UNITS_REASON)
        [probability] = self.get_head().predict_claims(build_feature_rows([claim])).tolist()
        return Support(probability, None if probability >= 0.5 else describe_cause(claim))

    def compute_risk(self, supports: Iterable[Support]) -> float:
        """Return the probability that any claim among `supports` is unsupported."""
        probabilities = [support.probability for support in supports if support.is_claim]
        return self.get_head().predict_risk(probabilities) if probabilities else 0.0

    def _predict_span(self, claims: Sequence[ClaimInputs]) -> Support:
        supports = list(map(self._predict_claim, claims))
        if len(supports) < 2:
            return supports[0] if supports else Support(1.0, is_claim=False)
        probability, weakest = 1 - self.compute_risk(supports), min(supports, key=lambda s: s[0])
        reason = weakest.reason or "several of its statements are in doubt"
        return Support(probability, reason if probability < 0.5 else None)

    def __call__(self, evidence: ResponseEvidence) -> list[Support]:
        """Return the support of each span of `evidence`."""
        return list(map(self._predict_span, self.compute_inputs([evidence])[0]))

    def prefetch_supports(self, results: Iterable[ResponseAttribution]) -> None:
        """Compute the support of all statements of `results`, in one batch."""
        evidences = [result.statements[0].evidence for result in results if result.statements]
        for evidence, spans in zip(evidences, self.compute_inputs(evidences), strict=True):
            evidence.supports = list(map(self._predict_span, spans))
