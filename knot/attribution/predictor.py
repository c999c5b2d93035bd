"""Run one network's heads on records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knot.attribution.coverage_game import CoverageGame
from knot.attribution.predicted_game import PredictedGame
from knot.features.claim_words import ClaimWords
from knot.features.encoder import EncoderOutput
from knot.features.extractor import FeatureExtractor
from knot.features.words import WordInputs, build_word_inputs
from knot.models.batches import Batch, collate_examples, create_example
from knot.models.network import Analysis, Network
from knot.records import Floats, Record
from knot.runtime.hub import batch_by_length

_UNITS_PER_BATCH = 512


def _extend_to_copies(coverage: Floats, texts: Sequence[str]) -> None:
    """Give a unit that is no candidate the `coverage` [words, units] of an identical one."""
    first_indices: dict[str, int] = {}
    originals = [first_indices.setdefault(text, index) for index, text in enumerate(texts)]
    np.copyto(coverage, coverage[:, originals], where=coverage == 0)


class Predictor:
    """A network in evaluation mode, with the frozen encoders that give its inputs."""

    def __init__(self, network: Network, extractor: FeatureExtractor) -> None:
        self._device = extractor.encoder.device
        self.network, self.extractor = network.to(self._device).eval(), extractor

    def _move_tensors[Inputs: (Batch, WordInputs)](self, inputs: Inputs) -> Inputs:
        values: list[Any] = [t.to(self._device) if isinstance(t, Tensor) else t for t in inputs]
        return type(inputs)(*values)

    @torch.no_grad()
    def predict_factor_games(
        self,
        records: Sequence[Record],
        encodings: Sequence[EncoderOutput] = (),
        *,
        hide_response: bool = False,
    ) -> list[PredictedGame]:
        """Return the answer-change game of the latent factors for each of `records`.

        Args:
            records: records that have units.
            encodings: their encoder outputs, if those are computed already.
            hide_response: predict as if no record had a response.
        """
        encodings = encodings or self.extractor.encode_records(records)
        if hide_response:
            records = [record.replace(response=None) for record in records]
        inputs = list(map(self.extractor.build_inputs, records, encodings, strict=True))
        sizes, games = [len(record_inputs.shortlist) for record_inputs in inputs], {}
        for indices in batch_by_length(sizes, _UNITS_PER_BATCH):
            batch = collate_examples([create_example(inputs[i]) for i in indices])
            outputs = self.network.analyze_units(self._move_tensors(batch))
            for row, i in enumerate(indices):
                analysis = Analysis(*(output[row : row + 1, : sizes[i]] for output in outputs))
                games[i] = PredictedGame(self.network, analysis, inputs[i], records[i].texts)
        return [games[i] for i in range(len(records))]

    @torch.no_grad()
    def predict_coverage_game(self, record: Record, claim: ClaimWords) -> CoverageGame:
        """Return the token head's game for `claim`, the words of `record`."""
        coverage = np.zeros((len(claim.spans), len(record.texts)))
        if not coverage.size:
            return CoverageGame(claim.spans, np.zeros(len(coverage)), coverage)
        assert self.network.tokens is not None
        [output] = self.extractor.encode_responses([record])
        inputs = build_word_inputs(record, claim, output)
        weights, log_misses = self.network.tokens(self._move_tensors(inputs))
        values = -np.expm1(log_misses.cpu().double().numpy())
        np.put_along_axis(coverage, inputs.candidates.numpy(), values, 1)
        _extend_to_copies(coverage, record.texts)
        return CoverageGame(claim.spans, weights.cpu().double().numpy(), coverage)
