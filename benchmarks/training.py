"""Whole training steps of a config, with data loading and hooks, as work to time."""

import importlib
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import mmood.plugins  # noqa: F401  # isort: skip
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.utils import import_modules_from_strings

from mmood.runtime.optim import training_dtype

from .harness import Row, Work


def stock_config(package: str, name: str) -> Config:
    """A config that ships inside mmdet or mmpretrain."""
    return Config.fromfile(Path(importlib.import_module(package).__path__[0], ".mim/configs", name))


def training_steps(settings: dict, folder: Path, steps: int, **wrapper: str) -> Work:
    """Set the run up with the Runner that its config names. Each call of the result then takes `steps` more steps."""
    cfg = Config(settings)
    import_modules_from_strings(**cfg.get("custom_imports", dict(imports=[])))
    cfg.optim_wrapper.update(wrapper)
    cfg.update(work_dir=mkdtemp(dir=folder), log_level="ERROR", param_scheduler=None)
    cfg.update(
        dict.fromkeys(f"{stage}_{part}" for stage in ("val", "test") for part in ("cfg", "dataloader", "evaluator"))
    )
    cfg.train_cfg, cfg.log_processor = dict(by_epoch=False, max_iters=1), dict(by_epoch=False)
    cfg.default_hooks.checkpoint = None
    if cfg.train_dataloader.get("sampler", {}).get("type") == "DefaultSampler":
        cfg.train_dataloader.sampler.type = "InfiniteSampler"
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else RUNNERS.get("Runner").from_cfg(cfg)
    runner.train()
    loop = runner.train_loop
    loop._max_iters = 10**9
    return lambda: [loop.run_iter(next(loop.dataloader_iterator)) for _ in range(steps)]


def training_row(name: str, ours: Config, stock: Config, folder: Path, device: str, steps: int) -> Row:
    """At equal precision, a GPU has stock `--amp` beside our default, and a CPU has both sides in float32."""
    own, peer = (partial(training_steps, cfg.to_dict(), folder, steps) for cfg in (ours, stock))
    if device == "cuda":
        return Row(name, own, peer, (own, partial(peer, type="AmpOptimWrapper", loss_scale="dynamic")))
    if training_dtype(device) == torch.float32:
        return Row(name, own, peer)
    return Row(name, own, peer, (partial(own, dtype="float32"), peer))
