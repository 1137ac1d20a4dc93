"""An FCOS head's outputs and losses over all levels and images at once, with masks in place of indexing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models.dense_heads import FCOSHead
from mmdet.utils import reduce_mean
from torch import Tensor

from .assignment import Grid, Targets, assign, make_grid
from .boxes import IGNORED, Boxes, one_hot
from .losses import negative_power_log_likelihood, smoothed_overlap


class Dense(NamedTuple):
    """Float32 predictions at the L locations of `grid`.

    Attributes:
        logits: (B, L, K).
        distances: (B, L, 4) to the left, top, right and bottom side, in strides.
        centerness: (B, L) logits.
        sigmas: (B, L, 4), the standard deviation of each distance, if the head predicts it.
    """

    grid: Grid
    logits: Tensor
    distances: Tensor
    centerness: Tensor
    sigmas: Tensor | None = None

    def split(self, count: int) -> tuple["Dense", "Dense"]:
        """The first `count` images, and the others."""
        sizes = [count, len(self.logits) - count]
        halves = [(None, None) if part is None else part.split(sizes) for part in self[1:]]
        first, second = (Dense(self.grid, *parts) for parts in zip(*halves))
        return first, second


def head_grid(head: FCOSHead, maps: Sequence[Tensor]) -> Grid:
    shapes = tuple(tuple(map(int, level.shape[2:])) for level in maps)
    return make_grid(shapes, tuple(head.strides), tuple(map(tuple, head.regress_ranges)), maps[0].device)


def flatten(maps: Sequence[Tensor]) -> Tensor:
    """(B, C, H, W) for each level to (B, L, C)."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1).float()


def dense_outputs(head: FCOSHead, features: Sequence[Tensor]) -> Dense:
    if hasattr(head, "forward_dense"):
        return head.forward_dense(features)
    grid = head_grid(head, features)
    logits, distances, centerness = map(flatten, head(features))
    in_strides = head.norm_on_bbox and head.training  # The stock head changes its unit with its mode.
    return Dense(grid, logits, distances if in_strides else distances / grid.strides, centerness[..., 0])


def dense_targets(head: FCOSHead, dense: Dense, boxes: Boxes) -> Targets:
    return assign(dense.grid, boxes, head.center_sample_radius if head.center_sampling else None)


def around_origin(distances: Tensor) -> Tensor:
    """Distances to the four sides as the corners of a box around (0, 0)."""
    return torch.cat([-distances[..., :2], distances[..., 2:]], dim=-1)


def dense_losses(
    head: FCOSHead,
    dense: Dense,
    targets: Targets,
    regress: bool = True,
    uncertainty: bool = True,
    trust: Tensor | None = None,
) -> dict[str, Tensor]:
    """FCOS's three losses, through the head's own loss modules, and the uncertainty loss if there are sigmas.

    With N positives and centerness targets c, the class and centerness terms are divided by N and the box term is
    the c-weighted mean. N and the sum of c are averaged over ranks. The uncertainty term is this rank's mean.
    `trust` (K,) scales each class's part of the class term, on objects and on background alike.
    """
    labels, goal = targets.labels.flatten(), targets.distances.flatten(0, 1)
    positive = labels >= 0
    shorter, longer = torch.minimum(goal[:, :2], goal[:, 2:]), torch.maximum(goal[:, :2], goal[:, 2:])
    ratios = shorter / longer
    centerness = (ratios[:, 0] * ratios[:, 1]).sqrt() * positive
    local = torch.stack([positive.sum(), centerness.sum()])
    count, mass = reduce_mean(local)
    count = count.clamp(min=1)

    distances = torch.where(positive[:, None], dense.distances.flatten(0, 1), 1.0)
    predicted, wanted = around_origin(distances), around_origin(goal)
    with torch.no_grad():
        iou = smoothed_overlap(predicted, wanted)[0] * positive
    quality = centerness
    if getattr(head, "quality", "centerness") == "iou":
        quality = iou
    classes = one_hot(labels, head.num_classes)
    counted = (labels != IGNORED).float()
    if trust is not None:
        counted = counted[:, None] * trust
    focal = head.loss_cls(dense.logits.flatten(0, 1), classes, counted, reduction_override="sum")
    centred = head.loss_centerness(dense.centerness.reshape(-1, 1), quality[:, None], reduction_override="none")
    losses = dict(loss_cls=focal / count, loss_centerness=(centred[:, 0] * positive).sum() / count)
    if regress:
        overlap = head.loss_bbox(predicted, wanted, reduction_override="none")
        losses["loss_bbox"] = (overlap * centerness).sum() / mass.clamp(min=1e-6)
    if uncertainty and dense.sigmas is not None:
        surprise = negative_power_log_likelihood(goal - distances, dense.sigmas.flatten(0, 1), iou)
        losses["loss_uncertainty"] = head.uncertainty_weight * surprise.sum() / local[0].clamp(min=1)
    return losses
