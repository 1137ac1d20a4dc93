"""Checks the training data against the model and the validation set, and counts its classes."""

import os

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmood.errors import InputError
from mmood.evaluation.html import Section, table
from mmood.runtime.hooks import bare_model

from ..datasets import SemiSupervisedDataset
from ..inspection import count_boxes, image_paths, label_names, refuse_overlap
from ..metric import BoxAPMetric


@HOOKS.register_module()
class ClassCountsHook(Hook):
    """Hands the labelled set's boxes per class to every module with `set_class_counts`. Works with any detector.

    It also stops a run whose images are missing, whose classes do not match, or whose validation images are trained on.
    """

    counts: dict[str, int] | None = None

    def before_train(self, runner: Runner) -> None:
        model, dataset = bare_model(runner), runner.train_dataloader.dataset
        sources = dataset.datasets if isinstance(dataset, SemiSupervisedDataset) else [dataset]
        if missing := [path for path in image_paths(sources[0]) if "://" not in path and not os.path.isfile(path)]:
            raise InputError(f"{len(missing)} labelled images are missing, such as {missing[0]}. Check data_prefix.")
        self.counts, frames = count_boxes(sources[0])
        classes = tuple(self.counts)
        head = getattr(getattr(model, "student", model), "bbox_head", None)
        if getattr(head, "num_classes", len(classes)) != len(classes):
            raise InputError(
                f"The head has {head.num_classes} classes, but the labelled set has {len(classes)}: {classes}. "  # type: ignore[union-attr]
                f"Set bbox_head.num_classes to {len(classes)}."
            )
        if not any(self.counts.values()):
            raise InputError(f"The labelled set has no box of {classes}. Check the label file, or raise the fraction.")
        if runner.val_loop is not None:
            validation = runner.val_dataloader.dataset
            if (theirs := label_names(validation)) != classes:
                raise InputError(
                    f"Validation has the classes {theirs}, and training {classes}. Give both one metainfo."
                )
            for source, name in zip(sources, ("labelled", "unlabelled")):
                refuse_overlap(source, validation, name)
        runner.logger.info(f"Boxes in {frames} labelled frames: {self.counts}")
        if absent := [name for name, count in self.counts.items() if not count]:
            runner.logger.warning(f"The labelled frames have no box of {absent}, so these cannot be learnt.")
        for module in model.modules():
            if hasattr(module, "set_class_counts"):
                module.set_class_counts(self.counts, frames, next(model.parameters()).device)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.trained_on = checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes")

    def before_test(self, runner: Runner) -> None:
        trained_on, tested = getattr(self, "trained_on", None), label_names(runner.test_dataloader.dataset)
        if trained_on and tuple(trained_on) != tested:
            raise InputError(
                f"The checkpoint detects {tuple(trained_on)}, but the test set has {tested}. "
                "Use the config that it was trained with, or list the classes in its order."
            )

    def report_sections(self, runner: Runner) -> list[Section]:
        evaluator = runner.test_evaluator if self.counts is None else runner.val_loop and runner.val_evaluator
        for metric in evaluator.metrics if evaluator else []:
            if isinstance(metric, BoxAPMetric):
                rows = [(name, (self.counts or {}).get(name), *result) for name, result in metric.by_class.items()]
                scored = [ap for *_, ap in rows if ap is not None]
                overall = ("all classes", None, None, sum(scored) / len(scored) if scored else None)
                header = ["Class", "Labelled boxes", "Evaluated boxes", "AP (%)"]
                return [Section("AP by class", table(header, [*rows, overall]))]
        return []
