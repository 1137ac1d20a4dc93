"""Rerun the comparison of the paper on class imbalance at the scale of `mmood init detect`, beside the paper's figures.

Every row has the recipe's network, optimiser and budget, and is scored at its last checkpoint. Finished runs are
skipped and broken ones resumed, so the command can be repeated until the table is full. Another scale needs
another --out.
"""

import argparse
import shutil
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean
from typing import Any

import mmood.plugins  # noqa: F401  # isort: skip
import numpy as np
import torch
from mmengine.config import DictAction
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from PIL import Image

from mmood.apis import detect
from mmood.apis.compare import Plan, init_once, pin_options, run_missing
from mmood.apis.table import Runs, render, spread
from mmood.apis.train import load_config
from mmood.data.images import read_image
from mmood.detection.drawing import draw_boxes
from mmood.detection.labels import bdd100k, read_labels
from mmood.detection.plain import build_detector, detector_config, teacher_weights
from mmood.errors import InputError
from mmood.runtime.checkpoints import latest_checkpoint, read_checkpoint

RARE = ("bike", "bus", "motor", "rider")
# Tables 1 and 2 of the paper: AP in percent with 1 % and with 10 % of BDD100K's 70,000 frames labelled.
PAPER = dict(plain=(13.37, 23.33), utv2=(21.23, 28.52), cwfl=(19.54, 28.80), paste=(21.70, 28.58), both=(20.95, 29.00))
# `plain` is the paper's supervised row, and `supervised` the recipe's own baseline.
FIRST, SECOND = (*PAPER, "supervised", "recommended"), ("utv2", "both", "supervised", "recommended")
BASELINES = dict(utv2="plain", recommended="supervised")
SHOWN = (250, 400, 700)  # Validation frames for the picture.


def split(data: Path, name: str) -> tuple[Path, Path]:
    return data / f"labels/bdd100k_labels_images_{name}.json", data / "images/100k" / name


def as_published(config: Path, method: str) -> dict[str, Any]:
    """Options that turn the recipe into a row of the paper, with as many views a step through the student."""
    cfg = load_config(config)
    width, height = cfg.size
    scales = [(width, round(height * side / 750)) for side in range(400, 1201, 100)]
    weak = [dict(type="RandomChoiceResize", scales=scales, keep_ratio=True), dict(type="RandomFlip", prob=0.5)]
    paste = [dict(type="BBoxCopyPaste")] if method in ("paste", "both") else []
    loss = dict(type="ClassWeightedFocalLoss" if method in ("cwfl", "both") else "FocalLoss")
    cfg.detector.bbox_head.loss_cls = loss
    views = cfg.batch.labelled + cfg.batch.unlabelled * cfg.model.unlabelled_views
    return {
        "model": dict(_delete_=True, type="UnbiasedTeacherV2", detector=cfg.detector.to_dict()),
        "custom_hooks": [*cfg.custom_hooks, dict(type="Listen2StudentHook")],
        "train_dataloader.batch_size": cfg.batch.burn_in // 2,
        "train_dataloader.batch_sampler.labelled": round(views / 3),
        "train_dataloader.batch_sampler.unlabelled": round(views / 3),
        "train_dataloader.dataset.labelled.pipeline": [
            *cfg.labelled_pipeline[:2],
            *weak,
            *paste,
            cfg.labelled_pipeline[-1],
        ],
    } | (
        {
            "train_dataloader.dataset.unlabelled.pipeline": [
                cfg.unlabelled_pipeline[0],
                *weak,
                cfg.unlabelled_pipeline[-1],
            ]
        }
        if cfg.unlabelled
        else {}
    )


def plan(args: argparse.Namespace) -> dict[str, tuple[Path, dict[str, Any]]]:
    """The runs whose names match a pattern of `--only`. A seed draws the labelled frames as well as the weights."""
    rows = [(method, share) for methods, share in zip((FIRST, SECOND), args.fractions) for method in methods]
    names = {
        f"{method}_{100 * share:g}_seed{seed}": (method, share, seed)
        for seed in args.seeds
        for method, share in [*rows, ("ceiling", 1.0)]
    }
    paths = *split(args.data, "train"), *split(args.data, "val")
    common = dict(zip(("labelled", "images", "val", "val_images"), paths), iters=args.iters, backbone=args.backbone)
    runs = {}
    for name, (method, share, seed) in names.items():
        if any(fnmatch(name, pattern) for pattern in args.only):
            config, alone = args.out / "configs" / f"{name}.py", method in ("plain", "supervised", "ceiling")
            init_once(detect.init, config, fraction=share, supervised=alone, **common)
            options = as_published(config, method) if method in PAPER else {}
            options |= {"randomness.seed": seed, "train_dataloader.dataset.labelled.seed": seed}
            runs[name] = (config, options | {"train_cfg.val_interval": 10**9} | args.cfg_options)
    if not runs:
        raise InputError(f"No run matches {' '.join(args.only)}. Choose from {', '.join(names)}.")
    return runs


def share_burn_ins(runs: Plan, out: Path) -> None:
    """A teacher's burn-in is the start of its baseline. Where neither has begun, train it once for both to resume."""
    for name, (config, options) in runs.items():
        method, rest = name.split("_", 1)
        pair = [name, f"{BASELINES.get(method)}_{rest}"]
        if pair[1] not in runs or any(latest_checkpoint(out / run) for run in pair):
            continue
        steps = load_config(config, options).train_dataloader.batch_sampler.burn_in
        if 0 < steps < load_config(*runs[pair[1]]).train_cfg.max_iters:
            unscored = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))
            run_missing({name: (config, options | unscored | {"train_cfg.max_iters": steps})}, out / "burn_in")
            for run in pair:
                shutil.copy(str(latest_checkpoint(out / "burn_in" / name)), out / run)


@torch.no_grad()
def draw_frames(config: Path, work_dir: Path, min_score: float = 0.25) -> None:
    """Leave the last checkpoint's boxes on a few validation frames in `frames.jpg`, one above the other."""
    cfg, checkpoint = load_config(config), str(latest_checkpoint(work_dir))
    detector = build_detector(detector_config(cfg.model), teacher_weights(read_checkpoint(checkpoint)), checkpoint)
    dataset, pictures = DATASETS.build(dict(cfg.val_set, _scope_="mmdet")), []
    for sample in detector.test_step(pseudo_collate([dataset[index % len(dataset)] for index in SHOWN])):
        found = sample.pred_instances[sample.pred_instances.scores >= min_score]
        pixels = np.array(Image.fromarray(read_image(sample.img_path)).reduce(2))
        pictures.append(draw_boxes(pixels, found.bboxes.numpy() / 2, found.labels.tolist(), cfg.classes))
    Image.fromarray(np.concatenate(pictures)).save(work_dir / "frames.jpg", quality=90)


def comparison(runs: Runs, boxes: dict[str, int], fractions: list[float], style: str) -> str:
    """AP in percent. The paper's column is for 1 % at the first fraction and for 10 % at the second."""
    rows = [["validation boxes", "", "", "", "", *(str(boxes[name]) for name in bdd100k.CLASSES)]]
    for group, metrics in runs.items():
        method, share = group.split("_")
        percent = {key: [100 * value for value in values] for key, values in metrics.items()}
        by_class = {name: percent.get(f"coco/{name}_precision") for name in bdd100k.CLASSES}
        rare = [mean(run) for run in zip(*filter(None, map(by_class.get, RARE)))]
        paper = f"{PAPER[method][share != f'{100 * fractions[0]:g}']:.2f}" if method in PAPER else "-"
        overall = percent["coco/bbox_mAP"]
        columns = [
            str(len(overall)),
            paper,
            spread(overall),
            spread(rare),
            *(spread(ap, 1) for ap in by_class.values()),
        ]
        rows.append([f"{method}, {share} %", *columns])
    return render(["Run", "Seeds", "Paper", "AP", "Rare", *bdd100k.CLASSES], rows, style)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/bdd100k"), help="holds images/100k and labels")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/compare_detection"), help="holds each run's folder")
    parser.add_argument("--fractions", type=float, nargs=2, default=[0.005, 0.02], metavar="F")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="RUN", help="names or patterns: 'utv2_0.5_*'")
    parser.add_argument("--iters", type=int, help="default: those of `mmood init detect`")
    parser.add_argument("--backbone")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={}, help="for every run")
    parser.add_argument("--format", choices=["text", "markdown", "csv"], default="text")
    args = parser.parse_args(argv)
    try:
        runs = plan(args)
        pin_options(runs, args.out)  # Before the burn-ins, which give runs their first checkpoint.
        share_burn_ins(runs, args.out)
        results = run_missing(runs, args.out)
    except InputError as error:
        parser.error(str(error))
    pair = [f"{method}_{100 * args.fractions[0]:g}_seed{args.seeds[0]}" for method in ("supervised", "recommended")]
    halves = [args.out / name / "frames.jpg" for name in pair]
    for name, half in zip(pair, halves):
        if name in runs and not half.exists():
            draw_frames(runs[name][0], half.parent)
    if all(half.exists() for half in halves):
        Image.fromarray(np.hstack([read_image(half) for half in halves])).save(
            args.out / "side_by_side.jpg", quality=88
        )
    print(comparison(results, read_labels(*split(args.data, "val")).counts(), args.fractions, args.format))


if __name__ == "__main__":
    main()
