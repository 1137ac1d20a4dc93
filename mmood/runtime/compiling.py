"""`torch.compile` for the part of a training step that gains from it."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from .hooks import bare_model


@HOOKS.register_module()
class CompileBackboneHook(Hook):
    """Compiles the backbone for training steps, which on a GPU then replay as CUDA graphs. It needs a C compiler.

    Between steps the model is the plain one, so validation, fitting and copies of it compile nothing.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        model = bare_model(runner)
        self.backbone = getattr(model, "student", model).backbone
        accumulates = runner.optim_wrapper._accumulative_counts > 1  # A replay would overwrite the gradients.
        self.compiled = torch.compile(self.backbone.forward, mode="default" if accumulates else "reduce-overhead")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.backbone.forward = self.compiled

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        del self.backbone.forward
