"""Which NLI model decides a check: a small one, a larger one or a multilingual one."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.labeling.answer_matching.entailment import (
    LARGER_ENTAILMENT_MODEL,
    MULTILINGUAL_ENTAILMENT_MODEL,
    EntailmentModel,
)
from knot.labeling.answer_matching.language import ENGLISH
from knot.labeling.answer_matching.outcomes import EntailmentCheck, is_long_comparison
from knot.labeling.answer_matching.questions import Question

_MIN_OPTION_PROBABILITY = 0.5
_MIN_OPTION_MARGIN = 0.2


class EntailmentModels:
    """The NLI models of a matcher.

    Args:
        name: The primary model, or None for no model. With the default name, a larger model
            decides long English texts, and a multilingual model decides
            other languages. Any other model decides everything.
        device: The torch device, or `auto`.
        cache_dir: The directory that stores predictions; None keeps them in memory only.
    """

    def __init__(self, name: str | None, device: str, cache_dir: Path | None) -> None:
        self.primary = EntailmentModel(name, device, cache_dir) if name else None
        self._larger = self._multilingual = self.primary
        if name == DEFAULT_ENTAILMENT_MODEL:
            self._larger = EntailmentModel(LARGER_ENTAILMENT_MODEL, device, cache_dir)
            self._multilingual = EntailmentModel(MULTILINGUAL_ENTAILMENT_MODEL, device, cache_dir)

    def _get_model(self, question: Question, *, is_long: bool) -> EntailmentModel | None:
        if question.language != ENGLISH:
            return self._multilingual
        return self._larger if is_long else self.primary

    def _run_checks(
        self, question: Question, checks: Sequence[EntailmentCheck]
    ) -> dict[EntailmentCheck, bool]:
        results: dict[EntailmentCheck, bool] = {}
        for is_long in (False, True):
            group = [check for check in checks if check.is_long == is_long]
            model = self._get_model(question, is_long=is_long)
            if model is None:
                return {check: check.fallback for check in checks}
            rows = model.predict(question.text, [(c.premise, c.hypothesis) for c in group])
            results |= {c: c.is_satisfied(*row) for c, row in zip(group, rows, strict=True)}
        return results

    def evaluate_checks[Key](
        self, question: Question, plans: Mapping[Key, Sequence[EntailmentCheck]]
    ) -> dict[Key, bool]:
        """Return whether all checks of each of `plans` pass."""
        # One failure decides a plan, so a check with little word overlap runs before the others.
        pending = {key: sorted(plan, key=attrgetter("fallback")) for key, plan in plans.items()}
        for batch in (slice(1), slice(1, None)):
            passed = self._run_checks(question, [c for p in pending.values() for c in p[batch]])
            pending = {key: p for key, p in pending.items() if all(passed[c] for c in p[batch])}
        return {key: key in pending for key in plans}

    def select_option(self, question: Question, text: str, choices: Sequence[str]) -> int | None:
        """Return the index of the one option in `choices` that `text` entails, or None."""
        model = self._get_model(question, is_long=is_long_comparison(text, max(choices, key=len)))
        if model is None:
            return None
        options = list(dict.fromkeys(choices))
        prefix = "The answer is: " if question.language == ENGLISH else ""
        pairs = [(f"{question.text} {text}", f"{prefix}{option}") for option in options]
        scores = [prediction.entailment for prediction in model.predict(question.text, pairs)]
        best, second, *_ = sorted([*scores, 0.0], reverse=True)
        if best < max(_MIN_OPTION_PROBABILITY, second + _MIN_OPTION_MARGIN):
            return None
        return choices.index(options[scores.index(best)])
