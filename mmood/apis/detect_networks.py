"""The detector that `mmood init detect` writes: the recipe's on some backbone, or the user's own."""

from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope

from mmood.detection.objectives import objective_for
from mmood.detection.plain import build_detector, detector_config, teacher_weights
from mmood.detection.pseudo_labels import Decoding
from mmood.errors import InputError
from mmood.runtime.checkpoints import read_checkpoint

from .detect_survey import Survey
from .train import load_config

DEPTHS = dict(resnet18=18, resnet34=34, resnet50=50, resnet101=101)
FINE_TUNING_LR = 1e-4


def network(name: str | None) -> dict[str, Any]:
    """Values for the recipe. A ResNet starts from timm's ImageNet weights; "tiny" starts from none."""
    if name in (None, "resnet18"):
        return {}
    if name == "tiny":
        backbone = dict(type="ResNet", depth=18, base_channels=8, stem_channels=8, norm_eval=False)
        return dict(backbone=backbone, channels=[8, 16, 32, 64], width=24, lr=0.01)
    if name not in DEPTHS:
        raise InputError(
            f"There is no backbone {name!r}. Choose from {[*DEPTHS, 'tiny']}, or bring your own with --from."
        )
    weights = dict(type="Pretrained", checkpoint=f"hf://timm/{name}.a1_in1k")
    frozen = dict(frozen_stages=1, norm_cfg=dict(type="BN", requires_grad=False))
    values: dict[str, Any] = dict(backbone=dict(type="ResNet", depth=DEPTHS[name], **frozen, init_cfg=weights))
    return values | (dict(channels=[256, 512, 1024, 2048], width=128) if DEPTHS[name] >= 50 else {})


def own_detector(data: Survey, config: str, checkpoint: str | None = None) -> dict[str, Any]:
    """Values that keep the detector in `config` and its test size. `data` takes the class order of `checkpoint`."""
    cfg = load_config(config).to_dict()
    detector = detector_config(cfg.get("model", {}))
    if "backbone" not in detector or cfg.get("default_scope", "mmdet") != "mmdet":
        raise InputError(f"{config} has no mmdet detector as its `model`. Give the config that you train it with.")
    with DefaultScope.overwrite_default_scope("mmdet"):
        objective_for(MODELS.build(ConfigDict(detector)), candidates=1, regress=False, decoding=Decoding())
    preprocessor = detector["data_preprocessor"] = detector.get("data_preprocessor") or dict(type="DetDataPreprocessor")
    preprocessor["pad_size_divisor"] = max(preprocessor.get("pad_size_divisor", 1), 32)  # Some pad in the pipeline.
    dataset = (cfg.get("test_dataloader") or {}).get("dataset", {})
    values: dict[str, Any] = dict(detector=detector, backbone=None, channels=None, width=None, lr=FINE_TUNING_LR)
    if scales := [step["scale"] for step in dataset.get("pipeline", []) if step.get("scale")]:
        values["size"] = tuple(scales[0])
    if imports := set(cfg.get("custom_imports", {}).get("imports", [])) - {"mmood.plugins"}:
        values["custom_imports"] = dict(imports=["mmood.plugins", *sorted(imports)])
    if checkpoint is None:
        detector["bbox_head"]["num_classes"] = len(data.classes)
        return values

    saved = read_checkpoint(checkpoint)
    head = build_detector(detector, teacher_weights(saved), checkpoint).bbox_head
    known = saved.get("meta", {}).get("dataset_meta") or dataset.get("metainfo") or {}
    trained = list(known.get("classes") or data.classes)
    if len(trained) != head.num_classes or not set(data.classes) <= set(trained) <= set(data.ids) - set(data.unknown):
        raise InputError(
            f"{checkpoint} detects {head.num_classes} classes, {list(known.get('classes', []))[:20]}, but "
            f"{data.source} has {data.classes}. Use the same names, or leave out the checkpoint to learn these."
        )
    data.classes = trained
    detector["backbone"]["init_cfg"] = None
    return values | dict(load_from=checkpoint if "://" in checkpoint else str(Path(checkpoint).absolute()))
