"""The interface that every model call goes through."""

import copy
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import numpy as np

from knot.errors import KnotError
from knot.frameworks import extract_response
from knot.history import History, Turn
from knot.likelihoods import Likelihoods, TokenScores
from knot.records import Floats, Record, Removals, Units, build_removal_mask, create_record
from knot.runtime.storage import PathLike
from knot.teachers.dispatch import RequestDispatcher
from knot.teachers.prompts import check_template, fill_template
from knot.teachers.protocol import (
    LikelihoodLevel,
    NoScoresError,
    RecordRejectedError,
    Reply,
    Request,
    ScoredTokens,
    TeacherError,
)
from knot.teachers.responses import ScoringPlan, extract_scored_text, is_long_response

__all__ = ["NoScoresError", "RecordRejectedError", "Reply", "Request", "Teacher", "TeacherError"]


class Teacher(RequestDispatcher):
    """A QA model. A subclass implements `_generate_completions` and `_compute_scores`.

    Args:
        template: the prompt template; None if the subclass builds its own messages.
        identity: everything besides the prompt that can change a result.
        cache: directory that stores results between runs.

    Attributes:
        chunk: the number of requests that a long job should submit at once.
        concurrency: the maximum number of calls at once, over all threads.
        has_auto_dtype: the dtype depends on the CPU, and `set_auto_dtype` changes it.
        paragraph_template: replaces `template` when `compute_likelihoods` scores a long response.
    """

    chunk = 32
    concurrency = 1
    max_new_tokens = 0
    has_auto_dtype = False
    window: int | None = None
    paragraph_template: str | None = None

    def __init__(
        self, template: str | None, identity: dict[str, Any], cache: PathLike | None
    ) -> None:
        self.template = None if template is None else check_template(template)
        super().__init__(identity, cache)

    def copy_with_long_style(self, min_new_tokens: int) -> Self:
        """Return a teacher for the same model that keeps entire replies and counts separately.

        Args:
            min_new_tokens: lower bound on the copy's `max_new_tokens`.
        """
        if not self.capabilities.accepts_prompts:
            raise KnotError(f"{type(self).__name__} accepts no prompts")
        other = copy.copy(self)
        other.style, other.max_new_tokens = "long", max(min_new_tokens, self.max_new_tokens)
        changes = {"style": other.style, "max_new_tokens": other.max_new_tokens}
        Teacher.__init__(other, self.template, self.identity | changes, self._cache_dir)
        return other

    def set_auto_dtype(self, dtype: str) -> None:
        """Compute in `dtype` from now on, if `has_auto_dtype`."""

    def check_window(self, request: Request) -> None:
        """Raise `RecordRejectedError` if `request` is known to exceed the model's window."""

    def check_scoring(self) -> None:
        """Raise `TeacherError` if the teacher returns no log-probabilities for its answer."""

    def check_readable(self, record: Record) -> None:
        """Raise `RecordRejectedError` if the model has no tokens for much of `record`."""

    def check_likelihood_support(self) -> LikelihoodLevel:
        """Return what the teacher scores in a given response, or raise `NoScoresError`.

        This sends no record to the model; at most it sends a short probe, once.
        """
        if not self.capabilities.scores_text:
            raise NoScoresError(f"{type(self).__name__} cannot score a given text")
        return "response"

    def get_likelihood_level(self) -> LikelihoodLevel | None:
        """Return what `check_likelihood_support` does, or None for a text-only teacher."""
        try:
            return self.check_likelihood_support()
        except NoScoresError:
            return None

    def add_leading_space(self, answer: str) -> str:
        """Return `answer` with the leading space that the model would write after its prompt."""
        return answer

    def describe(self) -> dict[str, Any]:
        """Return the description that is stored with labels."""
        return self.identity | {"prompt": self.template}

    def prompt(
        self,
        question: str,
        units: Units,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
    ) -> str:
        """Return the exact text that the model reads with all `units`. See `answer`."""
        record = create_record(question, units, choices=choices, history=history)
        return self.render_prompt(self.build_requests(record, [[]])[0].message)

    def answer(
        self,
        question: str,
        units: Units,
        removed: Removals,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
    ) -> list[str]:
        """Return the greedy answer for each removal.

        Args:
            question: the question.
            units: the passages.
            removed: for each answer, the indices of the units to remove; or a boolean mask.
            choices: the options of a multiple-choice question.
            history: earlier chat turns, as strings from the user's or as messages.
        """
        record = create_record(question, units, choices=choices, history=history)
        self.check_readable(record)
        return [reply.text for reply in self.complete(self.build_requests(record, removed))]

    def log_likelihood(
        self,
        question: str,
        units: Units,
        removed: Removals,
        answers: Sequence[str],
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
    ) -> Floats:
        """Return [subsets, answers], summed over the tokens of each of `answers`.

        The end token is not included. The other arguments are those of `answer`.
        """
        if isinstance(answers, str) or not all(isinstance(answer, str) for answer in answers):
            raise KnotError(f"answers must be a list of strings, got {answers!r:.60}")
        record = create_record(question, units, choices=choices, history=history)
        self.check_readable(record)
        requests = self.build_requests(record, removed)
        scores = self._score_answers(
            [r._replace(continuation=a) for r in requests for a in answers]
        )
        return scores.reshape(len(requests), len(answers))

    def score_tokens(
        self,
        question: str,
        units: Units,
        removed: Removals,
        response: str,
        *,
        choices: Sequence[str] | None = None,
        history: History | None = None,
    ) -> TokenScores:
        """Return the log-probability of each token of `response` under each removal.

        The prompt is that of `answer`, as are the other arguments. Reasoning in `response` and the
        end token are not scored. A teacher that scores only whole texts returns a single token.
        """
        if not isinstance(response := extract_response(response), str):
            raise KnotError(f"response must be a string, got {response!r:.60}")
        record = create_record(question, units, choices=choices, history=history, response=response)
        if not len(mask := build_removal_mask(removed, len(record.texts))):
            raise KnotError("removed is empty; [[]] scores the response with all units")
        [scores] = self._score_responses([(record, mask)], is_generated=True)
        if isinstance(scores, RecordRejectedError):
            raise type(scores)(f"the record {scores}")
        return scores

    def compute_likelihoods(
        self, items: Sequence[tuple[Record, Removals]], *, is_generated: bool = False
    ) -> list[Likelihoods | RecordRejectedError]:
        """Score the `response` of many records in one batch.

        Args:
            items: each record with its removals. The empty removal is appended if it is absent.
            is_generated: the teacher wrote the responses, so `paragraph_template` is not used.

        Returns:
            The likelihoods of each record, or the reason that it has none.
        """
        records = [record for record, _ in items]
        masks = [build_removal_mask(removed, len(record.texts)) for record, removed in items]
        removals = [[np.flatnonzero(row).tolist() for row in mask] for mask in masks]
        removals = [rows if [] in rows else [*rows, []] for rows in removals]
        results = self._score_responses(
            list(zip(records, removals, strict=True)), is_generated=is_generated
        )
        return [
            scores
            if isinstance(scores, RecordRejectedError)
            else Likelihoods(
                response=str(record.response),
                spans=scores.offsets,
                removed=removed,
                log_probs=scores.log_probs.tolist(),
            )
            for record, removed, scores in zip(records, removals, results, strict=True)
        ]

    def build_requests(
        self,
        record: Record,
        removed: Removals,
        template: str | None = None,
        *,
        question: str | None = None,
    ) -> list[Request]:
        """Build the request for each removal, from all that `record` has before its response.

        Args:
            record: supplies the history, question, options and units.
            removed: the removals.
            template: replaces the teacher's template.
            question: replaces the question and its options in the message.
        """
        texts, question, turns = record.texts, question or record.formatted_question, record.turns
        choices = tuple(record.choices or ())
        contexts = (list(compress(texts, ~row)) for row in build_removal_mask(removed, len(texts)))
        return [
            Request(
                question,
                self._build_message(template or self.template, question, context, turns),
                choices=choices,
                # Pipelines commonly return "" for an empty context.
                requires_answer=bool(context),
            )
            for context in contexts
        ]

    def compute_confidence(self, request: Request, reply: Reply) -> float:
        """Return the probability of the answer in `reply`, given `request` and any lead-in."""
        lead_in = reply.raw[: max(0, reply.raw.find(reply.text))].lstrip()
        return math.exp(self._score_reply(request, reply, lead_in))

    def _score_reply(self, request: Request, reply: Reply, lead_in: str) -> float:
        texts = [lead_in + reply.text, lead_in] if lead_in else [reply.text]
        total, *prefix = self.score(
            [request._replace(continuation=self.add_leading_space(t)) for t in texts]
        )
        return min(0.0, float(total - sum(prefix)))

    def _score_answers(self, requests: Sequence[Request]) -> Floats:
        """Return the log-likelihood of continuations that may have any length."""
        return self.score(requests)

    def _build_message(
        self, template: str | None, question: str, texts: Sequence[str], turns: Sequence[Turn]
    ) -> str:
        return fill_template(str(template), question, texts, turns)

    def _plan_scoring(
        self, record: Record, removed: Removals, *, is_generated: bool
    ) -> ScoringPlan | RecordRejectedError:
        response = record.response or ""
        is_paragraph = not is_generated and is_long_response(response)
        requests = self.build_requests(
            record, removed, self.paragraph_template if is_paragraph else None
        )
        try:
            text, positions = extract_scored_text(response)
            continuation = text if text[0].isspace() else self.add_leading_space(text)
            requests = [request._replace(continuation=continuation) for request in requests]
            plan = ScoringPlan(requests, positions)
            self.check_window(plan.longest_request)
            self.check_readable(record)
            self.check_readable(Record(question=text))
        except RecordRejectedError as error:
            return error
        return plan

    def _score_responses(
        self, items: Sequence[tuple[Record, Removals]], *, is_generated: bool
    ) -> list[TokenScores | RecordRejectedError]:
        self.check_likelihood_support()
        plans = [self._plan_scoring(*item, is_generated=is_generated) for item in items]
        results: dict[Request, ScoredTokens | RecordRejectedError] = {}

        def fetch_results(requests: Sequence[Request]) -> None:
            missing = [request for request in requests if request not in results]
            results.update(zip(missing, self._get_token_scores(missing), strict=True))

        valid_plans = [plan for plan in plans if isinstance(plan, ScoringPlan)]
        # If only a call can show that a record is too long, its longest prompt is sent first.
        if not self.capabilities.checks_window_locally:
            fetch_results([plan.longest_request for plan in valid_plans])
            valid_plans = [
                p for p in valid_plans if isinstance(results[p.longest_request], ScoredTokens)
            ]
        fetch_results([request for plan in valid_plans for request in plan.requests])
        return [p.collect_scores(results) if isinstance(p, ScoringPlan) else p for p in plans]
