import json
import runpy

import numpy as np
import pytest
from mmengine.registry import DefaultScope
from PIL import Image
from toy import ROOT

from mmood.apis.train import load_config
from mmood.detection.labels.bdd100k import CLASSES


def test_the_comparison_runs_once_and_prints_its_table(tmp_path, capsys):
    rng = np.random.default_rng(0)
    (tmp_path / "labels").mkdir()
    for split in ("train", "val"):
        (folder := tmp_path / "images/100k" / split).mkdir(parents=True)
        objects = [
            dict(category=name, box2d=dict(x1=5 * n, y1=n, x2=5 * n + 15, y2=30)) for n, name in enumerate(CLASSES)
        ]
        for number in range(4):
            Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")
        frames = [dict(name=f"{number}.jpg", labels=objects) for number in range(4)]
        (tmp_path / f"labels/bdd100k_labels_images_{split}.json").write_text(json.dumps(frames))
    main = runpy.run_path(str(ROOT / "tools/compare_detection.py"))["main"]
    command = (
        f"--data {tmp_path} --out {tmp_path}/out --fractions 0.5 0.75 --iters 6 --backbone tiny --format csv".split()
    )
    command += ["--cfg-options", "train_dataloader.num_workers=0", "val_dataloader.num_workers=0"]
    names = ["both_50_seed0", "supervised_50_seed0", "recommended_50_seed0"]
    main([*command, "--only", *names])
    for picture in ("side_by_side.jpg", "recommended_50_seed0/frames.jpg"):
        (tmp_path / "out" / picture).unlink()
    with DefaultScope.overwrite_default_scope("mmengine"):  # As in a new process, where no run has set the scope.
        main([*command, "--only", *names])
    assert Image.open(tmp_path / "out/side_by_side.jpg").size == (64, 72)
    logs = [next((tmp_path / "out" / name).glob("*/*.log")).read_text() for name in names]
    assert ["resumed epoch: 0, iter: 1" in log for log in logs] == [False, True, True]  # One burn-in for the pair.
    both = load_config(tmp_path / "out/both_50_seed0/both_50_seed0.py")
    assert set(both.model) == {"type", "detector"} and both.custom_hooks[-1].type == "Listen2StudentHook"
    assert "max_weight" not in both.model.detector.bbox_head.loss_cls

    with pytest.raises(SystemExit):
        main([*command, "--only", *names, "--iters", "12"])
    assert "iters was 6" in capsys.readouterr().err

    figures = {"coco/bbox_mAP": 0.25} | {f"coco/{name}_precision": label / 100 for label, name in enumerate(CLASSES)}
    (tmp_path / "out/both_50_seed0/metrics.json").write_text(json.dumps(figures))
    capsys.readouterr()
    main([*command, "--only", names[0]])
    assert (
        capsys.readouterr().out.splitlines()[-1]
        == '"both, 50 %",1,20.95,25.00,4.00,0.0,1.0,2.0,3.0,4.0,5.0,6.0,7.0,8.0'
    )
