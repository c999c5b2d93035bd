"""Heads that turn unit states into the sensitivity of removed subsets.

`forward` takes states [B, N, width], gates [B, N], which are 0 on padding, and removed [B, S, N]
bool. It returns the predicted sensitivities [B, S] and the individual unit effects [B, N].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

EPSILON = 1e-6

# A custom head's class. It is called with the width of the states and its keyword arguments.
HeadFactory = Callable[..., nn.Module]


def compute_noisy_or(coverage: Tensor, removed: Tensor) -> Tensor:
    """Eq. 19: [B, S, R] from coverage [B, N, R]."""
    # A saturated sigmoid is exactly 1, whose log would turn the kept units' zeros into NaN.
    log_miss = torch.log1p(-coverage.clamp(max=1 - EPSILON))
    return -torch.expm1(removed.to(log_miss.dtype) @ log_miss)


class CoverageHead(nn.Module):
    """Latent factor coverage, Eqs. 17-22."""

    def __init__(self, width: int, factors: int) -> None:
        super().__init__()
        self.factors = nn.Linear(width, factors)
        self.beta = nn.Parameter(torch.zeros(factors))
        self.omega = nn.Parameter(torch.tensor(math.log(math.e - 1)))  # gamma starts at 1

    def _calibrate_coverage(self, covered: Tensor) -> Tensor:
        kappa = covered @ self.beta.softmax(0)
        return torch.sigmoid(nn.functional.softplus(self.omega) * torch.logit(kappa, EPSILON))

    def forward(self, states: Tensor, gates: Tensor, removed: Tensor) -> tuple[Tensor, Tensor]:
        coverage = gates[..., None] * torch.sigmoid(self.factors(states))
        subsets = self._calibrate_coverage(compute_noisy_or(coverage, removed))
        return subsets * removed.any(-1), self._calibrate_coverage(coverage)


class Factors(NamedTuple):
    """The factors that an answer requires, and the units that supply them, as probabilities."""

    coverage: Tensor  # [B, N, R], that the unit supplies the factor
    need: Tensor  # [B, R], that the answer changes once nothing supplies it
    rivals: Tensor  # [B, N], that the unit offers another answer
    contested: Tensor  # [B, R], that the factor matters only while such a unit is kept

    def compute_sensitivity(self, removed: Tensor) -> Tensor:
        lost = (1 - compute_noisy_or(self.coverage, ~removed)) * compute_noisy_or(
            self.coverage, removed
        )
        unopposed = 1 - compute_noisy_or(self.rivals[..., None], ~removed)
        need = self.need[:, None] * (1 - self.contested[:, None] * unopposed)
        return -torch.expm1(torch.log1p(-(need * lost).clamp(max=1 - EPSILON)).sum(-1))


class TwoSidedHead(nn.Module):
    """A factor is lost when a removed unit covers it and no kept unit does."""

    def __init__(self, width: int, factors: int, rivals: bool) -> None:
        super().__init__()
        self.coverage = nn.Linear(width, factors)
        self.need = nn.Linear(width, factors)
        self.rivals = nn.Linear(width, 1) if rivals else None
        self.contested = nn.Linear(width, factors) if rivals else None
        with torch.no_grad():
            # Different biases break the symmetry between the factors.
            self.coverage.bias.copy_(torch.linspace(-3, 2, factors))
            self.need.bias.fill_(-math.log(factors) / 2)

    def compute_factors(self, states: Tensor, gates: Tensor) -> Factors:
        pooled = (gates[:, None] @ states)[:, 0] / gates.sum(1, keepdim=True).clamp(min=EPSILON)
        coverage = gates[..., None] * torch.sigmoid(self.coverage(states))
        need = torch.sigmoid(self.need(pooled))
        if self.rivals is None or self.contested is None:
            return Factors(coverage, need, 0 * gates, 0 * need)
        rivals = (gates > 0) * torch.sigmoid(self.rivals(states)[..., 0] - 1)
        return Factors(coverage, need, rivals, torch.sigmoid(self.contested(pooled)))

    def forward(self, states: Tensor, gates: Tensor, removed: Tensor) -> tuple[Tensor, Tensor]:
        """Individual effects are returned as 0, which is their value for duplicate units."""
        return self.compute_factors(states, gates).compute_sensitivity(removed), 0 * gates


class AdditiveHead(nn.Module):
    """Unit effects plus pair interactions, Eq. 41: the ablation without latent factors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.effect = nn.Linear(width, 1)
        self.pair = nn.Sequential(nn.Linear(4 * width, 64), nn.GELU(), output := nn.Linear(64, 1))
        # Sums that start outside [0, 1] are clipped, and would get no gradient.
        nn.init.constant_(self.effect.bias, -2.0)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)

    def forward(self, states: Tensor, gates: Tensor, removed: Tensor) -> tuple[Tensor, Tensor]:
        effects = gates * torch.sigmoid(self.effect(states)).squeeze(-1)
        left, right = torch.broadcast_tensors(states[:, :, None], states[:, None])
        raw = self.pair(torch.cat([left, right, (left - right).abs(), left * right], -1))[..., 0]
        roots = gates.clamp(min=EPSILON**2).sqrt()
        pairs = ((raw + raw.mT) / 2 * roots[:, :, None] * roots[:, None]).triu(1)
        is_removed = removed.to(states.dtype)
        total = ((effects[:, None] + is_removed @ pairs) * is_removed).sum(-1)
        return total.clamp(0, 1), effects
