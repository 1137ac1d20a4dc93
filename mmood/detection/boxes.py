"""The boxes of a whole batch as tensors of fixed shape, so that nothing has to be counted on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PADDING = -1
IGNORED = -2


class Boxes(NamedTuple):
    """M slots for each of B images.

    Attributes:
        corners: (B, M, 4) as x1, y1, x2, y2 in pixels.
        labels: (B, M). A class; `IGNORED` for a region that is neither object nor background; `PADDING` for no box.
        scores: (B, M), the teacher's confidence in a pseudo box.
        sigmas: (B, M, 4), the teacher's uncertainty about each side.
    """

    corners: Tensor
    labels: Tensor
    scores: Tensor | None = None
    sigmas: Tensor | None = None


def pad_instances(batch: Sequence[InstanceData]) -> Boxes:
    """Join mmdet's per-image boxes. There is always at least one slot."""

    def padded(parts: list[Tensor], fill: int) -> Tensor:
        spare = parts[0].new_zeros((1, *parts[0].shape[1:]))
        return pad_sequence([*parts, spare], batch_first=True, padding_value=fill)[:-1]

    return Boxes(
        padded([get_box_tensor(one.bboxes).float() for one in batch], 0),
        padded([one.labels for one in batch], PADDING),
        padded([one.scores.float() for one in batch], 0) if "scores" in batch[0] else None,
    )


def split_instances(boxes: Boxes) -> list[InstanceData]:
    """The inverse of `pad_instances`, without ignored regions. Makes the host wait."""
    kept = (boxes.labels >= 0) & (areas(boxes.corners) > 0)
    return [
        InstanceData(bboxes=corners[keep], labels=labels[keep])
        for corners, labels, keep in zip(boxes.corners, boxes.labels, kept)
    ]


def join(batches: Sequence[Boxes], dim: int = 0) -> Boxes:
    """One batch from several with the same fields: their images (dim 0), or their slots (dim 1)."""
    return Boxes(*(None if parts[0] is None else torch.cat(parts, dim) for parts in zip(*batches)))  # type: ignore[arg-type]


def areas(corners: Any) -> Any:
    return (corners[..., 2] - corners[..., 0]) * (corners[..., 3] - corners[..., 1])


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[b, index[b, i]]`, for values of shape (B, N) or (B, N, C)."""
    if values.dim() == 3:
        index = index[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, index)


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """A mask that is all false for a label outside the classes. `F.one_hot` would read the labels back to check."""
    return labels[..., None] == torch.arange(num_classes, device=labels.device)
