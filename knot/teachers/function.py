"""A user's Python function, such as an entire RAG pipeline, as the teacher."""

import asyncio
import inspect
import json
import math
from annotationlib import Format
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import cache
from numbers import Real
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

from knot.config import FunctionTeacherConfig
from knot.errors import KnotError, check_choice, check_minimum, summarize_error
from knot.frameworks import extract_response
from knot.history import Turn
from knot.runtime.storage import PathLike
from knot.teachers.base import Teacher
from knot.teachers.concurrency import WorkerPool, wait_interruptibly
from knot.teachers.protocol import (
    MAX_LOG_PROB,
    Capabilities,
    Completion,
    LikelihoodLevel,
    NoScoresError,
    OnFailure,
    Request,
    ResultStream,
)

_DEFAULTS = FunctionTeacherConfig()

AnswerFunction = Callable[..., str | Coroutine[Any, Any, str]]
LogLikelihoodFunction = Callable[..., float | Coroutine[Any, Any, float]]


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Return one background loop: async clients bind to a loop, and a notebook's is running."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _convert_system_exit(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except SystemExit as error:  # It would stop the loop and block every caller.
        raise RuntimeError("it called sys.exit") from error


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    completed: SimpleQueue[Future[Any]] = SimpleQueue()
    future = asyncio.run_coroutine_threadsafe(_convert_system_exit(coroutine), _get_event_loop())
    future.add_done_callback(completed.put)
    return wait_interruptibly(completed.get).result()


def _get_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _has_history_parameter(function: Callable[..., Any] | None) -> bool:
    """`**kwargs` does not count, since a wrapper may forward it to a function that has none."""
    try:
        return (
            function is not None
            and "history"
            in inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        )
    except TypeError, ValueError:  # Some built-in functions have no signature.
        return False


class FunctionTeacher(Teacher):
    """Calls a function for each answer.

    A function with a parameter `history` gets the earlier turns, as role and content messages.

    Args:
        function: `function(question, passages)`, plain or async, returns the answer as a string.
        log_likelihood_function: `f(question, passages, response)`, plain or async, returns the
            log-probability of the whole response, in nats.
        name: identifies the function in the cache; required with `cache`.
        revision: a label to change when the function's answers change.
        concurrency: maximum number of calls at once; with 1 they run in the caller's thread.
        on_failure: `stop` the run or `skip` the record after an exception or a missing answer.
        cache: directory that stores results between runs.
    """

    _max_answer_retries = 2

    def __init__(
        self,
        function: AnswerFunction,
        *,
        log_likelihood_function: LogLikelihoodFunction | None = None,
        name: str | None = None,
        revision: str | None = None,
        concurrency: int = _DEFAULTS.concurrency,
        on_failure: OnFailure = _DEFAULTS.on_failure,
        cache: PathLike | None = None,
    ) -> None:
        if not callable(function):
            raise KnotError(f"a teacher function must be callable, got {function!r:.60}")
        if log_likelihood_function is not None and not callable(log_likelihood_function):
            raise KnotError(
                f"log_likelihood_function must be callable, got {log_likelihood_function!r:.60}"
            )
        if cache is not None and not name:
            raise KnotError("a cache needs name=, which identifies the function's answers")
        self.function, self.log_likelihood_function = function, log_likelihood_function
        self.concurrency = check_minimum("concurrency", concurrency, 1)
        self.on_failure = check_choice("on_failure", on_failure, "stop", "skip")
        self.chunk, self._workers = 32 * concurrency, WorkerPool(concurrency)
        self.name = name or _get_name(function)
        self._uses_history = any(map(_has_history_parameter, (function, log_likelihood_function)))
        identity = {"kind": "function", "model": self.name, "revision": revision}
        if log_likelihood_function is not None:
            self.capabilities = Capabilities(scores_text=True)
            identity["log_likelihood_function"] = _get_name(log_likelihood_function)
        super().__init__(None, identity, cache)

    def _build_message(
        self, template: str | None, question: str, texts: Sequence[str], turns: Sequence[Turn]
    ) -> str:
        arguments = [question, texts, *(turns if self._uses_history else ())]
        return json.dumps(arguments, ensure_ascii=False)

    def _describe_problem(self, problem: str, completion: Completion) -> str:
        return f'{self.name} returned {problem} (to decline, return a text such as "unknown")'

    def _call_function(self, function: Callable[..., Any], name: str, request: Request) -> Any:
        """Call `function` with the arguments in `request`; `name` identifies it in an error."""
        question, texts, *turns = json.loads(request.message)
        arguments, keywords = [question, texts], {}
        if request.continuation is not None:
            arguments.append(request.continuation)
        if self._uses_history and _has_history_parameter(function):
            keywords["history"] = [{"role": role, "content": text} for role, text in turns]
        try:
            result = function(*arguments, **keywords)
            return _run_coroutine(result) if asyncio.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            problem = f"{name} raised {type(error).__name__}: {summarize_error(error)}"
            raise self._create_failure(request, problem) from error

    def _fetch_completion(self, request: Request) -> Completion:
        answer = extract_response(self._call_function(self.function, self.name, request))
        if not isinstance(answer, str):
            problem = f"{self.name} returned {type(answer).__name__}, not str"
            raise self._create_failure(request, problem)
        return Completion(answer, is_truncated=False)

    def _fetch_score(self, request: Request) -> float:
        assert self.log_likelihood_function is not None
        name = self.identity["log_likelihood_function"]
        score = self._call_function(self.log_likelihood_function, name, request)
        if getattr(score, "ndim", None) == 0:  # A NumPy or torch scalar.
            score = score.item()
        is_number = isinstance(score, Real) and not isinstance(score, bool)
        if not (is_number and -math.inf < score <= MAX_LOG_PROB):
            problem = f"{name} returned {score!r:.40}, not a finite log-probability of at most 0"
            raise self._create_failure(request, problem)
        return float(score)

    def _generate_completions(self, requests: Sequence[Request]) -> ResultStream[Completion]:
        return self._workers.call_concurrently(self._fetch_completion, requests)

    def check_scoring(self) -> NoReturn:
        raise NoScoresError(
            "a function gives no log-probabilities of options; use a local or server teacher, or "
            "a log_likelihood_function for responses of a sentence or more"
        )

    def check_likelihood_support(self) -> LikelihoodLevel:
        if self.log_likelihood_function is None:
            raise NoScoresError(
                "a function gives no log-probabilities; add a log_likelihood_function, or use a "
                "local or server teacher"
            )
        return "response"

    def _compute_scores(self, requests: Sequence[Request]) -> ResultStream[float]:
        self.check_likelihood_support()
        return self._workers.call_concurrently(self._fetch_score, requests)
