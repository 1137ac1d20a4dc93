"""Batched flows beside a plain float32 loop over the same flows.

`python -m benchmarks.density` also prints peak memory and the time per epoch, as in the class-wise paper's Table 1.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from tabulate import tabulate
from torch import Tensor, nn

from mmood.apis.recipes import CONFIGS
from mmood.apis.train import load_config
from mmood.density import LikelihoodRatio, RealNVP
from mmood.density.coupling import MAX_LOG_SCALE, OUTPUT_GAIN, PLACE_GAIN, Coupling
from mmood.density.likelihood_ratio import LEVELS, dequantise, mutate
from mmood.density.real_nvp import Scale
from mmood.runtime.memory import keep_freed_memory

from .harness import Row, Work, compare

# Classes, channels, side, and images for each flow in a step, as `mmood init density` would choose.
CASES = [(10, 1, 28, 16), (10, 3, 32, 16), (100, 1, 28, 4)]
RECIPE = load_config(CONFIGS / "density/recipe.py")
STEPS = 2
EPOCH_IMAGES = 56_000


class PlainCoupling(nn.Module):
    """One flow's coupling, on `(B, C, H, W)` tensors and with torch's convolutions."""

    def __init__(self, batched: Coupling, flow: int) -> None:
        super().__init__()
        w0, w1, b1, places, w2, b2, w3, b3 = (parameter[flow].detach().clone() for parameter in batched.parameters())
        width, channels = len(w1), w1.shape[1] // 9
        first, middle = nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, width, 1)
        last = nn.Conv2d(width, 2 * channels, 3, padding=1, bias=False)
        first.weight.data, first.bias.data = w1.view_as(first.weight), b1.flatten()
        middle.weight.data, middle.bias.data = w2.view_as(middle.weight), b2.flatten()
        last.weight.data = w3.view(-1, 3, 3, width).flip(1, 2).permute(0, 3, 1, 2).contiguous()
        self.first, self.places = first, nn.Parameter(places)
        self.net = nn.Sequential(nn.ReLU(inplace=True), middle, nn.ReLU(inplace=True), last)
        self.bias, self.linear = nn.Parameter(b3), nn.Parameter(w0.view(channels, channels, 3, 3))

    def forward(self, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch.add(self.first(given), self.places.view(-1, *x.shape[2:]), alpha=PLACE_GAIN)
        shift, raw = torch.add(self.bias.view(-1, *x.shape[2:]), self.net(hidden), alpha=OUTPUT_GAIN).chunk(2, dim=1)
        log_scale = MAX_LOG_SCALE * raw.tanh()
        shift = torch.add(shift, F.conv2d(given, self.linear, padding=1), alpha=OUTPUT_GAIN)
        return (x + shift) * log_scale.exp(), log_scale.sum(dim=(1, 2, 3))


class PlainScale(nn.Module):
    def __init__(self, batched: Scale, flow: int) -> None:
        super().__init__()
        stages = (batched.checkerboard, batched.channelwise)
        self.stages = nn.ModuleList(nn.ModuleList(PlainCoupling(c, flow) for c in stage.couplings) for stage in stages)
        self.orders = (batched.by_colour, batched.by_channel)
        self.coarser = None if batched.coarser is None else PlainScale(batched.coarser, flow)

    def forward(self, x: Tensor) -> Tensor:
        """The log-density of each image."""
        x, total = F.pixel_unshuffle(x, 2).unflatten(1, (-1, 4)).transpose(1, 2).flatten(1, 2), 0
        for order, couplings in zip(self.orders, self.stages):
            halves = list(x.index_select(1, order).chunk(2, dim=1))
            for turn, coupling in enumerate(couplings):
                halves[turn % 2], log_det = coupling(halves[turn % 2], halves[1 - turn % 2])
                total = total + log_det
            x = torch.cat(halves, dim=1)
        if self.coarser is not None:
            x, total = halves[1], total + self.coarser(halves[0])
        return total - 0.5 * (x.square() + math.log(2 * math.pi)).sum(dim=(1, 2, 3))


class PlainFlow(nn.Module):
    """One of a `RealNVP`'s flows, with its weights, as it would usually be written."""

    def __init__(self, batched: RealNVP, flow: int) -> None:
        super().__init__()
        self.equalisation = batched.select([flow]).equalisation
        self.colours, self.scales = batched.colours, PlainScale(batched.scales, flow)

    def forward(self, x: Tensor) -> Tensor:
        y, log_slope = self.equalisation(x[None])
        return log_slope[0].sum(dim=(1, 2, 3)) + self.scales(F.conv2d(y[0], self.colours[..., None, None]))


def _setting(device: str, classes: int, channels: int, side: int, per_flow: int) -> tuple[LikelihoodRatio, Tensor]:
    """The recipe's model, and a step's images."""
    model = MODELS.build(dict(RECIPE.model, size=(side, side), channels=channels, num_classes=classes)).to(device)
    return model, torch.randint(LEVELS, (model.groups * per_flow, *model.shape), dtype=torch.uint8)


def _train_batched(*case: Any, **precision: str) -> Work:
    model, images = _setting(*case)
    if case[0] == "cpu":
        keep_freed_memory()  # As the Runner does.
    batch = dict(inputs=images, labels=torch.arange(model.groups).repeat_interleave(len(images) // model.groups))
    wrapper = build_optim_wrapper(model, dict(RECIPE.optim_wrapper, **precision))
    return lambda: [model.train_step(batch, wrapper) for _ in range(STEPS)]


def _train_in_a_loop(device: str, *case: int) -> Work:
    model, images = _setting(device, *case)
    flows = [PlainFlow(model.density, flow) for flow in range(model.density.copies)]
    rate, decays = RECIPE.optim_wrapper.optimizer.lr, [0] * model.groups + [model.background_l2] * model.groups
    optimisers = [torch.optim.Adam(flow.parameters(), rate, weight_decay=decay) for flow, decay in zip(flows, decays)]

    def step() -> None:
        groups = images.to(device).chunk(model.groups)
        for number, (flow, optimiser) in enumerate(zip(flows, optimisers)):
            x = groups[number % model.groups]
            x = x if number < model.groups else mutate(x, model.mutation_rate)
            loss = -flow(dequantise(x, torch.rand(x.shape, device=device))).mean() / model.noise.numel()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(flow.parameters(), 1.0)
            optimiser.step()

    return lambda: [step() for _ in range(STEPS)]


def _score(device: str, *case: int, batched: bool) -> Work:
    model, _ = _setting(device, *case)
    count = RECIPE.val_dataloader.batch_size // (1 if device == "cuda" else 4 if case[0] <= 10 else 16)
    images = torch.randint(LEVELS, (count, *model.shape), dtype=torch.uint8, device=device)
    if batched:
        if device == "cpu":
            keep_freed_memory()
        model.statistics.counts.fill_(1)  # Every score is computed, as after fitting.
        return lambda: model.score(images)
    flows = [PlainFlow(model.density, flow) for flow in range(model.density.copies)]

    @torch.no_grad()
    def loop() -> Tensor:
        x = dequantise(images, model.noise)
        return torch.stack([flow(x) for flow in flows])

    return loop


def _case(device: str, *case: int) -> Iterator[Row]:
    name = "{0} classes, {1}x{2}x{2}".format(*case)
    ours, loop, score = (partial(side, device, *case) for side in (_train_batched, _train_in_a_loop, _score))
    yield Row(f"Flow training, {name}", ours, loop, (partial(ours, dtype="float32"), loop))
    yield Row(f"Flow scoring, {name}", partial(score, batched=True), partial(score, batched=False))


def rows(device: str) -> Iterator[Row]:
    for case in CASES:
        yield from _case(device, *case)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = []
    for classes, channels, side, per_flow in CASES:
        timed = compare(next(_case(device, classes, channels, side, per_flow)), device)
        for way, key in (("batched", "our"), ("loop", "peer")):
            epoch = timed[f"{key}_seconds"] / STEPS * EPOCH_IMAGES / (classes * per_flow)
            lines.append(
                [classes, f"{channels}x{side}x{side}", way, epoch / (2 * classes + 2), epoch, timed[f"{key}_mb"]]
            )
    header = ["Classes", "Images", "Flows", "Seconds per flow", "Seconds in all", "Peak MB"]
    print(f"One epoch of {EPOCH_IMAGES:,} images on {device}, from the time of {STEPS} steps")
    print(tabulate(lines, header, floatfmt=".2f"))


if __name__ == "__main__":
    main()
