"""A model behind an OpenAI-compatible server as the teacher."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from knot.config import ServerTeacherConfig
from knot.errors import KnotError, check_choice, check_minimum, redact_secrets
from knot.records import Floats
from knot.runtime.storage import PathLike
from knot.teachers import prompts
from knot.teachers.answers import LEAD_IN_TOKENS, has_closing_tag
from knot.teachers.base import Teacher
from knot.teachers.concurrency import WorkerPool
from knot.teachers.protocol import (
    Capabilities,
    Completion,
    LikelihoodLevel,
    NoScoresError,
    OnFailure,
    RecordRejectedError,
    Reply,
    Request,
    ResultStream,
    ScoredTokens,
    TeacherError,
    unwrap_results,
)
from knot.teachers.server.address import KEY_ADVICE, check_url, is_openai
from knot.teachers.server.endpoint import (
    Endpoint,
    InvalidRequestError,
    ModeratedError,
    OutageError,
    OutputLimitError,
    RefusedError,
    TooLongError,
    UnreachableError,
)
from knot.teachers.server.escaping import escape_control_tokens
from knot.teachers.server.model_info import ModelInfo, ModelInfoLoader
from knot.teachers.server.prompt_scoring import SCORING_SOFTWARE, PromptScorer
from knot.teachers.server.request_fields import SOFTWARE_FIELDS, RequestFields
from knot.teachers.server.schema import ChatResponse
from knot.teachers.server.truncation import TruncationDetector
from knot.text.response_parser import parse_response

_DEFAULTS = ServerTeacherConfig(api_key_env=None)
# Values of `top_logprobs`. Hosted APIs accept at most 5 or 20, and llama.cpp any number.
_MIN_TOP_LOGPROBS, _DEFAULT_TOP_LOGPROBS, _MAX_TOP_LOGPROBS = 5, 20, 2000
_MAX_ANSWER_RETRIES = 3
# Continuations that serve as cache keys: the answer that the server generates, and the probes.
_GENERATED_KEY, _PROBE_KEY, _ECHO_PROBE_KEY = "\0written", "\0probe", "\0echo"


def _has_inline_reasoning(response: ChatResponse) -> bool:
    return parse_response(response.text, is_truncated=response.is_truncated).has_reasoning


def _has_leading_reasoning(response: ChatResponse) -> bool:
    parsed = parse_response(response.text, is_truncated=response.is_truncated)
    return parsed.kind == "reasoning" or has_closing_tag(parsed.raw)


class ServerTeacher(Teacher):
    """Sends each prompt to a server as one user message, at temperature 0.

    Args:
        model: the model's name on the server; optional if the server has only one.
        base_url: the server's URL, which usually ends in `/v1`.
        api_key: sent only to `base_url`. Only api.openai.com gets $OPENAI_API_KEY by default.
        revision: a label to change when other weights are served under the same name.
        window: maximum tokens in a prompt and its answer; the default is what the server states.
        concurrency: maximum number of requests at once.
        timeout: seconds per request.
        retries: the number of retries, with backoff, after a temporary failure.
        on_failure: `stop` the run or `skip` the record when the retries are exhausted.
        options: additional request fields; a value of None omits one of Knot's fields.

    `style`, `prompt`, `max_new_tokens` and `cache` are as for `LocalTeacher`.
    """

    capabilities = Capabilities(scores_first_token=True, accepts_prompts=True)

    def __init__(
        self,
        model: str | None = None,
        *,
        base_url: str,
        api_key: str | None = None,
        style: prompts.Style = _DEFAULTS.style,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
        window: int | None = None,
        revision: str | None = None,
        concurrency: int = _DEFAULTS.concurrency,
        timeout: float = _DEFAULTS.timeout,
        retries: int = _DEFAULTS.retries,
        on_failure: OnFailure = _DEFAULTS.on_failure,
        options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
    ) -> None:
        self.style, self.window = style, window
        self.max_new_tokens = prompts.resolve_max_new_tokens(style, max_new_tokens)
        self.concurrency = check_minimum("concurrency", concurrency, 1)
        self.on_failure = check_choice("on_failure", on_failure, "stop", "skip")
        self.chunk, self._workers = 32 * concurrency, WorkerPool(concurrency)
        url = check_url(base_url)
        self._endpoint = Endpoint(url, api_key, timeout, check_minimum("retries", retries, 0))
        self._max_answer_retries = min(retries, _MAX_ANSWER_RETRIES)
        options = dict(options or {})
        if redact_secrets(str(options)) != str(options) or self._endpoint.contains_key(
            str(options)
        ):
            raise KnotError(f"options are stored with labels, and may hold no key; {KEY_ADVICE}")
        limit_name = "max_completion_tokens" if is_openai(url) else "max_tokens"
        self._fields = RequestFields(options, limit_name)
        self._truncation_detector = TruncationDetector(self._count_tokens)
        self._usage_lock, self._probe_lock = Lock(), Lock()
        self._top_logprobs = _DEFAULT_TOP_LOGPROBS
        self._reasons_inline: bool | None = None
        self._is_scoring_verified = False
        cache_dir = None if cache is None else Path(cache).expanduser().absolute()
        self._info_loader = ModelInfoLoader(self._endpoint, model, cache_dir)
        self._info, self._is_connected = ModelInfo(model or ""), False
        if cache_dir:
            self._info, self._is_connected = self._info_loader.fetch_or_load_info()
        elif not model:
            self._info, self._is_connected = self._info_loader.fetch_info(), True
        self.model = self._info.name
        identity = {
            "kind": "server",
            "base_url": url,
            "model": self.model,
            "revision": revision,
            "style": style,
            "max_new_tokens": self.max_new_tokens,
            "options": options,
            "window": window,
            "served": self._info.fingerprint,
        }
        template = prompts.get_default_template(style) if prompt is None else prompt
        self.paragraph_template = prompts.PARAGRAPH if prompt is None else None
        super().__init__(template, identity, cache)

    def render_prompt(self, message: str) -> str:
        """Return `message` with control tokens escaped. The server applies the chat template."""
        return escape_control_tokens(message, self.template or "")

    def _connect_once(self) -> None:
        if not self._is_connected:
            self._info = self._info_loader.fetch_info()
            if self._cache and self.identity["served"] != self._info.fingerprint:
                raise TeacherError(
                    f"{self._endpoint.url} now serves another model; run the command again"
                )
            self._is_connected = True

    # Requests

    def _post_message(self, message: str, max_tokens: int, **fields: Any) -> ChatResponse:
        send = partial(self._endpoint.send_message, self.model, self.render_prompt(message))
        response = self._fields.send_request(send, self._info.software, max_tokens, fields)
        if message != prompts.REASONING_PROBE:  # So that `usage` is comparable with a local one.
            with self._usage_lock:
                self.usage.prompt_tokens += response.usage.prompt_tokens
                self.usage.reused_tokens += response.usage.prompt_tokens_details.cached_tokens
                self.usage.answer_tokens += response.usage.completion_tokens or 0
        return response

    def _post_within_limits(
        self, message: str, min_tokens: int, extra_tokens: int, **fields: Any
    ) -> ChatResponse:
        """Allow `min_tokens + extra_tokens`, halving `extra_tokens` while the server objects."""
        while True:
            try:
                return self._post_message(message, min_tokens + extra_tokens, **fields)
            except OutputLimitError:
                raise
            except TooLongError, InvalidRequestError:
                if not extra_tokens:
                    raise
            extra_tokens = extra_tokens // 2 if extra_tokens > 64 else 0

    @property
    def _min_tokens(self) -> int:
        """The smallest token limit to send. Hosted APIs may reject a limit of 1."""
        return 1 if self._info.software in SOFTWARE_FIELDS else 16

    def _count_tokens(self, message: str) -> int | None:
        try:
            return self._post_message(message, self._min_tokens).usage.prompt_tokens
        except TooLongError:
            return None
        except UnreachableError:
            raise
        except RecordRejectedError, RefusedError, OutageError:
            return 0

    def _send_request(self, request: Request, max_tokens: int, **fields: Any) -> ChatResponse:
        """Return the response to `request`, if the server read its entire prompt."""
        message, stated_window = request.message, self._info.window
        try:
            response = self._post_within_limits(message, max_tokens, request.extra_tokens, **fields)
            if response.is_moderated:
                raise ModeratedError("was refused by the server's filter")
            # Servers that state a window reject a prompt that exceeds it.
            count = response.usage.prompt_tokens
            is_intact = (
                stated_window or not count or self._truncation_detector.is_intact(message, count)
            )
        except OutageError as error:
            raise self._create_failure(request, str(error)) from None
        if self.window and not count:
            raise TeacherError(f"{self._endpoint.url} counts no tokens, so it can have no window=")
        if not is_intact:
            raise TooLongError(f"is past the server's window, and was cut to {count:,} tokens")
        length = count + max(max_tokens, response.usage.completion_tokens or 0)
        for window in filter(None, (stated_window, self.window)):
            if length > window:
                raise TooLongError(f"needs {length:,} tokens, past the window of {window:,}")
        return response

    # Generation

    def _generate_completions(self, requests: Sequence[Request]) -> ResultStream[Completion]:
        self._connect_once()
        return self._workers.call_concurrently(self._fetch_completion, requests)

    def _find_completion(
        self, request: Request, key: str, entries: Mapping[str, Any]
    ) -> Completion | None:
        completion = super()._find_completion(request, key, entries)
        return None if completion and self._is_key_echoed(request, completion.raw) else completion

    def _is_key_echoed(self, request: Request, text: str) -> bool:
        contains_key = self._endpoint.contains_key
        return contains_key(text) and not contains_key(request.message)

    def _fetch_completion(self, request: Request) -> Completion:
        """Return the reply. Tags mark it for the parser if reasoning replaced or ended it."""
        try:
            response = self._send_request(request, self.max_new_tokens)
            text, is_truncated = response.text, response.is_truncated
            if self._is_key_echoed(request, text):
                raise InvalidRequestError(f"{self._endpoint.url} sent the API key as its reply")
            if not text.strip():
                if response.has_separate_reasoning or is_truncated:
                    text = "<think>"
            elif is_truncated and response.has_separate_reasoning:
                text = f"<think></think>{text}"
            elif is_truncated and not has_closing_tag(text) and self._is_thinking_only():
                text = f"<think>{text}"
        except OutputLimitError:
            return Completion("<think>", is_truncated=True)
        except (InvalidRequestError, OutageError) as error:
            raise self._create_failure(request, str(error)) from None
        return Completion(text, is_truncated)

    def _post_reasoning_probe(self) -> ChatResponse:
        return self._post_within_limits(prompts.REASONING_PROBE, 1, prompts.PROBE_TOKENS)

    def _is_thinking_only(self) -> bool:
        """Probe once whether replies start with reasoning.

        If the chat template supplies the opening tag, a truncated reply has no tag at all.
        """
        with self._probe_lock:
            if self._reasons_inline is None:
                try:
                    self._reasons_inline = _has_leading_reasoning(self._post_reasoning_probe())
                except RecordRejectedError, RefusedError:
                    self._reasons_inline = False
            return self._reasons_inline

    # Log-probabilities

    def _fetch_logprobs(self, request: Request, max_tokens: int, **fields: Any) -> ChatResponse:
        """Return a response that has log-probabilities and no reasoning."""
        try:
            response = self._send_request(request, max_tokens, logprobs=True, **fields)
        except OutputLimitError:
            raise self._create_reasoning_error() from None
        token_text = "".join(token.token for token in response.tokens)
        if (
            response.has_separate_reasoning
            or _has_inline_reasoning(response)
            or parse_response(token_text).has_reasoning
        ):
            raise self._create_reasoning_error()
        if not response.tokens:
            raise self._create_no_scores_error()
        return response

    def _create_reasoning_error(self) -> NoScoresError:
        return NoScoresError(
            f"{self.model} starts its replies with reasoning, so its log-probabilities are not "
            "those of an answer; turn thinking off in teacher.options, or use another model"
        )

    def _create_no_scores_error(self) -> NoScoresError:
        return NoScoresError(f"{self._endpoint.url} gives no log-probabilities for {self.model}")

    def _fetch_first_tokens(self, request: Request, count: int) -> dict[str, float]:
        """Return the log-probabilities of the `count` most probable first tokens."""
        response = self._fetch_logprobs(request, self._min_tokens, top_logprobs=count)
        if not (candidates := response.tokens[0].top_logprobs):
            raise self._create_no_scores_error()
        return {candidate.token: candidate.logprob for candidate in reversed(candidates)}

    def _fetch_top_tokens(self, request: Request) -> dict[str, float]:
        try:
            return self._fetch_first_tokens(request, self._top_logprobs)
        except InvalidRequestError:
            logprobs = self._fetch_first_tokens(request, _MIN_TOP_LOGPROBS)
            self._top_logprobs = _MIN_TOP_LOGPROBS
            return logprobs

    def _verify_scoring(self) -> None:
        """Probe once that the server returns log-probabilities, and that they are an answer's."""

        def probe_server(_: Sequence[Request]) -> ResultStream[float]:
            self._connect_once()
            with suppress(RecordRejectedError):
                logprobs = self._fetch_top_tokens(Request("", prompts.SCORING_PROBE))
                if max(logprobs, key=logprobs.__getitem__) != "A" and self._is_thinking_only():
                    raise self._create_reasoning_error()
            yield {0: 0.0}

        if not self._is_scoring_verified:
            self._run_probe(Request("", prompts.SCORING_PROBE, _PROBE_KEY), probe_server)
            self._is_scoring_verified = True

    def check_scoring(self) -> None:
        if self._cache and not self._is_connected:
            return  # The server is down, and cached scores need no check.
        try:
            self._verify_scoring()
        except RefusedError as error:
            raise NoScoresError(f"cannot get log-probabilities: {error}") from None

    def _compute_scores(self, requests: Sequence[Request]) -> ResultStream[float]:
        """Score all one-token continuations of a message with one request."""
        answers: dict[Request, dict[int, str]] = {}
        for index, request in enumerate(requests):
            prompt = request._replace(continuation=None)
            answers.setdefault(prompt, {})[index] = request.continuation or ""

        def fetch_logprobs(prompt: Request) -> dict[str, float]:
            logprobs = self._fetch_top_tokens(prompt)
            if not logprobs.keys() >= set(answers[prompt].values()) - {""}:
                with suppress(RefusedError):
                    logprobs = self._fetch_first_tokens(prompt, _MAX_TOP_LOGPROBS) | logprobs
            return logprobs

        self._connect_once()
        distinct = list(answers)
        for results in self._workers.call_concurrently(fetch_logprobs, distinct):
            for index, result in results.items():
                yield self._select_scores(answers[distinct[index]], result)

    def _select_scores(
        self, answers: Mapping[int, str], logprobs: dict[str, float] | RecordRejectedError
    ) -> Mapping[int, float | RecordRejectedError]:
        """Return the score of each of `answers`, or an error for all if one is not listed."""
        if isinstance(logprobs, RecordRejectedError):
            return dict.fromkeys(answers, logprobs)
        if max(logprobs, key=logprobs.__getitem__) not in answers.values():
            self._verify_scoring()  # The most probable token may be the start of reasoning.
        logprobs = logprobs | {"": 0.0}
        if unlisted := [answer for answer in answers.values() if answer not in logprobs]:
            error = RecordRejectedError(
                f"has no log-probability for {unlisted[0]!r:.60}, since a server lists only the "
                "most probable first tokens"
            )
            return dict.fromkeys(answers, error)
        return {index: logprobs[answer] for index, answer in answers.items()}

    def _score_reply(self, request: Request, reply: Reply, lead_in: str) -> float:
        """Few servers score a given text, so this generates the reply again with its scores."""
        if parse_response(reply.raw).has_reasoning:
            raise self._create_reasoning_error()

        def fetch_score(request: Request) -> float:
            try:
                response = self._fetch_logprobs(request, self.max_new_tokens)
            except RefusedError:
                raise self._create_no_scores_error() from None
            is_one_line = self.style == "short" and "\n" not in reply.text
            score = response.compute_log_likelihood(len(lead_in), first_line_only=is_one_line)
            if score is None:
                raise self._create_no_scores_error()
            return score

        def compute_scores(requests: Sequence[Request]) -> ResultStream[float]:
            self._connect_once()
            return self._workers.call_concurrently(fetch_score, requests)

        extra_tokens = LEAD_IN_TOKENS if lead_in else 0
        request = request._replace(continuation=_GENERATED_KEY + lead_in, extra_tokens=extra_tokens)
        return self._get_scores([request], compute_scores)[0]

    # Log-probabilities of a given text

    @cached_property
    def _prompt_scorer(self) -> PromptScorer:
        window = min(filter(None, (self._info.window, self.window)), default=None)
        options = self.identity["options"]
        return PromptScorer(self._endpoint, self.model, self._info.software, options, window)

    def _probe_prompt_scoring(self) -> None:
        """Raise if the server does not score a fixed reply, or would score it as reasoning."""
        if self._info.software in (None, *SCORING_SOFTWARE):
            self._connect_once()
        if self._info.software not in SCORING_SOFTWARE:
            raise NoScoresError("only vLLM and SGLang return prompt log-probabilities")
        self._prompt_scorer.fetch_scores(prompts.REASONING_PROBE, prompts.PROBE_REPLY)
        response = self._post_reasoning_probe()
        if response.has_separate_reasoning or _has_leading_reasoning(response):
            raise self._create_reasoning_error()

    @cached_property
    def _likelihood_problem(self) -> str | None:
        """Why the server cannot score a given text. A success is cached, for use in an outage."""
        probe = Request("", prompts.REASONING_PROBE, _ECHO_PROBE_KEY)
        keys, entries = self._read_cache([probe])
        if keys[probe] in entries:
            return None
        is_offline = self._cache is not None and not self._is_connected
        try:
            self._probe_prompt_scoring()
        except (NoScoresError, RefusedError, RecordRejectedError) as error:
            return str(error)
        except OutageError as error:
            if is_offline and not self._is_connected:  # The cache may have all the answers.
                return str(error)
            raise
        self._write_cache({probe: 0.0}, keys)
        return None

    def check_likelihood_support(self) -> LikelihoodLevel:
        if problem := self._likelihood_problem:
            raise NoScoresError(
                f"{self.model} cannot score a given text ({problem}); a local model can score "
                "its responses instead"
            )
        return "tokens"

    def _fetch_token_scores(self, request: Request) -> ScoredTokens:
        message, text = self.render_prompt(request.message), str(request.continuation)
        try:
            scores, token_count = self._prompt_scorer.fetch_scores(message, text)
        except (InvalidRequestError, OutageError, NoScoresError) as error:
            raise self._create_failure(request, str(error)) from None
        with self._usage_lock:
            self.usage.prompt_tokens += token_count
        return scores

    def _compute_token_scores(self, requests: Sequence[Request]) -> ResultStream[ScoredTokens]:
        self._connect_once()
        return self._workers.call_concurrently(self._fetch_token_scores, requests)

    def _score_answers(self, requests: Sequence[Request]) -> Floats:
        """Use prompt log-probabilities where they exist, unless all answers are option letters."""
        answers = {str(request.continuation) for request in requests}
        if any(len(answer.split()) > 1 for answer in answers):
            self.check_likelihood_support()
        elif all(len(answer) <= 1 for answer in answers) or not self.get_likelihood_level():
            return self.score(requests)
        scored = [request for request in requests if request.continuation]
        rows = dict(zip(scored, unwrap_results(self._get_token_scores(scored)), strict=True))
        return np.array([sum(rows[r].log_probs) if r in rows else 0.0 for r in requests])
