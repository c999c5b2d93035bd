"""Select the network for each kind of prediction, so that no untrained head gives a result."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from knot.attribution.coverage_game import CoverageGame
from knot.attribution.estimate import RecordEstimate
from knot.attribution.predicted_game import PredictedGame
from knot.attribution.predictor import Predictor
from knot.attribution.support_predictor import SupportPredictor
from knot.features.claim_words import ClaimWords, find_claim_words
from knot.features.encoder import EncoderOutput
from knot.models.serialization import Head
from knot.models.support_head import SupportHead
from knot.models.token_head import SensitivityLink, compute_length_weight
from knot.records import Record


class _FactorBatch:
    """Predicts the latent factors' games of all its records when the first one is needed."""

    def __init__(self, heads: HeadSelector, *, hide_response: bool) -> None:
        self._heads, self._hide_response = heads, hide_response
        self._records: list[Record] = []
        self._encodings: list[EncoderOutput] = []

    def add_record(
        self, record: Record, encodings: Sequence[EncoderOutput]
    ) -> Callable[[], PredictedGame]:
        """Return the function that gives the game of `record`. `encodings` has its own, if any."""
        if record.texts:
            self._records.append(record)
            self._encodings += encodings
        return partial(self._get_game, len(self._records) - 1)

    @cached_property
    def _games(self) -> list[PredictedGame]:
        return self._heads.change_predictor.predict_factor_games(
            self._records, self._encodings, hide_response=self._hide_response
        )

    def _get_game(self, index: int) -> PredictedGame:
        return self._games[index]


class HeadSelector:
    """Uses a model's own heads where they were trained, and the bundled estimator's otherwise.

    Args:
        predictor: the model.
        trained_heads: its heads that had labels.
        load_bundled: returns the bundled estimator. It is called only if a head is missing.
    """

    def __init__(
        self,
        predictor: Predictor,
        trained_heads: frozenset[Head],
        load_bundled: Callable[[], Predictor],
    ) -> None:
        self._predictor, self._load_bundled = predictor, load_bundled
        settings = predictor.network.settings
        self._has_change_head = "answer_change" in trained_heads
        self._has_token_head = settings.tokens and bool(
            "tokens" in trained_heads or settings.token_init
        )
        self._has_only_token_labels = trained_heads - {"support"} == {"tokens"}
        extractor = predictor.extractor
        self.support_predictor = SupportPredictor(
            self._get_support_head, str(extractor.encoder.device), extractor.cache_dir
        )

    def _get_support_head(self) -> SupportHead:
        head = self._predictor.network.support or self._load_bundled().network.support
        assert head is not None
        return head

    @property
    def change_predictor(self) -> Predictor:
        """The model that predicts answer change."""
        return self._predictor if self._has_change_head else self._load_bundled()

    def _predict_coverage_game(self, record: Record, claim: ClaimWords) -> CoverageGame:
        predictor = self._predictor if self._has_token_head else self._load_bundled()
        return predictor.predict_coverage_game(record, claim)

    def _get_link(self) -> SensitivityLink:
        has_link = self._has_token_head and self._has_change_head
        head = (self._predictor if has_link else self._load_bundled()).network.tokens
        assert head is not None
        return head.link

    def _compute_token_weight(self, record: Record, claim: ClaimWords) -> float:
        if not (weight := compute_length_weight(claim)):
            return 0
        if self._has_change_head and not (
            self._has_token_head and self._predictor.network.settings.mixes_tokens
        ):
            return 0
        return weight if self._predictor.extractor.is_language_supported(record) else 0

    def estimate_records(
        self,
        records: Sequence[Record],
        encodings: Sequence[EncoderOutput] = (),
        *,
        hide_response: bool = False,
    ) -> list[RecordEstimate]:
        """Return the predictions for each of `records`, which form one batch.

        Args:
            records: the records.
            encodings: the output of the encoders of `change_predictor` for each, if it is known.
            hide_response: predict as if no record had a response.
        """
        # The scores of long responses need no latent factors, so their batch may never run.
        short_batch, long_batch = (
            _FactorBatch(self, hide_response=hide_response) for _ in range(2)
        )
        estimates = []
        for index, record in enumerate(records):
            visible = record.replace(response=None) if hide_response else record
            claim = find_claim_words(visible)
            weight = self._compute_token_weight(visible, claim)
            has_words = claim.asserted_count > 0 and not claim.is_too_long
            score_weight = 1 if self._has_only_token_labels and has_words else weight
            batch = long_batch if score_weight == 1 else short_batch
            estimates.append(
                RecordEstimate(
                    visible,
                    claim,
                    score_weight,
                    weight,
                    batch.add_record(record, encodings[index : index + 1]),
                    partial(self._predict_coverage_game, visible, claim),
                    self._get_link,
                    self.support_predictor,
                )
            )
        return estimates
