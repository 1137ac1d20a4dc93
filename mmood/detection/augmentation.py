"""The strong view, made on the device for a whole batch. Random draws happen on the host, which never waits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .batches import FILL
from .boxes import IGNORED, PADDING, Boxes, areas, join, take

Range = tuple[float, float]
LUMA = np.array([0.114, 0.587, 0.299])  # Images are BGR.
# Probability, share of the area and aspect ratio of each erased patch.
PAPER_ERASING = ((0.7, (0.05, 0.2), (0.3, 3.3)), (0.5, (0.02, 0.2), (0.1, 6.0)), (0.3, (0.02, 0.2), (0.05, 8.0)))
MIN_VISIBLE = 0.3


def _upload(values: np.ndarray, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.from_numpy(values).to(dtype).to(like.device, non_blocking=True)


def _log_uniform(rng: np.random.Generator, bounds: Range, count: int) -> np.ndarray:
    return np.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1]), count))


def _draw_centres(rng: np.random.Generator, boxes: Boxes) -> tuple[Tensor, Tensor]:
    """For each frame, the centre (B, 1, 2) of a box of a class drawn evenly among its own, and whether it has any."""
    labels = boxes.labels
    alike = (labels[:, :, None] == labels[:, None]).sum(dim=2)
    # Of exponential waits, the first to end does so with a probability in proportion to its rate.
    waits = (_upload(rng.exponential(size=labels.shape), labels) * alike).masked_fill(labels < 0, torch.inf)
    wait, slot = waits.min(dim=1, keepdim=True)
    corners = take(boxes.corners, slot)
    return (corners[..., :2] + corners[..., 2:]) / 2, wait.isfinite()[..., None]


def colour_matrix(saturation: float, hue: float) -> np.ndarray:
    """Blend with grey, then turn by `hue` of a full circle around the grey axis. Grey stays as it is."""
    grey = np.tile(LUMA, (3, 1))
    cross = np.cross(np.eye(3), np.full(3, 3**-0.5))
    angle = 2 * math.pi * hue
    turn = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    return turn @ (saturation * np.eye(3) + (1 - saturation) * grey)


@dataclass
class StrongAugmentation:
    """The defaults are Unbiased Teacher v2's, and leave the geometry alone.

    Departures from its per-image PIL code: colour steps have a fixed order and are clipped once, and hue is a rotation
    in RGB, so that all of them are one matrix product.

    Args:
        jitter: The probability of changing brightness, contrast and saturation by up to `strength`, and hue by `hue`.
        grey: The probability of losing all colour.
        blur: The probability of a Gaussian blur with a standard deviation in `blur_sigma`.
        erase: Patches of noise; see `PAPER_ERASING`. Erased boxes keep their labels.
        zoom: Rescale by a factor in this range, mirror half the time and shift, so that the student sees another
            geometry than the teacher. A box that is mostly cut off becomes an ignored region.
        crop: With `zoom`, the sides of the result as a share of the frame's.
        focus: With `zoom`, the probability that the view is shifted onto a box. Each class in the frame is drawn
            equally often, which resamples the rare ones.
        mix: The probability that a view is averaged with the one before it, and has the boxes of both (MixPL; Chen
            et al., 2023).
    """

    jitter: float = 0.8
    strength: float = 0.4
    hue: float = 0.1
    grey: float = 0.2
    blur: float = 0.5
    blur_sigma: Range = (0.1, 2.0)
    erase: Sequence[tuple[float, Range, Range]] = PAPER_ERASING
    zoom: Range | None = None
    crop: float = 1.0
    focus: float = 0.0
    mix: float = 0.0

    def canvas(self, images: Tensor, sizes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """The height and width of the strong views of this batch."""
        if self.zoom is None:
            return tuple(images.shape[2:])
        return tuple(32 * max(1, round(self.crop * max(side) / 32)) for side in zip(*sizes))

    def __call__(
        self, images: Tensor, sizes: Sequence[Sequence[int]], boxes: Sequence[Boxes], canvas: Sequence[int]
    ) -> tuple[Tensor, list[Boxes]]:
        """`images` is (B, 3, H, W) uint8, padded from `sizes`. Returns float views in 0..255, and their boxes."""
        rng = np.random.default_rng(torch.randint(2**62, (1,), device="cpu").numpy())
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            views, moved = images.float(), list(boxes)
            if self.zoom is not None:
                views, moved = self._zoom(rng, views, np.array(sizes)[:, ::-1], boxes, canvas)
                sizes = [canvas] * len(views)
            views = self._blur(rng, self._recolour(rng, views))
        self._erase(rng, views, sizes)
        return self._mix(rng, views, moved) if self.mix else (views, moved)

    def _zoom(
        self, rng: np.random.Generator, views: Tensor, sizes: np.ndarray, boxes: Sequence[Boxes], canvas: Sequence[int]
    ) -> tuple[Tensor, list[Boxes]]:
        assert self.zoom is not None
        count, (height, width) = len(views), canvas
        scale = np.repeat(_log_uniform(rng, self.zoom, count)[:, None], 2, axis=1)
        signs = np.stack([rng.choice([-1, 1], count), np.ones(count)], axis=1)
        span = scale * (views.shape[3], views.shape[2]) / 2
        maps = np.stack(
            [scale, signs, scale * sizes, span, rng.random((count, 2)), np.tile((width, height), (count, 1))]
        )
        scales, mirrors, extents, spans, places, limits = _upload(maps, views)[:, :, None]
        slack = limits - extents
        shifts = places * slack
        if self.focus:
            targets, found = _draw_centres(rng, boxes[0])
            onto = (places * limits - scales * targets).clamp(slack.clamp(max=0), slack.clamp(min=0))
            shifts = torch.where(
                found & _upload(rng.random((count, 1, 1)) < self.focus, views, torch.bool), onto, shifts
            )
        scales, shifts = mirrors * scales, torch.where(mirrors < 0, limits - shifts, shifts)
        # A point p moves to scale * p + shift. Sampling needs the inverse, with the padded frame spanning -1..1.
        slopes = mirrors / spans
        offsets = -shifts * slopes - 1
        columns, rows = (torch.arange(side, device=views.device) + 0.5 for side in (width, height))
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)
        grid = torch.addcmul(offsets[:, None], centres, slopes[:, None])
        fill = _upload(np.array(FILL), views)[:, None, None]
        views = F.grid_sample(views.sub_(fill), grid, align_corners=False).add_(fill)

        def move(old: Boxes) -> Boxes:
            first, second = (torch.addcmul(shifts, corner, scales) for corner in old.corners.split(2, dim=2))
            whole = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], dim=2)
            corners = torch.minimum(whole.clamp(min=0), limits.repeat(1, 1, 2))
            cut = (old.labels >= 0) & (areas(corners) < MIN_VISIBLE * areas(whole))
            return old._replace(corners=corners, labels=old.labels.masked_fill(cut, IGNORED))

        return views, [move(old) for old in boxes]

    def _mix(self, rng: np.random.Generator, views: Tensor, boxes: Sequence[Boxes]) -> tuple[Tensor, list[Boxes]]:
        mixed = _upload(rng.random((len(views), 1)) < self.mix, views, torch.bool)

        def with_previous(own: Boxes) -> Boxes:
            other = Boxes(*(None if part is None else part.roll(1, 0) for part in own))  # type: ignore[arg-type]
            return join([own, other._replace(labels=other.labels.masked_fill(~mixed, PADDING))], dim=1)

        return views.lerp_(views.roll(1, 0), 0.5 * mixed[..., None, None]), [with_previous(own) for own in boxes]

    def _recolour(self, rng: np.random.Generator, views: Tensor) -> Tensor:
        count = len(views)
        jittered = rng.random(count) < self.jitter
        factors = rng.uniform(-self.strength, self.strength, (3, count))
        brightness, contrast, saturation = (1 + jittered * factor for factor in factors)
        hue = jittered * rng.uniform(-self.hue, self.hue, count)
        saturation[rng.random(count) < self.grey] = 0
        colours = np.stack([colour_matrix(*pair) for pair in zip(saturation, hue)])
        to_mean = (brightness * (1 - contrast))[:, None, None] * np.tile(LUMA, (3, 1))
        matrices, means = _upload(np.stack([(brightness * contrast)[:, None, None] * colours, to_mean]), views)
        pixels = views.flatten(2)
        return (
            torch.baddbmm(means @ pixels.mean(dim=2, keepdim=True), matrices, pixels).clamp_(0, 255).view(views.shape)
        )

    def _blur(self, rng: np.random.Generator, views: Tensor) -> Tensor:
        chosen = np.flatnonzero(rng.random(len(views)) < self.blur)
        if not len(chosen):
            return views
        radius = math.ceil(2.5 * self.blur_sigma[1])
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / rng.uniform(*self.blur_sigma, (len(chosen), 1))) ** 2)
        kernels = _upload(np.repeat(taps / taps.sum(axis=1, keepdims=True), 3, axis=0), views)[:, None, None]
        index = _upload(chosen, views, torch.long)
        planes = F.pad(views.index_select(0, index), [radius] * 4, mode="replicate").flatten(0, 1)[None]
        for kernel in (kernels, kernels.transpose(2, 3)):
            planes = F.conv2d(planes, kernel, groups=len(kernels))
        return views.index_copy_(0, index, planes.reshape(-1, *views.shape[1:]))

    def _erase(self, rng: np.random.Generator, views: Tensor, sizes: Sequence[Sequence[int]]) -> None:
        for view, (height, width) in zip(views, sizes):
            for probability, share, aspect in self.erase:
                if rng.random() < probability:
                    area, ratio = height * width * rng.uniform(*share), _log_uniform(rng, aspect, 1)[0]
                    tall, wide = min(height, round((area * ratio) ** 0.5)), min(width, round((area / ratio) ** 0.5))
                    top, left = rng.integers(height - tall + 1), rng.integers(width - wide + 1)
                    view[:, top : top + tall, left : left + wide].uniform_(0, 255)
