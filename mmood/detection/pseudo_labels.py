"""From the teacher's outputs to pseudo boxes: decoding, suppression and thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.dist import all_reduce
from torch import Tensor, nn
from torchvision.ops import nms

from mmood.errors import InputError

from .boxes import IGNORED, PADDING, Boxes, take
from .dense import Dense, around_origin

MIN_PROBABILITY = 0.05
MAX_BOXES = 100


@dataclass
class Decoding:
    """How an FCOS teacher's outputs become boxes. The defaults are Unbiased Teacher v2's.

    Args:
        quality: Rank by the geometric mean of the class score and the centerness output, not by the class score alone.
        nms_iou: Of two boxes of a class that overlap by more, the worse is dropped.
        vote_iou: Each box becomes the weighted mean of its class's candidates that overlap it by more than this
            (Gidaris and Komodakis, ICCV 2015).
    """

    quality: bool = False
    nms_iou: float = 0.6
    vote_iou: float | None = None

    def scores(self, dense: Dense) -> Tensor:
        scores = dense.logits.sigmoid()
        return (scores * dense.centerness.sigmoid()[..., None]).sqrt() if self.quality else scores


def decode(dense: Dense, scores: Tensor, floor: float, candidates: int, how: Decoding | None = None) -> Boxes:
    """The best boxes of each image by `scores` (B, L, K), above `floor` and after class-wise NMS, best first.

    The only wait is one NMS for the whole batch. Boxes are not clipped. The paper takes its candidates level by
    level; here they are the best of the image.
    """
    (batch, _, classes), how = scores.shape, how or Decoding()
    scores = scores.masked_fill(dense.logits.sigmoid() <= MIN_PROBABILITY, 0).nan_to_num_(0).flatten(1)
    scores, pairs = scores.topk(min(candidates, scores.shape[1]), dim=1)
    places, labels = pairs // classes, pairs % classes
    points = dense.grid.points[places].repeat(1, 1, 2)
    corners = points + around_origin(take(dense.distances, places)) * dense.grid.strides[places]

    # Shift each image and each class to a place of its own. Candidates under the floor all become one box, which
    # NMS discards at no cost; removing them would be another wait.
    valid = scores > floor
    images = torch.arange(batch, device=labels.device)[:, None].expand_as(labels)
    apart = corners.double().clamp(-4e4, 4e4) + 1e5 * torch.stack([labels, images] * 2, dim=2)
    apart[..., :2].masked_fill_(~valid[..., None], -2e5)
    apart[..., 2:].masked_fill_(~valid[..., None], -1e5)
    survivors = nms(apart.flatten(0, 1), scores.flatten().double(), how.nms_iou)
    kept = torch.zeros_like(valid).flatten().index_fill_(0, survivors, True).view_as(valid) & valid

    best_scores, best = (scores * kept).topk(min(MAX_BOXES, scores.shape[1]), dim=1)
    best_corners, best_labels = take(corners, best), take(labels, best).masked_fill_(best_scores == 0, PADDING)
    if how.vote_iou is not None:
        with torch.autocast("cuda" if scores.is_cuda else "cpu", enabled=False):
            near = (bbox_overlaps(best_corners, corners) > how.vote_iou) & (best_labels[..., None] == labels[:, None])
            votes = near * (valid * scores**4)[:, None]
            total = votes.sum(dim=2, keepdim=True)
            best_corners = torch.where(total > 0, votes @ corners / total, best_corners)
    sigmas = None if dense.sigmas is None else take(dense.sigmas, take(places, best))
    return Boxes(best_corners, best_labels, best_scores, sigmas)


class FixedThreshold(nn.Module):
    """Keeps the pseudo boxes whose score is above one threshold."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.floor = threshold

    def forward(self, boxes: Boxes) -> Boxes:
        assert boxes.scores is not None
        return boxes._replace(labels=boxes.labels.masked_fill(boxes.scores <= self.floor, PADDING))


@MODELS.register_module()
class AdaptiveThresholds(nn.Module):
    """A threshold for each class, at which pseudo boxes are as frequent as a share of that class's true boxes.

    This is the idea of LabelMatch (Chen et al., CVPR 2022), with a running histogram of the teacher's scores in
    place of periodic passes over the unlabelled set. The true frequencies come from `ClassCountsHook`.

    Args:
        keep: Boxes are trained on down to the score at which there are `keep` times as many as expected.
        doubt: Those after them, down to `doubt` times as many, are treated as neither object nor background.
        minimum: No box under this score is trained on, however rare its class.
        window: The histogram's memory, in steps.
    """

    BINS = 200
    floor = MIN_PROBABILITY
    histogram: Tensor
    images: Tensor
    frequencies: Tensor | None

    def __init__(
        self, num_classes: int, keep: float = 0.6, doubt: float = 1.2, minimum: float = 0.2, window: int = 200
    ) -> None:
        super().__init__()
        self.keep, self.doubt, self.minimum, self.decay = keep, doubt, minimum, 1 - 1 / window
        self.register_buffer("histogram", torch.zeros(num_classes, self.BINS))
        self.register_buffer("images", torch.zeros(()))
        self.register_buffer("frequencies", None, persistent=False)

    def set_class_counts(self, counts: Mapping[str, float], images: int, device: torch.device) -> None:
        self.frequencies = torch.tensor(list(counts.values()), dtype=torch.float32, device=device) / images

    def thresholds(self, share: float) -> Tensor:
        """(K,) the lowest scores that let through no more than `share` times the expected number of boxes."""
        if self.frequencies is None:
            raise InputError(
                "AdaptiveThresholds has no class counts. Add dict(type='ClassCountsHook') to custom_hooks."
            )
        from_top = self.histogram.flip(1).cumsum(dim=1)
        return (from_top > share * self.images * self.frequencies[:, None]).sum(dim=1) / self.BINS

    def forward(self, boxes: Boxes) -> Boxes:
        assert boxes.scores is not None
        present, labels = boxes.labels >= 0, boxes.labels.clamp(min=0)
        if self.training:
            cells = labels * self.BINS + (boxes.scores * self.BINS).long().clamp(0, self.BINS - 1)
            seen = torch.zeros_like(self.histogram)
            seen.view(-1).index_add_(0, cells.flatten(), present.flatten().float())
            all_reduce(seen, op="mean")
            self.histogram.mul_(self.decay).add_(seen)
            self.images.mul_(self.decay).add_(len(labels))
        trusted = present & (boxes.scores >= self.thresholds(self.keep).clamp(min=self.minimum)[labels])
        doubted = present & (boxes.scores >= self.thresholds(self.doubt)[labels])
        return boxes._replace(labels=torch.where(trusted, labels, torch.where(doubted, IGNORED, PADDING)))
