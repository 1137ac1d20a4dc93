import json
import re

import pytest
import torch
from mmengine.registry import RUNNERS
from toy import CLASSES, classifier_config, coloured, save_folders, save_npz, thin_stock_classifier

from mmood.apis import classify
from mmood.apis.recipes import CONFIGS
from mmood.apis.train import load_config, test, train
from mmood.errors import InputError
from mmood.runtime.checkpoints import read_checkpoint
from mmood.runtime.waits import HostWaits


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_init_and_train_learn_and_report(tmp_path):
    names = ["<script>alert(1)</script>".replace("/", ""), "{{ fileDirname }}'\"\\", "写真"]
    folder = save_folders(tmp_path / "my photos", *coloured(150), names)
    ood = {"<b>$noise$": "uniform:30"}
    summary = classify.init(folder, tmp_path / "c.py", ood=ood, unknown=["写真"], epochs=20, backbone="tiny")
    assert re.search(r"\(all\) +90 +10\n\(OOD: unknown\) +5", summary)
    assert load_config(tmp_path / "c.py").classes == names[:2]
    train(tmp_path / "c.py", tmp_path / "run")
    found, report = metrics(tmp_path / "run"), (tmp_path / "run/report.html").read_text()
    assert found["accuracy/top1"] == 100 and found["rotation_accuracy/id"] > 85
    assert found["ood/default/<b>$noise$/auroc"] > 90 and found["rotation_accuracy/<b>$noise$"] < 60
    assert "&lt;b&gt;$noise$" in report and "<b>" not in report and "<script" not in report
    assert report.count("<svg") >= 3 and not re.search(r'(src|href)="(?!data:|#)', report)


@pytest.mark.parametrize("model", [{}, dict(type="RotationClassifier", head=dict(type="ClassAndRotationHead"))])
def test_a_step_never_makes_the_host_wait(tmp_path, model):
    options = {"model": model, "work_dir": str(tmp_path)}
    runner = RUNNERS.build(load_config(classifier_config(tmp_path), options))
    batch = next(iter(runner.train_dataloader))
    with HostWaits() as seen:
        runner.model.train_step(batch, runner.build_optim_wrapper(runner.optim_wrapper))
    assert seen.operators > 50 and not seen.by_name


def test_the_pipeline_path_trains_and_scores_like_the_fast_path(tmp_path):
    config = classifier_config(tmp_path, epochs=8)
    pixels, pack = load_config(config).pixels, dict(type="PackInputs")
    options = {
        "model.data_preprocessor": dict(pixels, _delete_=True),
        "train_dataloader.dataset.pipeline": [dict(type="RandomFlip", prob=0.5), dict(type="RotationLabel"), pack],
        "val_dataloader.dataset.pipeline": [pack],
        "custom_hooks": [],
    }
    train(config, tmp_path / "pipeline", options)
    test(config, tmp_path / "pipeline/epoch_8.pth", tmp_path / "fast")
    assert metrics(tmp_path / "pipeline")["accuracy/top1"] == 100
    assert metrics(tmp_path / "pipeline") == pytest.approx(metrics(tmp_path / "fast"), abs=1e-3)


@pytest.fixture
def stock(tmp_path):
    return thin_stock_classifier(tmp_path)


def test_ood_metric_on_a_stock_classifier_sees_arrays_and_files_alike(tmp_path, stock):
    def run(name, evaluator, **sets):
        dataset = dict(_delete_=True, type="ImageSet", source=arrays, pipeline=[dict(type="PackInputs")], **sets)
        loader = dict(dataset=dataset, num_workers=0, persistent_workers=False, batch_size=1)
        test(*stock, tmp_path / name, dict(test_dataloader=loader, test_evaluator=dict(evaluator, _delete_=True)))
        return metrics(tmp_path / name)

    arrays, files = save_npz(tmp_path / "a.npz", 10), save_folders(tmp_path / "files", *coloured(10), CLASSES[::-1])
    ours = run("ours", dict(type="OODMetric"), ood=dict(files=files, noise="gaussian:4"))
    assert ours["ood/msp/files/auroc"] == 50 and ours["count/noise"] == 4
    assert ours["accuracy/top1"] == pytest.approx(run("theirs", dict(type="Accuracy"))["accuracy/top1"])


def test_init_from_keeps_the_users_network_and_weights(tmp_path, stock):
    data = save_npz(tmp_path / "a.npz", 40)
    classify.init(data, tmp_path / "c.py", epochs=1, start_from=list(map(str, stock)))
    runner = train(tmp_path / "c.py", tmp_path / "run", {"optim_wrapper.optimizer.lr": 0})
    theirs = read_checkpoint(stock[1])["state_dict"]["backbone.layer4.1.conv2.weight"]
    assert torch.equal(runner.model.backbone.layer4[1].conv2.weight.cpu(), theirs)
    assert runner.cfg.pixels == dict(mean=[125.307, 122.961, 113.8575], std=[51.5865, 50.847, 51.255], bgr=False)
    with pytest.raises(InputError, match="epoch_1.pth does not fit"):
        classify.init(data, tmp_path / "d.py", start_from=[str(stock[0]), str(tmp_path / "run/epoch_1.pth")])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model.head.num_classes": 4}, "has 3 classes, but model.head.num_classes is 4"),
        ({"train_dataloader.batch_size": 200}, "fewer than one batch"),
        ({"val_dataloader.dataset.classes": CLASSES[::-1]}, "the same `classes`"),
    ],
)
def test_mistakes_stop_training_before_its_first_step(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(classifier_config(tmp_path), tmp_path / "run", options)


@pytest.mark.parametrize("path", sorted((CONFIGS / "rotation").glob("*-1[02]_*.py")), ids=lambda path: path.stem)
def test_each_cell_of_the_paper_has_its_schedule_and_seven_ood_sets(path):
    cfg, data = load_config(path), path.stem.rpartition("_")[2]
    epochs = {(True, True): 100, (True, False): 200, (False, True): 60, (False, False): 400}[
        "geom" in path.stem, data == "svhn"
    ]
    assert (cfg.train_cfg.max_epochs, cfg.param_scheduler.milestones) == (epochs, [epochs / 2, epochs * 3 / 4])
    assert cfg.train_dataloader.dataset.source == f"{data}:train"
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert (
            loader.dataset.source == f"{data}:test" and len(loader.dataset.ood) == 7 and data not in loader.dataset.ood
        )
    assert cfg.model.head.get("num_classes") in (None, 100 if data == "cifar100" else 10)
