import json

import numpy as np
import pytest
import torch
from alarm_projects import CLASSES, FILE_PIPELINE, NORMALISATION, RESNET, draw, read_rows, save_folder, stock_model
from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.models import ResNet
from PIL import Image
from sklearn.metrics import roc_auc_score

from mmood.apis.evaluate import evaluate
from mmood.apis.train import test as run_test
from mmood.cli import main
from mmood.data.image_set import ImageSet
from mmood.errors import InputError
from mmood.evaluation.inference import folded
from mmood.ood.scores import SCORES

ARRAYS = dict(type="CIFAR10", pipeline=[dict(type="PackInputs")])


def column(folder, score, member=None):
    return np.array([float(row[score]) for row in read_rows(folder / "scores.csv") if member in (None, row["set"])])


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """Drawing takes longer than scoring, and test_report.py looks at it."""
    monkeypatch.setattr("mmood.evaluation.ood_metric.OODMetric.report_sections", lambda self, runner: [])


@pytest.fixture(scope="module")
def evaluated(project, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluated")
    sets = [
        "--train",
        project / "train",
        "--id",
        project / "test",
        "--far",
        f"noise={project / 'noise'}",
        "g=gaussian:9",
    ]
    assert (
        main(["evaluate", *project.files, *sets, "--near", f"mixed={project / 'mixed'}", "--odin", "--out", str(out)])
        == 0
    )
    return out, json.loads((out / "metrics.json").read_text())


def test_every_score_is_reported_with_intervals_and_saved_by_image(evaluated):
    out, metrics = evaluated
    assert {key.split("/")[1] for key in metrics if key.startswith("ood/")} == {*SCORES, "default", "odin"}
    for key in (key for key in metrics if key.startswith(("ood/", "accuracy/"))):
        assert metrics[f"ci_low/{key}"] <= metrics[key] <= metrics[f"ci_high/{key}"]
        assert metrics[f"ci_low/{key}"] < metrics[f"ci_high/{key}"]
    for score in SCORES:
        inside, outside = column(out, score, "id"), column(out, score, "mixed")
        expected = 100 * roc_auc_score([1] * 21 + [0] * 12, [*inside, *outside])
        assert metrics[f"ood/{score}/mixed/auroc"] == pytest.approx(expected)
    assert metrics["ood/default/noise/auroc"] == metrics["ood/knn/noise/auroc"] > 95


def test_groups_are_plain_means_of_their_sets(evaluated):
    _, metrics = evaluated
    for key in ("ood/ash/{}/auroc", "ood/msp/{}/aupr_in"):
        assert metrics[key.format("far")] == pytest.approx(
            (metrics[key.format("noise")] + metrics[key.format("g")]) / 2
        )
        assert metrics[key.format("near")] == metrics[key.format("mixed")]


def test_predictions_and_accuracy_are_mmpretrains_own(project, evaluated, tmp_path):
    cfg = Config.fromfile(project.config)
    cfg.update(work_dir=str(tmp_path), load_from=project.checkpoint, log_level="ERROR")
    runner = Runner.from_cfg(cfg)
    assert runner.test()["accuracy/top1"] == evaluated[1]["accuracy/top1"] > 90
    stock = [float(s.pred_score.max()) for batch in runner.test_dataloader for s in runner.model.test_step(batch)]
    np.testing.assert_allclose(column(evaluated[0], "msp", "id"), stock, rtol=1e-5)


def test_shared_scores_agree_with_pytorch_ood(project, evaluated):
    peer = pytest.importorskip("pytorch_ood.detector")
    model, fc = project.model, project.model.head.fc

    def inputs(name):
        images = ImageSet(project / name, pipeline=[dict(step, _scope_="mmpretrain") for step in FILE_PIPELINE])
        pixels = torch.stack([images[index]["inputs"] for index in range(len(images))])
        return model.data_preprocessor(dict(inputs=pixels))["inputs"], images.labels

    def encoder(x):
        return model.extract_feat(x)[0]

    shaping = (lambda x: encoder(x)[..., None, None], lambda maps: fc(maps.flatten(1)))
    detectors = dict(
        msp=peer.MaxSoftmax(model),
        max_logit=peer.MaxLogit(model),
        energy=peer.EnergyBased(model),
        entropy=peer.Entropy(model),
        odin=peer.ODIN(model, norm_std=[std / 255 for std in NORMALISATION["std"]]),
        mahalanobis=peer.Mahalanobis(encoder),
        relative_mahalanobis=peer.RMD(encoder),
        knn=peer.KNN(encoder, k=15),
        vim=peer.ViM(encoder, 8, fc.weight, fc.bias),
        fdbd=peer.fDBD(encoder, fc),
        nnguide=peer.NNGuide(encoder, fc),
        react=peer.ReAct(*shaping),
        ash=peer.ASH(*shaping),
        scale=peer.SCALE(*shaping),
    )
    train, test = inputs("train"), torch.cat([inputs("test")[0], inputs("mixed")[0]])
    for name, detector in detectors.items():
        theirs = -(detector.fit([train]) if detector.requires_fit else detector)(test).detach().numpy()
        ours = np.concatenate([column(evaluated[0], name, member) for member in ("id", "mixed")])
        # pytorch-ood inverts covariances in float32, with a small ridge, which shows in a difference of two distances.
        assert np.corrcoef(ours, theirs)[0, 1] > (0.98 if name == "relative_mahalanobis" else 0.9999), name


def test_the_network_sees_each_image_once(project, tmp_path, monkeypatch):
    seen, forward = [], ResNet.forward
    monkeypatch.setattr(ResNet, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    evaluate(
        *project.files, tmp_path, project / "train", project / "test", dict(a=project / "noise", b=project / "mixed")
    )
    assert sum(seen) == 90 + 21 + 8 + 12 + 3  # One image is used three times to examine the model.


def test_the_loop_in_a_stock_config_gives_the_same_metrics(project, evaluated, tmp_path):
    dataset = dict(
        _delete_=True,
        type="ImageSet",
        source=project / "test",
        ood=dict(noise=project / "noise"),
        pipeline=FILE_PIPELINE,
    )
    options = {"test_dataloader.dataset": dataset, "test_evaluator.type": "OODMetric", "log_level": "ERROR"}
    run_test(*project.files, tmp_path, dict(options, test_cfg=dict(type="OODTestLoop", train=project / "train")))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    shared = [key for key in metrics if key.startswith("ood/")]
    assert len(shared) == 5 * (len(SCORES) + 1)
    assert {key: evaluated[1][key] for key in shared} == pytest.approx({key: metrics[key] for key in shared})


def test_without_ood_images_stand_ins_are_used_and_called_so(project, tmp_path):
    result = evaluate(*project.files, tmp_path, id_set=project / "test")
    assert [key for key in result.metrics if key.startswith("count/")][1:] == [
        f"count/stand-in {kind}" for kind in ("blurred", "dark", "occluded")
    ]
    assert "not real OOD images" in result.summary
    assert "Skipped mahalanobis" in result.summary and "no training images" in result.summary
    assert "The default score is gen" in result.summary
    assert result.metrics["ood/max_logit/stand-in dark/auroc"] > 80


def test_a_changed_bias_moves_energy_and_not_msp(project, evaluated, tmp_path):
    saved = torch.load(project.checkpoint)
    saved["state_dict"]["head.fc.bias"] += 5
    torch.save(saved, tmp_path / "raised.pth")
    evaluate(project.config, tmp_path / "raised.pth", tmp_path, id_set=project / "test", ood=dict(g="gaussian:2"))
    np.testing.assert_allclose(column(tmp_path, "energy", "id"), column(evaluated[0], "energy", "id") + 5, rtol=1e-5)
    np.testing.assert_allclose(column(tmp_path, "msp", "id"), column(evaluated[0], "msp", "id"), rtol=1e-5)


@pytest.mark.parametrize("dataset", [ARRAYS, None])
def test_arrays_and_files_give_the_same_scores(tmp_path, dataset):
    """A CIFAR config expects RGB and an ImageNet one BGR. Swapping them would turn red into blue."""
    model = stock_model(tmp_path, dataset=dataset, to_rgb=dataset is None, steps=30)
    images, labels = draw(9, 0, (32, 32))
    np.savez(tmp_path / "images.npz", images=images, labels=labels, classes=CLASSES)
    files = save_folder(tmp_path / "files", images)
    metrics = evaluate(*model.files, tmp_path, id_set=tmp_path / "images.npz", ood=dict(same=files)).metrics
    assert metrics["accuracy/top1"] == 100
    np.testing.assert_allclose(column(tmp_path, "energy", "id"), column(tmp_path, "energy", "same"), rtol=1e-5)
    assert metrics["ood/energy/same/auroc"] == pytest.approx(50, abs=6)  # Rounding may break a tie either way.


def test_grey_transparent_and_odd_sized_files_match_their_rgb_copies(tmp_path):
    model = stock_model(tmp_path, dataset=ARRAYS, to_rgb=False, steps=2)
    grey, colour = draw(1, 0, (28, 28))[0][0, ..., 0], draw(1, 1, (50, 70))[0][0]
    odd = save_folder(tmp_path / "odd", [grey, np.dstack([colour, np.full((50, 70), 255, np.uint8)])])
    clean = save_folder(tmp_path / "clean", [np.dstack([grey] * 3), colour])
    evaluate(*model.files, tmp_path, id_set=save_folder(tmp_path / "id", draw(3, 2)[0]), ood=dict(odd=odd, clean=clean))
    np.testing.assert_allclose(column(tmp_path, "energy", "odd"), column(tmp_path, "energy", "clean"), rtol=1e-5)


def test_a_one_channel_model_reads_colour_files(tmp_path):
    grey = dict(RESNET, backbone=dict(RESNET["backbone"], in_channels=1))
    model = stock_model(tmp_path, grey, dict(ARRAYS, type="MNIST"), normalisation=dict(mean=[30.0], std=[70.0]))
    images = draw(3, 0, (28, 28))[0]
    evaluate(*model.files, tmp_path, id_set=save_folder(tmp_path / "id", images), ood=dict(g="gaussian:2"))
    pixels = torch.tensor(np.stack([Image.fromarray(image).convert("L") for image in images]))[:, None]
    expected = model.model((pixels - 30.0) / 70).amax(1).detach()
    np.testing.assert_allclose(column(tmp_path, "max_logit", "id"), expected, rtol=1e-4)


VIT = dict(arch=dict(embed_dims=16, num_layers=1, num_heads=2, feedforward_channels=16), img_size=32, patch_size=16)


@pytest.mark.parametrize(
    ("backbone", "head", "skipped"),
    [
        ("VisionTransformer", dict(type="VisionTransformerClsHead", hidden_dim=12), set()),
        ("DistilledVisionTransformer", dict(type="DeiTClsHead"), {"vim", "fdbd", "react", "ash", "scale"}),
    ],
)
def test_transformers_get_every_score_that_applies(project, tmp_path, backbone, head, skipped):
    config = dict(
        type="ImageClassifier", backbone=dict(VIT, type=backbone), head=dict(head, num_classes=3, in_channels=16)
    )
    model = stock_model(tmp_path, config, steps=10)
    result = evaluate(*model.files, tmp_path, project / "train", project / "test", dict(noise=project / "noise"))
    assert {score for score in SCORES if f"ood/{score}/noise/auroc" not in result.metrics} == skipped
    assert ("not one linear layer" in result.summary) == bool(skipped)
    assert result.metrics["ood/knn/noise/auroc"] > 90


def test_classes_are_matched_by_name_and_openood_lists_are_read(project, tmp_path):
    images, labels = draw(9, 3)
    save_folder(tmp_path / "images_classic/toy", images[labels > 0], labels[labels > 0])
    lists = tmp_path / "benchmark_imglist/toy"
    lists.mkdir(parents=True)
    files = sorted((tmp_path / "images_classic").glob("toy/*/*"))
    (lists / "test.txt").write_text(
        "".join(f"toy/{f.parent.name}/{f.name} {CLASSES.index(f.parent.name)}\n" for f in files)
    )
    for number, source in enumerate([tmp_path / "images_classic/toy", lists / "test.txt"]):
        metrics = evaluate(*project.files, tmp_path / str(number), id_set=source, ood=dict(g="gaussian:2")).metrics
        assert (metrics["accuracy/top1"], metrics["count/id"]) == (100, 6)


def test_foreign_classes_give_scores_and_no_accuracy(project, tmp_path):
    sets = [save_folder(tmp_path / str(seed), draw(20, seed)[0], np.arange(20) % 2, ["a", "b"]) for seed in (0, 1)]
    metrics = evaluate(*project.files, tmp_path, *sets, dict(noise=project / "noise")).metrics
    assert "accuracy/top1" not in metrics
    assert metrics["ood/mahalanobis/noise/auroc"] > 90


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(id_set=None), "--id"),
        (dict(scores=["knnn"]), "no score 'knnn'"),
        (dict(scores=["knn"]), "None of the scores applies"),
        (dict(scores=["msp"], options=dict(knn=dict(k=3))), "no effect"),
        (dict(scores=["odin"], options=dict(odin=dict(epsilon=3))), "no option 'epsilon'"),
        (dict(unknown=["purple"]), "no class 'purple'"),
        (dict(ood=dict(a="gaussian"), far=dict(a="uniform")), "same name"),
        (dict(ood=dict(far="gaussian:2"), far=dict(a="uniform:2")), "name of its own"),
    ],
)
def test_mistakes_are_named(project, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(*project.files, tmp_path, **dict(id_set=project / "test") | arguments)
    assert not (tmp_path / "metrics.json").exists()


def test_results_and_training_images_are_protected(project, evaluated, tmp_path):
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(*project.files, evaluated[0], id_set=project / "test")
    with pytest.raises(InputError, match="also in the training set"):
        evaluate(*project.files, tmp_path, project / "train", project / "train")


class PreActivation(torch.nn.Module):
    """Declares its layers in the order in which they would fold, and runs them in the other."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)
        self.norm.running_mean += torch.arange(3)

    def forward(self, inputs, mode):
        return self.conv(self.norm(inputs))


def test_batch_norms_are_folded_only_where_that_changes_nothing(project):
    inputs = torch.randn(2, 3, 32, 32)
    for model, norms in ((project.model, 0), (PreActivation().eval(), 1)):
        fast = folded(model, inputs)
        assert sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in fast.modules()) == norms
        torch.testing.assert_close(fast(inputs, mode="tensor"), model(inputs, mode="tensor"), rtol=1e-4, atol=1e-4)
    assert isinstance(project.model.backbone.norm1, torch.nn.BatchNorm2d)
