"""mmengine's Runner, with what it lacks: CPU ranks, safe loading and checkpoints that are always whole."""

import atexit
import re
from logging import LogRecord
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.device import get_device
from mmengine.dist import is_distributed, master_only
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import CheckpointLoader, Runner
from torch import nn

from mmood.errors import InputError

from .checkpoints import latest_checkpoint, load_weights, read_checkpoint, read_download
from .convolutions import speed_up
from .files import atomic
from .hooks import bare_model
from .memory import keep_freed_memory


def _leave_ranks() -> None:
    """A gloo thread that is still freeing a tensor when Python exits aborts the process, after a run that went well."""
    if is_distributed():
        torch.distributed.destroy_process_group()


@RUNNERS.register_module()
class OODRunner(Runner):
    """Named by `runner_type` in mmood's configs, which the stock tools honour."""

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.launcher == "pytorch" and get_device() == "cpu" and not is_distributed():
            torch.distributed.init_process_group("gloo")
            atexit.register(_leave_ranks)
        if get_device() == "cpu":
            keep_freed_memory()
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not is_model_wrapper(model):
            speed_up(model)
            if self.distributed and get_device() == "cpu":
                model = revert_sync_batchnorm(model)
                unused = self.cfg.get("find_unused_parameters", False)
                stock = dict(broadcast_buffers=False, find_unused_parameters=unused)
                model_wrapper_cfg = {**(model_wrapper_cfg or stock), "device_ids": None}
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, dict) and get_device() == "cpu":  # torch would warn that there is nothing to pin for.
            dataloader = {**dataloader, "pin_memory": False}
        return Runner.build_dataloader(dataloader, *args, **kwargs)

    def build_train_loop(self, loop: Any) -> Any:
        built = super().build_train_loop(loop)
        if built.max_iters == 0:
            raise InputError("The run has no step: the training images are fewer than one batch. Lower the batch size.")
        return built

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        stock_amp = isinstance(optim_wrapper, dict) and optim_wrapper.get("type") == "AmpOptimWrapper"
        if stock_amp and get_device() == "cpu":  # Stock `--amp` names a wrapper that refuses the CPU.
            optim_wrapper = {**optim_wrapper, "type": "AutoOptimWrapper"}

        def is_brief(record: LogRecord) -> bool:  # `paramwise_cfg` logs a line or two for every parameter.
            return not re.search("^paramwise_options|since its requires_grad=False", record.getMessage())

        self.logger.addFilter(is_brief)
        try:
            return super().build_optim_wrapper(optim_wrapper)
        finally:
            self.logger.removeFilter(is_brief)

    def build_log_processor(self, log_processor: Any) -> Any:
        if isinstance(log_processor, dict) and log_processor.get("type", "LogProcessor") == "LogProcessor":
            log_processor = {**log_processor, "type": "BriefLogProcessor"}
        return super().build_log_processor(log_processor)

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        ours = dict(
            runtime_info="DeferredLogHook", step_seed="StepSeedHook", buffers="SharedBuffersHook", report="ReportHook"
        )
        merged = {name: dict(type=kind) for name, kind in ours.items()} | dict(hooks or {})
        dropped = ours.keys() - {"runtime_info"}  # The stock method accepts None only for its own hooks.
        super().register_default_hooks({name: hook for name, hook in merged.items() if hook or name not in dropped})

    def _init_model_weights(self) -> None:
        # mmengine's own reader unpickles anything on old torch and on the forks, and fails on old files on new torch.
        for module in self.model.modules():
            init_cfg = getattr(module, "init_cfg", None) or []
            for entry in [init_cfg] if isinstance(init_cfg, dict) else init_cfg:
                source = str(entry.get("checkpoint") or "")
                if source and "://" not in source:
                    CheckpointLoader.register_scheme(f"{re.escape(source)}$", read_checkpoint, force=True)
        with patch("mmengine.runner.checkpoint.load_url", read_download):  # Also behind names like torchvision://.
            super()._init_model_weights()

    def load_or_resume(self) -> None:
        if self._resume and self._load_from is None and (latest := latest_checkpoint(self.work_dir)):
            self._load_from: str | None = str(latest)
        super().load_or_resume()

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        self._resuming = True
        try:
            super().resume(filename, *args, **kwargs)
        finally:
            self._resuming = False

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(filename)
        if getattr(self, "_resuming", False):
            if "message_hub" not in checkpoint:
                raise InputError(f"{filename} holds weights but no training state. Give it as load_from, not --resume.")
            checkpoint["meta"].pop("config", None)  # The stock `resume` would execute it.
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_weights(bare_model(self), checkpoint.get("state_dict", checkpoint), filename)
        self._has_loaded = True
        self.logger.info(f"Loaded {filename}")
        return checkpoint

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if "://" in out_dir:  # Object stores write whole objects anyway.
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic(Path(out_dir, filename)) as draft:
            super().save_checkpoint(str(draft.parent), draft.name, *args, **kwargs)

    @master_only
    def dump_config(self) -> None:
        """As stock, unless the copy would replace the user's own file, as it does when that lies in the work dir."""
        if self.cfg.filename is None or Path(self.cfg.filename).resolve().parent != Path(self.work_dir).resolve():
            super().dump_config()
