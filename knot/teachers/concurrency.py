"""Bounded concurrent calls to an external system, which keep completed results after a failure."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread

from knot.teachers.protocol import RecordRejectedError, Request, ResultStream

_POLL_SECONDS = 0.2
# Has a value only in the threads of `run_tasks`. Setting the event ends their waits.
task_cancellation: ContextVar[Event | None] = ContextVar("task_cancellation", default=None)

type _Results[Result] = dict[int, Result | RecordRejectedError]


def check_cancellation() -> None:
    """Raise `CancelledError` if the current thread runs a task that has been cancelled."""
    if (event := task_cancellation.get()) and event.is_set():
        raise CancelledError


def wait_interruptibly[Result](wait: Callable[..., Result]) -> Result:
    """Poll `wait(timeout=...)`, since a blocking wait misses a SIGINT sent to another thread."""
    while True:
        check_cancellation()
        with suppress(Empty):
            return wait(timeout=_POLL_SECONDS)


def group_by_prefix(requests: Sequence[Request], worker_count: int) -> list[list[int]]:
    """Return groups of indices, ordered so that consecutive prompts share the longest prefix.

    Simultaneous requests cannot share a server's prefix cache, so one worker sends each group.
    """
    order = sorted(range(len(requests)), key=lambda i: (requests[i].question, requests[i].message))
    size = -(-len(order) // worker_count)
    questions = [list(group) for _, group in groupby(order, lambda i: requests[i].question)]
    groups = [group[i : i + size] for group in questions for i in range(0, len(group), size)]
    return sorted(groups, key=len, reverse=True)


class WorkerPool:
    """Makes at most `size` calls at once, over all threads that use it."""

    def __init__(self, size: int) -> None:
        self._size, self._thread_count, self._lock = size, 0, Lock()
        self._jobs: deque[Callable[[], None]] = deque()

    def __reduce__(self) -> tuple[type[WorkerPool], tuple[int]]:
        return WorkerPool, (self._size,)

    def _submit_job(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._thread_count < self._size:
                # An executor joins its threads at exit, so every timeout would delay Ctrl-C.
                Thread(target=self._run_jobs, daemon=True).start()
                self._thread_count += 1

    def _run_jobs(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread_count -= 1
                    return
                job = self._jobs.popleft()
            job()

    def call_concurrently[Result](
        self, call: Callable[[Request], Result], requests: Sequence[Request]
    ) -> ResultStream[Result]:
        """Yield the result of `call` for each of `requests`.

        After an exception, the calls in flight are completed and yielded before it is raised.
        """

        def try_call(index: int) -> _Results[Result]:
            try:
                return {index: call(requests[index])}
            except RecordRejectedError as error:
                return {index: error}

        groups = group_by_prefix(requests, self._size)
        if self._size == 1 and task_cancellation.get() is None:
            # A user's database connection may be bound to the calling thread.
            return (try_call(index) for group in groups for index in group)
        return self._call_groups(try_call, groups)

    def _call_groups[Result](
        self, try_call: Callable[[int], _Results[Result]], groups: list[list[int]]
    ) -> ResultStream[Result]:
        result_queue: SimpleQueue[tuple[_Results[Result], Event] | None] = SimpleQueue()
        failures: list[BaseException] = []
        closed = Event()

        def process_group(group: list[int]) -> None:
            try:
                for index in group:
                    if failures or closed.is_set():
                        return
                    result_queue.put((try_call(index), stored := Event()))
                    # Waiting for the cache write limits the loss in a crash to one call per worker.
                    while not (stored.wait(_POLL_SECONDS) or closed.is_set()):
                        pass
            except BaseException as error:
                failures.append(error)
            finally:
                result_queue.put(None)

        check_cancellation()
        try:
            for group in groups:
                self._submit_job(partial(process_group, group))
            for _ in groups:
                for result, stored in iter(lambda: wait_interruptibly(result_queue.get), None):
                    yield result
                    stored.set()
        finally:
            closed.set()
        if failures:
            raise failures[0]
