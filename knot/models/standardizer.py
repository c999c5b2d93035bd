"""Input standardization, stored with the weights."""

import torch
from torch import Tensor, nn


class Standardizer(nn.Module):
    """Centres and scales inputs by the training set. Raw encoder states have very uneven scales."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit_statistics(self, rows: Tensor) -> None:
        deviation = rows.std(0, correction=0)
        self.mean.copy_(rows.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-5, deviation, 1.0))

    def forward(self, rows: Tensor) -> Tensor:
        # The limit keeps a feature that barely varied in training from swamping the rest.
        return ((rows - self.mean) / self.scale).clamp(-6, 6)
