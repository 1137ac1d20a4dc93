"""Pseudo boxes, views and one step of the teacher and the student."""

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from detection_fixtures import RANGES, STRIDES, build, confident, detector_config, head_config, random_batch
from torchvision.ops import batched_nms

from mmood.detection import AdaptiveThresholds, pseudo_labels
from mmood.detection.assignment import make_grid
from mmood.detection.augmentation import StrongAugmentation, colour_matrix
from mmood.detection.boxes import IGNORED, PADDING, Boxes
from mmood.detection.dense import Dense
from mmood.detection.listening import Listening
from mmood.detection.pseudo_labels import Decoding, decode
from mmood.errors import InputError
from mmood.runtime.waits import HostWaits

UNCHANGED = dict(jitter=0, grey=0, blur=0, erase=[])
ZOOMED = dict(
    threshold=dict(type="AdaptiveThresholds"),
    strong=dict(zoom=(0.7, 1.5), blur=1.0, focus=0.5),
    decoding=dict(quality=True, nms_iou=0.4, vote_iou=0.6),
    unlabelled_views=2,
    harder=dict(mix=0.5),
    labelled_views=["strong"],
    regress_pseudo_boxes=True,
)


def teacher(head=None, rule="uncertainty", device="cpu", **options):
    head = head or head_config(loss_cls=dict(type="ClassWeightedFocalLoss"))
    model = confident(build(dict(type="UnbiasedTeacherV2", detector=detector_config(head), **options))).to(device)
    model.objective.listening = rule and Listening(rule, 0.1, 0.2, 0.5)
    for module in model.modules():
        if hasattr(module, "set_class_counts"):
            module.set_class_counts(dict(red=9, green=5, blue=2), 4, torch.device(device))
    return model


def step(model, batch):
    terms = model(**model.data_preprocessor(batch, True), mode="loss")
    model.parse_losses(terms)[0].backward()
    return terms


def test_decoding_equals_nms_image_by_image():
    torch.manual_seed(0)
    grid = make_grid(((6, 8), (3, 4)), STRIDES, RANGES, torch.device("cpu"))
    dense = Dense(grid, torch.randn(3, 60, 3), 2 + torch.rand(3, 60, 4), torch.randn(3, 60), torch.rand(3, 60, 4))
    dense.logits[1] = -9
    found = decode(dense, dense.logits.sigmoid(), 0.5, 1000)
    for image in range(3):
        places, labels = (dense.logits[image] > 0).nonzero().T
        scores, reach = dense.logits[image, places, labels].sigmoid(), (dense.distances[image] * grid.strides)[places]
        corners = torch.cat([grid.points[places] - reach[:, :2], grid.points[places] + reach[:, 2:]], dim=1)
        kept, ours = batched_nms(corners, scores, labels, 0.6), found.labels[image] >= 0
        assert image == 1 or 0 < len(kept) < len(places)
        assert found.labels[image, ours].tolist() == labels[kept].tolist()
        torch.testing.assert_close(found.corners[image, ours], corners[kept])
        torch.testing.assert_close(found.sigmas[image, ours], dense.sigmas[image, places[kept]])


def test_quality_ranks_the_boxes_and_their_neighbours_vote():
    grid = make_grid(((1, 3),), (8,), ((-1, 1e8),), torch.device("cpu"))  # Locations at x = 4, 12 and 20.
    wanted = torch.tensor([[0.0, 0, 40, 8], [2, 0, 40, 8], [18, 0, 44, 8]])
    distances = torch.cat([grid.points - wanted[:, :2], wanted[:, 2:] - grid.points], dim=1)[None] / 8
    classes, quality = torch.tensor([[[0.9, 0.01], [0.8, 0.01], [0.5, 0.4]]]), torch.tensor([[0.4, 0.8, 0.5]])
    dense, how = Dense(grid, classes.logit(), distances, quality.logit()), Decoding(True, 0.4, 0.6)
    found = decode(dense, how.scores(dense), 0.05, 10, how)
    assert found.labels[0, :3].tolist() == [0, 1, PADDING]  # The third box overlaps the second by 22 / 42.
    assert found.scores[0, :2].tolist() == pytest.approx([0.8, 0.2**0.5])
    left = 2 * 0.64**2 / (0.64**2 + 0.36**2)
    torch.testing.assert_close(found.corners[0, :2], torch.tensor([[left, 0, 40, 8], [18, 0, 44, 8]]))


def test_every_view_of_an_unlabelled_frame_has_that_frames_boxes():
    once, twice = (teacher(strong=UNCHANGED, unlabelled_views=times, regress_pseudo_boxes=True) for times in (1, 2))
    twice.load_state_dict(once.state_dict())
    batch, seen = random_batch(1, 2), []
    twice.student.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    single, double = ({k: v.item() for k, v in step(model.eval(), batch).items()} for model in (once, twice))
    assert seen == [6] and single["unsup_loss_bbox"] > 0 and double == pytest.approx(single, rel=1e-4)


def test_the_two_sets_have_their_own_scores():
    model = teacher()
    head = model.teacher.bbox_head
    torch.nn.init.zeros_(head.conv_cls.weight)
    head.conv_cls.bias.data[:] = torch.tensor([0.35, 0.6, 0.01]).logit()
    torch.nn.init.constant_(head.conv_centerness.bias, -9)
    torch.nn.init.constant_(head.conv_sigma.bias, torch.tensor(0.2).logit())
    by_class, by_certainty = model.pseudo_boxes(random_batch(1, 0)["inputs"])
    assert set(by_class.labels.flatten().tolist()) - {PADDING} == {1}
    assert by_class.scores.max().item() == pytest.approx(0.6)
    assert by_certainty.scores[by_certainty.labels == 0].max().item() == pytest.approx((0.35 * 0.8) ** 0.5, abs=1e-3)


def test_adaptive_thresholds_follow_each_classs_frequency():
    select = AdaptiveThresholds(3, keep=0.5, doubt=1.0, minimum=0.2)
    select.set_class_counts(dict(common=40, rare=20, hopeless=20), 10, torch.device("cpu"))
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.1]])
    labels = select(Boxes(torch.zeros(1, 9, 4), torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1, 2]]), scores)).labels
    assert labels.tolist() == [[0, 0, IGNORED, IGNORED, PADDING, 1, IGNORED, PADDING, IGNORED]]


def test_the_total_loss_is_weighted_as_published():
    model, batch = teacher(strong=UNCHANGED), random_batch(2, 2)
    weighted = step(model, batch)
    model.unsup_weight = model.unsup_box_weight = 1
    halved = step(model, batch)
    factors = dict(loss_cls=1 / 3, loss_centerness=1 / 3, loss_bbox=5 / 6, loss_uncertainty=5 / 6)
    factors |= dict(unsup_loss_cls=2 / 3, unsup_loss_centerness=2 / 3, unsup_loss_sides=1 / 6)
    assert {name: (weighted[name] / halved[name] / 2).item() for name in weighted if "loss" in name} == pytest.approx(
        factors
    )
    assert weighted["unsup_selected_share"] == 1 and weighted["pseudo_boxes"] > 0
    model.student.eval()  # Without batch statistics, the supervised terms do not depend on the other frames.
    alone, mixed = step(model, random_batch(2, 0)), step(model, batch)
    assert {name: 2 * mixed[name].item() for name in alone} == pytest.approx({k: v.item() for k, v in alone.items()})


def test_a_class_with_few_labels_learns_less_from_the_teacher():
    model, batch = teacher(strong=UNCHANGED, trusted_boxes=100), random_batch(2, 2)

    def pull_on_each_class(term):
        terms = model(**model.data_preprocessor(batch, True), mode="loss")
        return torch.autograd.grad(terms[term], model.student.bbox_head.conv_cls.bias)[0]

    model.set_class_counts(dict(common=100, rare=100, absent=100), 10, torch.device("cpu"))
    labelled, unlabelled = map(pull_on_each_class, ("loss_cls", "unsup_loss_cls"))
    model.set_class_counts(dict(common=400, rare=25, absent=0), 10, torch.device("cpu"))
    assert (pull_on_each_class("unsup_loss_cls") / unlabelled).tolist() == pytest.approx([1, 0.25, 0])
    torch.testing.assert_close(pull_on_each_class("loss_cls"), labelled)


@pytest.mark.parametrize("rule", ["uncertainty", "score"])
def test_the_stock_head_is_a_student_without_a_regression_term(rule):
    terms = step(teacher(head_config("FCOSHead", norm_on_bbox=True), rule), random_batch(1, 2))
    assert [name for name in terms if name.startswith("unsup_loss")] == ["unsup_loss_cls", "unsup_loss_centerness"]
    assert terms["unsup_loss_centerness"] > 0


@pytest.mark.parametrize("boxes", [0, 3])
@pytest.mark.parametrize("rule", ["uncertainty", "score"])
def test_without_boxes_every_weight_has_a_finite_gradient(boxes, rule):
    model = teacher(threshold=1.0, rule=rule)
    terms = step(model, random_batch(1, 2, boxes))
    assert terms["pseudo_boxes"] == 0 and terms["unsup_loss_cls"] > 0
    assert all(weight.grad.isfinite().all() for weight in model.student.parameters())


def test_the_teacher_stays_in_eval_mode_and_unchanged():
    model = teacher()
    before = {name: value.clone() for name, value in model.teacher.state_dict().items()}
    step(model.train(), random_batch(1, 2))
    assert model.student.training and not any(layer.training for layer in model.teacher.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.teacher.state_dict().items())


@pytest.mark.parametrize("options", [{}, ZOOMED, dict(rule="score")])
def test_a_step_makes_the_host_wait_once_whatever_the_batch(options):
    model = teacher(**options)
    for size in (1, 8):
        batch = random_batch(size, size)
        with HostWaits() as seen:
            step(model, batch)
        assert seen.by_name == {"nms": 1}
    batch = random_batch(2, 0)
    with HostWaits() as seen:
        step(model, batch)
    assert seen.waits == 0


class OneDevice(torch.overrides.TorchFunctionMode):
    """Meta tensors accept many mixtures of devices that CUDA would refuse."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_flatten((args, kwargs))[0] if torch.is_tensor(x) and x.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="older torch lacks meta kernels")
@pytest.mark.parametrize("options", [{}, ZOOMED])
def test_a_step_stays_on_the_models_device(options, monkeypatch):
    monkeypatch.setattr(pseudo_labels, "nms", lambda boxes, *_: torch.arange(5, device=boxes.device))
    model = teacher(device="meta", **options)
    with OneDevice():
        terms = model(**model.data_preprocessor(random_batch(1, 1), True), mode="loss")
    assert {value.device.type for value in terms.values()} == {"meta"}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, ZOOMED])
def test_a_gpu_gives_the_same_terms(options):
    options = options | dict(strong=options.get("strong", {}) | dict(erase=[]))  # Noise is drawn on the device.
    cpu, gpu = (step(teacher(device=device, **options), random_batch(2, 2)) for device in ("cpu", "cuda"))
    assert {k: v.item() for k, v in gpu.items()} == pytest.approx({k: v.item() for k, v in cpu.items()}, rel=0.05)


def test_bf16_leaves_the_geometry_in_float32():
    model = teacher(**ZOOMED)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.pseudo_boxes(random_batch(1, 0)["inputs"])[0].corners.dtype == torch.float32
        terms = model(**model.data_preprocessor(random_batch(1, 1), True), mode="loss")
    assert {value.dtype for value in terms.values()} == {torch.float32}


def test_training_and_testing_normalise_alike():
    preprocessor, images = teacher().data_preprocessor, random_batch(2, 0)["inputs"]
    torch.testing.assert_close(preprocessor.normalise(images), preprocessor(dict(inputs=images))["inputs"])


@pytest.mark.parametrize("focus", [0, 1])
def test_boxes_follow_the_zoomed_pixels(focus):
    images = torch.zeros(16, 3, 64, 96, dtype=torch.uint8)
    images[:, :, 20:44, 10:40] = 255
    boxes = Boxes(torch.tensor([10.0, 20, 40, 44]).expand(16, 1, 4), torch.zeros(16, 1, dtype=torch.long))
    torch.manual_seed(0)
    strong = StrongAugmentation(zoom=(0.6, 1.4), focus=focus, **UNCHANGED)
    views, (moved,) = strong(images, [(60, 90)] * 16, [boxes], (64, 96))
    for view, corners in zip(views, moved.corners[:, 0]):
        rows, columns = (view[0] > 127.5).nonzero().T
        lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert corners.tolist() == pytest.approx([side.item() for side in lit], abs=0.75)
    assert moved.corners[:, 0, 0].min() < 20 < 45 < moved.corners[:, 0, 0].max()  # Some are mirrored.


def test_a_focused_view_shows_each_class_equally_often_and_no_padding():
    corners = torch.tensor([[x, 2.0, x + 4, 6] for x in (0, 60, 120, 180, 252)]).expand(3000, 5, 4)
    labels = torch.tensor([0, 0, 0, IGNORED, 1]).repeat(3000, 1)
    labels[2500:] = PADDING
    torch.manual_seed(0)
    strong, images = StrongAugmentation(zoom=(1, 1), focus=1, **UNCHANGED), torch.zeros(3000, 3, 8, 256)
    views, (moved,) = strong(images, [(8, 256)] * 3000, [Boxes(corners, labels)], (8, 16))
    shown = (moved.corners[..., 2] > moved.corners[..., 0]).float()
    assert shown[:2500].mean(dim=0).tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 0, 1 / 2], abs=0.05)
    assert shown[2500:].sum(dim=1).mean() < 0.5 and views.max() < 0.1  # A frame without boxes is cropped anywhere.


def test_a_mixed_view_is_the_mean_of_two_and_has_the_boxes_of_both():
    images, boxes = 10 * torch.arange(20.0).view(20, 1, 1, 1).repeat(1, 3, 4, 4), torch.rand(20, 1, 4)
    torch.manual_seed(0)
    given = Boxes(boxes, torch.arange(20)[:, None], torch.rand(20, 1))
    views, (found,) = StrongAugmentation(mix=0.5, **UNCHANGED)(images, [(4, 4)] * 20, [given], (4, 4))
    for index, (view, labels) in enumerate(zip(views, found.labels.tolist())):
        shown = [label for label in labels if label != PADDING]
        assert shown in ([index], [index, (index - 1) % 20])
        torch.testing.assert_close(view, images[shown].mean(dim=0))
        assert torch.equal(found.corners[index, : len(shown)], boxes[shown, 0])
        assert torch.equal(found.scores[index, : len(shown)], given.scores[shown, 0])
    assert 5 < (found.labels[:, 1] >= 0).sum() < 15


def test_the_published_strong_view_keeps_the_geometry_and_the_weak_view():
    images, boxes = random_batch(6, 0)["inputs"], Boxes(torch.rand(6, 1, 4), torch.zeros(6, 1))
    weak = images.clone()
    views, (moved,) = StrongAugmentation()(images, [(48, 64)] * 6, [boxes], (64, 64))
    assert moved is boxes and torch.equal(images, weak) and views.shape == images.shape
    assert not torch.equal(views, weak.float()) and 0 <= views.min() <= views.max() <= 255.01


def test_colour_and_blur_equal_torchvisions():
    image = 100 + 50 * torch.rand(3, 16, 16)
    ours = torch.einsum("oc,chw->ohw", torch.tensor(colour_matrix(0.7, 0)).float(), image)
    torch.testing.assert_close(ours.flip(0) / 255, TF.adjust_saturation(image.flip(0) / 255, 0.7), atol=1e-3, rtol=0)
    assert np.sort(colour_matrix(1, 1 / 3) @ [255, 0, 0]) == pytest.approx([0, 0, 255], abs=1e-9)
    blur = StrongAugmentation(**UNCHANGED | dict(blur=1, blur_sigma=(1.0, 1.0)))
    blurred = blur(image[None].clone(), [(16, 16)], [], (16, 16))[0][0]
    torch.testing.assert_close(blurred[:, 3:-3, 3:-3], TF.gaussian_blur(image, 7, 1.0)[:, 3:-3, 3:-3])


def test_a_backbone_that_would_stay_random_is_an_error(tmp_path):
    detector = detector_config()
    weights = build(detector["backbone"]).state_dict()
    weights = {name: value + 1 for name, value in weights.items()}
    detector["backbone"]["init_cfg"] = dict(type="Pretrained", checkpoint=str(tmp_path / "weights.pth"))
    torch.save(weights, tmp_path / "weights.pth")
    model = build(dict(type="UnbiasedTeacherV2", detector=detector))
    assert torch.equal(model.teacher.backbone.conv1.weight, weights["conv1.weight"])
    torch.save({f"encoder.{name}": value for name, value in weights.items()}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="no fitting weights for 15 of the backbone's 15"):
        build(dict(type="UnbiasedTeacherV2", detector=detector))
