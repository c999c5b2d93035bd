"""Resolve the `baselines` option, whose entries are built-in names or a user's own objects."""

from collections.abc import Sequence
from typing import Any

from knot.attribution.protocol import Baseline
from knot.evaluation.baselines import validate_baselines
from knot.runtime.extensions import hash_extension, instantiate_target


def resolve_baselines(
    entries: Sequence[str | dict[str, Any] | Baseline],
) -> list[str | Baseline]:
    """Instantiate the `_target_`s in `entries`, and validate all baselines."""
    baselines = [instantiate_target(e) if isinstance(e, dict) else e for e in entries]
    validate_baselines(baselines)
    return baselines


def describe_baselines(baselines: Sequence[str | Baseline]) -> list[str]:
    """Return the baselines as a run's identity holds them."""
    return [
        baseline if isinstance(baseline, str) else f"{baseline.name} {hash_extension(baseline)}"
        for baseline in baselines
    ]
