"""Whether the units support a statement."""

from typing import NamedTuple


class Support(NamedTuple):
    """The support of one statement.

    Attributes:
        probability: that the units support it; 1 if it makes no claim.
        reason: why it is unsupported, as a short phrase; None if `probability` is at least 0.5.
        is_claim: False for a greeting, a lead-in or a refusal.
    """

    probability: float
    reason: str | None = None
    is_claim: bool = True
