"""Two concurrent forward passes on a CPU, each with half of the intra-op threads.

This is faster than one pass on all threads, which synchronize after every small operation and
move activations between their caches.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Barrier, Semaphore

import torch

# An upper bound on the number of layers, and so on the `sync_layer` calls of one pass.
_MAX_SYNC_COUNT = 1000


def _get_worker_count(device: torch.device) -> int:
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 else 1


@lru_cache(maxsize=1)
def _get_executor(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return two workers. `process_id` is in the cache key because threads do not survive fork."""
    barrier = Barrier(2)

    def initialize_worker(_: int) -> None:
        # A thread's first call resets its count to the default, so it must precede the setter.
        torch.get_num_threads()
        barrier.wait()
        torch.set_num_threads(thread_count // 2)

    executor = ThreadPoolExecutor(2)
    list(executor.map(initialize_worker, range(2)))
    torch.set_num_threads(thread_count)  # Restore the default for threads created later.
    return executor


def run_pipelined[Batch, Result](
    run_batch: Callable[[Batch, Callable[[], None]], Result],
    batches: Sequence[Batch],
    device: torch.device,
) -> list[Result]:
    """Return `run_batch(batch, sync_layer)` for each batch, in order.

    Args:
        run_batch: runs one forward pass. Its nth call of `sync_layer` blocks until every earlier
            batch has made its nth call or has returned.
        batches: the inputs of the passes.
        device: two passes run concurrently on a CPU with an even thread count, and one otherwise.
    """
    # Semaphore i counts the layers that batch i may enter.
    semaphores = [Semaphore(_MAX_SYNC_COUNT), *(Semaphore(0) for _ in batches)]

    @torch.inference_mode()
    def run_task(index: int) -> Result:
        def sync_layer() -> None:
            semaphores[index].acquire()
            semaphores[index + 1].release()

        try:
            return run_batch(batches[index], sync_layer)
        finally:
            semaphores[index + 1].release(_MAX_SYNC_COUNT)

    indices = range(len(batches))
    if len(batches) > 1 and _get_worker_count(device) > 1:
        return list(_get_executor(torch.get_num_threads(), os.getpid()).map(run_task, indices))
    return list(map(run_task, indices))


def split_evenly(
    item_count: int, max_size: int, min_size: int, device: torch.device
) -> list[range]:
    """Split `range(item_count)` into batches of nearly equal size for `run_pipelined`.

    Args:
        item_count: the number of items.
        max_size: the maximum size of a batch.
        min_size: the batch count is a multiple of the worker count if each of two workers would
            get at least this many items.
        device: determines the worker count.
    """
    worker_count = _get_worker_count(device) if item_count >= 2 * min_size else 1
    count = -(-item_count // (max_size * worker_count)) * worker_count
    batches = [range(item_count * i // count, item_count * (i + 1) // count) for i in range(count)]
    return [batch for batch in batches if batch]
