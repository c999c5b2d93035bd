"""The hybrid answer matcher (A.5): rules first, and a model where they are not certain."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.labeling.answer_matching.claims import Claim
from knot.labeling.answer_matching.language import detect_language
from knot.labeling.answer_matching.model_selection import EntailmentModels
from knot.labeling.answer_matching.outcomes import EntailmentCheck, Outcome, Verdict
from knot.labeling.answer_matching.questions import Question, parse_question
from knot.labeling.answer_matching.rules import plan_comparison
from knot.records import Record
from knot.teachers.base import Teacher
from knot.teachers.protocol import Request
from knot.text.options import parse_option
from knot.text.response_parser import parse_response
from knot.text.tokenization import tokenize_words

JUDGE_TOKENS = 4

_JUDGE_PROMPT = (
    "Question: {question}\nFirst answer: {first}\nSecond answer: {second}\n\n"
    "Does the second answer state everything that the first answer states, in any wording? "
    "Reply yes or no."
)
_JUDGE_REPLIES = {("yes",): True, ("no",): False}


class Comparison(NamedTuple):
    """Does `answer` preserve `expected`? `reference` is whichever of them is a reference."""

    expected: str
    answer: str
    reference: str | None = None


type Plans = Mapping[Comparison, Sequence[Outcome]]


class AnswerMatcher:
    """Decides whether answers preserve a response, and whether they match a reference.

    Args:
        judge: A model that decides the comparisons of which the rules are not certain.
        entailment: The name of the NLI model that decides them if there is no judge, or if its
            reply is neither yes nor no. See `EntailmentModels` for the models that the default name
            adds. None selects a lexical heuristic. A model is downloaded and loaded when a
            comparison first needs it.
        device: The torch device of the NLI model, or `auto`.
        cache_dir: The directory that stores NLI predictions; None keeps them in memory only.
        style: The teacher's answer style. It affects only `describe`.
    """

    def __init__(
        self,
        judge: Teacher | None = None,
        entailment: str | None = DEFAULT_ENTAILMENT_MODEL,
        *,
        device: str = "auto",
        cache_dir: Path | None = None,
        style: str = "short",
    ) -> None:
        self.judge, self._style = judge, style
        self._models = EntailmentModels(entailment, device, cache_dir)
        self.entailment = self._models.primary

    def describe(self) -> dict[str, Any]:
        """Return the model identities that are part of a run's fingerprint."""
        if self.judge:
            return {"judge": self.judge.identity}
        if self.entailment and self._style == "long":
            return {"entailment": self.entailment.identity}
        return {}

    def changed(self, record: Record, response: str, answers: Sequence[str]) -> list[bool]:
        """Return whether each answer loses, contradicts or weakens a statement of `response`.

        This is g in Eq. 31. An answer that only rewords or adds detail has not changed.
        """
        comparisons = [Comparison(response, answer) for answer in answers]
        is_preserved = self._evaluate_comparisons(
            record, _parse_record_question(record, response), comparisons
        )
        return [not is_preserved[comparison] for comparison in comparisons]

    def correct(self, record: Record, answers: Sequence[str]) -> list[bool]:
        """Return whether each answer matches one of the references of `record`: c in Eq. 31.

        An answer matches if it preserves the reference or, where the reference is a sentence
        that says more than was asked, if the reference preserves the answer.
        """
        question = _parse_record_question(record, " ".join(record.references))
        groups = [
            [
                comparison
                for reference in record.references
                for comparison in _compare_with_reference(record, question, reference, answer)
            ]
            for answer in answers
        ]
        is_preserved = self._evaluate_comparisons(
            record, question, [c for group in groups for c in group]
        )
        return [any(is_preserved[comparison] for comparison in group) for group in groups]

    def _evaluate_comparisons(
        self, record: Record, question: Question, comparisons: Sequence[Comparison]
    ) -> dict[Comparison, bool]:
        inferred = self._infer_options(record, question, comparisons) if record.choices else {}
        plans = {
            comparison: _plan_outcomes(record, question, comparison, inferred)
            for comparison in dict.fromkeys(comparisons)
        }
        judged = self._judge_plans(record, plans) if self.judge else {}
        remaining = {key: outcomes for key, outcomes in plans.items() if key not in judged}
        return self._evaluate_plans(question, remaining) | judged

    def _infer_options(
        self, record: Record, question: Question, comparisons: Sequence[Comparison]
    ) -> dict[str, int]:
        """Return the option that each text entails, for the texts that name none."""
        choices = record.choices or ()
        texts = dict.fromkeys(t for c in comparisons if c.expected != c.answer for t in c[:2])
        inferred = {}
        for text in texts:
            parsed = parse_response(text)
            if parsed.kind == "answer" and parse_option(text, choices) is None:
                index = self._models.select_option(question, parsed.asserted_text, choices)
                if index is not None:
                    inferred[text] = index
        return inferred

    def _judge_plans(self, record: Record, plans: Plans) -> dict[Comparison, bool]:
        uncertain = [key for key, outcomes in plans.items() if not _is_certain(outcomes)]
        return self._request_judgments(record, uncertain)

    def _request_judgments(
        self, record: Record, comparisons: Sequence[Comparison]
    ) -> dict[Comparison, bool]:
        assert self.judge is not None
        question = record.formatted_question
        requests = {}
        for comparison in comparisons:
            first, second = (parse_response(text).body for text in comparison[:2])
            prompt = _JUDGE_PROMPT.format(question=question, first=first, second=second)
            requests[comparison] = Request(question, prompt)
        replies = self.judge.complete_fitting(requests)
        words = {key: tokenize_words(reply.text)[:1] for key, reply in replies.items()}
        return {key: _JUDGE_REPLIES[word] for key, word in words.items() if word in _JUDGE_REPLIES}

    def _evaluate_plans(self, question: Question, plans: Plans) -> dict[Comparison, bool]:
        """Run the NLI checks of the plans that no rule has rejected."""
        open_plans = {
            key: [outcome for outcome in outcomes if isinstance(outcome, EntailmentCheck)]
            for key, outcomes in plans.items()
            if all(outcome.is_preserved for outcome in outcomes if isinstance(outcome, Verdict))
        }
        return dict.fromkeys(plans, False) | self._models.evaluate_checks(question, open_plans)


class JudgeOnlyMatcher(AnswerMatcher):
    """A matcher whose judge decides every comparison of unequal texts, as a check on the rules.

    Attributes:
        asked: The number of comparisons sent to the judge.
        undecided: How many got neither yes nor no. The rules decide those.
    """

    def __init__(self, judge: Teacher) -> None:
        super().__init__(judge, entailment=None)
        self.asked = self.undecided = 0

    def _judge_plans(self, record: Record, plans: Plans) -> dict[Comparison, bool]:
        unequal = [comparison for comparison in plans if comparison.expected != comparison.answer]
        judged = self._request_judgments(record, unequal)
        self.asked += len(unequal)
        self.undecided += len(unequal) - len(judged)
        return judged


def _parse_record_question(record: Record, response: str) -> Question:
    language = detect_language(f"{record.question[-200:]} {parse_response(response).asserted_text}")
    return parse_question(record.question, language)


def _compare_with_reference(
    record: Record, question: Question, reference: str, answer: str
) -> list[Comparison]:
    comparisons = [Comparison(reference, answer, reference)]
    answer_claim = Claim(parse_response(answer).asserted_text, question.language)
    is_sentence = not record.choices and Claim(reference, question.language).is_sentence
    if is_sentence and answer_claim.stems - question.stems:
        comparisons.append(Comparison(answer, reference, reference))
    return comparisons


def _is_certain(outcomes: Sequence[Outcome]) -> bool:
    return Verdict(False) in outcomes or all(outcome == Verdict(True) for outcome in outcomes)


def _plan_outcomes(
    record: Record, question: Question, comparison: Comparison, inferred: Mapping[str, int]
) -> list[Outcome]:
    """Return the outcomes of `comparison`. `inferred` has the options that the model selected."""
    expected, answer, reference = comparison
    if expected == answer and not (record.choices and reference):
        return [Verdict(True)]
    if record.choices:
        expected_option = parse_option(expected, record.choices, reference=reference is not None)
        option = parse_option(answer, record.choices)
        if None not in (option, expected_option):
            return [Verdict(option == expected_option)]
        if expected_option is None:
            expected_option = inferred.get(expected)
        if option is None:
            option = inferred.get(answer)
        if (option, expected_option) != (None, None):
            return [Verdict(option == expected_option, is_certain=False)]
    return plan_comparison(question, parse_response(expected), parse_response(answer), record.texts)
