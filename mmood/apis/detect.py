"""`mmood init detect` and `mmood demo detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.runner import Runner

from mmood.detection.scenes import write_scenes

from .detect_networks import network, own_detector
from .detect_survey import Survey
from .recipes import check_request, write_config
from .table import render
from .train import train

RECIPE = "detect/recipe.py"
BATCH = dict(burn_in=8, labelled=2, unlabelled=3)
PASSES, MIN_BURN_IN = (
    320,
    600,
)  # A teacher that starts while the labels still have much to teach only slows the student.


class Budget(NamedTuple):
    max_burn_in: int
    taught: int
    pixels: int
    workers: int


CPU, GPU = Budget(4000, 3000, 512 * 288, 1), Budget(16000, 12000, 640 * 360, 4)


def init(
    labelled: str | Path,
    images: str | Path,
    val: str | Path,
    val_images: str | Path,
    out: str | Path,
    unlabelled: str | Path | None = None,
    fraction: float = 1.0,
    supervised: bool = False,
    unknown: Sequence[str] = (),
    iters: int | None = None,
    backbone: str | None = None,
    size: tuple[int, int] | None = None,
    gpus: int = 0,
    start_from: Sequence[str] = (),
    overwrite: bool = False,
) -> str:
    """Check the data, write the config `out`, and return a summary of both.

    Args:
        fraction: Use the labels of this share of the frames, and the other images in `images` as unlabelled.
        supervised: Write the baseline, which differs only in having no unlabelled frames.
        start_from: The config of a detector to keep and, optionally, its trained checkpoint.
    """
    check_request(out, overwrite, backbone, start_from)
    folders = [] if supervised else [folder for folder in (images if fraction < 1 else None, unlabelled) if folder]
    data = Survey(labelled, images, val, val_images, folders, fraction, unknown)
    values = own_detector(data, *start_from) if start_from else network(backbone)
    budget, ranks = GPU if gpus else CPU, max(gpus, 1)
    values |= data.values() | dict(batch=BATCH, workers=budget.workers)
    values["size"] = size or values.get("size") or data.frame_size(budget.pixels)
    burn_in = min(max(PASSES * data.labelled // (BATCH["burn_in"] * ranks), MIN_BURN_IN), budget.max_burn_in)
    values["iters"] = iters or burn_in + budget.taught
    values["burn_in"] = 0 if values.get("load_from") else values["iters"] * burn_in // (burn_in + budget.taught)
    write_config(RECIPE, values, out, overwrite)
    return _summary(data, values, ranks)


def _summary(data: Survey, values: dict[str, Any], ranks: int) -> str:
    batch, burn_in = values["batch"], values["burn_in"] if data.unlabelled else values["iters"]
    taught = values["iters"] - burn_in
    passes = ranks * (burn_in * batch["burn_in"] + taught * batch["labelled"]) / data.labelled
    rows = [[name, str(data.counts.get(name, 0)), str(data.val_counts.get(name, 0))] for name in data.classes]
    lines = [render(["class", "labelled boxes", "validation boxes"], rows), ""]
    lines.append(f"{values['iters']} steps: {passes:.1f} passes over {data.labelled} labelled frames")
    if data.unlabelled:
        lines[-1] += (
            f", and {ranks * taught * batch['unlabelled'] / data.unlabelled:.1f} over {data.unlabelled} unlabelled."
        )
    else:
        lines[-1] += ". With nothing unlabelled, this is the supervised baseline."
    stride, (width, height) = _finest_stride(values), values["size"]
    small = data.share_under(stride, values["size"])
    lines.append(
        f"At {width}x{height}, {small:.1%} of the boxes are too small to learn (a side under {stride} pixels)."
    )
    if small > 0.2:
        lines[-1] += " Raise --size."
    return "\n".join(lines + data.notes)


def _finest_stride(values: dict[str, Any]) -> int:
    """The finest stride of the detector: a box that is narrower may hold no location at all."""
    head = values.get("detector", {}).get("bbox_head", dict(strides=[4]))
    return min(head.get("strides") or head.get("anchor_generator", {}).get("strides") or [8])


def demo(work_dir: str | Path) -> Runner:
    """A tiny detector learns scenes of clothing, in which bags are rare, from 60 labelled and 300 unlabelled ones."""
    data, config = Path(work_dir, "data"), Path(work_dir, "config.py")
    write_scenes(data / "train", 360, "train")
    write_scenes(data / "val", 80, "test")
    sets = (data / "train.json", data / "train", data / "val.json", data / "val")
    print(init(*sets, config, fraction=1 / 6, iters=400, backbone="tiny", overwrite=True))
    return train(config, work_dir, overwrite=True)
