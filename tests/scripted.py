"""A teacher whose outputs are set by a test, behind the real interface."""

from knot.teachers.base import Teacher
from knot.teachers.protocol import Capabilities, Completion, RecordRejectedError


class Scripted(Teacher):
    """`answer(message)` returns the raw reply, and `score(message, continuation)` its score."""

    capabilities = Capabilities(
        is_deterministic=True,
        checks_window_locally=True,
        scores_text=True,
        scores_first_token=True,
        accepts_prompts=True,
    )
    style = "short"

    def __init__(self, answer=None, score=None, window=10_000, style=None):
        super().__init__("{context}\nQ: {question}", {"model": "scripted"}, None)
        self._answer, self._likelihood, self.window = answer, score, window
        self.style = style or self.style
        self.messages = []

    def check_window(self, request):
        if len(request.message) > self.window:
            raise RecordRejectedError("needs more than the window")

    def _generate_completions(self, requests):
        self.messages += [request.message for request in requests]
        for index, request in enumerate(requests):
            try:
                self.check_window(request)
                yield {index: Completion(self._answer(request.message), False)}
            except RecordRejectedError as error:
                yield {index: error}

    def _compute_scores(self, requests):
        yield {i: self._likelihood(r.message, r.continuation) for i, r in enumerate(requests)}
