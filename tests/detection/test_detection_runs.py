"""From `init` through the real Runner to export and prediction."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import mmood.plugins  # noqa: F401  # isort: skip
import mmdet
import pytest
import torch
from detection_fixtures import CLASSES, detector_config, head_config, write_frames
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from PIL import Image

from mmood.apis.detect import init
from mmood.apis.export_detector import export_detector
from mmood.apis.label import label_images
from mmood.apis.train import load_config, test, train
from mmood.cli import main
from mmood.detection import BoxAPMetric, EMATeacherHook, LoadFrame
from mmood.detection.labels import read_labels
from mmood.errors import DivergedError, InputError
from mmood.runtime.checkpoints import read_checkpoint

SAMPLER, DATA = "train_dataloader.batch_sampler.", "train_dataloader.dataset."
IN_PROCESS = {f"{name}_dataloader.num_workers": 0 for name in ("train", "val", "test")}
SHORT = IN_PROCESS | {
    "train_cfg.max_iters": 6,
    "train_cfg.val_interval": 6,
    "train_dataloader.batch_size": 2,
    SAMPLER + "burn_in": 3,
    SAMPLER + "labelled": 1,
    SAMPLER + "unlabelled": 2,
    "model.threshold": 0.5,
    "default_hooks.report": None,
    "default_hooks.checkpoint.save_best": None,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("detect")
    write_frames(root / "train", 32, seed=0)
    write_frames(root / "val", 8, seed=1)
    Image.new("RGB", (48, 64)).save(root / "train/portrait.png")
    content = json.loads((root / "val.json").read_text())
    content["categories"].reverse()
    (root / "val.json").write_text(json.dumps(content))
    return root


def sets(root):
    return root / "train.json", root / "train", root / "val.json", root / "val"


@pytest.fixture(scope="module")
def config(root):
    init(*sets(root), root / "config.py", fraction=0.5, iters=100, backbone="tiny")
    return root / "config.py"


@pytest.fixture(scope="module")
def trained(config, root):
    return train(config, root / "run", IN_PROCESS | {"train_cfg.val_interval": 100, SAMPLER + "burn_in": 80})


def run(config, work_dir, options=None, after_step=None):
    cfg = load_config(config, SHORT | dict(work_dir=str(work_dir), experiment_name=work_dir.name) | (options or {}))
    runner = RUNNERS.build(cfg)
    if after_step:
        hook = type(
            "Watch", (Hook,), dict(after_train_iter=lambda _, runner, outputs, **__: after_step(runner, outputs))
        )
        runner.register_hook(hook(), "LOW")
    runner.train()
    return runner


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def log(runner):
    return next(Path(runner.log_dir).glob("*.log")).read_text()


def test_init_reports_the_data_and_the_baseline_matches(root, config, tmp_path, capsys):
    flags = ("--labelled", "--images", "--val", "--val-images", "--out")
    command = ["init", "detect", *(str(word) for pair in zip(flags, (*sets(root), tmp_path / "c.py")) for word in pair)]
    assert main([*command, "--iters", "100", "--size", "12x12", "--unknown", "blue"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "red 24 8 green 24 6" in shown and "33.3 passes over 24 labelled" in shown and "supervised baseline" in shown
    assert "100.0% of the boxes are too small" in shown
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--fraction", "0.5", "--supervised", "--backbone", "tiny"]) == 0
    semi, baseline = load_config(config), load_config(tmp_path / "c.py")
    assert (semi.classes, semi.category_ids, semi.size) == (CLASSES, [0, 7, 3], (64, 48))
    assert baseline.train_dataloader.dataset.pop("unlabelled") is None
    assert semi.train_dataloader.dataset.pop("unlabelled").folders == [str(root / "train")]
    assert (baseline.model, baseline.train_dataloader.dataset) == (semi.model, semi.train_dataloader.dataset)


@pytest.mark.parametrize("side, crop", [(0.1, 0.6), (0.5, 0.75), (0.95, 0.9)])
def test_init_gives_large_objects_a_larger_crop(root, tmp_path, side, crop):
    labels = json.loads((root / "train.json").read_text())
    for annotation in labels["annotations"]:
        annotation["bbox"] = [0, 0, 64 * side, 4]
    (tmp_path / "train.json").write_text(json.dumps(labels))
    init(tmp_path / "train.json", *sets(root)[1:], tmp_path / "c.py")
    assert load_config(tmp_path / "c.py").model.strong.crop == crop


def test_burn_in_grows_with_the_labels(root, tmp_path):
    def schedule(**options):
        init(*sets(root), tmp_path / "c.py", overwrite=True, **options)
        cfg = load_config(tmp_path / "c.py")
        return cfg.train_dataloader.batch_sampler.burn_in, cfg.train_cfg.max_iters

    frames = len(json.loads((root / "train.json").read_text())["images"])
    assert schedule() == (40 * frames, 40 * frames + 3000)
    assert schedule(fraction=0.25) == schedule(fraction=0.25, supervised=True) == (600, 3600)
    assert schedule(fraction=0.25, iters=120) == (20, 120)


def test_init_refuses_what_would_spoil_a_run(root, tmp_path):
    shutil.copytree(root / "val", tmp_path / "val")
    shutil.copy(root / "train/5.png", tmp_path / "val/2.png")
    with pytest.raises(InputError, match=r"1 validation images are also in the labelled .*2.png \(as .*5.png"):
        init(*sets(root)[:3], tmp_path / "val", tmp_path / "c.py")
    (tmp_path / "val.json").write_text((root / "val.json").read_text().replace("green", "Green"))
    with pytest.raises(InputError, match=r"val.json has boxes of \['Green'\]"):
        init(*sets(root)[:2], tmp_path / "val.json", root / "val", tmp_path / "c.py")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no unlabelled images"):
        init(*sets(root), tmp_path / "c.py", unlabelled=tmp_path / "empty")
    assert not (tmp_path / "c.py").exists()


def test_a_run_learns_and_reports(trained, root):
    metrics, report = json.loads((root / "run/metrics.json").read_text()), (root / "run/report.html").read_text()
    assert metrics["coco/bbox_mAP_50"] > 0.3 and metrics["coco/red_precision"] > 0.1
    assert all(title in report for title in ("AP by class", "Pseudo labels", "Pasted boxes", "Training"))
    assert "Pseudo boxes per frame: red" in log(trained)
    assert "16 labelled and 17 unlabelled frames, after leaving out 16" in log(trained)


def test_the_export_is_stock_and_has_the_teachers_boxes_and_ap(trained, config, root, tmp_path):
    folder = export_detector(config, root / "run/iter_100.pth", tmp_path / "export")
    exported = Config.fromfile(folder / "config.py")
    assert "custom_imports" not in exported and exported.model.bbox_head.type == "FCOSHead"
    model = init_detector(str(folder / "config.py"), str(folder / "model.pth"), device="cpu")
    assert read_checkpoint(folder / "model.pth")["state_dict"].keys() == model.state_dict().keys()
    inferencer = DetInferencer(str(folder / "config.py"), str(folder / "model.pth"), device="cpu", show_progress=False)
    metric = BoxAPMetric()
    metric.dataset_meta = model.dataset_meta
    for batch in trained.val_dataloader:
        with torch.no_grad():
            samples = trained.model.eval().test_step(batch)
        for sample in samples:
            found = inference_detector(model, sample.img_path).pred_instances
            torch.testing.assert_close(found.bboxes[:3], sample.pred_instances.bboxes[:3].cpu(), atol=0.05, rtol=0)
            sample.pred_instances = inferencer(sample.img_path, return_datasamples=True)["predictions"][
                0
            ].pred_instances
            metric.process(None, [sample.to_dict()])
    assert metric.evaluate(8) == pytest.approx(json.loads((root / "run/metrics.json").read_text()), abs=0.005)


def test_predicted_boxes_are_a_coco_set_that_init_reads_back(trained, config, root, tmp_path):
    folder = export_detector(config, root / "run/iter_100.pth", tmp_path / "export")
    write_frames(tmp_path / "new/day 1", 4, seed=5)
    Image.new("RGB", (64, 48), (30, 30, 30)).save(tmp_path / "new/empty.png")
    (tmp_path / "new/broken.jpg").write_bytes(b"no")
    result = label_images(folder, [tmp_path / "new"], tmp_path / "out.json", min_confidence=0.15)
    labels = read_labels(tmp_path / "out.json", tmp_path / "new")
    assert (result.images, result.unreadable, labels.classes, labels.ids) == (5, 1, tuple(CLASSES), (0, 7, 3))
    assert all(len(frame.boxes) for frame in labels.frames[:4]) and labels.dropped == 0
    none = label_images(folder, [tmp_path / "new"], tmp_path / "none.json", min_confidence=1)
    assert (none.boxes, len(read_labels(tmp_path / "none.json", tmp_path / "new").frames)) == (0, 5)
    assert "over 5 labelled" in init(tmp_path / "out.json", tmp_path / "new", *sets(root)[2:], tmp_path / "c.py")


def test_a_checkpoint_for_other_classes_or_another_model_is_refused(trained, config, root, tmp_path):
    checkpoint, shuffled = root / "run/iter_100.pth", {"test_dataloader.dataset.metainfo.classes": CLASSES[::-1]}
    with pytest.raises(InputError, match="The checkpoint detects"):
        test(config, checkpoint, tmp_path, IN_PROCESS | shuffled)
    with pytest.raises(InputError, match="does not fit"):
        run(config, tmp_path, {"load_from": str(checkpoint), "model.detector.bbox_head.bins": 17})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_teacher_is_a_copy_and_then_an_average_buffers_included(config, tmp_path, accumulate, monkeypatch):
    steps, read, transform = [], [], LoadFrame.transform
    monkeypatch.setattr(LoadFrame, "transform", lambda self, r: read.append("instances" in r) or transform(self, r))
    options = {"custom_hooks.1.momentum": 0.25, "optim_wrapper.accumulative_counts": accumulate, SAMPLER + "burn_in": 2}
    runner = run(
        config, tmp_path, options, lambda r, out: steps.append((weights(r.model.student), weights(r.model.teacher)))
    )
    assert read[:7] == [True] * 5 + [False] * 2  # No unlabelled frame is decoded in burn-in.
    for step, (student, teacher) in enumerate(steps):
        for name in ("backbone.bn1.running_var", "bbox_head.conv_cls.weight"):
            rate = 1 if step < 2 else 0.25 * ((step + 1) % accumulate == 0)
            torch.testing.assert_close(teacher[name], rate * student[name] + (1 - rate) * steps[step - 1][1][name])
    assert not torch.equal(steps[1][1]["backbone.bn1.running_var"], steps[5][1]["backbone.bn1.running_var"])
    assert "No pseudo box for 4 steps" in log(runner)
    with pytest.raises(InputError, match="give 0.0001"):
        EMATeacherHook(momentum=0.9999)


def test_resuming_around_the_end_of_burn_in_gives_the_unbroken_run(config, tmp_path):
    options = {"default_hooks.checkpoint.interval": 1, "default_hooks.checkpoint.max_keep_ckpts": -1}
    options |= {DATA + "labelled.pipeline.2.prob": 0, DATA + "unlabelled.pipeline.1.prob": 0.0}  # Workers' own draws.
    options |= {"model.threshold": dict(type="AdaptiveThresholds", minimum=0)}
    whole = run(config, tmp_path / "whole", options)
    for step in (2, 3, 4):
        start = dict(resume=True, load_from=str(tmp_path / f"whole/iter_{step}.pth"))
        resumed = run(config, tmp_path / f"from{step}", options | start)
        torch.testing.assert_close(weights(resumed.model), weights(whole.model))
    early = read_checkpoint(export_detector(config, tmp_path / "whole/iter_2.pth", tmp_path / "early") / "model.pth")
    student = read_checkpoint(tmp_path / "whole/iter_2.pth")["state_dict"]["student.bbox_head.conv_cls.weight"]
    assert torch.equal(early["state_dict"]["bbox_head.conv_cls.weight"], student)


def test_a_late_resume_reads_only_its_own_frames_and_keeps_the_best_teacher(
    trained, config, root, tmp_path, monkeypatch
):
    shutil.copytree(root / "run", tmp_path / "run")
    saved, (best,) = read_checkpoint(root / "run/iter_100.pth"), (tmp_path / "run").glob("best_*")
    saved["meta"]["iter"] = 10_000
    saved["message_hub"]["runtime_info"].update(best_ckpt=str(best), best_score=0.99)
    torch.save(saved, tmp_path / "late.pth")
    read, transform = [], LoadFrame.transform
    monkeypatch.setattr(LoadFrame, "transform", lambda self, r: read.append(1) or transform(self, r))
    options = {"train_cfg.max_iters": 10_002, "default_hooks.checkpoint.save_best": "coco/bbox_mAP", "resume": True}
    run(config, tmp_path / "run", options | dict(load_from=str(tmp_path / "late.pth")))
    assert len(read) == 2 * 3 + 8 and list((tmp_path / "run").glob("best_*")) == [best]


def test_a_nan_stops_the_run_and_spares_the_teacher_and_the_checkpoint(config, tmp_path):
    models = []

    def poison(runner, outputs):
        models.append(runner.model)
        if runner.iter == 3:
            runner.model.student.bbox_head.conv_cls.bias.data[0] = torch.nan

    with pytest.raises(DivergedError, match="iteration 5: loss_cls, unsup_loss_cls"):
        run(config, tmp_path, {"default_hooks.checkpoint.interval": 3}, poison)
    assert all(value.isfinite().all() for value in weights(models[0].teacher).values())
    assert [file.name for file in tmp_path.glob("*.pth")] == ["iter_3.pth"]


STOCK_SAMPLER = dict(type="MultiSourceSampler", batch_size=2, source_ratio=[1, 1])
MISTAKES = [
    ({"optim_wrapper.optimizer.lr": 1e30}, "diverged"),
    ({"train_cfg": dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=1)}, "never ends"),
    ({"train_dataloader.batch_sampler": None, "train_dataloader.sampler": STOCK_SAMPLER}, "needs batch_sampler"),
    ({"model.detector.bbox_head.num_classes": 80}, "Set bbox_head.num_classes to 3"),
    ({"val_dataloader.dataset.metainfo.classes": CLASSES[::-1]}, "Give both one metainfo"),
    ({"model.detector.backbone.frozen_stages": 1}, "would stay random"),
]


@pytest.mark.parametrize("options, message", MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_stops_the_run_with_its_cause(config, tmp_path, options, message):
    cfg = load_config(config, SHORT | dict(work_dir=str(tmp_path)))
    cfg.merge_from_dict(options)
    with pytest.raises((InputError, DivergedError), match=message):
        RUNNERS.build(cfg).train()


def test_a_stock_detector_and_dataset_get_their_class_weights_from_the_hook(config, root, tmp_path):
    cfg = load_config(
        config, IN_PROCESS | dict(work_dir=str(tmp_path), val_cfg=None, val_dataloader=None, val_evaluator=None)
    )
    cfg.model = detector_config(head_config("FCOSHead", loss_cls=dict(type="ClassWeightedFocalLoss", use_sigmoid=True)))
    dataset = dict(type="CocoDataset", ann_file=str(root / "train.json"), data_prefix=dict(img=str(root / "train")))
    dataset |= dict(metainfo=dict(classes=CLASSES), pipeline=cfg.labelled_pipeline)
    cfg.train_dataloader = dict(dataset=dataset, batch_size=2, sampler=dict(type="DefaultSampler"))
    cfg.update(runner_type="Runner", custom_hooks=[dict(type="ClassCountsHook")])
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1)
    model = RUNNERS.build(copy.deepcopy(cfg)).train()
    torch.testing.assert_close(model.bbox_head.loss_cls.weights.cpu(), (64 / torch.tensor([32.0, 24, 8])).log())
    cfg.train_dataloader.dataset.metainfo.classes = CLASSES[::-1]
    with pytest.raises(InputError, match="List them in the file's order"):
        RUNNERS.build(cfg).train()


def own_config(kind, tmp_path):
    """A stock config of mmdet's, made small."""
    folder = Path(mmdet.__file__).parent / ".mim/configs"
    names = dict(
        retina="retinanet/retinanet_r50_fpn_1x", atss="atss/atss_r50_fpn_1x", rcnn="faster_rcnn/faster-rcnn_r50_fpn_1x"
    )
    model = Config.fromfile(folder / f"{names.get(kind, 'rtmdet/rtmdet_tiny_8xb32-300e')}_coco.py").model
    if kind == "rtmdet":
        model.backbone.update(widen_factor=0.125, init_cfg=None)
        model.bbox_head.exp_on_reg = True  # Otherwise its untrained boxes have no area.
        model.neck.update(in_channels=[32, 64, 128], out_channels=8)
    else:
        model.backbone.update(depth=18, base_channels=8, stem_channels=8, frozen_stages=-1, init_cfg=None)
        model.neck.update(in_channels=[8, 16, 32, 64], out_channels=32 if kind == "atss" else 8)
    if kind != "rcnn":
        model.bbox_head.update(
            in_channels=model.neck.out_channels, feat_channels=model.neck.out_channels, stacked_convs=1
        )
        model.test_cfg.update(score_thr=0.001, nms_pre=20, max_per_img=3)
    Config(dict(model=model, default_scope="mmdet")).dump(tmp_path / "own.py")
    return str(tmp_path / "own.py")


@pytest.mark.parametrize("kind", ["retina", "atss", "rtmdet"])
def test_other_single_stage_detectors_learn_from_plain_pseudo_boxes(kind, root, tmp_path):
    init(*sets(root), tmp_path / "c.py", fraction=0.5, start_from=[own_config(kind, tmp_path)])
    steps, weighted = [], dict(type="ClassWeightedFocalLoss", use_sigmoid=True)
    options = {"model.threshold": 0.001, SAMPLER + "labelled": 2}
    options |= {} if kind == "rtmdet" else {"model.detector.bbox_head.loss_cls": weighted}
    run(tmp_path / "c.py", tmp_path / "run", options, lambda _, outputs: steps.append(outputs))
    assert "unsup_loss_cls" not in steps[2] and steps[3]["pseudo_boxes"] > 0
    assert steps[3]["unsup_loss_cls"] > 0 and all(step["loss"].isfinite() for step in steps)


def test_a_two_stage_detector_is_refused_by_name(root, tmp_path):
    with pytest.raises(InputError, match="FasterRCNN cannot learn"):
        init(*sets(root), tmp_path / "c.py", start_from=[own_config("rcnn", tmp_path)])


def test_a_trained_detector_teaches_from_the_first_step(trained, config, root, tmp_path):
    folder = export_detector(config, root / "run/iter_100.pth", tmp_path / "export")
    own = [str(folder / "config.py"), str(folder / "model.pth")]
    init(root / "val.json", root / "val", *sets(root)[:2], tmp_path / "c.py", fraction=0.5, start_from=own)
    cfg, steps = load_config(tmp_path / "c.py"), []
    assert (cfg.burn_in, cfg.classes) == (0, CLASSES)  # The checkpoint's order, not that of these labels.
    options = {SAMPLER + "burn_in": 0, "model.threshold": 0.2, "train_cfg.max_iters": 1}
    run(tmp_path / "c.py", tmp_path / "run", options, lambda _, outputs: steps.append(outputs))
    assert steps[0]["pseudo_boxes"] >= 1
    with pytest.raises(InputError, match="leave out the checkpoint"):
        init(*sets(root), tmp_path / "d.py", unknown=["blue"], start_from=own)


def test_mmdets_own_train_script(config, tmp_path):
    load_config(config, SHORT | IN_PROCESS).dump(tmp_path / "c.py")
    script = Path(mmdet.__file__).parent / ".mim/tools/train.py"
    subprocess.run([sys.executable, script, tmp_path / "c.py", "--work-dir", tmp_path / "run"], check=True, timeout=300)
    assert read_checkpoint(tmp_path / "run/iter_6.pth")["meta"]["dataset_meta"]["classes"] == tuple(CLASSES)


RANKS = """
import sys, torch, mmood.plugins
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS

class Starve(Hook):
    found = 0
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == 1:
            data_batch["data_samples"]["labels"].fill_(-1)
            runner.model.module.select.floor = 1.0
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.found += outputs.get("pseudo_boxes", 0)

runner = RUNNERS.build(Config.fromfile(sys.argv[1]))
runner.register_hook(hook := Starve())
model = runner.train().module
torch.save(dict(teacher=model.teacher.state_dict(), found=hook.found), f"{runner.work_dir}/rank{runner.rank}.pth")
"""


def test_two_ranks_of_which_one_has_no_box_and_no_pseudo_box(trained, config, root, tmp_path):
    options = {"model.threshold": 0.1, "launcher": "pytorch", "work_dir": str(tmp_path)}
    cfg = load_config(config, SHORT | options | dict(load_from=str(root / "run/iter_100.pth")))
    cfg.custom_hooks.append(dict(type="Listen2StudentHook"))
    cfg.dump(tmp_path / "c.py")
    (tmp_path / "ranks.py").write_text(RANKS)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([*launch, tmp_path / "ranks.py", tmp_path / "c.py"], check=True, timeout=300)
    first, second = (read_checkpoint(tmp_path / f"rank{rank}.pth") for rank in (0, 1))
    assert first["found"] > 0 == second["found"]
    torch.testing.assert_close(first["teacher"], second["teacher"], rtol=0, atol=0)
