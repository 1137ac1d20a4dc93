"""Classifiers that take whole batches, and that score each image as well as classify it."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmpretrain.models.classifiers import ImageClassifier
from mmpretrain.registry import MODELS
from torch import Tensor

from mmood.errors import InputError
from mmood.ood.fusion import FusedScore, class_logits
from mmood.ood.rotation import TURNS, all_rotations, rotate
from mmood.ood.scored import Scored

from .heads import BaseRotationHead, JointRotationHead, label_pairs


@MODELS.register_module()
class BatchClassifier(ImageClassifier):
    """A stock classifier with a `LinearClsHead`, whose `data_samples` may also be a tensor of labels. Scores `msp`."""

    def loss(self, inputs: Tensor, data_samples: Any) -> dict[str, Tensor]:
        if not isinstance(data_samples, Tensor):
            return super().loss(inputs, data_samples)
        return dict(loss=self.head.loss_module(self.head(self.extract_feat(inputs)).float(), data_samples))

    def upright_linear(self) -> tuple[Tensor, Tensor]:
        """The weight (C, D) and bias (C,) that turn `Scored.features` into class logits."""
        rows = getattr(self.head, "upright_rows", slice(None))
        return self.head.fc.weight[rows], self.head.fc.bias[rows]

    def score(self, inputs: Tensor) -> Scored:
        feats = self.extract_feat(inputs)
        probabilities = self.head(feats).double().softmax(1)
        return Scored(dict(msp=probabilities.amax(1)), probabilities.float(), features=self.head.pre_logits(feats))

    def predict(self, inputs: Tensor, data_samples: Any = None) -> list[Any]:
        results = self.score(inputs).samples()
        if not isinstance(data_samples, list):
            return results
        for sample, result in zip(data_samples, results):
            sample.set_data(result)
        return data_samples


@MODELS.register_module()
class RotationClassifier(BatchClassifier):
    """Trains a rotation head on one random rotation of each image (Algorithm 1), and scores all four.

    Args:
        upright: The share of training images that are left as they are instead. The paper has none.
    """

    def __init__(self, upright: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        if not 0 <= upright <= 1:
            raise InputError(f"upright={upright} is a share of the training images. Give one from 0 to 1.")
        self.upright = upright
        if not isinstance(self.head, BaseRotationHead):
            raise InputError(
                f"RotationClassifier cannot use a {type(self.head).__name__}. "
                "Give it a JointRotationHead, RotationHead or ClassAndRotationHead."
            )

    def loss(self, inputs: Tensor, data_samples: Any) -> dict[str, Tensor]:
        labels = label_pairs(data_samples)
        if labels.shape[1] == 1:  # Otherwise `RotationLabel` has rotated them.
            turns = self.draw_turns(inputs)
            inputs, labels = rotate(inputs, turns), torch.cat([labels, turns[:, None]], dim=1)
        return self.head.loss(self.extract_feat(inputs), labels)

    def draw_turns(self, inputs: Tensor) -> Tensor:
        turns = torch.randint(TURNS, (len(inputs),), device=inputs.device)
        return turns * (torch.rand(len(inputs), device=inputs.device) >= self.upright)

    def view_features(self, inputs: Tensor) -> Tensor:
        """The pooled features of each image's four rotations, (B, 4, D)."""
        return self.head.pre_logits(self.extract_feat(all_rotations(inputs).flatten(0, 1))).unflatten(0, (-1, TURNS))

    def score(self, inputs: Tensor) -> Scored:
        return self.score_views(self.view_features(inputs))

    def score_views(self, features: Tensor) -> Scored:
        scored = self.head.score(self.head.fc(features))
        scored.features = features[:, 0]
        return scored


@MODELS.register_module()
class FusedRotationClassifier(RotationClassifier):
    """A joint classifier whose `default` score is `FusedScore`, which `FitHook` fits when training ends.

    Each view counts in the prediction and in that score as often as training showed it.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(self.head, JointRotationHead):
            raise InputError("FusedRotationClassifier needs a JointRotationHead. For another, use RotationClassifier.")
        shares = (1 - self.upright) / TURNS + self.upright * torch.eye(TURNS, dtype=torch.float64)[0]
        self.fused = FusedScore(self.head.fc.out_features // TURNS, self.head.in_channels, shares)

    def loss(self, inputs: Tensor, data_samples: Any) -> dict[str, Tensor]:
        self.fused.forget()
        return super().loss(inputs, data_samples)

    def fit(self, batches: Iterable[dict[str, Tensor]]) -> None:
        """Fit on this rank's share of the training images."""
        own = []
        for batch in batches:
            features = self.view_features(self.data_preprocessor(batch)["inputs"])
            evidence = class_logits(self.head.fc(features), self.fused.shares).amax(1)
            own.append((evidence.cpu(), features.cpu(), batch["labels"]))
        columns = zip(*chain.from_iterable(all_gather_object(own)))
        self.fused.fit(*(torch.cat(column).to(self.fused.means.device) for column in columns))

    def score_views(self, features: Tensor) -> Scored:
        scored, logits = super().score_views(features), class_logits(self.head.fc(features), self.fused.shares)
        scored.probabilities = logits.softmax(1).float()
        scored.scores["default"] = self.fused(logits.amax(1), features)
        return scored
