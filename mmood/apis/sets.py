"""Looking at a user's image sets before a config is written for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tabulate import tabulate

from mmood.data.checks import check_pair
from mmood.data.image_set import ID, ImageSet
from mmood.data.source import Source, class_name
from mmood.data.sources import absolute, open_set
from mmood.errors import InputError

PROBES = 64


@dataclass
class Survey:
    """What a recipe needs to know. `train_set` and `test_set` are the arguments of the two `ImageSet`s."""

    train_set: dict[str, Any]
    test_set: dict[str, Any]
    classes: list[str]
    counts: list[int]
    images: int
    size: tuple[int, int]
    channels: int
    mean: list[float]
    std: list[float]
    summary: str


def _natural_shape(source: Source, max_side: int) -> tuple[int, int]:
    """The side of a square that suits a sample of the images, and 1 channel if they are all grey, else 3."""
    sides, grey = [], True
    for row in np.unique(np.linspace(0, len(source) - 1, PROBES, dtype=int)):
        image = source.images[row]
        sides.append(min(image.shape[:2]))
        grey = grey and bool((image == image[..., :1]).all())
    return min(int(np.median(sides)), max_side), 1 if grey else 3


def survey(
    train: str,
    id_set: str | None = None,
    ood: dict[str, str] | None = None,
    unknown: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    max_side: int = 32,
    min_side: int = 16,
    multiple: int = 1,
) -> Survey:
    """Read every set as training will, so that mistakes show now.

    Without `id_set`, a tenth of each class is held out of training to report on. The default size is a square with
    the images' own short side, kept between `min_side` and `max_side` and rounded down to a `multiple`.
    """
    source = open_set(train)
    unknown = list(map(class_name, unknown))
    offered = {*source.classes, *(open_set(id_set).classes if id_set and unknown else ())}
    if absent := [name for name in unknown if name not in offered]:
        raise InputError(f"{train} has no class {absent[0]!r} to treat as unknown. Choose from {source.classes[:50]}.")
    classes = [name for name in source.classes if name not in unknown]
    side, natural_channels = _natural_shape(source, max_side)
    side = max(side, min_side) // multiple * multiple
    shared = dict(size=size or (side, side), channels=channels or natural_channels, classes=classes)

    train_set: dict[str, Any] = dict(source=absolute(train), ignore=unknown)
    test_set: dict[str, Any] = dict(source=absolute(id_set or train), unknown=unknown)
    test_set["ood"] = {name: absolute(where) for name, where in (ood or {}).items()}
    if id_set is None:
        train_set |= dict(fold=(0, 10))
        test_set |= dict(fold=(0, 10), held_out=True)
    training, testing = ImageSet(**train_set, **shared), ImageSet(**test_set, **shared)  # type: ignore[arg-type]
    check_pair(training, testing)

    counts = [np.bincount(s.labels[s.labels >= 0], minlength=len(classes)).tolist() for s in (training, testing)]
    sample = np.random.default_rng(0).permutation(len(training))[: 8 * PROBES].tolist()
    pixels = (
        np.stack([training.image(i) for i in sample]) if training.cache is None else np.asarray(training.cache[sample])
    )
    rows = [*zip(classes, *counts), ("(all)", len(training), testing.sets[ID])]
    rows += [(f"(OOD: {name})", "", count) for name, count in testing.sets.items() if name != ID]
    return Survey(
        train_set=train_set,
        test_set=test_set,
        counts=counts[0],
        images=len(training),
        mean=pixels.mean((0, 1, 2)).round(1).tolist(),
        std=pixels.std((0, 1, 2)).clip(min=1).round(1).tolist(),
        summary=tabulate(rows, ["Class", "Training", "Reported on"], disable_numparse=True),
        **shared,  # type: ignore[arg-type]
    )
