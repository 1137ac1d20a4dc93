"""Rerun the class x rotation paper's comparison on a small network, and print it beside the paper's figures.

Every run has the same network, epochs and augmentation. Finished runs are skipped and broken ones resumed.
"""

import argparse
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mmengine.config import DictAction

from mmood.apis.classify import init
from mmood.apis.compare import Plan, init_once, run_missing
from mmood.apis.table import Runs, render, spread
from mmood.apis.train import load_config
from mmood.cli.arguments import NamedSets
from mmood.data.sources import open_set
from mmood.errors import InputError

# Tables 3 and 4 of Okamoto et al.: AUROC against CIFAR-100 and SVHN, with WRN-28-10 trained on CIFAR-10.
PAPER = dict(msp=(87.2, 94.5), geom=(76.2, 97.9), two_head=(91.1, 98.6), joint=(92.0, 98.5), marginal=(92.1, 99.2))
# The paper's methods have its plain cross-entropy, and no fitted score.
HEADS = dict(msp="LinearClsHead", geom="RotationHead", two_head="ClassAndRotationHead", joint="JointRotationHead")
SHOWN = dict(joint=("joint", "marginal"), recipe=("joint", "marginal", "default"))


def as_published(config: Path, method: str) -> dict[str, Any]:
    """Options that turn the recipe into one of the paper's methods."""
    cfg = load_config(config)
    head = dict(type=HEADS[method], in_channels=cfg.features, loss=dict(type="SmoothCrossEntropyLoss"))
    model = {key: value for key, value in cfg.model.to_dict().items() if key != "upright"}
    model["type"] = "BatchClassifier" if method == "msp" else "RotationClassifier"
    model["head"] = head | ({} if method == "geom" else dict(num_classes=len(cfg.classes)))
    return {"model": dict(model, _delete_=True), "custom_hooks": []}


def cases(args: argparse.Namespace) -> dict[str, tuple[dict[str, Any], list[str]]]:
    """For CIFAR-10 and the two hard cases, the arguments of `mmood init classify` and the methods to train."""
    ood = dict(cifar100=args.cifar100, svhn=args.svhn) | (args.ood or {})
    turned = {name: f"turned:{source}" for name, source in ood.items()}
    unknown = open_set(args.cifar100).classes[::5]
    return dict(
        cifar10=(dict(train=args.train, id_set=args.id, ood=ood), [*HEADS, "recipe"]),
        turned=(dict(train=f"turned:{args.train}", id_set=f"turned:{args.id}", ood=turned), ["msp", "recipe"]),
        many=(dict(train=args.cifar100, unknown=unknown), ["msp", "recipe"]),
    )


def plan(args: argparse.Namespace) -> Plan:
    """The runs whose names match a pattern of `--only`."""
    runs = {}
    for case, (sets, methods) in cases(args).items():
        config = Path(args.out, f"{case}.py")
        for method in methods:
            for seed in range(args.seeds):
                name = f"{case}_{method}_seed{seed}"
                if any(fnmatch(name, pattern) for pattern in args.only):
                    init_once(init, config, epochs=args.epochs, backbone=args.backbone, **sets)
                    options = as_published(config, method) if method in HEADS else {}
                    runs[name] = config, options | {"randomness.seed": seed} | args.cfg_options
    return runs


def comparison(runs: Runs) -> str:
    names = list(dict.fromkeys(key[6:] for run in runs.values() for key in run if key.startswith("count/")))[1:]
    rows = []
    for group, metrics in runs.items():
        case, method = group.split("_", 1)
        for score in SHOWN.get(method, [method]):
            paper = " / ".join(map(str, PAPER[score])) if case == "cifar10" and method != "recipe" else "-"
            aurocs = [spread(metrics.get(f"ood/{score}/{name}/auroc")) for name in names]
            rows.append([group, score, spread(metrics.get("accuracy/top1")), *aurocs, paper])
    return render(["Run", "Score", "Accuracy", *names, "The paper's: cifar100 / svhn"], rows, "markdown")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in dict(
        train="cifar10:train", id="cifar10:test", cifar100="cifar100:test", svhn="svhn:test"
    ).items():
        parser.add_argument(f"--{name}", default=default, metavar="SET", help=f"default: {default}")
    parser.add_argument("--ood", action=NamedSets, nargs="+", metavar="NAME=SET", help="further OOD sets")
    parser.add_argument("--epochs", type=int, help="default: what `mmood init classify` chooses")
    parser.add_argument("--backbone", help="as for `mmood init classify`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="RUN", help="names or patterns: 'cifar10_*_seed0'")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={}, help="for every run")
    parser.add_argument("--out", default="work_dirs/compare_rotation", help="holds a folder for each run")
    args = parser.parse_args(argv)
    try:
        runs = run_missing(plan(args), args.out)
    except InputError as error:
        parser.error(str(error))
    print(comparison(runs))


if __name__ == "__main__":
    main()
