"""The log-probabilities of a fixed response under removals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, StrictInt, model_validator

from knot.text.sentences import Span


def build_span_matrix(pieces: Sequence[Span], spans: Sequence[Span]) -> NDArray[np.float64]:
    """Return [pieces, spans]: 1 where a span has the last character of a piece, and else 0.

    A token starts with the whitespace before its word, so its last character identifies the word.
    """
    ends = np.array([end for _, end in pieces], dtype=int)[:, None]
    bounds = np.array(spans, dtype=int).reshape(-1, 2)
    return ((bounds[:, 0] < ends) & (ends <= bounds[:, 1])).astype(np.float64)


@dataclass(frozen=True, eq=False)
class TokenScores:
    """The result of `Teacher.score_tokens`. It converts to an array, and is indexed like one.

    Attributes:
        log_probs: [subsets, tokens], in nats.
        offsets: the (start, end) of each token in the response. Tokens that split one character
            share its offsets.
    """

    log_probs: NDArray[np.float64]
    offsets: list[Span]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.log_probs.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.log_probs, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.log_probs)

    def __getitem__(self, index: Any) -> Any:
        return self.log_probs[index]

    def sum(self, axis: int | None = None, **options: Any) -> Any:
        """Return `log_probs.sum(axis)`; axis 1 gives the log-likelihood under each removal."""
        return self.log_probs.sum(axis, **options)


class Likelihoods(BaseModel):
    """The likelihood labels of one record.

    Attributes:
        response: the text that was scored.
        spans: the character offsets in `response` of each token. A teacher that scores only the
            whole response has a single span.
        removed: the indices of the removed units, for each subset. One subset removes none.
        log_probs: [subsets, spans], in nats.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    response: str
    spans: list[Span]
    removed: list[list[StrictInt]]
    log_probs: list[list[float]]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if [] not in self.removed:
            raise ValueError("removed needs an empty list, for the full context")
        if not self.spans or not all(0 <= s <= e <= len(self.response) for s, e in self.spans):
            raise ValueError("spans must be (start, end) offsets in response")
        shape = [len(self.spans)] * len(self.removed)
        if list(map(len, self.log_probs)) != shape:
            raise ValueError(f"log_probs needs {len(shape)} rows of {len(self.spans)} values")
        return self

    @classmethod
    def from_table(cls, response: str, table: Sequence[float | None]) -> Self:
        """Convert the log-probabilities of `response` under all subsets of its units.

        Args:
            response: the text that was scored.
            table: 2^units values, where bit i of the index keeps unit i. Null ones are omitted.
        """
        units = range(len(table).bit_length() - 1)
        rows = {k: [v] for k, v in enumerate(table) if v is not None and math.isfinite(v)}
        return cls(
            response=response,
            spans=[(0, len(response))],
            removed=[[unit for unit in units if not kept >> unit & 1] for kept in rows],
            log_probs=list(rows.values()),
        )

    @property
    def drops(self) -> NDArray[np.float64]:
        """[subsets, spans]: the log-probability with all units, minus that under each removal."""
        log_probs = np.array(self.log_probs)
        drops: NDArray[np.float64] = log_probs[self.removed.index([])] - log_probs
        return drops

    def sum_drops(self, spans: Sequence[Span]) -> NDArray[np.float64]:
        """Return [subsets, len(spans)]: the drops of the tokens in each of `spans`, summed."""
        sums: NDArray[np.float64] = self.drops @ build_span_matrix(self.spans, spans)
        return sums
