"""`mmood export BUNDLE --onnx`: preprocessing, model, score, p-value and decision as one graph."""

import inspect
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import mmood.plugins  # noqa: F401  # isort: skip  (first, so that a missing mmengine is explained)
import numpy as np
import torch
from torch import Tensor, nn

from mmood.data.batches import stacked
from mmood.data.preparation import type_name
from mmood.data.traced_preparation import Untraceable, model_layout, traced_preparation
from mmood.errors import InputError, StackError
from mmood.runtime import stack
from mmood.runtime.files import atomic, refuse_existing

from .bundle import Bundle, example_batch

OPSET = 17


class Alarm(nn.Module):
    """From uint8 RGB images (B, H, W, C) to the columns of `mmood predict`."""

    def __init__(self, bundle: Bundle, prepare: Any) -> None:
        super().__init__()
        self.scorer, self.calibration, self.score, self.prepare = (
            bundle.scorer,
            bundle.calibration,
            bundle.score,
            prepare,
        )

    def outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        scored = self.scorer(pixels)
        columns: dict[str, Tensor] = {}
        if scored.probabilities is not None:
            confidence, label = scored.probabilities.float().max(dim=1)
            columns.update(label=label, confidence=confidence)
        score = scored.scores[self.score].double()
        return dict(columns, score=score, **dict(zip(("p_value", "is_ood"), self.calibration(score))))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(self.prepare(images)).values())


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _trace(alarm: Alarm, example: np.ndarray, free: dict[int, str], file: Path) -> None:
    """Tracing works on every supported torch, and takes a second where the newer exporter takes many."""
    tracing: dict[str, Any] = dict(dynamo=False) if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    images = torch.from_numpy(example)
    names = list(alarm.outputs(alarm.prepare(images)))
    axes = dict(images=free) | {name: {0: "batch"} for name in names if 0 in free}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of every constant. What counts is whether scores agree.
        torch.onnx.export(
            alarm,
            (images,),
            str(file),
            input_names=["images"],
            output_names=names,
            dynamic_axes=axes,
            opset_version=OPSET,
            **tracing,
        )


def _reproduces(file: Path, probe: np.ndarray, expected: Tensor, spread: float) -> bool:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
        (scores,) = session.run(["score"], dict(images=probe))
    except Exception:  # onnxruntime's errors have no narrower base class.
        return False
    return scores.shape == expected.shape and np.allclose(scores, expected, rtol=1e-3, atol=1e-3 * spread)


def _describe(file: Path, bundle: Bundle) -> None:
    import onnx

    graph = onnx.load(file)
    facts = dict(
        classes=bundle.spec.metainfo.get("classes"), score=bundle.score, threshold=bundle.calibration.threshold
    )
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in facts.items()})
    onnx.save(graph, file)


@torch.no_grad()
def export_onnx(bundle: str | Path, out: str | Path, overwrite: bool = False) -> str:
    """Write the graph once onnxruntime has reproduced the bundle's scores with it, and return a summary."""
    refuse_existing(out, overwrite)
    loaded = Bundle.read(bundle, "cpu")
    preparation = loaded.spec.preparation
    if loaded.spec.detects or (loaded.scorer.own and "backbone" not in loaded.spec.config) or loaded.score == "odin":
        raise InputError(f"{bundle} holds a detector, a flow or odin. Only classifiers, with any other score, export.")
    if any(type_name(step) == "Normalize" for step in preparation.transforms):
        raise InputError(f"{bundle} normalises in its pipeline. Move that to the model's data_preprocessor.")
    if not (stack.installed("onnx") and stack.installed("onnxruntime")):
        raise StackError('Exporting needs onnx and onnxruntime. In a clone of mmood, run: pip install ".[onnx]"')
    channels, height, width = example_batch(preparation)["inputs"].shape[1:]
    try:
        alarm, free = Alarm(loaded, traced_preparation(preparation)), {1: "height", 2: "width"}
        probe = _noise(3, height + 29, width + 58, channels)
        pixels, sizes = stacked([preparation(image) for image in probe])["inputs"], "of any size"
    except Untraceable as step:
        alarm, free = Alarm(loaded, partial(model_layout, preparation=preparation)), {}
        probe = _noise(3, height, width, channels)
        pixels = alarm.prepare(torch.from_numpy(probe))
        sizes = f"that are already resized and cropped to {width} x {height}, for ONNX cannot repeat {step} exactly"
    expected, spread = alarm.eval().outputs(pixels)["score"], float(loaded.calibration.scores.std(correction=0))
    with atomic(out) as draft:
        # Some networks, such as Swin, turn the batch size into a Python number. Their graphs take one image at a time.
        for batch, axes, traced, tried in (("batch", {0: "batch"} | free, 2, 3), ("1", free, 1, 1)):
            try:
                _trace(alarm, _noise(traced, height, width, channels), axes, draft)
            except RuntimeError as error:
                raise InputError(f"{bundle} cannot be exported: {str(error)[:300]}. Use `mmood predict`.") from error
            if _reproduces(draft, probe[:tried], expected[:tried], spread):
                _describe(draft, loaded)
                return f"Wrote {out}. It takes uint8 RGB images ({batch}, height, width, {channels}) {sizes}."
        raise InputError(
            f"onnxruntime does not give the scores of {bundle}, so no graph was written. Use `mmood predict`."
        )
