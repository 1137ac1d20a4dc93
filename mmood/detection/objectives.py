"""How each kind of detector makes pseudo boxes and learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.models.dense_heads import AnchorFreeHead, AnchorHead, FCOSHead, YOLOXHead
from mmdet.models.detectors import SingleStageDetector
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from mmood.errors import InputError

from .boxes import PADDING, Boxes, pad_instances, split_instances
from .dense import Dense, dense_losses, dense_outputs, dense_targets
from .head import UncertaintyFCOSHead
from .listening import Listening, side_loss, without_surpassed
from .pseudo_labels import Decoding, decode

Terms = dict[str, Tensor]


@dataclass
class FCOSObjective:
    """The whole-batch path, for `FCOSHead` and `UncertaintyFCOSHead`."""

    candidates: int
    regress: bool
    decoding: Decoding
    listening: Listening | None = None
    trust: Tensor | None = None

    def pseudo_boxes(self, teacher: SingleStageDetector, inputs: Tensor, floor: float) -> list[Boxes]:
        """The best boxes; for the uncertainty rule, also the best by sqrt(class score * (1 - sigma))."""
        dense = dense_outputs(teacher.bbox_head, teacher.extract_feat(inputs))
        scores = self.decoding.scores(dense)
        if not (self.listening and self.listening.rule == "uncertainty" and dense.sigmas is not None):
            return [decode(dense, scores, floor, self.candidates, self.decoding)]
        certain = (dense.logits.sigmoid() * (1 - dense.sigmas.mean(dim=2, keepdim=True))).sqrt()
        certain = certain.masked_fill(certain <= self.listening.threshold, 0)
        twice = Dense(dense.grid, *(torch.cat([part, part]) for part in dense[1:]))  # type: ignore[list-item]
        ranked = torch.cat([scores.masked_fill(scores <= floor, 0), certain])
        both = decode(twice, ranked, 0, self.candidates, self.decoding)
        return [Boxes(*parts) for parts in zip(*(part.chunk(2) for part in both))]  # type: ignore[union-attr]

    def terms(
        self, student: SingleStageDetector, inputs: Tensor, boxes: Boxes, pseudo: Sequence[Boxes]
    ) -> tuple[Terms, Terms]:
        """The supervised and the unsupervised terms. `inputs` holds the labelled images first."""
        head = student.bbox_head
        dense = dense_outputs(head, student.extract_feat(inputs))
        if not pseudo:
            return dense_losses(head, dense, dense_targets(head, dense, boxes)), {}
        labelled, unlabelled = dense.split(len(boxes.labels))
        supervised = dense_losses(head, labelled, dense_targets(head, labelled, boxes))

        targets, extra = dense_targets(head, unlabelled, pseudo[0]), {}
        if self.listening and self.listening.rule == "score":
            offered = targets.labels >= 0
            targets = without_surpassed(unlabelled, targets, pseudo[0])
            extra = self._listen(unlabelled, targets, (targets.labels >= 0)[..., None].expand(-1, -1, 4), offered)
        elif self.listening and len(pseudo) == 2:
            sides = dense_targets(head, unlabelled, pseudo[1])
            extra = self._listen(
                unlabelled, sides, self.listening.sides(unlabelled, sides, pseudo[1]), sides.labels >= 0
            )
        taught = dense_losses(head, unlabelled, targets, self.regress, uncertainty=False, trust=self.trust)
        return supervised, taught | extra

    @staticmethod
    def _listen(student: Dense, targets: Any, selected: Tensor, offered: Tensor) -> Terms:
        terms = dict(selected_share=selected.sum() / (4 * offered.sum()).clamp(min=1))
        return terms if student.sigmas is None else terms | dict(loss_sides=side_loss(student, targets, selected))


@dataclass
class PlainObjective:
    """Any other single-stage detector: its own `predict` makes the pseudo boxes, and its own `loss` learns them."""

    def pseudo_boxes(self, teacher: SingleStageDetector, inputs: Tensor, floor: float) -> list[Boxes]:
        found = teacher.bbox_head.predict(teacher.extract_feat(inputs), [_sample(inputs) for _ in inputs])
        boxes = pad_instances(found)
        assert boxes.scores is not None
        return [boxes._replace(labels=boxes.labels.masked_fill(boxes.scores <= floor, PADDING))]

    def terms(
        self, student: SingleStageDetector, inputs: Tensor, boxes: Boxes, pseudo: Sequence[Boxes]
    ) -> tuple[Terms, Terms]:
        features, count = student.extract_feat(inputs), len(boxes.labels)

        def losses(rows: slice, wanted: Boxes) -> Terms:
            samples = [_sample(inputs, gt_instances=instances) for instances in split_instances(wanted)]
            terms = student.bbox_head.loss([level[rows] for level in features], samples)
            return {
                name: torch.stack(value).sum() if isinstance(value, list) else value for name, value in terms.items()
            }

        return losses(slice(count), boxes), losses(slice(count, None), pseudo[0]) if pseudo else {}


def _sample(inputs: Tensor, **fields: Any) -> DetDataSample:
    shape = tuple(inputs.shape[2:])
    return DetDataSample(metainfo=dict(img_shape=shape, pad_shape=shape, batch_input_shape=shape), **fields)


def objective_for(
    detector: nn.Module, candidates: int, regress: bool, decoding: Decoding
) -> FCOSObjective | PlainObjective:
    head = getattr(detector, "bbox_head", None)
    if not (isinstance(detector, SingleStageDetector) and isinstance(head, AnchorHead | AnchorFreeHead | YOLOXHead)):
        raise InputError(
            f"{type(detector).__name__} cannot learn from pseudo boxes here: UnbiasedTeacherV2 needs a single-stage "
            "detector with a dense head, such as FCOS, RetinaNet, ATSS or RTMDet."
        )
    return (
        FCOSObjective(candidates, regress, decoding)
        if type(head) in (FCOSHead, UncertaintyFCOSHead)
        else PlainObjective()
    )
