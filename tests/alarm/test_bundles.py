import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from alarm_projects import CLASSES, FILE_PIPELINE, RESNET, draw, read_rows, save_folder, stock_model
from PIL import Image
from toy import classifier_config

import mmood
from mmood.apis import density
from mmood.apis.calibrate import calibrate
from mmood.apis.evaluate import evaluate
from mmood.apis.evaluate_model import load_trained
from mmood.apis.onnx_export import export_onnx
from mmood.apis.predict import predict
from mmood.apis.train import train
from mmood.cli import main
from mmood.errors import InputError
from mmood.evaluation.scorer import ImageScorer
from mmood.ood.scores import SCORES, Score
from mmood.runtime.checkpoints import latest_checkpoint


def values(rows, key="score"):
    return np.array([float(row[key]) for row in rows])


def run_onnx(file, images):
    session = pytest.importorskip("onnxruntime").InferenceSession(str(file))
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(images=images))))


def assert_graph_matches(bundle, images, atol=0):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    summary = export_onnx(bundle, f"{bundle}.onnx")
    graph, rows = run_onnx(f"{bundle}.onnx", images), mmood.OODInferencer(bundle)(images)
    for key in ("score", "confidence"):
        np.testing.assert_allclose(graph[key], values(rows, key), rtol=1e-4, atol=atol)
    assert graph["p_value"].tolist() == [row["p_value"] for row in rows]
    assert graph["is_ood"].tolist() == [row["is_ood"] for row in rows]
    assert [CLASSES[label] for label in graph["label"]] == [row["label"] for row in rows]
    return summary


@pytest.fixture(scope="module")
def made(project, tmp_path_factory):
    """A bundle that has been moved, and whose data, config and checkpoint are gone."""
    root = tmp_path_factory.mktemp("made")
    copy = Path(shutil.copytree(project.root, root / "copy"))
    summary = calibrate(
        copy / "config.py", copy / "model.pth", copy / "holdout", copy / "bundle", copy / "train", false_alarm=0.1
    )
    shutil.move(copy / "bundle", root / "moved")
    shutil.rmtree(copy)
    return root / "moved", summary


@pytest.fixture(scope="module")
def inferencer(made):
    return mmood.OODInferencer(made[0])


def test_the_summary_gives_the_rate_the_accuracy_the_classes_and_the_crop(made):
    summary = made[1]
    assert "Score knn, calibrated on 60 images" in summary
    assert "about 9.84 % (95 % interval 3.76 to 18.39 %)" in summary  # Beta(6, 55).
    assert "Holdout accuracy: 100.00" in summary
    assert sum(int(line.split()[2]) for line in summary.splitlines() if line.startswith(tuple(CLASSES))) == 5
    seen = int(summary.partition("crop sees about ")[2].split()[0])
    assert seen == pytest.approx(100 * 32 * 32 / (36 * 43), abs=4)


def test_command_line_python_and_evaluate_give_the_same_scores(project, made, inferencer, tmp_path, capsys):
    assert main(["predict", str(made[0]), project / "test", project / "noise", "--out", str(tmp_path / "a.csv")]) == 0
    assert "of 29 images raised an alarm" in (printed := capsys.readouterr().out) and "9.84 %" in printed
    rows = read_rows(tmp_path / "a.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "score", "p_value", "is_ood", "error"]
    assert [row["label"] for row in rows[:21]] == [Path(row["path"]).parent.name for row in rows[:21]]
    assert {row["is_ood"] for row in rows[21:]} == {"True"}
    alone = inferencer([row["path"] for row in rows], batch_size=1)
    np.testing.assert_allclose(values(alone), values(rows), rtol=1e-4)
    evaluate(
        *project.files, tmp_path, project / "train", project / "test", dict(noise=project / "noise"), scores=["knn"]
    )
    np.testing.assert_allclose(values(read_rows(tmp_path / "scores.csv"), "knn"), values(rows), rtol=1e-4)


def test_p_values_are_ranks_in_the_holdout(project, inferencer):
    holdout, rows = values(inferencer(project / "holdout")), inferencer(project / "test")
    for row in rows:
        assert row["p_value"] == (1 + (holdout <= row["score"]).sum()) / 61
        assert row["is_ood"] == (row["p_value"] <= 0.1)


def test_files_arrays_and_pil_images_are_the_same_image(project, inferencer, tmp_path):
    path = project / "test/red/002.png"
    array = np.array(Image.open(path))
    np.savez(tmp_path / "set.npz", images=array[None])
    rows = inferencer([path, array, Image.open(path), tmp_path / "set.npz"]) + inferencer(array[None])
    rows += inferencer(array[..., ::-1], channel_order="bgr")
    np.testing.assert_allclose(values(rows), rows[0]["score"], rtol=1e-4)
    assert [row["label"] for row in rows] == ["red"] * 6
    assert "Give uint8 pixels" in inferencer(array / 255)[0]["error"]
    assert "array[0]: 9000 x 1 pixels is beyond" in inferencer(np.zeros((1, 9000), np.uint8))[0]["error"]


def test_an_unreadable_image_gets_a_row_and_the_rest_are_scored(made, tmp_path, capsys):
    folder = Path(save_folder(tmp_path / "in", draw(3, 0)[0]))
    (folder / "001.png").write_bytes((folder / "001.png").read_bytes()[:200])
    assert main(["predict", str(made[0]), str(folder), "gone.jpg", "--out", str(tmp_path / "a.jsonl")]) == 1
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [row["score"] is None for row in rows] == [False, True, False, True]
    assert "001.png cannot be read" in rows[1]["error"] and rows[1]["is_ood"] is None
    assert "gone.jpg does not exist" in rows[3]["error"]
    assert "2 images could not be read" in capsys.readouterr().out


def test_results_come_before_all_images_are_read(inferencer, monkeypatch):
    read = []
    monkeypatch.setattr("mmood.data.synthetic.Noise.__getitem__", lambda self, i: read.append(i) or draw(1, i)[0][0])
    assert next(inferencer.stream("uniform:100000", batch_size=4))["path"] == "uniform:100000[0]"
    assert len(read) < 30


def test_names_stay_text_in_the_csv(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(draw(1, 0)[0][0]).save(name := '=1+1, "猫".png')
    monkeypatch.setattr("sys.stdout", printed := io.StringIO())
    predict(made[0], [name])
    Path("a.csv").write_text(printed.getvalue(), encoding="utf-8")
    assert read_rows("a.csv")[0]["path"] == f"'{name}"


def test_nothing_is_overwritten_or_left_half_written(project, made, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        predict(made[0], [project / "test"], tmp_path / "a.csv")
    with pytest.raises(InputError, match="--overwrite"):
        calibrate(*project.files, project / "holdout", made[0])
    with pytest.raises(InputError, match="other than a bundle"):
        calibrate(*project.files, project / "holdout", tmp_path, overwrite=True)
    before = {file.name: file.read_bytes() for file in made[0].iterdir()}

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        calibrate(*project.files, project / "holdout", made[0], overwrite=True)
    assert {file.name: file.read_bytes() for file in made[0].iterdir()} == before
    assert (tmp_path / "a.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(false_alarm=0.01), "60 calibration images.*at least 99"),
        (dict(confidence=0.99), "at least 90"),
        (dict(false_alarm=5), "written 0.05"),
        (dict(score="knn"), "knn does not apply: no training images"),
        (dict(score="joint"), "no score 'joint'"),
    ],
)
def test_impossible_calibrations_are_refused(project, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        calibrate(*project.files, project / "holdout", tmp_path / "bundle", **arguments)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("score", ["knn", "msp"])
def test_one_renamed_training_image_in_the_holdout_is_found(project, tmp_path, score):
    holdout = Path(shutil.copytree(project / "holdout", tmp_path / "holdout"))
    Image.open(project / "train/red/089.png").save(holdout / "red/new.bmp")
    with pytest.raises(InputError, match=r"new.bmp is .*089.png"):
        calibrate(*project.files, holdout, tmp_path / "bundle", project / "train", score)


def test_a_wrong_class_order_stops_calibration(project, tmp_path):
    holdout = save_folder(tmp_path / "holdout", *draw(60, 1), classes=["b", "a", "c"])
    with pytest.raises(InputError, match="accuracy is 33%, but 100% once they are reordered"):
        calibrate(*project.files, holdout, tmp_path / "bundle")
    rng = np.random.default_rng(0)  # A merely bad model is not a wrong order.
    shuffled = save_folder(tmp_path / "shuffled", draw(60, 1)[0], rng.permutation(60) % 3)
    assert "Holdout accuracy" in calibrate(*project.files, shuffled, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", 2, "format 2"),
        ("model.neck", dict(type="os.makedirs", name="ran"), "not a registered type"),
        ("model.neck.type", "this", "not a registered type"),
        ("model.neck._scope_", "this", "from outside"),
        ("model.custom_imports", dict(imports=["this"]), "from outside"),
        ("model._base_", "other", "from outside"),
        ("model.backbone.init_cfg", dict(type="Pretrained", checkpoint="weights"), "from outside"),
        ("model.test_cfg", dict(nms=dict(type="open('ran', 'w')")), "not a registered type"),
        ("model.backbone.style", "open('ran', 'w')", "could name code"),
        ("model.backbone.style", ["os.makedirs"], "could name code"),
        ("preparation.pipeline", [dict(type="RandomFlip", prob=1)], "not one of the test transforms"),
        ("preparation.scope", "this", "not mmdet or mmpretrain"),
        ("preparation", None, "damaged"),
        ("model.head.num_classes", 4, "does not fit"),
        ("score", "vim", "cannot be loaded"),
    ],
)
def test_an_edited_bundle_is_refused_without_running_anything(made, tmp_path, monkeypatch, path, value, message):
    monkeypatch.chdir(tmp_path)
    file = Path(shutil.copytree(made[0], "bundle"), "bundle.json")
    part = manifest = json.loads(file.read_text())
    *parents, key = path.split(".")
    for parent in parents:
        part = part[parent]
    part[key] = value
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        mmood.OODInferencer("bundle")
    assert not Path("ran").exists()


def test_a_diverged_checkpoint_is_named(project, tmp_path):
    saved = torch.load(project.checkpoint)
    saved["state_dict"]["head.fc.bias"][0] = torch.nan
    torch.save(saved, tmp_path / "nan.pth")
    with pytest.raises(InputError, match="nan.pth has weights that are not finite, such as head.fc.bias"):
        calibrate(project.config, tmp_path / "nan.pth", project / "holdout", tmp_path / "bundle")


def test_a_cut_bundle_and_a_plain_folder_are_named(made, tmp_path):
    with pytest.raises(InputError, match="not a bundle"):
        mmood.OODInferencer(tmp_path)
    file = Path(shutil.copytree(made[0], tmp_path / "bundle"), "alarm.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="alarm.safetensors.*cut short"):
        mmood.OODInferencer(file.parent)


@pytest.mark.parametrize("score", sorted(SCORES))
def test_every_score_exports_to_onnx(project, tmp_path, score):
    calibrate(*project.files, project / "test", tmp_path / "bundle", project / "holdout", score, false_alarm=0.2)
    images = np.concatenate([draw(3, 5, (61, 45))[0], draw(2, 6, (61, 45))[0] // 2 + 60])
    atol = 1e-3 if score in ("relative_mahalanobis", "vim") else 0  # Differences of two terms, which cross zero.
    assert "of any size" in assert_graph_matches(tmp_path / "bundle", images, atol)


def test_a_swin_transformer_survives_the_bundle_and_onnx(project, tmp_path):
    """Swin renames weights that come without their version, as those in a safetensors file do."""
    arch = dict(embed_dims=8, depths=[1, 1], num_heads=[1, 2])
    backbone = dict(type="SwinTransformer", arch=arch, img_size=32, window_size=4, out_indices=(1,), drop_path_rate=0.1)
    resize = dict(type="ResizeEdge", scale=36, backend="pillow", interpolation="bicubic")
    dataset = dict(type="CustomDataset", pipeline=[FILE_PIPELINE[0], resize, *FILE_PIPELINE[2:]])
    model = stock_model(tmp_path, dict(RESNET, backbone=backbone), dataset, steps=10)
    calibrate(*model.files, project / "holdout", tmp_path / "bundle", score="energy")
    assert "(1, height" in assert_graph_matches(tmp_path / "bundle", draw(1, 5, (90, 40))[0])


def test_a_resize_that_onnx_cannot_repeat_is_left_to_the_caller(project, tmp_path):
    pytest.importorskip("onnx")
    pipeline = [FILE_PIPELINE[0], dict(type="Resize", scale=32, interpolation="area"), FILE_PIPELINE[-1]]
    options = {"test_dataloader.dataset.pipeline": pipeline}
    calibrate(*project.files, project / "holdout", tmp_path / "bundle", cfg_options=options)
    assert "already resized" in assert_graph_matches(tmp_path / "bundle", draw(3, 5, (32, 32))[0])
    with pytest.raises(Exception, match="invalid dimensions"):
        run_onnx(tmp_path / "bundle.onnx", draw(1, 0)[0])


def test_a_fitted_score_of_ones_own_goes_into_a_bundle(project, tmp_path):
    @mmood.register_score("to_mean")
    class ToMean(Score):
        needs = ("moments",)

        def fit(self, training):
            self.keep(mean=training.moments.mean)

        def forward(self, features, logits):
            return -(features - self.mean).norm(dim=1)

    try:
        calibrate(*project.files, project / "holdout", tmp_path / "bundle", project / "train", "to_mean")
        assert sum(row["is_ood"] for row in mmood.OODInferencer(tmp_path / "bundle")(project / "holdout")) in (2, 3)
    finally:
        del SCORES["to_mean"]
    with pytest.raises(InputError, match="--import"):
        mmood.OODInferencer(tmp_path / "bundle")


def own_model(config):
    train(config, config.parent / "run", dict(log_level="ERROR"))
    return config, latest_checkpoint(config.parent / "run")


def test_a_rotation_classifier_evaluates_calibrates_and_exports(project, tmp_path):
    sets = dict(
        train_set=dict(source=project / "train"), test_set=dict(source=project / "test", ood=dict(g="gaussian:4"))
    )
    files = own_model(Path(classifier_config(tmp_path, classes=CLASSES, **sets)))
    trained = json.loads((tmp_path / "run/metrics.json").read_text())
    metrics = evaluate(*files, tmp_path / "evaluated", scores=["all", "odin"]).metrics
    assert {key: metrics[key] for key in trained} == pytest.approx(trained)
    assert {"joint", "default", "odin", *SCORES} <= {key.split("/")[1] for key in metrics if key.startswith("ood/")}
    model, oblong = load_trained(*files).model, torch.tensor(draw(3, 0, (16, 24))[0]).permute(0, 3, 1, 2)
    scorer = ImageScorer(model, oblong, ["knn"])
    scorer.fit([dict(inputs=oblong, labels=torch.arange(3), index=torch.arange(3))], 3)
    assert scorer(oblong).scores["knn"].abs().max() < 1e-6  # Fitting and scoring take the same view's features.
    calibrate(*files, project / "holdout", tmp_path / "bundle", project / "train")
    assert_graph_matches(tmp_path / "bundle", draw(3, 5, (33, 50))[0])


def test_a_flow_evaluates_and_calibrates(project, tmp_path):
    density.init(project / "train", tmp_path / "flow.py", project / "test", dict(g="gaussian:4"), epochs=1, size=(8, 8))
    files = own_model(tmp_path / "flow.py")
    result = evaluate(*files, tmp_path / "evaluated")
    assert "no class logits" in result.summary
    calibrate(*files, project / "holdout", tmp_path / "bundle", project / "train")
    expected = values([row for row in read_rows(tmp_path / "evaluated/scores.csv") if row["set"] == "id"], "default")
    np.testing.assert_allclose(
        values(mmood.OODInferencer(tmp_path / "bundle")(project / "test", 1)), expected, rtol=1e-4, atol=1e-3
    )
    pytest.importorskip("onnx")
    with pytest.raises(InputError, match="Only classifiers"):
        export_onnx(tmp_path / "bundle", tmp_path / "flow.onnx")


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_scores(project, made):
    on_cpu, on_gpu = (values(mmood.OODInferencer(made[0], device)(project / "test")) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-3)
    assert torch.backends.cudnn.allow_tf32
