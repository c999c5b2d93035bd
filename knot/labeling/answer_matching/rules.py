"""The rules of answer matching: settle what is certain, and plan NLI checks for the rest."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import regex

from knot.labeling.answer_matching.claims import Claim, extract_stems
from knot.labeling.answer_matching.language import ENGLISH, split_polarity
from knot.labeling.answer_matching.lexical import (
    has_hedge,
    infer_polarity,
    is_grade_replaced,
    is_negated_or_hedged,
    is_new_name,
    is_number_reassigned,
    is_short_form,
    match_phrase,
)
from knot.labeling.answer_matching.markup import extract_statement_texts, is_code_changed
from knot.labeling.answer_matching.names import (
    Name,
    expand_acronyms,
    find_acronym_expansions,
)
from knot.labeling.answer_matching.normalization import (
    MAX_CANDIDATES,
    Segment,
    Value,
    ValueIndex,
    Vocabulary,
    get_values,
    join_segments,
    segment_values,
)
from knot.labeling.answer_matching.outcomes import (
    EntailmentCheck,
    Outcome,
    Verdict,
    is_long_comparison,
)
from knot.labeling.answer_matching.quantities import SPELLED_NUMBER_LANGUAGES, Quantity
from knot.labeling.answer_matching.questions import Question
from knot.labeling.answer_matching.required_statements import select_required_statements
from knot.text.response_parser import ParsedResponse
from knot.text.tokenization import STOPWORDS, is_number, split_into_chunks

_MAX_CLAIM_WORDS = 80
_MAX_RELATED_CLAIMS = 3
_MIN_PREMISE_CLAIMS = 2
_MAX_PREMISE_CLAIMS = 12
_MAX_PREMISE_WORDS = 80
_MAX_COUNT = 12
_MIN_STEM_RECALL = 0.8

# The entailment probability that a claim needs, by how much lexical evidence supports it.
_POLARITY_THRESHOLD = 0.02
_LOW_THRESHOLD = 0.1
_DEFAULT_THRESHOLD = 0.5
_HIGH_THRESHOLD = 0.9
_SYNONYM_THRESHOLD = 0.95

_CARDINAL = regex.compile(r"(?<!\S)\d+(?!\S)")
_COMPARISON = regex.compile(r" (?:than|before|after) ")
_PERSON_QUESTION = regex.compile(r"(?i)\bwhom?\b")
_LOCATION_QUESTION = regex.compile(r"(?i)\b(?:where|city|town|village|capital|place|location)\b")
_DESCRIBED_PERSON = regex.compile(
    r"(?i:the|an?) (?:\w+ ){0,2}(?!(?:is|was|of|by)\b)\p{Ll}+,? (\p{Lu}\S*(?: \p{Lu}\S*){1,3})"
)
_LOCATION_WITH_REGION = regex.compile(
    r"(?:[Ii]n )?(\p{Lu}\w*(?: \p{Lu}\w*){0,3}), \p{Lu}\w*(?: \p{Lu}\w*){0,3}\.?"
)


@dataclass(frozen=True)
class _Assertions:
    """A leading yes or no, and the statements after it as segments."""

    polarity: bool | None
    statements: list[tuple[Segment, ...]]


def _extract_assertions(
    parsed: ParsedResponse, question: Question, expansions: dict[str, str]
) -> _Assertions:
    texts = list(extract_statement_texts(parsed))
    polarity, texts[0] = split_polarity(texts[0])
    chunks = [chunk for text in texts for chunk in split_into_chunks(text, _MAX_CLAIM_WORDS)]
    if "version" in question.text.casefold():  # Version 2.10 is not the number 2.1.
        chunks = [regex.sub(r"^(?=\d{1,4}\.\d)", "version ", chunk) for chunk in chunks]
    if question.has_alternatives:
        chunks = [_remove_rejected_alternative(chunk, question) for chunk in chunks]
    return _Assertions(
        polarity,
        [segment_values(expand_acronyms(chunk, expansions), question.language) for chunk in chunks],
    )


def _remove_rejected_alternative(text: str, question: Question) -> str:
    """Reduce "Orrin is older than Belmar" to "Orrin is older" if the question offers both."""
    choice, *rejected = _COMPARISON.split(text, maxsplit=1)
    stems = set(extract_stems("".join(rejected), question.language))
    is_offered = stems and stems <= set(extract_stems(question.text, question.language))
    return choice if is_offered else text


def _remove_apposition(text: str, question: Question, units: Sequence[str]) -> str:
    """Reduce "the engineer Mara Voss" and "Lyon, France" to the name that is the answer."""
    if (match := _DESCRIBED_PERSON.fullmatch(text)) and _PERSON_QUESTION.search(question.text):
        return match[1]
    if match := _LOCATION_WITH_REGION.fullmatch(text):
        phrase = text.rstrip(".")
        if _LOCATION_QUESTION.search(question.text) or any(f"{phrase}." in unit for unit in units):
            return match[1]
    return text


class _Answer:
    """An answer in the response's vocabulary, against which the response's claims are checked."""

    def __init__(self, assertions: _Assertions, vocabulary: Vocabulary, question: Question) -> None:
        self._question = question
        self._response_statements = {claim.tokens for claim in vocabulary.claims}
        self._known_stems = question.stems.union(*(claim.stems for claim in vocabulary.claims))
        claims = [
            Claim(
                vocabulary.normalize_names(vocabulary.normalize_values(segments)), question.language
            )
            for segments in assertions.statements
        ]
        # Statements with no word of the response or the question must not affect the rules.
        self._claims = [c for c in claims if not c.stems.isdisjoint(self._known_stems)] or claims
        self._unrelated_claims = [c for c in claims if c.stems.isdisjoint(self._known_stems)]
        if len(self._claims) == len(claims):
            self._unrelated_claims = []
        self._is_excerpt = all(claim.tokens in self._response_statements for claim in claims)
        self.polarity = assertions.polarity
        self._values = ValueIndex(v for s in assertions.statements for v in get_values(s))
        self._token_sequences = {claim.tokens for claim in self._claims}
        self._claim_indices: defaultdict[str, list[int]] = defaultdict(list)
        for index, claim in enumerate(self._claims):
            for stem in claim.stems:
                self._claim_indices[stem].append(index)
        self._has_other_values = not all(
            vocabulary.values.covers(value) or question.values.covers(value)
            for value in self._values.values
        )

    def _rank_claims(self, claim: Claim) -> list[int]:
        """Return the indices of the claims that share the rarest stems with `claim`, best first."""
        scores: defaultdict[int, float] = defaultdict(float)
        for stem in sorted(claim.stems):
            indices = self._claim_indices.get(stem, [])
            for index in indices[:MAX_CANDIDATES]:
                scores[index] += 1 / len(indices)
        for index in range(min(len(self._claims), _MAX_PREMISE_CLAIMS)):
            scores[index] += 0
        return heapq.nlargest(_MAX_PREMISE_CLAIMS, scores, key=scores.__getitem__)

    def _find_related_claims(self, claim: Claim) -> list[Claim]:
        return [self._claims[i] for i in sorted(self._rank_claims(claim)[:_MAX_RELATED_CLAIMS])]

    def _select_premise(self, claim: Claim) -> list[Claim]:
        """Return the claims most related to `claim`, up to `_MAX_PREMISE_WORDS` words."""
        indices = self._rank_claims(claim)
        # A statement that both texts share accounts for itself, and would distract the model.
        unshared = [i for i in indices if self._claims[i].tokens not in self._response_statements]
        if any(not claim.stems.isdisjoint(self._claims[i].stems) for i in unshared):
            indices = unshared
        # If most words are missing, a statement in entirely other words may be the paraphrase.
        new_stems, unrelated = self._get_new_stems(claim), []
        if 2 * sum(stem in self._claim_indices for stem in new_stems) < len(new_stems):
            unrelated = self._unrelated_claims[:_MAX_RELATED_CLAIMS]
        word_counts = accumulate(len(self._claims[i].tokens) for i in indices)
        count = max(_MIN_PREMISE_CLAIMS, sum(total <= _MAX_PREMISE_WORDS for total in word_counts))
        return [*(self._claims[i] for i in sorted(indices[:count])), *unrelated]

    def _get_new_stems(self, claim: Claim) -> frozenset[str]:
        return (claim.stems - self._question.stems) or claim.stems

    def check_polarity(self, polarity: bool) -> Outcome:
        """Check that the answer says yes (`polarity` is True) or no to the question."""
        question = self._question
        answer_polarity = self.polarity
        if answer_polarity is None:
            answer_polarity = infer_polarity(self._claims[0], question)
        if answer_polarity is not None:
            return Verdict(answer_polarity == polarity, is_certain=self.polarity is not None)
        hypothesis = question.affirmation or question.text.strip("¿?\uff1f؟吗 ")
        related = self._find_related_claims(Claim(hypothesis, question.language))
        premise = " ".join(claim.text for claim in related)
        if has_hedge(premise):
            return Verdict(False, is_certain=False)
        return _plan_polarity_check(premise, hypothesis, polarity, related[0].is_negated)

    def check_value(self, value: Value) -> Verdict | None:
        """Return a verdict if the answer lacks `value` and cannot have paraphrased it."""
        if self._values.covers(value) or self._question.values.covers(value):
            return None
        # "Two ports: 80 and 443" keeps its count without the number, and "twice" is "two times".
        is_count = isinstance(value, Quantity) and not value.unit
        is_count = is_count and value.text.isdigit() and int(value.text) <= _MAX_COUNT
        is_readable = self._question.language in SPELLED_NUMBER_LANGUAGES
        if self._has_other_values or (is_readable and not is_count):
            return Verdict(False, is_certain=self._has_other_values)
        return None

    def check_claim(self, claim: Claim) -> Outcome:
        """Check that the answer preserves `claim`."""
        if claim.tokens in self._token_sequences:
            return Verdict(True)
        related = self._find_related_claims(claim)
        missing_names = [name for name in claim.names if not self._has_name(name)]
        if claim.is_fragment and any(len(name.words) > 1 for name in missing_names):
            return Verdict(False, is_certain=False)
        new_stems = self._get_new_stems(claim)
        clauses = [
            clause
            for statement in related
            for clause in statement.clauses
            if not new_stems.isdisjoint(clause.stems)
        ]
        if (
            is_negated_or_hedged(claim, clauses, new_stems)
            or is_number_reassigned(claim, related)
            or is_grade_replaced(claim, related)
        ):
            return Verdict(False, is_certain=False)
        matches = {match_phrase(statement, claim, self._question) for statement in related} - {None}
        if matches:
            return Verdict(True in matches, is_certain=False)
        if len(self._claims) == 1 and is_short_form(self._claims[0], claim, self._question):
            return Verdict(True, is_certain=False)
        check = self._plan_entailment(claim, self._select_premise(claim))
        if self._is_excerpt and len(self._get_new_stems(claim) - self._claim_indices.keys()) > 1:
            return Verdict(False, is_certain=False)  # The answer only deleted the statement.
        is_phrase = claim.is_fragment and claim.language == ENGLISH
        numbers = _CARDINAL.findall(claim.text) if is_phrase else []
        if missing_names or any(number not in self._claim_indices for number in numbers):
            # Only a synonym can preserve these: "Britain" for "UK", "a pair" for "2".
            return check._replace(threshold=_SYNONYM_THRESHOLD, fallback=False)
        return check

    def check_restatement(self, claim: Claim) -> Outcome | None:
        """Check a claim that only says yes or no in other words against the answer's yes or no."""
        question = self._question
        if self.polarity is None:
            return None
        if (polarity := infer_polarity(claim, question)) is not None:
            return Verdict(polarity == self.polarity, is_certain=False)
        # "It is closed" replaces a word of "Is it open?", and "It is open in May" adds one.
        new_stems = claim.stems - question.stems
        is_replacement = len(new_stems) == 1 and not question.predicate_stems <= claim.stems
        is_replacement &= not any(map(is_number, new_stems))
        is_replacement &= not (claim.is_fragment and claim.tokens[0] in STOPWORDS)  # "In May".
        is_replacement &= not any(is_new_name(name, question) for name in claim.names)
        is_polarity_only = all(statement.stems <= question.stems for statement in self._claims)
        if question.affirmation and is_replacement and is_polarity_only:
            return _plan_polarity_check(
                claim.text, question.affirmation, self.polarity, claim.is_negated
            )
        return None

    def _has_name(self, name: Name) -> bool:
        if self._question.language != ENGLISH:  # Other languages inflect names or capitalize nouns.
            return True
        stems = extract_stems(" ".join(name.words), ENGLISH)
        return all(stem in self._claim_indices or stem in self._question.stems for stem in stems)

    def _plan_entailment(self, claim: Claim, related: Sequence[Claim]) -> EntailmentCheck:
        question = self._question
        premise_stems = frozenset().union(*(statement.stems for statement in related))
        new_stems = self._get_new_stems(claim)
        missing_stems = new_stems - premise_stems
        has_other_words = bool(premise_stems - self._known_stems)
        is_long = is_long_comparison(claim.text, *(statement.text for statement in related))
        threshold = _DEFAULT_THRESHOLD
        if claim.stems <= premise_stems or not (missing_stems or has_other_words):
            threshold = _LOW_THRESHOLD
        elif not has_other_words and not any(statement.is_fragment for statement in related):
            threshold = _HIGH_THRESHOLD
        sentences = _format_claims(related)
        if self.polarity is not None:
            implied = question.affirmation if self.polarity else question.denial
            sentences.insert(0, implied or ("Yes." if self.polarity else "No."))
        is_negated = self.polarity is False or any(statement.is_negated for statement in related)
        fallback = len(missing_stems) <= (1 - _MIN_STEM_RECALL) * len(new_stems)
        fallback &= is_negated or not claim.is_negated
        premise = " ".join([question.text, *sentences])
        return EntailmentCheck(premise, _format_claims([claim])[0], threshold, fallback, is_long)


def _plan_polarity_check(
    premise: str, affirmation: str, polarity: bool, is_negated: bool
) -> EntailmentCheck:
    """Return the check that `premise` entails (`polarity` is True) or contradicts `affirmation`."""
    threshold = _POLARITY_THRESHOLD if polarity else _DEFAULT_THRESHOLD
    fallback, is_long = is_negated != polarity, is_long_comparison(premise)
    return EntailmentCheck(premise, affirmation, threshold, fallback, is_long, not polarity)


def _format_claims(claims: Sequence[Claim]) -> list[str]:
    """Return `claims` as sentences. Consecutive phrases become one "The answer is: ..."."""
    if any(claim.language != ENGLISH for claim in claims):
        return [claim.text for claim in claims]
    sentences = []
    for is_phrase, group in groupby(claims, lambda c: c.is_fragment and ": " not in c.text):
        texts = [claim.text.rstrip(".") for claim in group]
        sentences += [f"The answer is: {', '.join(texts)}"] if is_phrase else texts
    return [f"{sentence}." for sentence in sentences]


def _split_claims(text: str, question: Question, units: Sequence[str]) -> list[Claim]:
    claim = Claim(_remove_apposition(text, question, units), question.language)
    return claim.items if claim.is_fragment and ": " not in text else [claim]


def plan_comparison(
    question: Question, response: ParsedResponse, answer: ParsedResponse, units: Sequence[str] = ()
) -> list[Outcome]:
    """Return the outcomes that must all hold for `answer` to preserve `response`.

    Args:
        question: The question that both texts answer.
        response: The text whose statements must be preserved.
        answer: The text that must preserve them. It may add detail.
        units: The record's passages, which tell "Lyon, France" from a list of two names.
    """
    if response.kind != "answer" or answer.kind != "answer":
        return [Verdict(response.kind != "answer" and answer.kind != "answer")]
    if response.asserted_text == answer.asserted_text:
        return [Verdict(True)]
    if is_code_changed(response, answer):
        return [Verdict(False, is_certain=False)]
    response = select_required_statements(question, response, answer, units)
    expansions = find_acronym_expansions(f"{answer.asserted_text}\n{response.asserted_text}")
    required = _extract_assertions(response, question, expansions)
    vocabulary = Vocabulary.from_statements(required.statements, question.language)
    provided = _extract_assertions(answer, question, expansions)
    target = _Answer(provided, vocabulary, question)
    verbatim_statements = set(provided.statements)
    outcomes: list[Outcome] = []
    if required.polarity is not None and (target.polarity is not None or not required.statements):
        outcomes.append(target.check_polarity(required.polarity))
    for segments in required.statements:
        if segments in verbatim_statements:
            continue
        outcomes += filter(None, map(target.check_value, get_values(segments)))
        is_only_statement = len(required.statements) == 1
        for claim in _split_claims(
            join_segments(segments), question, units if is_only_statement else ()
        ):
            if required.polarity is not None and infer_polarity(claim, question) is not None:
                outcomes.append(target.check_polarity(required.polarity))  # "No, it is not."
            else:
                outcomes.append(target.check_restatement(claim) or target.check_claim(claim))
    return outcomes
