"""The processes that run one job together. By default there is one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

lazy from torch import distributed

from knot.errors import KnotError

# One process may index a corpus or wait for a rate limit while the others are idle.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """Every process must call the same methods in the same order.

    Attributes:
        rank: the index of this process.
        size: the number of processes.
        group: torch's process group, on the gloo backend.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_global_zero(self) -> bool:
        """Only this process writes results and logs."""
        return self.rank == 0

    def gather[Result](self, value: Result) -> list[Result]:
        """Return the `value` of every process, ordered by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, self.group)
        except RuntimeError:
            raise KnotError("another process of this job has stopped") from None
        return values

    def run_on_rank_zero[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 only, and return its result on every rank."""
        result: Any = self.gather(action() if self.is_global_zero else None)[0]
        return result  # type: ignore[no-any-return]

    def map[Item, Result](
        self,
        process_shard: Callable[[Sequence[Item]], Iterable[Result]],
        items: Sequence[Item],
        block: int = 64,
    ) -> Iterator[Result]:
        """Yield one result for each item, in order, on every rank.

        Lightning's samplers are not used, because they repeat items to equalize the shards.

        Args:
            process_shard: returns one result for each item of a shard.
            block: the number of items that a process gets between two synchronizations.
        """
        if self.size == 1:
            yield from process_shard(items)
            return
        for start in range(0, len(items), block * self.size):
            batch = items[start : start + block * self.size]
            shards = self.gather(list(process_shard(batch[self.rank :: self.size])))
            yield from (shards[i % self.size][i // self.size] for i in range(len(batch)))


@cache
def _join_group(_default_group: object) -> DistributedContext:
    # Unlike NCCL, gloo detects at once that a process has exited.
    group = distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    return DistributedContext(distributed.get_rank(), distributed.get_world_size(), group)


def get_distributed_context() -> DistributedContext:
    """Return the context of torch's default process group, or else of a single process."""
    if not distributed.is_initialized():
        return DistributedContext()
    return _join_group(distributed.group.WORLD)
