import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope

from mmood.classification.classifiers import FusedRotationClassifier
from mmood.ood.fusion import FusedScore, class_logits

SHARES, EVEN = np.array([0.7, 0.1, 0.1, 0.1]), torch.full((4,), 0.25)


def test_the_fused_score_equals_an_independent_calculation():
    rng = np.random.default_rng(0)
    labels, evidence = np.arange(90) // 45, rng.normal(size=110)
    features = rng.normal(size=(110, 4, 5)) + rng.normal(size=(2, 4, 5))[np.arange(110) // 45 % 2]
    unit = features / np.linalg.norm(features, axis=2, keepdims=True)
    cosines = np.zeros((110, 2))
    for label, view in np.ndindex(2, 4):
        centre = unit[:90][labels == label, view].mean(0)
        cosines[:, label] += unit[:, view] @ centre / np.linalg.norm(centre) * SHARES[view]
    cues = np.array([evidence, cosines.max(1), np.abs(features).mean(2) @ SHARES]).T
    standard = (cues[90:] - cues[:90].mean(0)) / cues[:90].std(0)

    fused, fresh = FusedScore(2, 5, torch.tensor(SHARES)), (torch.tensor(evidence[90:]), torch.tensor(features[90:]))
    assert fused(*fresh).tolist() == pytest.approx(evidence[90:])
    fused.fit(*map(torch.tensor, (evidence[:90], features[:90], labels)))
    assert fused(*fresh).tolist() == pytest.approx(-(np.maximum(0, [2, -1, 0] - standard) ** 2).sum(1))
    fused.forget()
    assert fused(*fresh).tolist() == pytest.approx(evidence[90:])


def test_class_logits_read_the_applied_rotation_and_ignore_an_offset():
    logits = torch.zeros(1, 4, 8)
    logits[0, range(4), [1, 3, 5, 6]] = 8  # Each view's own rotation, with class 1 in all but the last.
    assert class_logits(logits + 100, torch.tensor(SHARES))[0].tolist() == pytest.approx([0.8 - 1, 7.2 - 1])
    assert class_logits(logits.roll(2, dims=2), EVEN)[0].tolist() == pytest.approx([-1, -1])


@pytest.mark.parametrize("upright", [0, 0.6, 1])
def test_views_count_as_often_as_training_shows_them(upright):
    torch.manual_seed(0)
    head = dict(type="JointRotationHead", num_classes=3, in_channels=8)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = FusedRotationClassifier(upright=upright, backbone=dict(type="SmallNet", widths=(32,)), head=head)
    shown = model.draw_turns(torch.empty(20_000)).bincount(minlength=4) / 20_000
    assert shown.tolist() == pytest.approx([upright + (1 - upright) / 4] + [(1 - upright) / 4] * 3, abs=0.01)

    torch.nn.init.normal_(model.head.fc.weight)
    features = torch.randn(5, 4, 8)
    by_view = [model.head.fc(features[:, turn])[:, 3 * turn : 3 * turn + 3] for turn in range(4)]
    expected = (upright * by_view[0] + (1 - upright) * sum(by_view) / 4).softmax(1)
    torch.testing.assert_close(model.score_views(features).probabilities, expected)


def test_huge_logits_cannot_save_an_image_whose_features_point_elsewhere():
    torch.manual_seed(0)
    features, evidence = 1 + 0.2 * torch.randn(61, 4, 16), torch.randn(61).double()
    fused = FusedScore(2, 16, EVEN)
    fused.fit(evidence[1:], features[1:], torch.arange(60) % 2)
    features[0], evidence[0] = 100 * torch.randn(4, 16), 1000
    assert fused(evidence, features).argmin() == 0


def test_rounding_does_not_move_the_score_where_all_images_are_alike():
    features, evidence = torch.ones(6, 4, 3), torch.ones(6).double()
    fused = FusedScore(2, 3, EVEN)
    fused.fit(evidence, features, torch.arange(6) % 2)
    torch.testing.assert_close(fused(evidence, features + 1e-7), fused(evidence, features), rtol=1e-3, atol=0)
