"""Overlap tasks that each wait for a teacher, so that the teacher's workers stay busy."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Event
from typing import NamedTuple

from knot.teachers.concurrency import check_cancellation, task_cancellation

# A task computes between its calls, so one task for each worker would leave workers idle.
_THREADS_PER_WORKER = 2
_POLL_SECONDS = 0.2


class Task[Result](NamedTuple):
    """Tasks with equal keys run one after another, so later ones find their calls in the cache."""

    key: Hashable
    run: Callable[[], Result]


def _submit_after[Result](
    executor: ThreadPoolExecutor, task: Task[Result], previous: Future[Result] | None
) -> Future[Result]:
    future: Future[Result] = Future()

    def run_task() -> None:
        try:
            check_cancellation()
            future.set_result(task.run())
        except BaseException as error:
            future.set_exception(error)

    def submit_task(_: object = None) -> None:
        with suppress(RuntimeError):  # The executor has been shut down.
            executor.submit(run_task)

    if previous:
        previous.add_done_callback(submit_task)
    else:
        executor.submit(run_task)
    return future


def _wait_for_result[Result](future: Future[Result]) -> Result:
    while not wait([future], _POLL_SECONDS).done:  # See `wait_interruptibly`.
        pass
    return future.result()


def run_tasks[Result](
    tasks: Iterable[Task[Result]], concurrency: int, buffer_size: int
) -> Iterator[Result]:
    """Yield the results of `tasks` in order. A failure or an interrupt cancels the later tasks.

    Args:
        tasks: consumed in the calling thread, while earlier tasks run.
        concurrency: the teacher's number of workers. With 1, tasks run in the calling thread.
        buffer_size: how many tasks may be started ahead, besides one for each thread.
    """
    if concurrency == 1:
        yield from (task.run() for task in tasks)
        return
    thread_count, cancelled = _THREADS_PER_WORKER * concurrency, Event()
    executor = ThreadPoolExecutor(
        thread_count, initializer=lambda: task_cancellation.set(cancelled)
    )
    pending: deque[tuple[Hashable, Future[Result]]] = deque()
    try:
        for task in tasks:
            previous = next((future for key, future in reversed(pending) if key == task.key), None)
            pending.append((task.key, _submit_after(executor, task, previous)))
            while pending and (len(pending) > thread_count + buffer_size or pending[0][1].done()):
                yield _wait_for_result(pending.popleft()[1])
        while pending:
            yield _wait_for_result(pending.popleft()[1])
    finally:
        cancelled.set()
        executor.shutdown(cancel_futures=True)
