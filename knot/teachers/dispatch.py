"""Send requests to a model: the cache, the retries and the call counts."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from knot.errors import KnotError, redact_secrets
from knot.records import Floats
from knot.runtime.storage import PathLike, hash_values
from knot.teachers.answers import Extraction, extract_answer, is_continued_on_next_line, is_preamble
from knot.teachers.cache import AnswerCache
from knot.teachers.prompts import Style
from knot.teachers.protocol import (
    Capabilities,
    Completion,
    NoAnswerError,
    RecordRejectedError,
    Reply,
    Request,
    ResultStream,
    ScoredTokens,
    TeacherError,
    Usage,
    unwrap_results,
)

# A cache key with one of these suffixes holds a `Completion` or `ScoredTokens`. Without one, it
# holds an extracted answer (written by Knot's first release) or a log-likelihood.
_RAW_SUFFIX, _TOKENS_SUFFIX = ":raw", ":tokens"
_SCORED_TOKENS = TypeAdapter(ScoredTokens)
_COUNT_LOCK = Lock()


def _parse_completion(entry: object) -> Completion | None:
    """Return the completion in a cache entry, or None if the entry is absent or damaged."""
    match entry:
        case [str(raw), bool(is_truncated)]:
            return Completion(raw, is_truncated)
    return None


def _parse_score(entry: object) -> float | None:
    return entry if isinstance(entry, float) and not math.isnan(entry) else None


def _parse_scored_tokens(entry: object) -> ScoredTokens | None:
    try:
        return None if entry is None else _SCORED_TOKENS.validate_python(entry)
    except ValidationError:
        return None


class _Attempt(NamedTuple):
    """The next call for a request that has no final reply yet."""

    request: Request
    extra_tokens: int = 0
    retry_count: int = 0


class RequestDispatcher(ABC):
    """The request-level half of a `Teacher`. It computes only the results that the cache lacks.

    Args:
        identity: everything besides the prompt that can change a result.
        cache: directory that stores results between runs.

    Attributes:
        calls: the number of results computed, retries included.
        cached: the number of results read from the cache.
        failed_questions: the questions skipped because of `on_failure="skip"`.
    """

    capabilities = Capabilities()
    on_failure = "stop"
    style: Style = "long"
    # How often a reply that ended without an answer is requested again.
    _max_answer_retries = 0

    def __init__(self, identity: dict[str, Any], cache: PathLike | None) -> None:
        self.calls = 0
        self.cached = 0
        self.usage = Usage()
        self.failed_questions: set[str] = set()
        self._cache_dir = None if cache is None else Path(cache).expanduser().absolute()
        self._set_identity(identity)

    def _set_identity(self, identity: dict[str, Any]) -> None:
        self.identity = identity
        self._cache = AnswerCache(self._cache_dir, identity) if self._cache_dir else None

    @abstractmethod
    def _generate_completions(self, requests: Sequence[Request]) -> ResultStream[Completion]:
        """Yield the model's output for each request."""

    @abstractmethod
    def _compute_scores(self, requests: Sequence[Request]) -> ResultStream[float]:
        """Yield the log-likelihood of each request's continuation."""

    def _compute_token_scores(self, requests: Sequence[Request]) -> ResultStream[ScoredTokens]:
        """Yield the scored tokens of each request's continuation; by default, as a single token."""
        for results in self._compute_scores(requests):
            yield {
                index: score
                if isinstance(score, RecordRejectedError)
                else ScoredTokens([(0, len(requests[index].continuation or ""))], [score])
                for index, score in results.items()
            }

    def render_prompt(self, message: str) -> str:
        """Return the text that the model reads for `message`."""
        return message

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        """Return the reply to each request, or raise the first `RecordRejectedError`."""
        return unwrap_results(self.try_complete(requests))

    def complete_fitting[Key](self, requests: Mapping[Key, Request]) -> dict[Key, Reply]:
        """Return the replies under the keys of `requests`, omitting the rejected requests."""
        replies = zip(requests, self.try_complete(list(requests.values())), strict=True)
        return {key: reply for key, reply in replies if isinstance(reply, Reply)}

    def try_complete(self, requests: Sequence[Request]) -> list[Reply | RecordRejectedError]:
        """Return the reply to each request, or the reason that it has none."""
        keys, entries = self._read_cache(requests)
        results: dict[Request, Reply | RecordRejectedError] = {}
        for request, key in keys.items():
            if completion := self._find_completion(request, key, entries):
                results[request] = self._create_reply(request, completion)
        self._add_counts(cached=len(results))
        results |= self._generate_replies({r: key for r, key in keys.items() if r not in results})
        return [results[request] for request in requests]

    def score(self, requests: Sequence[Request]) -> Floats:
        """Return the log-likelihood of each request's continuation."""
        return np.array(self._get_scores(requests, self._compute_scores), dtype=np.float64)

    def _add_counts(self, *, calls: int = 0, cached: int = 0) -> None:
        with _COUNT_LOCK:
            self.calls += calls
            self.cached += cached

    def _create_failure(self, request: Request, problem: str) -> KnotError:
        """Return the error for a failed call, which depends on `on_failure`."""
        problem = redact_secrets(problem)
        if self.on_failure == "skip":
            self.failed_questions.add(request.question)
            return RecordRejectedError(f"got no answer: {problem}")
        return TeacherError(
            f"{problem}, on the question {request.question!r:.80}; the same command resumes the "
            "run, and teacher.on_failure=skip skips such records"
        )

    def _extract_answer(self, request: Request, completion: Completion) -> Extraction:
        return extract_answer(
            completion.raw,
            is_truncated=completion.is_truncated,
            style=self.style,
            question=request.question,
            choices=request.choices,
        )

    def _describe_problem(self, problem: str, completion: Completion) -> str:
        """Return the message for a reply that holds `problem` in place of an answer."""
        message = f"{self.identity.get('model', 'the teacher')} returned {problem}"
        if completion.is_truncated:
            message += " up to the token limit (raise teacher.max_new_tokens, or turn thinking off)"
        return message

    def _create_reply(self, request: Request, completion: Completion) -> Reply | NoAnswerError:
        # A truncated reply can end in a lone surrogate, which cannot be written to a file.
        completion = completion._replace(raw=completion.raw.encode(errors="replace").decode())
        answer = self._extract_answer(request, completion)
        if answer.problem:
            problem = self._describe_problem(answer.problem, completion)
            return NoAnswerError(f"got no answer: {problem}")
        return Reply(answer.text, answer.is_truncated, completion.raw)

    def _find_completion(
        self, request: Request, key: str, entries: Mapping[str, Any]
    ) -> Completion | None:
        """Return the cached completion for `request`, unless it must be requested again."""
        if completion := _parse_completion(entries.get(key + _RAW_SUFFIX)):
            return completion
        if not (completion := _parse_completion(entries.get(key))):
            return None
        # In the short style this entry is a first line, and more text may have followed it.
        is_partial = completion.is_truncated or self.style == "short"
        if self._extract_answer(request, completion._replace(is_truncated=is_partial)).problem:
            return None
        if completion.is_truncated and is_preamble(completion.raw, request.question):
            return None
        if self.style == "short" and is_continued_on_next_line(completion.raw):
            return None
        return completion

    def _plan_retry(self, attempt: _Attempt, completion: Completion) -> _Attempt | None:
        """Return the next attempt, or None if another call would not improve `completion`."""
        answer = self._extract_answer(attempt.request, completion)
        if answer.extra_tokens > attempt.extra_tokens:
            return attempt._replace(extra_tokens=answer.extra_tokens)
        has_retries = attempt.retry_count < self._max_answer_retries
        if answer.problem and not completion.is_truncated and has_retries:
            return attempt._replace(retry_count=attempt.retry_count + 1)
        return None

    def _iter_final_completions(
        self, requests: Iterable[Request]
    ) -> Iterator[dict[Request, Completion | RecordRejectedError]]:
        """Call the model in rounds, and yield each request's last completion as it arrives."""
        attempts = [_Attempt(request) for request in requests]
        while attempts:
            retries = []
            batch = [a.request._replace(extra_tokens=a.extra_tokens) for a in attempts]
            for results in self._generate_completions(batch):
                final_results = {}
                for index, result in results.items():
                    if not isinstance(result, RecordRejectedError):
                        self._add_counts(calls=1)
                        if retry := self._plan_retry(attempts[index], result):
                            retries.append(retry)
                            continue
                    final_results[attempts[index].request] = result
                yield final_results
            attempts = retries

    def _generate_replies(
        self, keys: Mapping[Request, str]
    ) -> dict[Request, Reply | RecordRejectedError]:
        """Generate the replies to the requests in `keys`, and cache them under those keys."""
        replies: dict[Request, Reply | RecordRejectedError] = {}
        unanswered: dict[Request, Completion] = {}
        for results in self._iter_final_completions(keys):
            answered: dict[Request, Completion] = {}
            for request, result in results.items():
                if isinstance(result, RecordRejectedError):
                    replies[request] = result
                    continue
                replies[request] = reply = self._create_reply(request, result)
                (answered if isinstance(reply, Reply) else unanswered)[request] = result
            self._write_cache(answered, keys, _RAW_SUFFIX)
        is_deterministic = self.capabilities.is_deterministic
        failed = [r for r in unanswered if r.requires_answer and not is_deterministic]
        for request in failed:
            problem = str(self._extract_answer(request, unanswered[request]).problem)
            error = self._create_failure(
                request, self._describe_problem(problem, unanswered[request])
            )
            if not isinstance(error, RecordRejectedError):
                raise error
            replies[request] = error
        if not failed:  # Otherwise the fault may be temporary, and nothing of it is stored.
            self._write_cache(unanswered, keys, _RAW_SUFFIX)
        return replies

    def _get_scores(
        self,
        requests: Sequence[Request],
        compute_scores: Callable[[Sequence[Request]], ResultStream[float]],
    ) -> list[float]:
        """Return the score of each request from the cache, or else from `compute_scores`."""
        # Without `scores_text`, one call scores all first tokens of a message.
        is_shared = not self.capabilities.scores_text
        return unwrap_results(
            self._get_results(requests, compute_scores, _parse_score, is_call_shared=is_shared)
        )

    def _run_probe(
        self, key: Request, probe: Callable[[Sequence[Request]], ResultStream[float]]
    ) -> float:
        """Return the result of `probe`, which is cached under `key` and not counted in `calls`."""
        calls = self.calls
        [result] = self._get_scores([key], probe)
        self.calls = calls
        return result

    def _get_token_scores(
        self, requests: Sequence[Request]
    ) -> list[ScoredTokens | RecordRejectedError]:
        """Return the scored tokens of each continuation, or the reason that it has none."""
        return self._get_results(
            requests, self._compute_token_scores, _parse_scored_tokens, _TOKENS_SUFFIX
        )

    def _get_results[Result](
        self,
        requests: Sequence[Request],
        compute_results: Callable[[Sequence[Request]], ResultStream[Result]],
        parse_entry: Callable[[object], Result | None],
        suffix: str = "",
        *,
        is_call_shared: bool = False,
    ) -> list[Result | RecordRejectedError]:
        """Return the result of each request from the cache, or else from `compute_results`.

        Args:
            requests: the requests; duplicates are computed once.
            compute_results: calls the model.
            parse_entry: converts a cache entry, or returns None if it is absent or damaged.
            suffix: appended to the cache keys.
            is_call_shared: requests with the same message count as one call.
        """
        keys, entries = self._read_cache(requests)
        results: dict[Request, Result | RecordRejectedError] = {
            request: result
            for request, key in keys.items()
            if (result := parse_entry(entries.get(key + suffix))) is not None
        }
        self._add_counts(cached=len(results))
        missing = [request for request in keys if request not in results]
        for output in compute_results(missing) if missing else ():
            batch = {missing[index]: result for index, result in output.items()}
            results |= batch
            computed = {r: s for r, s in batch.items() if not isinstance(s, RecordRejectedError)}
            calls = {r.message for r in computed} if is_call_shared else computed
            self._add_counts(calls=len(calls))
            self._write_cache(computed, keys, suffix)
        return [results[request] for request in requests]

    def _read_cache(self, requests: Sequence[Request]) -> tuple[dict[Request, str], dict[str, Any]]:
        """Return the key of each distinct request, and the cache entries of their questions."""
        keys = {}
        for request in dict.fromkeys(requests):
            marker = ["repeat"] if request.repeat else []
            keys[request] = hash_values(
                self.render_prompt(request.message), request.continuation, *marker
            )
        entries: dict[str, Any] = {}
        if self._cache:
            for question in {request.question for request in keys}:
                entries |= self._cache.read(question)
        return keys, entries

    def _write_cache(
        self, results: Mapping[Request, Any], keys: Mapping[Request, str], suffix: str = ""
    ) -> None:
        if not self._cache:
            return
        entries_by_question: dict[str, dict[str, Any]] = defaultdict(dict)
        for request, result in results.items():
            entries_by_question[request.question][keys[request] + suffix] = result
        for question, entries in entries_by_question.items():
            self._cache.add(question, entries)
