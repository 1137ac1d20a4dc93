"""`mmood evaluate` beside pytorch-ood, and `mmood predict` beside the stock inferencers. All in float32."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mmood.plugins  # noqa: F401  # isort: skip
import numpy as np
import torch
from mmdet.apis import DetInferencer
from mmengine.registry import MODELS, DefaultScope
from mmpretrain.apis import ImageClassificationInferencer
from PIL import Image

from mmood import OODInferencer
from mmood.apis.calibrate import calibrate
from mmood.apis.evaluate import evaluate
from mmood.apis.evaluate_model import load_trained
from mmood.runtime.memory import keep_freed_memory

from .harness import Row
from .training import stock_config

# CIFAR-10's training and test sets, then CIFAR-100's, SVHN's and Tiny ImageNet's test sets as the results use them.
CIFAR_SIZES = dict(train=50_000, test=10_000, cifar100=10_000, svhn=1040, tiny_imagenet=2000)


def saved_model(folder, cfg, **options):
    """A stock config with these options, and a checkpoint of seeded random weights for it."""
    cfg.merge_from_dict(options)
    cfg.model.backbone.init_cfg = None
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(cfg.model, default_args=dict(_scope_=cfg.default_scope))
    if hasattr(model, "bbox_head"):  # A few hundred candidates for NMS, as from a trained detector.
        torch.nn.init.constant_(model.bbox_head.conv_cls.bias, -4)
    folder.mkdir()
    cfg.dump(str(folder / "config.py"))
    torch.save(dict(state_dict=model.state_dict(), meta={}), folder / "model.pth")
    return str(folder / "config.py"), str(folder / "model.pth")


def saved_arrays(file, count, classes=10, side=32):
    rng = np.random.default_rng([count, *file.name.encode()])
    np.savez(
        file, images=rng.integers(256, size=(count, side, side, 3), dtype=np.uint8), labels=np.arange(count) % classes
    )
    return str(file)


def saved_photos(folder, count, size):
    """Smooth shapes with grain, which cost about as much to decode as photographs."""
    folder.mkdir()
    rng = np.random.default_rng(count)
    grain = rng.integers(12, size=(size[1], size[0], 3), dtype=np.uint8)
    for number in range(count):
        shapes = Image.fromarray(rng.integers(240, size=(24, 32, 3), dtype=np.uint8)).resize(size)
        Image.fromarray(np.asarray(shapes) + grain).save(folder / f"{number}.jpg", quality=90)
    return str(folder)


def own_evaluation(files, sets, out):
    return lambda: evaluate(*files, out, *sets, overwrite=True)


def peer_evaluation(files, sets, device):
    from .alarm_peer import peer_aurocs

    return lambda: peer_aurocs(load_trained(*files).model, *sets, device)


def evaluate_row(folder, device, width, share):
    """Both sides go from files on disk to the metrics of 14 scores. Ours also draws its report."""
    sizes = {
        "model.backbone.base_channels": width,
        "model.backbone.stem_channels": width,
        "model.head.in_channels": 8 * width,
    }
    files = saved_model(folder, stock_config("mmpretrain", "resnet/resnet18_8xb16_cifar10.py"), **sizes)
    ood = {name: saved_arrays(folder / f"{name}.npz", count // share) for name, count in CIFAR_SIZES.items()}
    sets = ood.pop("train"), ood.pop("test"), ood
    return Row(
        f"Evaluate: ResNet-18 of width {width}, 1/{share} of CIFAR-10 and three OOD sets",
        partial(own_evaluation, files, sets, folder / "out"),
        partial(peer_evaluation, files, sets, device),
    )


def own_prediction(bundle, photos, device):
    inferencer = OODInferencer(bundle, device, show_progress=False)
    keep_freed_memory()  # As the command does.
    return lambda: inferencer(photos)


def peer_prediction(files, photos, device, detects):
    """At their default of one image a batch on a CPU, and with batches that fill a GPU."""
    peer = DetInferencer(*files, device) if detects else ImageClassificationInferencer(*files, device)
    peer.show_progress = False
    paths = sorted(map(str, Path(photos).iterdir()))
    return lambda: peer(paths, batch_size=1 if device == "cpu" else 4 if detects else 32)


def predict_row(name, folder, device, cfg, count, size, **options):
    """Both sides have their model loaded. Ours also computes its OOD score, and for a classifier that is `knn`."""
    files, detects = saved_model(folder, cfg, **options), cfg.default_scope == "mmdet"
    photos = saved_photos(folder / "photos", count, size)
    train = None if detects else "gaussian:20"
    settings = dict(false_alarm=0.5, min_confidence=0 if detects else None, device=device)
    calibrate(*files, saved_photos(folder / "holdout", 1, size), folder / "bundle", train, **settings)
    return Row(
        f"Predict: {name}, {count} JPEG files of {size[0]}x{size[1]}",
        partial(own_prediction, folder / "bundle", photos, device),
        partial(peer_prediction, files, photos, device, detects),
    )


def fcos(scale):
    cfg = stock_config("mmdet", "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py")
    cfg.test_dataloader.dataset.pipeline[1].scale = scale
    return cfg


def rows(device: str) -> Iterator[Row]:
    gpu = device == "cuda"
    small = {
        "model.backbone.depth": 18,
        "model.neck": dict(in_channels=[64, 128, 256, 512], out_channels=64),
        "model.bbox_head": dict(in_channels=64, feat_channels=64),
    }
    with TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in range(6))
        for width, share in [(64, 10)] if gpu else [(16, 30), (64, 125)]:
            yield evaluate_row(next(folders), device, width, share)
        for depth, count, size in ((18, 48, (500, 375)), (50, 16, (2048, 1536))):
            cfg = stock_config("mmpretrain", f"resnet/resnet{depth}_8xb32_in1k.py")
            yield predict_row(f"ResNet-{depth}", next(folders), device, cfg, count * (6 if gpu else 1), size)
        yield predict_row(
            "FCOS, ResNet-18 at 512x288",
            next(folders),
            device,
            fcos((512, 288)),
            64 if gpu else 16,
            (1280, 720),
            **small,
        )
        large = (1280, 720) if gpu else (800, 450)
        yield predict_row(
            f"FCOS, ResNet-50 at {large[0]}x{large[1]}",
            next(folders),
            device,
            fcos(large),
            32 if gpu else 2,
            (1280, 720),
        )
