"""FCOS training steps beside mmdet's, with data loading: the same frames, views, batch and network on both sides."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mmood.plugins  # noqa: F401  # isort: skip
import numpy as np
import torch
from mmdet.models import ResNet
from mmengine.config import Config
from PIL import Image

from mmood.apis.recipes import CONFIGS

from .harness import Row
from .training import stock_config, training_row

# Depth, frame size, and for a CPU and a GPU: the head's width and depth, labelled frames a step, and steps a call.
CASES: dict[str, Any] = {
    "ResNet-18, 512x288": (18, (512, 288), (64, 2, 4, 1), (64, 2, 8, 16)),
    "ResNet-50, 1280x720": (50, (1280, 720), (64, 2, 1, 1), (256, 4, 8, 4)),
}
CLASSES = [f"class {number}" for number in range(9)]
FRAMES, BOXES = 200, 18
FCOS = "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py"


def _write_frames(folder: Path, seed: int) -> None:
    """1280x720 JPEG files with as many boxes as BDD100K's, of sizes and class frequencies like its."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    images = []
    annotations: list[dict[str, Any]] = []
    for number in range(FRAMES):
        pixels = Image.fromarray(rng.integers(0, 256, (36, 64, 3), dtype=np.uint8)).resize(
            (1280, 720), Image.Resampling.BILINEAR
        )
        pixels.save(folder / f"{number}.jpg")
        images.append(dict(id=number, file_name=f"{number}.jpg", width=1280, height=720))
        for label in np.minimum(rng.geometric(0.5, BOXES), len(CLASSES)).tolist():
            size = np.exp(rng.uniform(2.5, 5.5)) * rng.uniform(0.7, 1.3, 2)
            box = dict(bbox=[*rng.uniform(0, (1280, 720) - size), *size], area=size.prod(), iscrowd=0)
            annotations.append(dict(id=len(annotations) + 1, image_id=number, category_id=label, **box))
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES, start=1)]
    folder.with_suffix(".json").write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=categories))
    )


def _configs(
    folder: Path, depth: int, size: tuple[int, int], width: int, convs: int, batch: int
) -> tuple[Config, Config]:
    """Supervised configs: ours with the class-weighted loss and copy-paste, and stock FCOS."""
    ours, stock = Config.fromfile(CONFIGS / "detect/bdd100k/both_10.py"), stock_config("mmdet", FCOS)
    torch.save(ResNet(depth).state_dict(), weights := folder / f"resnet{depth}.pth")
    detector = ours.model.detector
    detector.backbone.update(depth=depth, init_cfg=dict(type="Pretrained", checkpoint=str(weights)))
    detector.neck.update(in_channels=[128, 256, 512] if depth < 50 else [512, 1024, 2048], out_channels=width)
    # This prior lets the untrained teacher find some hundreds of candidates in a frame, as a trained one does.
    prior = dict(type="Normal", name="conv_cls", std=0.08 / width**0.5, bias_prob=0.035)
    head = dict(num_classes=len(CLASSES), in_channels=width, feat_channels=width, stacked_convs=convs)
    head |= dict(center_sampling=False, init_cfg=dict(type="Normal", layer="Conv2d", std=0.01, override=prior))  # type: ignore[dict-item]
    detector.bbox_head.update(head, bins=None)
    stock.model.bbox_head.update(head)
    stock.model.update({part: detector[part] for part in ("data_preprocessor", "backbone", "neck")})
    if depth < 50:  # As in the recipe: on so small a backbone, folding gains nothing.
        ours.efficient_conv_bn_eval = None
    ours.model.update(labelled_views=["weak"], threshold=0.055)

    data = dict(ann_file=str(folder / "labelled.json"), data_prefix=dict(img=str(folder / "labelled")))
    data |= dict(metainfo=dict(classes=CLASSES), data_root="")
    weak = [dict(type="LoadAnnotations"), dict(type="LoadFrame", scale=size), dict(type="RandomFlip", prob=0.5)]
    sets = ours.train_dataloader.dataset
    sets.labelled.update(data, type="BoxDataset", fraction=1, pipeline=[*weak, dict(type="BBoxCopyPaste"), *ours.pack])
    sets.unlabelled.update(folders=[str(folder / "unlabelled")], pipeline=weak + ours.pack)
    ours.train_dataloader.batch_sampler.burn_in = 0
    stock.train_dataloader.dataset.update(data)
    stock.train_dataloader.dataset.pipeline[2].scale = size
    for cfg in (ours, stock):
        cfg.train_dataloader.update(batch_size=batch, num_workers=4 if torch.cuda.is_available() else 1)
        cfg.optim_wrapper.optimizer.lr = 1e-7  # The frames are noise; this keeps the teacher as it is.
    return ours, stock


def _stock_teacher(supervised: Config, folder: Path) -> Config:
    """`SemiBaseDetector` and `MeanTeacherHook`, on mmdet's semi-supervised loader at one scale and one geometry."""
    cfg, semi = Config(supervised.to_dict()), stock_config("mmdet", "_base_/datasets/semi_coco_detection.py")
    cfg.model = dict(
        type="SemiBaseDetector",
        detector=supervised.model,
        data_preprocessor=dict(
            type="MultiBranchDataPreprocessor", data_preprocessor=supervised.model.data_preprocessor
        ),
        semi_train_cfg=dict(cls_pseudo_thr=0.0275, unsup_weight=2.0),  # Its score is times a centerness of a half.
        semi_test_cfg={},
    )
    cfg.custom_hooks = [dict(type="MeanTeacherHook")]
    load, annotate, resize, flip, pack = supervised.train_dataloader.dataset.pipeline
    view = semi.weak_pipeline[-1]
    colour, erase = dict(type="RandAugment", aug_space=semi.color_space, aug_num=1), semi.strong_pipeline[3]
    branches = dict(type="MultiBranch", branch_field=semi.branch_field)
    labelled = dict(
        supervised.train_dataloader.dataset, pipeline=[load, annotate, resize, flip, dict(branches, sup=pack)]
    )
    views = dict(branches, unsup_teacher=[view], unsup_student=[colour, erase, view])
    unlabelled = dict(
        labelled, ann_file=str(folder / "unlabelled.json"), data_prefix=dict(img=str(folder / "unlabelled"))
    )
    unlabelled["pipeline"] = [load, dict(type="LoadEmptyAnnotations"), resize, flip, views]
    batch = 2 * supervised.train_dataloader.batch_size
    cfg.train_dataloader.update(batch_size=batch, batch_sampler=None)
    cfg.train_dataloader.sampler = dict(type="MultiSourceSampler", batch_size=batch, source_ratio=[1, 1])
    cfg.train_dataloader.dataset = dict(type="ConcatDataset", datasets=[labelled, unlabelled])
    return cfg


def rows(device: str) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for seed, name in enumerate(("labelled", "unlabelled")):
            _write_frames(folder / name, seed)
        for name, (depth, size, *by_device) in CASES.items():
            width, convs, batch, steps = by_device[device == "cuda"]
            ours, stock = _configs(folder, depth, size, width, convs, batch)
            name = f"{name}, {width}-channel head, {batch}"
            yield training_row(
                f"Semi-supervised FCOS, {name} + {batch} frames",
                ours,
                _stock_teacher(stock, folder),
                folder,
                device,
                steps,
            )
            ours.train_dataloader.dataset.unlabelled = None
            yield training_row(f"Supervised FCOS, {name} a step", ours, stock, folder, device, steps)
