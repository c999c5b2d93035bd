"""The result of applying the rules to one claim: a verdict, or a check for the NLI model."""

from typing import NamedTuple

_MAX_SHORT_WORDS = 9


def is_long_comparison(*texts: str) -> bool:
    """Return whether `texts` together have more words than two short phrases."""
    return sum(len(text.split()) for text in texts) > _MAX_SHORT_WORDS


class Verdict(NamedTuple):
    """Whether a claim is preserved. If not `is_certain`, a judge may overrule it."""

    is_preserved: bool
    is_certain: bool = True


class EntailmentCheck(NamedTuple):
    """A claim for the NLI model.

    The claim is preserved if the probability of entailment (of contradiction, if
    `expects_contradiction`) reaches `threshold`. Without a model, `fallback` is the result.
    `is_long` selects the model for sentences.
    """

    premise: str
    hypothesis: str
    threshold: float
    fallback: bool
    is_long: bool
    expects_contradiction: bool = False

    def is_satisfied(self, entailment: float, contradiction: float) -> bool:
        """Return whether the model's two probabilities preserve the claim."""
        if self.expects_contradiction:
            entailment, contradiction = contradiction, entailment
        return entailment >= max(self.threshold, contradiction)


type Outcome = Verdict | EntailmentCheck
