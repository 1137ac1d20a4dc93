import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import coloured, save_folders, save_npz

from mmood.apis.compare import init_once, run_missing
from mmood.apis.recipes import literal
from mmood.apis.train import load_config
from mmood.cli import main
from mmood.errors import InputError


def mmood(*arguments):
    return main(list(map(str, arguments)))


def test_init_train_test_and_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sets = ["--train", save_npz("a.npz", 60), "--id", save_npz("b.npz", 9, 1), "--ood", "noise=gaussian:5"]
    assert mmood("init", "classify", *sets, "--backbone", "tiny", "--epochs", 2, "--out", "c.py") == 0
    assert load_config("c.py").train_set.source == str(tmp_path / "a.npz")
    assert mmood("train", "c.py", "--amp", "--auto-scale-lr", "--cfg-options", "randomness.seed=3") == 0
    assert mmood("test", "c.py", "work_dirs/c", "--out", "predictions.pkl") == 0
    assert (tmp_path / "predictions.pkl").exists()
    capsys.readouterr()
    assert mmood("table", "work_dirs/c", "work_dirs/c/test", "--format", "csv") == 0
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    assert header == ["", "c", "test"] and all(row[1] == row[2] for row in rows)
    assert "ood/joint/noise/auroc" in [row[0] for row in rows]


def test_gpus_share_one_total_batch(tmp_path):
    data, found = save_npz(tmp_path / "a.npz", 3000), []
    for gpus in (1, 4):
        assert mmood("init", "classify", "--train", data, "--gpus", gpus, "--out", tmp_path / f"{gpus}.py") == 0
        cfg = load_config(tmp_path / f"{gpus}.py")
        found.append((gpus * cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr, cfg.epochs))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("init classify --train gone --out c.py", "gone does not exist"),
        ("init classify --train empty --out c.py", "empty holds no images"),
        ("init classify --train set/red --out c.py", "Give every image a class"),
        ("init classify --train set --unknown pink --out c.py", "no class 'pink'"),
        ("init classify --train set --id set --out c.py", "also in the training set"),
        ("init classify --train set --backbone vgg --out c.py", "no backbone 'vgg'"),
        ("init classify --train set --out mine.py", "mine.py already exists"),
        ("train gone.py", "gone.py does not exist"),
        ("train mine.py", "mine.py is not a valid config"),
        ("table empty", "empty holds no metrics.json"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    save_folders(tmp_path / "set", *coloured(30))
    (tmp_path / "empty").mkdir()
    (tmp_path / "mine.py").write_text("model = dict(")
    assert mmood(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("mmood: error: ") and message in line
    assert (tmp_path / "mine.py").read_text() == "model = dict(" and not (tmp_path / "c.py").exists()


def test_copied_configs_can_be_inherited_and_are_not_overwritten(tmp_path):
    assert mmood("configs", "--out", tmp_path / "configs") == 0
    (tmp_path / "mine.py").write_text("_base_ = 'configs/rotation/joint_wrn-28-10_svhn.py'")
    assert load_config(tmp_path / "mine.py").train_cfg.max_epochs == 60
    assert mmood("configs", "--out", tmp_path / "configs") == 1


def finish(folder, auroc):
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps({"ood/s/x/auroc": auroc}))


def test_table_averages_seeds_and_keeps_names_as_text(tmp_path, capsys):
    for name, auroc in (("=a_seed0", 80), ("=a_seed1", 90), ("b", 50)):
        finish(tmp_path / name, auroc)
    assert mmood("table", tmp_path, "--format", "csv") == 0
    assert capsys.readouterr().out == ",'=a,b\nood/s/x/auroc,85.00 ± 7.07,50.00\nruns,2,1\n"


def test_finished_runs_are_not_trained_again(tmp_path):
    finish(tmp_path / "done_seed0", 70)
    assert run_missing({"done_seed0": ("no such config.py", {})}, tmp_path) == {"done": {"ood/s/x/auroc": [70]}}


def test_a_finished_run_does_not_pass_for_one_with_other_options(tmp_path):
    finish(tmp_path / "done", 70)
    run_missing({"done": ("c.py", {"lr": 0.1, "scale": (4, 3)})}, tmp_path)
    run_missing({"done": ("c.py", {"scale": (4, 3), "lr": 0.1, "train_dataloader.num_workers": 0})}, tmp_path)
    with pytest.raises(InputError, match=r"options.json has other settings: lr was 0.1\."):
        run_missing({"first": ("c.py", {}), "done": ("c.py", {"lr": 0.2, "scale": (4, 3)})}, tmp_path)


def test_the_options_of_a_run_that_never_began_can_be_corrected(tmp_path):
    for lr in (1, 2):
        with pytest.raises(InputError, match="does not exist"):
            run_missing({"new": ("no such config.py", {"lr": lr})}, tmp_path)


def test_a_written_config_does_not_pass_for_one_of_another_scale(tmp_path):
    written = []

    def init(out, iters):
        written.append(out.write_text(f"iters = {iters}"))

    for _ in range(2):
        init_once(init, tmp_path / "c.py", iters=600)
    with pytest.raises(InputError, match="iters was 600"):
        init_once(init, tmp_path / "c.py", iters=None)
    assert len(written) == 1


PLAIN = st.recursive(
    st.text()
    | st.sampled_from(["{{_base_.x}}", "\\{{ $HOME: }}"])
    | st.integers()
    | st.floats(allow_nan=False)
    | st.none(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.sampled_from(["class", "a1"]), inner)
    ),
    max_leaves=30,
)


@given(PLAIN)
def test_any_value_stays_data_in_a_generated_config(value):
    source = literal(value)
    assert eval(source, {"__builtins__": {"float": float, "dict": dict}}) == value and "{{" not in source
