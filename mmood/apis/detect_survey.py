"""What `mmood init detect` finds out about the user's data, by building the data sets that training will use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmood.data.images import find_images
from mmood.detection import BoxDataset, SemiSupervisedDataset
from mmood.detection.inspection import count_boxes, refuse_overlap
from mmood.detection.labels import bdd100k, read_labels
from mmood.detection.labels.frames import clean_name
from mmood.detection.loading import stated_size
from mmood.errors import InputError

CROPS = (0.6, 0.9)  # The least and the most of a frame's sides that the student sees.


class Survey:
    """Raises `InputError` for whatever would stop a run or spoil its result."""

    def __init__(
        self,
        labelled: str | Path,
        images: str | Path,
        val: str | Path,
        val_images: str | Path,
        folders: Sequence[str | Path],
        fraction: float,
        unknown: Sequence[str],
    ) -> None:
        given = dict(labelled=labelled, images=images, val=val, val_images=val_images)
        self.paths = {name: str(Path(path).absolute()) for name, path in given.items()}
        self.folders = [str(Path(folder).absolute()) for folder in folders]
        self.source, self.fraction, self.unknown = labelled, fraction, [clean_name(name) for name in unknown]
        self.notes: list[str] = []
        self._choose_classes()

        common: dict[str, Any] = dict(type=BoxDataset, metainfo=dict(classes=self.classes), unknown=self.unknown)
        training = dict(common, ann_file=self.paths["labelled"], data_prefix=dict(img=self.paths["images"]))
        held_out = dict(
            common, ann_file=self.paths["val"], data_prefix=dict(img=self.paths["val_images"]), test_mode=True
        )
        pool = dict(type="mmdet.UnlabelledImages", folders=self.folders) if folders else None
        both = SemiSupervisedDataset(dict(training, fraction=fraction), pool, held_out)
        validation = SemiSupervisedDataset(held_out).labelled
        refuse_overlap(both.labelled, validation, "labelled")
        self.counts, self.labelled = count_boxes(both.labelled)
        self.val_counts, self.unlabelled = count_boxes(validation)[0], len(both) - self.labelled
        for source, counts in ((labelled, self.counts), (val, self.val_counts)):
            if not any(counts.values()):
                raise InputError(f"The frames used from {source} have no box of {self.classes}. Check the file.")
        if absent := [name for name, count in self.counts.items() if not count]:
            self.notes.append(f"The labelled frames have no box of {absent}, so these cannot be learnt.")

        sizes, sides, shares = [], [], []
        for dataset in (both.labelled, validation):
            for index in tqdm(range(len(dataset)), "Checking images", delay=2, leave=False):
                size = stated_size(info := dataset.get_data_info(index))
                if dataset is both.labelled:
                    boxes = np.reshape([instance["bbox"] for instance in info["instances"]], (-1, 4))
                    sizes.append(sorted(size, reverse=True))
                    sides.append((boxes[:, 2:] - boxes[:, :2]).min(axis=1))
                    shares.append(((boxes[:, 2:] - boxes[:, :2]) / size).max(axis=1))
        self.sizes, self.sides = np.array(sizes), sides
        # A small crop is a cheap step, but it must have room for nearly every object, enlarged.
        self.crop = round(float(np.clip(1.5 * np.quantile(np.concatenate(shares), 0.95), *CROPS)), 2)

    def _choose_classes(self) -> None:
        """Those with a box in either set, which leaves out a parent category."""
        labels = read_labels(self.paths["labelled"], self.paths["images"])
        in_training, in_validation = labels.counts(), read_labels(self.paths["val"], self.paths["val_images"]).counts()
        if odd := [name for name, count in in_validation.items() if count and name not in labels.classes]:
            raise InputError(
                f"{self.paths['val']} has boxes of {odd}, but the classes of {self.source} are {list(labels.classes)}. "
                "Use the same names in both, or remove those boxes."
            )
        if odd := [name for name in self.unknown if name not in labels.classes]:
            raise InputError(f"--unknown names {odd}, but the classes of {self.source} are {list(labels.classes)}.")
        names = bdd100k.CLASSES if labels.classes == bdd100k.CATEGORIES else labels.classes
        self.classes = [n for n in names if (in_training[n] or in_validation.get(n)) and n not in self.unknown]
        self.ids = dict(zip(labels.classes, labels.ids))
        if not self.classes:
            raise InputError(f"{self.source} has no boxes to learn from. Check the file, and --unknown.")
        if Path(self.source).is_dir() and (spare := len(find_images(self.paths["images"])) - len(labels.frames)):
            self.notes.append(
                f"{spare} images have no label file and count as not labelled. An empty file marks background."
            )

    def values(self) -> dict[str, Any]:
        """For the top of the recipe."""
        classes = dict(
            classes=self.classes, category_ids=[self.ids[name] for name in self.classes], unknown=self.unknown
        )
        return self.paths | classes | dict(fraction=self.fraction, unlabelled=self.folders, crop=self.crop)

    def frame_size(self, pixels: int) -> tuple[int, int]:
        """The shape of a typical frame, with no more pixels than it has or than `pixels`."""
        long, short = np.median(self.sizes, axis=0)
        shrink = min(1, (pixels / (long * short)) ** 0.5)
        return round(long * shrink), round(short * shrink)

    def share_under(self, pixels: int, size: tuple[int, int]) -> float:
        """The share of labelled boxes with a side under `pixels`, once frames are fitted into `size`."""
        scales = (sorted(size, reverse=True) / self.sizes).min(axis=1)
        return float(np.mean(np.concatenate([sides * scale for sides, scale in zip(self.sides, scales)]) < pixels))
