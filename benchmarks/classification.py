"""The joint classifier beside stock MMPretrain: the same backbone and batch, per image through the network."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS
from mmpretrain.datasets import BaseDataset
from PIL import Image

from mmood.apis.recipes import CONFIGS

from .harness import Row
from .training import stock_config, training_row

# The stock config, the backbone if it is not that config's, its features, and (batch, steps) on a CPU and on a GPU.
CASES: dict[str, Any] = {
    "ResNet-18, 32 px": ("resnet/resnet18_8xb16_cifar10.py", None, 512, (128, 1), (128, 40)),
    "WRN-28-10, 32 px": ("resnet/resnet18_8xb16_cifar10.py", dict(type="WideResNetCIFAR"), 640, (16, 1), (128, 15)),
    "ResNet-50, 224 px": ("resnet/resnet50_8xb32_in1k.py", None, 2048, (16, 1), (128, 20)),
}


@DATASETS.register_module()
class StockArrays(BaseDataset):
    """Holds an .npz as the stock CIFAR class holds its archive, whose checksum no other file passes."""

    def load_data_list(self) -> list[dict[str, Any]]:
        stored = np.load(self.ann_file)
        return [dict(img=image, gt_label=int(label)) for image, label in zip(stored["images"], stored["labels"])]


def _write_images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (5000, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "small.npz", images=images, labels=np.arange(len(images)) % 10)
    for number, image in enumerate(images[:260]):
        (folder / f"large/{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((500, 375)).save(folder / f"large/{number % 10}/{number}.jpg", quality=90)


def rows(device: str, compiled: bool = False) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        _write_images(Path(scratch))
        for name, case in CASES.items():
            yield _row(Path(scratch), device, compiled, name, *case)


def _row(folder: Path, device: str, compiled: bool, name: str, *case: Any) -> Row:
    base, backbone, features, *sizes = case
    batch, steps = sizes[device == "cuda"]
    stock, ours = stock_config("mmpretrain", base), Config.fromfile(CONFIGS / "rotation/joint_resnet18_cifar10.py")
    pipeline = stock.train_dataloader.dataset.pipeline
    if "224" in name:
        stock.train_dataloader.dataset = dict(
            type="CustomDataset", data_prefix=str(folder / "large"), pipeline=pipeline
        )
        ours.train_dataloader.dataset.update(source=str(folder / "large"), size=(224, 224))
    else:
        stock.train_dataloader.dataset = dict(type="StockArrays", ann_file=str(folder / "small.npz"), pipeline=pipeline)
        ours.train_dataloader.dataset.source = str(folder / "small.npz")
    # What mmpretrain's tools/train.py adds to every config.
    stock.train_dataloader.update(
        pin_memory=device == "cuda", persistent_workers=True, collate_fn=dict(type="default_collate")
    )
    stock.model.head.num_classes = stock.data_preprocessor.num_classes = 10
    for cfg in (stock, ours):
        cfg.model.backbone = backbone or stock.model.backbone
        cfg.model.head.in_channels = features
        cfg.train_dataloader.batch_size = batch
        cfg.optim_wrapper.optimizer.lr = 1e-3  # The images are noise; this keeps the loss finite.
    stock.custom_imports = dict(imports=[__name__])
    if compiled:
        ours.custom_hooks, name = [*ours.get("custom_hooks", []), dict(type="CompileBackboneHook")], f"{name}, compiled"
    return training_row(f"Joint classifier, {name}", ours, stock, folder, device, steps)
