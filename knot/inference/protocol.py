"""The interface between a local teacher and the inference backends."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

TokenIds = list[int]
# The token ids of a prompt, and of the continuation to score after it.
ScoringPair = tuple[TokenIds, TokenIds]

# Two copies are no loop, because a model may draft its answer in its reasoning and then repeat it.
_MIN_LOOP_REPEATS = 3
_MIN_LOOP_TOKENS = 256
_LOOP_CHECK_INTERVAL = 16


def has_trailing_loop(ids: TokenIds) -> bool:
    """Return whether the end of `ids` is one sequence of tokens, repeated many times."""
    for period in range(1, len(ids) // _MIN_LOOP_REPEATS + 1):
        length = max(_MIN_LOOP_TOKENS, _MIN_LOOP_REPEATS * period)
        is_candidate = length <= len(ids) and ids[-1 - period] == ids[-1]
        if is_candidate and ids[-length:-period] == ids[period - length :]:
            return True
    return False


class StopCondition(NamedTuple):
    """When generation ends for one sequence.

    Attributes:
        max_new_tokens: the maximum number of generated tokens.
        is_finished: returns whether the tokens generated so far are a complete output.
        stops_at_loop: whether generation also ends once the output repeats itself.
    """

    max_new_tokens: int
    is_finished: Callable[[TokenIds], bool]
    stops_at_loop: bool = False

    def should_stop(self, output_ids: TokenIds) -> bool:
        if len(output_ids) == self.max_new_tokens or self.is_finished(output_ids):
            return True
        is_checked = self.stops_at_loop and len(output_ids) % _LOOP_CHECK_INTERVAL == 0
        return is_checked and has_trailing_loop(output_ids)


class EngineOutput[Result](NamedTuple):
    """The requests that finished in one engine step.

    Attributes:
        results: the result of each finished request, keyed by its index in the input.
        reused_token_count: the number of prompt tokens that prefix sharing saved since the
            previous output. The sum over all outputs is the total for the call.
    """

    results: dict[int, Result]
    reused_token_count: int = 0


class Engine(Protocol):
    """Greedy generation and teacher-forced scoring over token ids.

    Both methods stream results in any order, and each input index appears in exactly one output.
    An engine never modifies the model that it was created from.
    """

    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        """Yield the generated tokens of each prompt, including the token that ended the output.

        Args:
            prompts: the token ids of each prompt.
            stop_condition: when an output ends.
            group_ids: one key for each prompt, such as its question. Prompts with the same key
                are likely to have the same output. This affects only speed.
        """

    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        """Yield the log-probability of each continuation token, as a 1-D CPU tensor for each pair.

        The sum of a tensor is the log-likelihood of the continuation.

        Args:
            pairs: the (prompt, continuation) token ids to score.
        """
