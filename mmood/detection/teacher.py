"""Unbiased Teacher v2 (Liu, Ma and Kira, CVPR 2022) around a stock single-stage detector."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.models.detectors import SemiBaseDetector
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmood.errors import InputError

from .augmentation import StrongAugmentation
from .batches import ViewPreprocessor
from .boxes import Boxes, join, one_hot
from .objectives import FCOSObjective, Terms, objective_for
from .pseudo_labels import Decoding, FixedThreshold

BOX_TERMS = ("loss_bbox", "loss_uncertainty", "loss_sides")


@MODELS.register_module()
class UnbiasedTeacherV2(SemiBaseDetector):
    """A student learns from labelled frames and, on strong views, from the boxes that its average finds on weak ones.

    With class and centerness terms C and box terms R, on labelled (l) and unlabelled (u) frames, the loss is

        (C_l + unsup_weight * C_u) / (1 + unsup_weight) + (R_l + unsup_box_weight * R_u) / (1 + unsup_box_weight)

    and C_l + R_l for a batch without unlabelled frames. Terms are logged as weighted. `EMATeacherHook` moves the
    teacher, which is the model that predicts. Unlike in the authors' code, labelled frames without boxes count.

    Args:
        detector: The config of the student and the teacher.
        threshold: The class score above which a box is a pseudo box, or the config of `AdaptiveThresholds`.
        regress_pseudo_boxes: Give FCOS its ordinary box loss on pseudo boxes. The paper has only the term that
            `Listen2StudentHook` adds. Other detectors always use all their losses.
        strong: Options of `StrongAugmentation`.
        labelled_views: Which views of each labelled frame the student sees.
        candidates: How many pairs of a location and a class enter NMS, per frame.
        semi_test_cfg: `dict(predict_on="student")` evaluates the student.
        decoding: Options of `Decoding`, for FCOS. Other detectors follow their own `test_cfg`.
        unlabelled_views: How many strong views of each unlabelled frame the student sees. Where they are small crops,
            several share the cost of the teacher's pass.
        harder: Options of `StrongAugmentation` that differ for unlabelled frames.
        trusted_boxes: For FCOS, a class with n labelled boxes counts min(1, n / trusted_boxes) in C_u. From fewer,
            the teacher misses most of its objects, and would teach the student that they are background.
    """

    pseudo_counts: Tensor

    def __init__(
        self,
        detector: dict[str, Any],
        threshold: float | dict[str, Any] = 0.5,
        unsup_weight: float = 2.0,
        unsup_box_weight: float = 0.2,
        regress_pseudo_boxes: bool = False,
        strong: dict[str, Any] | None = None,
        labelled_views: Sequence[str] = ("weak", "strong"),
        candidates: int = 1000,
        semi_test_cfg: dict[str, Any] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
        decoding: dict[str, Any] | None = None,
        unlabelled_views: int = 1,
        harder: dict[str, Any] | None = None,
        trusted_boxes: int | None = None,
    ) -> None:
        options = dict(data_preprocessor or detector.get("data_preprocessor") or {})
        if (kind := options.pop("type", "DetDataPreprocessor")) not in (
            "DetDataPreprocessor",
            "mmdet.DetDataPreprocessor",
        ):
            raise InputError(f"UnbiasedTeacherV2 needs the detector's own DetDataPreprocessor, not {kind}.")
        preprocessor = ViewPreprocessor(**options | dict(non_blocking=True))
        super().__init__(copy.deepcopy(detector), {}, semi_test_cfg or {}, preprocessor)
        self.objective = objective_for(self.student, candidates, regress_pseudo_boxes, Decoding(**(decoding or {})))
        self.strong = StrongAugmentation(**(strong or {}))
        self.harder = replace(self.strong, **(harder or {}))
        if not labelled_views or not set(labelled_views) <= ({"strong"} if self.strong.zoom else {"weak", "strong"}):
            raise InputError(
                f"labelled_views={labelled_views} must hold 'weak', 'strong' or both; with zoom, only 'strong'."
            )
        self.labelled_views, self.unsup_weight, self.unsup_box_weight = labelled_views, unsup_weight, unsup_box_weight
        self.num_classes, self.unlabelled_views = self.student.bbox_head.num_classes, unlabelled_views
        self.trusted_boxes = trusted_boxes
        if isinstance(threshold, dict):
            self.select = MODELS.build(threshold, default_args=dict(num_classes=self.num_classes))
        else:
            self.select = FixedThreshold(threshold)
        self.register_buffer("pseudo_counts", torch.zeros(self.num_classes), persistent=False)

    def set_class_counts(self, counts: Mapping[str, float], images: int, device: torch.device) -> None:
        if self.trusted_boxes and isinstance(self.objective, FCOSObjective):
            boxes = torch.tensor(list(counts.values()), device=device)
            self.objective.trust = (boxes / self.trusted_boxes).clamp(max=1)

    def init_weights(self) -> None:
        backbone = self.student.backbone
        convs = {name: layer.weight for name, layer in backbone.named_modules() if isinstance(layer, nn.Conv2d)}
        before = {name: weight.detach().clone() for name, weight in convs.items()}
        self.student.init_weights()
        # mmengine only warns about keys that do not match, and leaves those layers random.
        unloaded = [name for name, weight in convs.items() if torch.equal(weight, before[name])]
        if unloaded and isinstance(backbone.init_cfg, dict) and backbone.init_cfg["type"] == "Pretrained":
            raise InputError(
                f"{backbone.init_cfg['checkpoint']} has no fitting weights for {len(unloaded)} of the backbone's "
                f"{len(convs)} convolutions, such as {unloaded[0]}. Check its depth, and the prefix in init_cfg."
            )
        self.teacher.load_state_dict(self.student.state_dict())

    def train(self, mode: bool = True) -> "UnbiasedTeacherV2":
        """The loop calls this every step, and the teacher must stay in eval mode."""
        super().train(mode)
        self.teacher.eval()
        return self

    @torch.no_grad()
    def pseudo_boxes(self, images: Tensor) -> list[Boxes]:
        """The teacher's boxes on weak views: those that pass the threshold, then any set for Listen2Student."""
        inputs = self.data_preprocessor.normalise(images)
        found, *others = self.objective.pseudo_boxes(self.teacher, inputs, self.select.floor)
        return [self.select(found), *others]

    def loss(self, inputs: Tensor, data_samples: dict[str, Any]) -> Terms:
        """Takes a batch as `collate_frames` makes it."""
        boxes, sizes = Boxes(data_samples["corners"], data_samples["labels"]), data_samples["sizes"]
        count, canvas = len(boxes.labels), self.strong.canvas(inputs, sizes)
        views, truth, pseudo, logged = [], [], [], {}
        for kind in self.labelled_views:
            view, (moved,) = inputs[:count], [boxes]
            if kind == "strong":
                view, (moved,) = self.strong(view, sizes[:count], [boxes], canvas)
            views.append(view)
            truth.append(moved)
        if len(inputs) > count:
            pseudo = self.pseudo_boxes(inputs[count:])
            found = one_hot(pseudo[0].labels, self.num_classes).sum(dim=(0, 1)) / (len(inputs) - count)
            self.pseudo_counts += found
            logged = dict(pseudo_boxes=found.sum())
            times = self.unlabelled_views
            repeated = [join([one] * times) for one in pseudo]
            view, pseudo = self.harder(inputs[count:].repeat(times, 1, 1, 1), sizes[count:] * times, repeated, canvas)
            views.append(view)
        batch = self.data_preprocessor.normalise(torch.cat(views))
        return self._weighted(*self.objective.terms(self.student, batch, join(truth), pseudo)) | logged

    def _weighted(self, supervised: Terms, unsupervised: Terms) -> Terms:
        if not unsupervised:
            return supervised
        terms = {}
        for prefix, part in (("", supervised), ("unsup_", unsupervised)):
            for name, value in part.items():
                weight = self.unsup_box_weight if name in BOX_TERMS else self.unsup_weight
                terms[prefix + name] = value * ((weight if prefix else 1) / (1 + weight)) if "loss" in name else value
        return terms

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)  # A plain detector goes into both models.
        # Threshold statistics are rebuilt within a few steps, so a checkpoint may have them or not.
        ours = self.select.state_dict(prefix=f"{prefix}select.")
        for key in [key for key in state_dict if key.startswith(f"{prefix}select.") and key not in ours]:
            del state_dict[key]
        state_dict.update({key: value for key, value in ours.items() if key not in state_dict})
