"""The requests, results and errors that teachers and their callers exchange."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from knot.errors import KnotError
from knot.text.sentences import Span

# Rounding can put the log-probability of a certain text slightly above 0.
MAX_LOG_PROB = 1e-3


class Request(NamedTuple):
    """A message for the model.

    Attributes:
        question: groups related requests in batches and in the cache; it is not sent.
        message: the user message.
        continuation: the text to score; None to generate a reply.
        repeat: call the model again although `message` has been answered.
        choices: the options of a multiple-choice question.
        requires_answer: a nondeterministic teacher's reply with no answer is a failed call.
        extra_tokens: added to the teacher's `max_new_tokens`; set by the teacher on a retry.
    """

    question: str
    message: str
    continuation: str | None = None
    repeat: bool = False
    choices: tuple[str, ...] = ()
    requires_answer: bool = False
    extra_tokens: int = 0


class Completion(NamedTuple):
    """A model's output; `is_truncated` means that generation stopped before the end token."""

    raw: str
    is_truncated: bool


class Reply(NamedTuple):
    """The answer extracted from a `Completion`.

    Attributes:
        text: the answer, without reasoning, and in the short style without a lead-in.
        is_truncated: the answer reached the token limit.
        raw: the model's output.
    """

    text: str
    is_truncated: bool
    raw: str = ""


class ScoredTokens(NamedTuple):
    """The character offsets of the tokens of a continuation, and their log-probabilities."""

    offsets: list[Span]
    log_probs: list[float]


@dataclass(frozen=True)
class Capabilities:
    """What callers may assume about a teacher. The defaults describe a black box.

    Attributes:
        is_deterministic: a repeated request gets the same reply.
        checks_window_locally: `check` finds a prompt that is too long without a model call.
        scores_text: `score` returns the log-likelihood of any continuation.
        scores_first_token: `score` accepts one-token continuations, if `check_scoring` passes.
        accepts_prompts: `complete` accepts any message, not only those that `requests` builds.
    """

    is_deterministic: bool = False
    checks_window_locally: bool = False
    scores_text: bool = False
    scores_first_token: bool = False
    accepts_prompts: bool = False


@dataclass
class Usage:
    """Token counts. `reused_tokens` are the `prompt_tokens` that a prefix cache supplied."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    answer_tokens: int = 0


class RecordRejectedError(KnotError):
    """A request cannot be answered, so its record is skipped. The message follows "it"."""


class NoAnswerError(RecordRejectedError):
    """A reply is empty, or holds only reasoning or a lead-in. Other removals remain usable."""


class TeacherError(KnotError):
    """The teacher failed, so the run stops."""


class NoScoresError(TeacherError):
    """The teacher returns no log-probabilities for its answer, or for a given text."""


OnFailure = Literal["stop", "skip"]
# What a teacher scores in a given response: each token, or only the whole text.
LikelihoodLevel = Literal["tokens", "response"]
# Each item maps indices of requests to their results, in order of completion.
type ResultStream[Result] = Iterator[Mapping[int, Result | RecordRejectedError]]


def unwrap_results[Result](results: Sequence[Result | RecordRejectedError]) -> list[Result]:
    """Return `results`, or raise the first one that is an error."""
    for result in results:
        if isinstance(result, RecordRejectedError):
            raise result
    return cast(list[Result], list(results))
