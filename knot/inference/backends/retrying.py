"""Retry with smaller forward passes and a smaller KV cache after an out-of-memory error."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from knot.errors import KnotError
from knot.inference.protocol import Engine, EngineOutput, ScoringPair, StopCondition, TokenIds

log = logging.getLogger(__name__)

_MAX_MEMORY_DIVISOR = 256


class RetryingEngine:
    """An `Engine` that halves its batch sizes after each out-of-memory error, and keeps them.

    Args:
        create_engine: returns an engine whose batch sizes are divided by its argument.
    """

    def __init__(self, create_engine: Callable[[int], Engine]) -> None:
        self._create_engine = create_engine
        self._memory_divisor = 1
        self._engine: Engine | None = None

    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        return self._run_requests(
            len(prompts),
            lambda engine, indices: engine.generate(
                [prompts[i] for i in indices], stop_condition, [group_ids[i] for i in indices]
            ),
        )

    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        return self._run_requests(
            len(pairs), lambda engine, indices: engine.score_tokens([pairs[i] for i in indices])
        )

    def _run_requests[Result](
        self, count: int, run: Callable[[Engine, list[int]], Iterator[EngineOutput[Result]]]
    ) -> Iterator[EngineOutput[Result]]:
        """Call `run` with the indices of the requests that have no result, until none is left."""
        unfinished = set(range(count))
        while indices := sorted(unfinished):
            try:
                self._engine = self._engine or self._create_engine(self._memory_divisor)
                for output in run(self._engine, indices):
                    results = {indices[i]: result for i, result in output.results.items()}
                    unfinished.difference_update(results)
                    yield EngineOutput(results, output.reused_token_count)
                return
            except torch.OutOfMemoryError:
                self._engine = None
            # Outside the handler, because the traceback holds the tensors of the failed pass.
            self._reduce_memory()

    def _reduce_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        if self._memory_divisor >= _MAX_MEMORY_DIVISOR:
            self._memory_divisor = 1
            raise KnotError(
                "the device is out of memory even at the smallest batch size; use a smaller "
                "model or teacher.window, or serve the model and use teacher=server"
            )
        self._memory_divisor *= 2
        log.warning("Out of memory; retrying with 1/%d of the batch size.", self._memory_divisor)
