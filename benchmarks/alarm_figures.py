"""The alarm's accuracy figures, on real images: python -m benchmarks.alarm_figures --help

DATA holds {cifar10,cifar100,svhn,tiny_imagenet}/test.npz and cifar10/train.npz. CIFAR-10's test set is split once, by
a seed, into a holdout and a fresh half.
"""

import argparse
import json
import time
from pathlib import Path

import mmood.plugins  # noqa: F401  # isort: skip
import numpy as np
import torch
from mmengine.device import get_device
from tabulate import tabulate

from mmood import OODInferencer
from mmood.apis.calibrate import calibrate
from mmood.apis.evaluate import evaluate
from mmood.apis.evaluate_model import load_trained
from mmood.apis.recipes import write_config
from mmood.apis.train import load_config, train
from mmood.ood.conformal import Calibration
from mmood.runtime.checkpoints import read_checkpoint

from .training import stock_config

OOD_SETS = ("cifar100", "svhn", "tiny_imagenet")


def subset(file, rows, out):
    with np.load(file) as stored:
        np.savez(out, **{key: values if key == "classes" else values[rows] for key, values in stored.items()})
    return str(out)


def false_alarms(config, checkpoint, data, out):
    """Calibrate on one half of the test set, and count alarms on the other."""
    order = np.random.default_rng(0).permutation(len(np.load(data / "cifar10/test.npz")["labels"]))
    holdout, fresh = (subset(data / "cifar10/test.npz", order[n::2], out / f"half{n}.npz") for n in (0, 1))
    print(calibrate(config, checkpoint, holdout, out / "bundle", data / "cifar10/train.npz", overwrite=True))
    inferencer = OODInferencer(out / "bundle")
    results = inferencer(fresh)
    scores = torch.tensor([result["score"] for result in results], dtype=torch.float64)
    rows = []
    for rate in (0.05, 0.01):  # A bundle for the second rate would hold the same scores.
        calibration = Calibration(inferencer.bundle.calibration.scores.cpu(), rate)
        alarms = int(calibration(scores)[1].sum())
        rows.append([rate, alarms, len(scores), "{} to {}".format(*calibration.alarm_interval(len(scores), 0.999))])
    print(tabulate(rows, ["Asked", "Alarms", "Fresh images", "99.9 % interval"]), flush=True)


def classifier(data, out, epochs, width, share):
    """Train the stock CIFAR ResNet-18, and then use only MMPretrain's own config for it.

    The two libraries are compared on one image in `share` of each set.
    """
    from .alarm_peer import peer_aurocs

    stock = stock_config("mmpretrain", "resnet/resnet18_8xb16_cifar10.py")
    stock.model.backbone.update(base_channels=width, stem_channels=width)
    stock.model.head.in_channels = 8 * width
    stock.dump(config := str(out / "stock.py"))
    sets = str(data / "cifar10/train.npz"), str(data / "cifar10/test.npz")
    values = dict(
        train_set=dict(source=sets[0]),
        test_set=dict(source=sets[1]),
        pixels={key: stock.data_preprocessor[key] for key in ("mean", "std")},
        network={key: stock.model[key].to_dict() for key in ("backbone", "neck")},
        epochs=epochs,
        batch_size=256,
        optimizer=dict(type="SGD", lr=0.2, momentum=0.9, nesterov=True, weight_decay=5e-4),
    )
    recipe = write_config("classify/recipe.py", values, out / "training.py", True)
    model = dict(stock.model, type="BatchClassifier", data_preprocessor=load_config(recipe).model.data_preprocessor)
    plain = {"model": dict(model, _delete_=True)}
    plain |= dict.fromkeys(("custom_hooks", "val_cfg", "val_dataloader", "val_evaluator"))
    train(recipe, out / "run", plain, overwrite=True)
    files, rows = (config, out / "run"), slice(None, None, share)
    sets = [subset(file, rows, out / Path(file).name) for file in sets]
    ood = {name: subset(data / name / "test.npz", rows, out / f"{name}.npz") for name in OOD_SETS}

    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False  # Both sides get the same features.
    ours = evaluate(*files, out, *sets, ood, scores=["all", "odin"], overwrite=True)
    print(ours.summary, flush=True)
    false_alarms(*files, data, out)
    theirs = peer_aurocs(load_trained(*files).model, *sets, ood, get_device(), odin=True)
    rows = [
        [*pair, own := ours.metrics["ood/{}/{}/auroc".format(*pair)], value, own - value]
        for pair, value in sorted(theirs.items())
    ]
    print(tabulate(rows, ["Score", "OOD set", "mmood", "pytorch-ood", "Difference"], floatfmt=".3f"), flush=True)
    (out / "agreement.json").write_text(json.dumps(rows))


def flow(data, out, run):
    """`run` is the folder of the run `cifar10` of tools/compare_flows.py."""
    false_alarms(next(run.glob("*.py")), run, data, out)


def speed(data, out):
    """Time both libraries on the whole sets, with the model that the job `classifier` left in `out`."""
    from .alarm_peer import peer_aurocs

    files, sets = (out / "stock.py", out / "run"), [str(data / "cifar10" / name) for name in ("train.npz", "test.npz")]
    ood = {name: str(data / name / "test.npz") for name in OOD_SETS}
    start = time.perf_counter()
    ours = evaluate(*files, out / "whole", *sets, ood, overwrite=True).metrics
    middle = time.perf_counter()
    theirs = peer_aurocs(load_trained(*files).model, *sets, ood, get_device())
    own, peer = middle - start, time.perf_counter() - middle
    gap, where = max((abs(ours["ood/{}/{}/auroc".format(*pair)] - value), pair) for pair, value in theirs.items())
    print(f"mmood {own:.0f} s, pytorch-ood {peer:.0f} s, ratio {peer / own:.2f}. Largest gap: {gap:.3f} at {where}")


def few_images(data, out, weights):
    """An ImageNet ResNet-18 at 224 px, whose head and scores are fitted on 20 CIFAR-10 images a class.

    The scores are then fitted again on ten times as many, to tell what the few images cost from what the model does.
    """
    stored = np.load(data / "cifar10/train.npz")
    by_class = np.stack([np.flatnonzero(stored["labels"] == label)[:200] for label in range(10)])
    sample = np.random.default_rng(0).permutation(1000)[:300]
    test, *ood = (subset(data / name / "test.npz", sample, out / f"{name}.npz") for name in ("cifar10", *OOD_SETS))
    stock = stock_config("mmpretrain", "resnet/resnet18_8xb32_in1k.py")
    stock.model.head.num_classes = 10
    stock.dump(config := str(out / "stock.py"))
    state = {f"backbone.{key}": value for key, value in read_checkpoint(weights).items() if not key.startswith("fc.")}
    torch.save(state | {"head.fc.weight": torch.zeros(10, 512), "head.fc.bias": torch.zeros(10)}, out / "model.pth")
    trained = load_trained(config, out / "model.pth")
    model, images = trained.model, stored["images"][by_class[:, :20].ravel()]
    with torch.no_grad():
        pixels = torch.stack([trained.spec.preparation(image)["inputs"] for image in images]).split(20)
        features = torch.cat([model.extract_feat(model.data_preprocessor(dict(inputs=p))["inputs"])[0] for p in pixels])
    optimiser = torch.optim.SGD(model.head.parameters(), 0.05, 0.9, weight_decay=1e-2)
    for _ in range(500):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model.head.fc(features), torch.arange(200) // 20).backward()
        optimiser.step()
    torch.save(model.state_dict(), out / "model.pth")
    for count in (20, 200):
        sets = subset(data / "cifar10/train.npz", by_class[:, :count].ravel(), out / "fit.npz"), test
        found = evaluate(config, out / "model.pth", out / str(count), *sets, dict(zip(OOD_SETS, ood)), overwrite=True)
        print(f"Fitted on {count} images a class", found.summary, sep="\n")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (classifier, speed, flow, few_images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--run", type=Path, default=Path("work_dirs/compare_flows/cifar10"), help="for flow")
    parser.add_argument("--epochs", type=int, default=10, help="for classifier")
    parser.add_argument("--weights", default="hf://timm/resnet18.a1_in1k", help="for few_images")
    parser.add_argument("--width", type=int, default=64, help="for classifier")
    parser.add_argument("--share", type=int, default=1, help="for classifier")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    own = dict(classifier=(args.epochs, args.width, args.share), flow=(args.run,), few_images=(args.weights,))
    jobs[args.job](args.data, args.out, *own.get(args.job, ()))
    print(f"Took {time.perf_counter() - start:.0f} s on {get_device()}.")
