import json
import os
import shutil
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from unittest.mock import patch

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner
from toy import classifier_config, run, stock_file, two_ranks

from mmood.apis.train import load_config, test, train
from mmood.data.image_set import ImageSet
from mmood.errors import DivergedError, InputError
from mmood.runtime.checkpoints import latest_checkpoint, read_checkpoint


@HOOKS.register_module()
class KillAt(Hook):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.iteration:
            raise KeyboardInterrupt


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def assert_same_weights(first, second):
    torch.testing.assert_close(*(read_checkpoint(file)["state_dict"] for file in (first, second)), rtol=0, atol=0)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return classifier_config(tmp_path_factory.mktemp("sets"))


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(config, folder)
    return folder


def test_a_killed_run_ends_with_the_unbroken_runs_weights(config, finished, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "first", dict(custom_hooks=[dict(type="KillAt", iteration=9)]))
    (tmp_path / "first").rename(tmp_path / "moved")
    (tmp_path / "moved/last_checkpoint").write_text("")  # As a kill while it is being written leaves it.
    train(config, tmp_path / "moved", resume=True)
    assert_same_weights(tmp_path / "moved/epoch_3.pth", finished / "epoch_3.pth")
    assert metrics(tmp_path / "moved") == metrics(finished)


def test_a_run_killed_in_its_last_validation_still_reports(config, finished, tmp_path):
    shutil.copy(finished / "epoch_3.pth", tmp_path)
    train(config, tmp_path, resume=True)
    assert metrics(tmp_path) == metrics(finished)


def test_resume_does_not_execute_the_checkpoints_config(config, finished, tmp_path):
    checkpoint = read_checkpoint(finished / "epoch_2.pth")
    checkpoint["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    torch.save(checkpoint, tmp_path / "epoch_2.pth")
    assert train(config, tmp_path, resume=True).epoch == 3
    assert not (tmp_path / "ran").exists()


def test_an_iteration_based_run_resumes_without_reading_past_batches(config, tmp_path, monkeypatch):
    options = {
        "train_cfg": dict(_delete_=True, type="ResumableIterLoop", max_iters=20, val_interval=20),
        "default_hooks.checkpoint": dict(by_epoch=False, interval=17),
        "log_processor": dict(by_epoch=False),
        "custom_hooks": [],
    }
    train(config, tmp_path / "whole", options)
    read, original = [], ImageSet.__getitems__
    monkeypatch.setattr(ImageSet, "__getitems__", lambda self, rows: read.append(len(self)) or original(self, rows))
    train(config, tmp_path / "resumed", options, resume=str(tmp_path / "whole/iter_17.pth"))
    assert read.count(97) == 3
    assert_same_weights(tmp_path / "whole/iter_20.pth", tmp_path / "resumed/iter_20.pth")


def test_a_failed_save_leaves_the_last_checkpoint_whole(config, finished, tmp_path, monkeypatch):
    def disk_fills(self, data, path):
        with open(path, "wb") as file:
            file.write(data[:100])
        raise OSError(28, "No space left on device")

    shutil.copy(finished / "epoch_2.pth", tmp_path)
    monkeypatch.setattr("mmengine.fileio.backends.LocalBackend.put", disk_fills)
    with pytest.raises(OSError, match="No space"):
        train(config, tmp_path, resume=True)
    assert list(tmp_path.rglob("*.pth")) == [latest_checkpoint(tmp_path)] == [tmp_path / "epoch_2.pth"]


def test_divergence_stops_the_run_before_it_is_saved(config, tmp_path):
    with pytest.raises(DivergedError, match=r"diverged at iteration \d: loss is not finite.*learning rate"):
        train(config, tmp_path, {"optim_wrapper.optimizer.lr": 1e30})
    assert not list(tmp_path.glob("*.pth"))


def test_a_run_is_replaced_only_when_asked(config, finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match="already holds a run.*--resume.*--overwrite"):
        train(config, tmp_path)
    train(config, tmp_path, {"train_cfg.max_epochs": 1}, overwrite=True)
    assert [file.name for file in tmp_path.glob("*.pth")] == ["epoch_1.pth"]


def test_a_config_inside_the_work_dir_keeps_its_comments(config, tmp_path):
    shutil.copy(config, tmp_path)
    train(tmp_path / config.name, tmp_path, {"train_cfg.max_epochs": 1})
    assert (tmp_path / config.name).read_text() == config.read_text()


def test_the_wrong_checkpoint_is_refused(config, finished, tmp_path):
    with pytest.raises(InputError, match="epoch_3.pth does not fit"):
        test(config, finished / "epoch_3.pth", tmp_path, {"model.head.num_classes": 5})


def test_stock_amp_and_scaled_rates_work_on_a_cpu(config, tmp_path):
    cfg = load_config(config, {"work_dir": str(tmp_path), "train_cfg.max_epochs": 1, "train_dataloader.batch_size": 32})
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    cfg.auto_scale_lr.enable = True
    runner = RUNNERS.build(cfg)
    runner.train()
    assert runner.optim_wrapper.optimizer.param_groups[0]["initial_lr"] == pytest.approx(2 * cfg.optimizer.lr)


def test_the_components_give_the_same_metrics_under_the_plain_runner(config, finished, tmp_path):
    cfg = load_config(config, dict(work_dir=str(tmp_path), load_from=str(finished / "epoch_3.pth")))
    assert Runner.from_cfg(cfg).test() == pytest.approx(metrics(finished), abs=1e-3)


def test_tensorboard_gets_the_numbers(config, finished, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(config, tmp_path, dict(visualizer=dict(type="Visualizer", vis_backends=[dict(type="TensorboardVisBackend")])))
    events = EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload()
    key = "ood/joint/noise/auroc"
    assert events.Scalars(key)[-1].value == pytest.approx(metrics(finished)[key])
    assert len(events.Scalars("loss")) == 3


def test_two_ranks_stay_in_step_and_give_the_one_rank_metrics(config, tmp_path):
    (tmp_path / "save_ranks.py").write_text(
        "import torch\nfrom mmengine.hooks import Hook\nfrom mmengine.registry import HOOKS\n"
        "@HOOKS.register_module()\nclass SaveRank(Hook):\n    def after_train(self, runner):\n"
        "        torch.save(dict(state_dict=runner.model.state_dict()), f'{runner.work_dir}/rank{runner.rank}.pt')\n"
    )
    (tmp_path / "ranks.py").write_text(
        f"{config.read_text()}\n__import__('runpy').run_path({str(tmp_path / 'save_ranks.py')!r})\n"
        "custom_hooks.append(dict(type='SaveRank'))\n"
    )
    two_ranks(tmp_path / "ranks.py", "--work-dir", tmp_path / "two")
    assert_same_weights(tmp_path / "two/rank0.pt", tmp_path / "two/rank1.pt")
    test(config, tmp_path / "two/epoch_3.pth", tmp_path / "one")
    assert metrics(tmp_path / "two") == metrics(tmp_path / "one")
    assert [metrics(tmp_path / "two")[f"count/{name}"] for name in ("id", "noise", "flat")] == [7, 5, 3]


def test_mmpretrains_own_tools_run_the_config(config, finished, tmp_path):
    run(sys.executable, stock_file("mmpretrain", "tools/train.py"), config, "--work-dir", tmp_path)
    tool = stock_file("mmpretrain", "tools/test.py")
    run(sys.executable, tool, config, tmp_path / "epoch_3.pth", "--work-dir", tmp_path / "test")
    assert metrics(tmp_path / "test") == metrics(tmp_path) == metrics(finished)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_gpu_run_learns_and_resumes(config, tmp_path, dtype):
    options = {"optim_wrapper.dtype": dtype, "train_cfg.max_epochs": 12}
    assert next(train(config, tmp_path / "whole", options).model.parameters()).is_cuda
    train(config, tmp_path / "resumed", options, resume=str(tmp_path / "whole/epoch_11.pth"))
    assert metrics(tmp_path / "whole")["accuracy/top1"] == metrics(tmp_path / "resumed")["accuracy/top1"] == 100


@pytest.mark.gpu
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_compiled_backbone_learns_the_same_weights(config, tmp_path, accumulated):
    options = {"optim_wrapper.dtype": "float32", "optim_wrapper.accumulative_counts": accumulated}
    plain = train(config, tmp_path / "plain", options)
    hooks = [*plain.cfg.custom_hooks, dict(type="CompileBackboneHook")]
    compiled = train(config, tmp_path / "compiled", options | dict(custom_hooks=hooks))
    weights = (runner.model.backbone.state_dict() for runner in (compiled, plain))
    torch.testing.assert_close(*weights, rtol=0.02, atol=0.02)


def test_pretrained_weights_may_be_in_the_model_zoos_old_format(config, finished, tmp_path):
    weights = read_checkpoint(finished)["state_dict"]
    torch.save(dict(state_dict=weights), tmp_path / "zoo (1).pth", _use_new_zipfile_serialization=False)
    start = dict(type="Pretrained", checkpoint=f"{tmp_path}/zoo (1).pth", prefix="backbone")
    runner = train(config, tmp_path, {"model.backbone.init_cfg": start, "optim_wrapper.optimizer.lr": 0})
    for name, weight in runner.model.backbone.named_parameters(prefix="backbone"):
        assert torch.equal(weight.cpu(), weights[name])


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address at which `tmp_path` is served, with an empty download cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("source", ["{served}/zoo.pth", "open-mmlab://zoo", "{served}/gone/cached.pth?download=1"])
def test_pretrained_weights_may_be_downloaded_or_in_torchs_cache(config, finished, tmp_path, served, source):
    weights = read_checkpoint(finished)["state_dict"]
    (cache := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    for file in (tmp_path / "zoo.pth", cache / "cached.pth"):
        torch.save(dict(state_dict=weights), file)
    start = dict(type="Pretrained", checkpoint=source.format(served=served), prefix="backbone")
    with patch("mmengine.runner.checkpoint.get_external_models", lambda: dict(zoo=f"{served}/zoo.pth")):
        runner = train(config, tmp_path, {"model.backbone.init_cfg": start, "optim_wrapper.optimizer.lr": 0})
    for name, weight in runner.model.backbone.named_parameters(prefix="backbone"):
        assert torch.equal(weight.cpu(), weights[name])


@pytest.mark.parametrize("source", ["{folder}/bad.pth", "{served}/bad.pth", "torchvision://bad"])
def test_code_in_pretrained_weights_is_refused_and_not_run(config, tmp_path, served, source):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(dict(weights=MakesFolder()), tmp_path / "bad.pth")
    start = dict(type="Pretrained", checkpoint=source.format(folder=tmp_path, served=served))
    with (
        patch("mmengine.runner.checkpoint.get_torchvision_models", lambda: dict(bad=f"{served}/bad.pth")),
        pytest.raises(InputError, match="bad.pth was refused"),
    ):
        train(config, tmp_path, {"model.backbone.init_cfg": start})
    assert not (tmp_path / "ran").exists()
