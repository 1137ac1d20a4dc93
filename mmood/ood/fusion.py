"""The joint classifier's `default` score: evidence from its logits and from its features, added on one scale."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .rotation import TURNS, applied

# Deviations from its mean above which each cue stops counting. The logits rank images; the features catch outliers.
ENOUGH = (2.0, -1.0, 0.0)
MIN_DEVIATION = 1e-3  # As a share of the mean. Less would magnify float32 rounding, which varies with the hardware.


def class_logits(logits: Tensor, shares: Tensor) -> Tensor:
    """sum_y shares[y] (u(y, c | T_y x) - that view's mean logit), from logits u of (B, 4, 4C): (B, C).

    One is high only if the views agree on its class and show their rotation. Where rotation cannot be told, it falls
    back to the class's logit, whereas the probabilities of equations 6 and 7 lose their range.
    """
    centred = logits.double() - logits.double().mean(2, keepdim=True)
    return (applied(centred.unflatten(-1, (TURNS, -1))) * shares[:, None]).sum(1)


class FusedScore(nn.Module):
    """-sum max(0, t - z)^2 over three standardised cues z: any one can reject an image, and none can save it.

    The cues are the evidence, which is the largest of `class_logits`; the cosine between each view's features and a
    class's mean direction in that view, for the best class; and the features' mean magnitude. Each has its own t, in
    `ENOUGH`. Until `fit`, the score is the evidence alone.

    Args:
        shares: (4,) the weight of each view in these means.
    """

    shares: Tensor
    enough: Tensor
    directions: Tensor
    means: Tensor
    scales: Tensor

    def __init__(self, num_classes: int, dim: int, shares: Tensor) -> None:
        super().__init__()
        self.register_buffer("shares", shares.double(), persistent=False)
        self.register_buffer("enough", torch.tensor(ENOUGH, dtype=torch.float64), persistent=False)
        self.register_buffer("directions", torch.zeros(num_classes, TURNS, dim, dtype=torch.float64))
        self.register_buffer("means", self.directions.new_zeros(3))
        self.register_buffer("scales", self.directions.new_zeros(3))

    def forget(self) -> None:
        """Training has moved the features, so what was fitted no longer holds."""
        self.scales.zero_()

    def _cues(self, evidence: Tensor, features: Tensor) -> Tensor:
        features = features.double()
        cosines = (F.normalize(features, dim=2) * self.shares[:, None]).flatten(1) @ self.directions.flatten(1).T
        return torch.stack([evidence, cosines.amax(1), (features.abs().mean(2) * self.shares).sum(1)], dim=1)

    def fit(self, evidence: Tensor, features: Tensor, labels: Tensor) -> None:
        """Fit on training images: their evidence (N,), the features of their views (N, 4, D) and labels."""
        sums = torch.zeros_like(self.directions).index_add_(0, labels, F.normalize(features.double(), dim=2))
        self.directions.copy_(F.normalize(sums, dim=2))
        deviations, means = torch.std_mean(self._cues(evidence, features), dim=0, correction=0)
        self.means.copy_(means)
        self.scales.copy_(1 / deviations.clamp(min=MIN_DEVIATION * means.abs() + 1e-12))

    def forward(self, evidence: Tensor, features: Tensor) -> Tensor:
        shortfalls = (self.enough - (self._cues(evidence, features) - self.means) * self.scales).clamp(min=0)
        return torch.where(self.scales[0] > 0, -shortfalls.square().sum(1), evidence)
